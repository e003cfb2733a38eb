"""The kernel of attention: its variants and its launches."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fusion.algebra.attention import HEAD_MULTIPLE, MAX_HEAD_SIZE, SCORES, AttentionProblem, Step
from fusion.algebra.elementwise import device_code, formula
from fusion.algebra.formula import Variable
from fusion.errors import UnsupportedError
from fusion.kernels import attention_tiles, reference
from fusion.kernels.architectures import architecture_of, instruction_for
from fusion.kernels.attention_tiles import Head, Tile
from fusion.kernels.kernel import DEVICE_TYPES, Argument, Kernel, Launch, Trial, define
from fusion.kernels.matrices import Matrices, as_tensors, spanning
from fusion.kernels.tensor import Tensor, ceil_div
from fusion.kernels.walk import computed_type, vector_of
from fusion.targets import Family, Target

_TYPICAL_SIZES = ((12, 48), (12, 1024), (256, 1024))
"""Batches and lengths that stand for small, middling and large when the real ones are not known yet."""


class Operands(NamedTuple):
    """All with one batch. A key is a row of `k`, and the rows of the first four are made of whole vectors."""

    q: Matrices
    k: Matrices
    v: Matrices
    y: Matrices
    masks: Sequence[Matrices] = ()
    is_causal: bool = False
    """Whether a query sees no key that is after it."""


@dataclass(frozen=True)
class AttentionSchedule:
    problem: AttentionProblem
    target: Target
    tile: Tile
    is_plain: bool = False
    """With FMAs and ordinary loads, whatever the chip has."""

    @functools.cached_property
    def kernel(self) -> Kernel:
        return self._with_trial(_kernel(_variant_of(self.problem), self.tile, self.is_plain, self.target))

    @property
    def cost(self) -> float:
        return attention_tiles.cycles(self.tile, self.problem, self.target)

    @property
    def plain(self) -> AttentionSchedule:
        return replace(self, tile=attention_tiles.plain_tile(self.target), is_plain=True)

    def launch(self, operands: Operands, kernel: Kernel | None = None) -> Launch:
        problem, (q, k, v, y, masks, is_causal) = self.problem, operands
        batches = [q, k, v, y, *masks]
        tensors = as_tensors(batches) or [*map(spanning, batches)]
        if kernel is None:
            kernel = self.kernel.reaching(tensors)
            kernel = kernel if kernel is self.kernel else self._with_trial(kernel)
        described: list[Argument] = [
            {
                "data": None if batch is y else tensor,
                "row_pitch": batch.pitches[0],
                "column_pitch": batch.pitches[1],
                "strides": tensor.strides[-3::-1],
            }
            for batch, tensor in zip(batches, tensors, strict=True)
        ]
        queries, keys, lengths = y.shape[0], v.shape[0], tensors[0].shape[-3::-1]
        tiles = ceil_div(queries, self.tile.queries), ceil_div(problem.width, self.tile.width)
        arguments: dict[str, Argument] = {
            "operands": described,
            "y": tensors[3],
            "axes": {"rank": len(lengths), "lengths": lengths},
            "query_tiles": tiles[0],
            "width_tiles": tiles[1],
            "queries": queries,
            "keys": keys,
            "width": problem.width,
            "are_masks_wide": all(each.moves_in_vectors(vector_of(y.dtype)) for each in masks),
            "is_causal": is_causal,
            "is_guarded": problem.is_guarded,
            "scale": problem.scale,
            "parameters": [it for step in problem.steps for it in step.inputs if isinstance(it, float)],
        }
        if tensors[0].rank == 1:
            starts = np.stack([each.starts.ravel() for each in batches], axis=1)
            arguments["starts"] = Tensor.constant(starts.astype(np.int32))
        operations = 2 * y.starts.size * queries * keys * (problem.depth + problem.width) // (1 + is_causal)
        grid = y.starts.size * tiles[0] * tiles[1], 1
        return Launch(kernel, grid, arguments, operations, lambda: self.plain.launch(operands))

    def __str__(self) -> str:
        return f"attention {self.tile}" + " plain" * self.is_plain

    def _with_trial(self, kernel: Kernel) -> Kernel:
        return kernel if self.is_plain else replace(kernel, trial=functools.partial(self.trial, kernel))

    def trial(self, kernel: Kernel) -> Trial:
        """Tiles whole and cut off, and three steps. Any numbers in the formula do, as they are arguments."""
        problem = replace(_variant_of(self.problem), batch=2, queries=self.tile.queries + 9)
        problem = replace(problem, keys=2 * self.tile.keys + 8, scale=problem.scale / problem.depth**0.5)
        arrays = reference.random_attention(problem)
        q, k, v, *masks = (Matrices.of(Tensor.constant(each)) for each in arrays.values())
        y = Tensor.empty((*arrays["q"].shape[:2], problem.width), problem.dtype)
        launch = replace(self, problem=problem).launch(Operands(q, k, v, Matrices.of(y), masks), kernel)
        return Trial(launch, y, reference.attend(problem, arrays))


def schedules(
    problem: AttentionProblem, target: Target, among: Iterable[AttentionSchedule] = ()
) -> list[AttentionSchedule]:
    """As `Fusion.schedules`."""
    for size in (problem.depth, problem.width):
        if size % HEAD_MULTIPLE or not 0 < size <= MAX_HEAD_SIZE:
            limit = f"multiples of {HEAD_MULTIPLE} up to {MAX_HEAD_SIZE}"
            raise UnsupportedError(f"a head has size {size}, and the kernel takes {limit}")
    if problem.is_static:
        head = Head.of(problem)
        tiles = [each.tile for each in among] or attention_tiles.tiles_for(head, target)
        return [AttentionSchedule(problem, target, tile) for tile in tiles]
    samples = (
        replace(problem, batch=problem.batch or batch, queries=problem.queries or n, keys=problem.keys or n)
        for batch, n in _TYPICAL_SIZES
    )
    best = (min(schedules(each, target), key=lambda it: it.cost) for each in samples)
    return list({each.tile: each for each in best}.values())


@functools.lru_cache(maxsize=256)
def _variant_of(problem: AttentionProblem) -> AttentionProblem:
    """What is compiled in. Of the scale, only whether it keeps the scores' order."""
    steps = tuple(
        Step(step.op_type, tuple(0.5 if isinstance(each, float) else each for each in step.inputs))
        for step in problem.arithmetic
    )
    scale = 1.0 if problem.scale > 0 else -1.0
    return AttentionProblem(problem.dtype, problem.depth, problem.width, 0, 0, 0, scale, steps, problem.masks)


