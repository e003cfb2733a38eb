"""Two 1x1 layers in one kernel: its schedules, what each costs, and its launches."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpy.typing as npt

from fusion.algebra.blocks import PairProblem, operands_of
from fusion.algebra.epilogue import TENSOR_OPERANDS
from fusion.errors import UnsupportedError
from fusion.kernels import epilogue, reference
from fusion.kernels.architectures import architecture_of, instruction_for, occupancy_for
from fusion.kernels.blocks import LayersSchedule, Result
from fusion.kernels.builder import Builder
from fusion.kernels.kernel import Argument, Kernel, Launch, Trial, define
from fusion.kernels.pair_tiles import Form, Layout, layouts
from fusion.kernels.tensor import VECTOR_BYTES, Tensor, Tensors, ceil_div, widest_vector
from fusion.kernels.work import BlockWork
from fusion.targets import Family, Target

_WEIGHTS = ("first_weights", "first_shortcut_weights", "second_weights")


@dataclass(frozen=True, eq=False)
class PairSchedule(LayersSchedule[PairProblem]):
    layout: Layout
    is_plain: bool = False

    @property
    def work(self) -> BlockWork:
        (first, second), layout = self.problem.layers.values(), self.layout
        itemsize, (pixels, slab) = np.dtype(first.dtype).itemsize, (layout.first.pixels, layout.first.filters)
        slabs, depth = ceil_div(first.filters, slab), layout.depth_chunks * VECTOR_BYTES // itemsize
        between, filters, (down, across, _) = slabs * slab, layout.second.filters, layout.first.waves
        operands = (
            slabs * (pixels * across + slab * down) * depth
            + (pixels * (across + 1) + filters * down) * between
        )
        copies = slabs * layout.stage_chunks + pixels * layout.depth_chunks
        unread = math.prod(second.input_shape) * itemsize * (2 - self.problem.keeps_first)
        return BlockWork(
            "pair",
            first.dtype,
            blocks=ceil_div(self._pixels, pixels),
            threads=layout.first.threads(self.target),
            lds_bytes=layout.lds_bytes,
            sums=layout.sums(self.target),
            products=pixels * between * (depth + filters),
            operand_bytes=operands * itemsize,
            fmas=0,
            widenings=pixels * between * bool(second.prologue),
            copies=copies,
            results=pixels * (between * epilogue.effort(first) + filters * epilogue.effort(second)),
            loaded_bytes=copies * VECTOR_BYTES + pixels * between * first.addends * itemsize,
            stored_bytes=pixels * (between * self.problem.keeps_first + second.filters) * itemsize,
            trips=slabs if first.addends else 1 + (slabs - 1) / max(layout.first.stages - 1, 1),
            barriers=2 * slabs,
            gathered=0,
            memory_bytes=sum(epilogue.bytes_moved(first) + epilogue.bytes_moved(second)) - unread,
        )

    def trial(self, kernel: Kernel) -> Trial:
        """Tiles and slabs whole and cut off, with every addend that the variant may get."""
        problem, tile = self.problem, self.layout.first
        count = (
            min(3 * tile.filters, self.layout.most_channels)
            - VECTOR_BYTES // np.dtype(problem.dtype).itemsize
        )
        first, second = (
            reference.tried(each, bias=True, z=each is problem.first) for each in problem.layers.values()
        )
        small = replace(problem, first=replace(first, filters=count), second=replace(second, channels=count))
        return replace(self, problem=small.at(2, (4, tile.pixels // 8 + 3))).on_constants(kernel)

    def __str__(self) -> str:
        return f"pair {self.layout}" + " plain" * self.is_plain

    @property
    def _pixels(self) -> int:
        batch, _, *size = self.problem.input_shape
        return batch * math.prod(size)

    def _kernel(self) -> Kernel:
        problem, layout, target = self.problem, self.layout, self.target
        constants = define(
            Element=np.dtype(problem.dtype),
            **layout.first.constants() | {"TILE_FILTERS": layout.second.filters},
            SLAB=layout.first.filters,
            MAIN_PANELS=layout.panels[0],
            SHORTCUT_PANELS=layout.panels[1],
            MOST_CHANNELS=layout.most_channels,
            KEEPS_FIRST=problem.keeps_first,
            OUTPUT_VECTOR=widest_vector(problem.second.filters, problem.dtype),
        )
        named = {"FirstEnding": problem.first, "Ending": problem.second}
        forms = (
            epilogue.form(name, epilogue.variant_of(it.epilogue), it.dtype) for name, it in named.items()
        )
        chain = "+".join(epilogue.label_of(each, epilogue.ending_of(each, target)) for each in named.values())
        family, threads = (
            Family.FMA if self.is_plain else instruction_for(problem.dtype, target).family,
            layout.first.threads(target),
        )
        widths = f"{layout.depth_chunks * VECTOR_BYTES}B to {layout.second.filters}"
        return Kernel(
            "pair",
            "\n".join((constants, *forms, epilogue.prologue_of(problem.second))),
            f"{problem.dtype} {layout} {widths} {chain}" + " plain" * self.is_plain,
            threads,
            layout.lds_bytes,
            family,
            f"pair of 1x1 layers on {family.value}",
            bool(architecture_of(target).buffer_flags) and not self.is_plain,
            occupancy_for(layout.lds_bytes, threads, layout.sums(target), target),
        )

    def _other_results(self, results: list[Result]) -> dict[str, Result]:
        return {"first_y": results[0]} if self.problem.keeps_first else {}

    def _laid_out(self, builder: Builder, tensors: Tensors) -> Tensors:
        def laid_out(role: str, tensor: Tensor) -> Tensor:
            if role.removeprefix("first_") in ("x", "y", *TENSOR_OPERANDS):
                return builder.pixels(tensor, VECTOR_BYTES // tensor.dtype.itemsize)
            if role == "first_shortcut_x":
                batch, channels, *size = tensor.shape
                return laid_out("x", tensor).view((batch, *size, channels))
            return builder.dense(tensor)

        weights = [tensors[role] for role in _WEIGHTS if role in tensors]
        key = self.layout, *(weakref.ref(each.storage) for each in weights[1:])
        operands = {role: laid_out(role, each) for role, each in tensors.items() if role not in _WEIGHTS}
        return operands | {
            "weights": builder.derived(weights[0], key, lambda: _in_stages(weights, self.layout))
        }

    def _launch(self, kernel: Kernel, tensors: Tensors, y: Tensor) -> Launch:
        (first, second), x = self.problem.layers.values(), tensors["x"]
        of_first, of_second = (dict(operands_of(name, tensors)) for name in self.problem.layers)
        arguments: dict[str, Argument] = {
            "first": epilogue.float_arguments(first.epilogue, of_first, of_first.get("y")),
            "second": epilogue.float_arguments(second.epilogue, of_second, y),
            "prologue": epilogue.prologue_arguments(second, of_second),
            "x": x,
            "x_pitch": x.strides[0],
            "weights": tensors["weights"],
            "pixels": self._pixels,
            "inputs": first.channels,
            "channels": first.filters,
            "filters": second.filters,
            **dict(zip(("height", "width"), first.input_shape[2:], strict=True)),
        }
        depth = first.channels + second.filters
        if first.shortcut:
            other, depth = of_first["shortcut_x"], depth + first.shortcut.channels
            arguments |= {"shortcut_x": other}
            arguments |= {
                "shortcut_inputs": first.shortcut.channels,
                **epilogue.strides_of(first.shortcut, other),
            }
        plain, grid = replace(self, is_plain=True), (ceil_div(self._pixels, self.layout.first.pixels), 1)
        operations = 2 * self._pixels * first.filters * depth
        return Launch(kernel, grid, arguments, operations, lambda: plain._launch(plain.kernel, tensors, y))


def _in_stages(weights: Sequence[Tensor], layout: Layout) -> Tensor:
    """For each slab: its rows in each panel of the first layer, and then its columns of the second."""
    *firsts, second = (each.numpy()[..., 0, 0] for each in weights)
    slab, depth = layout.first.filters, layout.first.chunks * VECTOR_BYTES // second.itemsize
    slabs = ceil_div(second.shape[1], slab)

    def filled(matrix: npt.NDArray[Any], rows: int, columns: int) -> npt.NDArray[Any]:
        return np.pad(matrix, [(0, rows - matrix.shape[0]), (0, columns - matrix.shape[1])])

    parts: list[npt.NDArray[Any]] = [
        filled(each, slabs * slab, panels * depth).reshape(slabs, slab, panels, depth).swapaxes(1, 2)
        for each, panels in zip(firsts, layout.panels, strict=False)
    ]
    parts.append(filled(second, layout.second.filters, slabs * slab).reshape(-1, slabs, slab).swapaxes(0, 1))
    return Tensor.constant(np.concatenate([each.reshape(slabs, -1) for each in parts], 1))


def schedules(problem: PairProblem, target: Target, among: Iterable[PairSchedule] = ()) -> list[PairSchedule]:
    """Of a static problem. Raises `UnsupportedError` if there is none."""
    (first, second), terms = problem.layers.values(), VECTOR_BYTES // np.dtype(problem.dtype).itemsize
    counts = first.channels, first.shortcut.channels if first.shortcut else 0, first.filters
    if any(each % terms for each in counts):
        raise UnsupportedError(f"its channels are no multiple of {terms}")
    form = Form(problem.dtype, *counts, second.filters, second.prologue is not None)
    if not (found := [each.layout for each in among] or layouts(form, target)):
        raise UnsupportedError("no tile of it fits the chip's registers and LDS")
    return [PairSchedule(problem, target, each) for each in found]
