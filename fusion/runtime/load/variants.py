"""Lets layers share the variants of a kernel, where one of their own would gain them next to nothing."""

import functools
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
    groups: defaultdict[tuple[tuple[str, str], bool], dict[Fused, _Samples]] = defaultdict(dict)
    for layer in layers:
        own = layer.schedules(target)
        at_batches = _checked(filter(None, map(layer.at_batch, BATCHES)), own, target)
        if samples := at_batches or _checked(layer.at_typical_sizes(), own, target):
            groups[_reported(own[0].kernel), bool(at_batches)][layer] = samples
        else:
            needed.update(each.kernel for each in own)
    shared: dict[Fused, Sequence[Schedule]] = {}
    for (_, losses_add_up), group in groups.items():
        chosen = _share(Counter(group.values()), losses_add_up, needed, target)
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


def _share(
    counts: Mapping[_Samples, int], losses_add_up: bool, needed: Collection[Kernel], target: Target
) -> dict[_Samples, Sequence[Schedule]]:
    by_layer: Sequence[Sequence[_Options]]
    if losses_add_up:
        batches = dict.fromkeys(zip(*counts, strict=True))
        accounts = [_options(problems, tuple(counts.values()), MARGIN, target) for problems in batches]
        by_layer = list(zip(*accounts, strict=True))
    else:
        by_layer = [[_options((it,), (1,), LAYER_MARGIN, target)[0] for it in samples] for samples in counts]
        accounts = [[options] for at_each_size in by_layer for options in at_each_size]
    kept = _fewest_kernels(accounts, needed)
    shared: dict[_Samples, Sequence[Schedule]] = {}
    for samples, at_each_size in zip(counts, by_layer, strict=True):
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