@functools.cache
def _kernel(variant: AttentionProblem, tile: Tile, is_plain: bool, target: Target) -> Kernel:
    head = Head.of(variant)
    constants = define(
        Element=np.dtype(variant.dtype),
        DEPTH=variant.depth,
        TILE_QUERIES=tile.queries,
        TILE_KEYS=tile.keys,
        TILE_WIDTH=tile.width,
        QUERY_WAVES=tile.waves[0],
        KEY_WAVES=tile.waves[1],
        STAGES=tile.stages,
        PANEL_CHUNKS=head.panel_chunks(tile),
        MASKS=len(variant.masks),
        # In float32 a score may be so large that rounding its product with the scale would matter.
        IS_ONLY_SCALED=not variant.steps and variant.scale > 0 and variant.dtype == "float16",
    )
    family = Family.FMA if is_plain else instruction_for(variant.dtype, target).family
    steps = "".join(f" {step.op_type}" for step in variant.steps)
    label = f"{variant.dtype} heads of {variant.depth} {tile}{steps}" + " plain" * is_plain
    return Kernel(
        "attention",
        f"{constants}\n{_rescoring(variant)}",
        label,
        tile.threads(target),
        head.lds_bytes(tile, target),
        family,
        f"attention on {family.value}",
        uses_buffers=bool(architecture_of(target).buffer_flags) and not is_plain,
        occupancy=attention_tiles.occupancy(tile, target),
    )


def _stored_type(dtype: str) -> str:
    """hipRTC keeps a pack of bools in scratch memory."""
    return DEVICE_TYPES["uint8" if dtype == "bool" else dtype]


def _rescoring(variant: AttentionProblem) -> str:
    masks, numbers = list(enumerate(map(np.dtype, variant.masks))), itertools.count()

    def spell(step: Step) -> str:
        if step.op_type == "Cast":
            return f"widen(narrow({SCORES}))"
        names = (f"p[{next(numbers)}]" if isinstance(each, float) else each for each in step.inputs)
        return device_code(formula(step.op_type, [*map(Variable, names)], {}))

    lines = [
        "template <bool IS_WIDE, int N, class Masks> DEVICE void rescore(Pack<float, N>& scores,",
        "    Masks masks, float scale, const float* p, int query, int key, int last) {",
        *(
            f"    const auto stored{n} = "
            f"masks({n}).template fetch<{_stored_type(dtype.name)}, N, IS_WIDE>(query, key, last);"
            for n, dtype in masks
        ),
        "    UNROLL for (int i = 0; i < N; ++i) {",
        *(f"        const auto mask{n} = convert<{computed_type(it)}>(stored{n}[i]);" for n, it in masks),
        f"        float {SCORES} = scores[i] * scale;",
        *(f"        {SCORES} = {spell(step)};" for step in variant.steps),
        f"        scores[i] = {SCORES};",
        "    }",
        "}",
    ]
    return "\n".join(lines)
