"""Lets layers share the variants of a kernel, where one of their own would gain them next to nothing."""

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from fusion.algebra.problems import Problem
from fusion.errors import UnsupportedError, UsageError
from fusion.fusions.protocol import Schedule
from fusion.kernels.kernel import Kernel
from fusion.runtime.operators.fused import Fused, ranked
from fusion.targets import Target

MARGIN = 0.01
"""What may be lost, of the estimated time of all the layers that one kernel file runs."""
BATCHES = (1, 8, 64)
"""The margin holds at each of these, if the batch is open."""
LAYER_MARGIN = 0.1
"""Of a layer's own time at each typical size, where open sizes leave its share of the whole unknown."""

_Samples: TypeAlias = tuple[Problem, ...]
"""A layer's problem at each of `BATCHES`, or at each typical size."""


class _Option(NamedTuple):
    loss: float
    """Against the problem's best schedule, over all its layers, as a share of what may be lost."""
    schedule: Schedule


_Options: TypeAlias = dict[Kernel, _Option]
"""Best first."""
_Account: TypeAlias = Sequence[_Options]
"""Problems whose losses add up, to at most 1."""


def share_variants(layers: Iterable[Fused], target: Target) -> dict[Fused, Sequence[Schedule]]:
    """The layers that do without a kernel of their own, each with the schedules whose kernels it takes."""
    needed: set[Kernel] = set()
    groups: defaultdict[object, dict[Fused, _Samples]] = defaultdict(dict)
    of_open_size: defaultdict[object, dict[Fused, _Samples]] = defaultdict(dict)
    for layer in layers:
        own = layer.schedules(target)
        if samples := _checked(filter(None, map(layer.at_batch, BATCHES)), own, target):
            groups[_reported(own[0].kernel)][layer] = samples
        elif samples := _checked(layer.at_typical_sizes(), own, target):
            of_open_size[_reported(own[0].kernel)][layer] = samples
        else:
            needed.update(each.kernel for each in own)
    shared: dict[Fused, Sequence[Schedule]] = {}
    for share, found in ((_share_in_sum, groups), (_share_by_layer, of_open_size)):
        for group in found.values():
            chosen = share(Counter(group.values()), needed, target)
            shared |= {layer: chosen[samples] for layer, samples in group.items() if samples in chosen}
    return shared


def _reported(kernel: Kernel) -> tuple[str, str]:
    """Sharing keeps this, so the report stays true, and only costs of one unit are added up."""
    return kernel.name, kernel.title


def _checked(problems: Iterable[Problem], own: Sequence[Schedule], target: Target) -> _Samples:
    """There are none if the layer has no estimates, or if its kernels were picked for other sizes."""
    if not own[0].cost:
        return ()
    try:
        samples = tuple(problems)
        best = {ranked(each, target)[0].kernel for each in samples}
    except (UnsupportedError, UsageError):  # at so large a batch
        return ()
    return samples if best == {each.kernel for each in own} else ()


def _share_in_sum(
    counts: Mapping[_Samples, int], needed: Collection[Kernel], target: Target
) -> dict[_Samples, Sequence[Schedule]]:
    batches = [
        _options(problems, tuple(counts.values()), MARGIN, target)
        for problems in dict.fromkeys(zip(*counts, strict=True))
    ]
    by_layer = dict(zip(counts, zip(*batches, strict=True), strict=True))
    return _replacements(by_layer, _fewest_kernels(batches, needed))


def _share_by_layer(
    layers: Iterable[_Samples], needed: Collection[Kernel], target: Target
) -> dict[_Samples, Sequence[Schedule]]:
    by_layer = {
        samples: [_options((each,), (1,), LAYER_MARGIN, target)[0] for each in samples] for samples in layers
    }
    accounts = [[options] for options in itertools.chain(*by_layer.values())]
    return _replacements(by_layer, _fewest_kernels(accounts, needed))


def _replacements(
    by_layer: Mapping[_Samples, Sequence[_Options]], kept: Collection[Kernel]
) -> dict[_Samples, Sequence[Schedule]]:
    shared: dict[_Samples, Sequence[Schedule]] = {}
    for samples, at_each_size in by_layer.items():
        if any(next(iter(options)) not in kept for options in at_each_size):
            chosen = (next(each for each in options.items() if each[0] in kept) for options in at_each_size)
            shared[samples] = [option.schedule for option in dict(chosen).values()]
    return shared


def _fewest_kernels(accounts: Sequence[_Account], needed: Collection[Kernel]) -> set[Kernel]:
    """Starts from each problem's best, and drops the one that is missed least while the margin lasts."""
    best = dict.fromkeys(next(iter(options)) for account in accounts for options in account)
    kept, spare = {*best, *needed}, [each for each in best if each not in needed]

    def loss(options: _Options, kernels: Collection[Kernel]) -> float:
        return next((option.loss for kernel, option in options.items() if kernel in kernels), math.inf)

    def loss_without(kernel: Kernel) -> float:
        left = kept - {kernel}
        return max(sum(loss(options, left) for options in account) for account in accounts)

    while spare and loss_without(least := min(spare, key=loss_without)) <= 1:
        spare.remove(least)
        kept.remove(least)
    return kept


@functools.lru_cache(maxsize=1024)  # `fuse compile` loads a model three times.
def _options(
    problems: tuple[Problem, ...], counts: tuple[int, ...], margin: float, target: Target
) -> _Account:
    """For each problem, the best schedule of each kernel that is within the margin."""
    rankings = [ranked(each, target) for each in problems]
    total = sum(count * schedules[0].cost for schedules, count in zip(rankings, counts, strict=True))
    found = []
    for schedules, count in zip(rankings, counts, strict=True):
        least, kind = schedules[0].cost, _reported(schedules[0].kernel)
        options: _Options = {}
        for each in schedules:
            if (loss := count * (each.cost - least) / total / margin) > 1:
                break
            if _reported(each.kernel) == kind:
                options.setdefault(each.kernel, _Option(loss, each))
        found.append(options)
    return found
