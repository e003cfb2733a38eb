"""A depthwise layer with its 1x1 neighbours: its schedules, what each costs, and its launches."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from fusion.algebra.blocks import SeparableProblem, named, operands_of
from fusion.algebra.epilogue import Epilogue
from fusion.algebra.integers import IntegerConvProblem
from fusion.errors import UnsupportedError
from fusion.kernels import epilogue, integers, means, reference
from fusion.kernels.architectures import architecture_of, instruction_for, occupancy_for
from fusion.kernels.blocks import LayersSchedule, Result
from fusion.kernels.builder import Builder
from fusion.kernels.kernel import Argument, Kernel, Launch, Trial, define, define_window
from fusion.kernels.separable_tiles import Form, Layout, Placement, layouts, place
from fusion.kernels.tensor import VECTOR_BYTES, Tensor, Tensors, ceil_div, widest_vector
from fusion.kernels.tiles import splits_for
from fusion.kernels.work import BlockWork
from fusion.targets import Family, Target

MAX_EXTENT, MAX_STRIDE = 7, 2
_FORMS = {"expansion": "ExpansionEnding", "depthwise": "DepthwiseEnding", "projection": "Ending"}
_SLABS_PER_BLOCK = (1, 2, 3, 5)


@dataclass(frozen=True, eq=False)
class SeparableSchedule(LayersSchedule[SeparableProblem]):
    layout: Layout
    slabs_per_block: int = 1
    is_plain: bool = False

    @functools.cached_property
    def placement(self) -> Placement:
        layer = self.problem.depthwise
        return place(self.layout, layer.input_shape[2:], layer.output_shape[2:], form_of(self.problem))

    @property
    def slabs(self) -> int:
        return ceil_div(self.problem.depthwise.channels, self.layout.tile.slab)

    @property
    def division(self) -> tuple[int, int, int]:
        """The tiles in all images, the parts of each, and the blocks that share a part's depth."""
        tiles = self.problem.input_shape[0] * math.prod(self.placement.counts)
        shares, projection = ceil_div(self.slabs, self.slabs_per_block), self.problem.projection
        if projection is None:
            return tiles, shares, 1
        return tiles, ceil_div(projection.filters, self.layout.projection.filters), shares

    @property
    def work(self) -> BlockWork:
        problem, layout, placement = self.problem, self.layout, self.placement
        itemsize, slab, patch = np.dtype(problem.dtype).itemsize, layout.tile.slab, layout.tile.patch
        rounds = ceil_div(math.prod(placement.patches), layout.patches_at_once) * layout.patches_at_once
        taps, mixed = math.prod(layout.window.kernel), rounds * patch.rows * patch.columns * slab
        pixels, halo, splits = math.prod(placement.size), math.prod(placement.halo), self.division[2]
        widenings = rounds * (math.prod(patch.span(layout.window)) + taps) * slab
        products, operands, resident = 0, widenings * 1.0, 0
        results = mixed * epilogue.effort(problem.depthwise)
        copies, loaded, stored, last = (
            layout.cells * slab * epilogue.cell_of(problem.depthwise).itemsize / VECTOR_BYTES,
            halo * slab,
            pixels * slab,
            0,
        )
        if problem.expansion:
            tile, inputs = layout.expansion, problem.expansion.channels
            depth = tile.stages * tile.chunks * VECTOR_BYTES // itemsize
            products += tile.pixels * slab * depth
            operands += (tile.pixels * tile.waves[1] + slab * tile.waves[0]) * depth + tile.pixels * slab
            results += tile.pixels * slab * epilogue.effort(problem.expansion)
            copies, loaded = slab * tile.stages * tile.chunks, slab * inputs
            resident = tile.pixels * depth
        if problem.projection:
            tile = layout.projection
            products += tile.pixels * tile.filters * slab
            operands += (tile.pixels * tile.waves[1] + tile.filters * tile.waves[0] + pixels) * slab
            loaded, stored, last = loaded + tile.filters * slab, 0, tile.pixels * tile.filters
        count = ceil_div(self.slabs, ceil_div(self.slabs, self.slabs_per_block))
        return BlockWork(
            "separable",
            problem.dtype,
            blocks=math.prod(self.division),
            threads=layout.threads,
            lds_bytes=layout.lds_bytes,
            sums=self._sums,
            products=count * products,
            operand_bytes=count * operands * itemsize,
            fmas=count * mixed * taps,
            widenings=count * widenings,
            copies=count * copies + resident * itemsize / VECTOR_BYTES,
            results=count * results + last * (1 + epilogue.effort(problem.last)),
            loaded_bytes=(count * loaded + resident) * itemsize,
            stored_bytes=(count * stored + last) * itemsize + 4 * last * (splits > 1),
            trips=1,
            barriers=count * (2 + bool(problem.projection) + problem.finds_means),
            gathered=splits * (splits > 1) or problem.finds_means * (placement.counts != (1, 1)),
            memory_bytes=(math.prod(problem.input_shape) + math.prod(problem.result_shape)) * itemsize,
        )

    def __str__(self) -> str:
        return f"separable {self.layout.tile} slabs {self.slabs_per_block}" + " plain" * self.is_plain

    @property
    def _sums(self) -> int:
        """That a thread holds at once. Some of the expansion's end early; a copied halo's words count too."""
        layout, problem = self.layout, self.problem
        waiting = 4 * ceil_div(layout.cells * layout.cell_chunks, layout.threads)
        filling = layout.expansion.sums(self.target) * 3 // 4 if problem.expansion else waiting
        return filling + layout.projection.sums(self.target) * bool(problem.projection)

    def _kernel(self) -> Kernel:
        problem, layout, target = self.problem, self.layout, self.target
        constants = define(
            **layout.expansion.constants(),
            **layout.tile.patch.constants(),
            SLAB=layout.tile.slab,
            CELLS=layout.cells,
            CELL_PITCH=layout.cell_chunks,
            IS_GROUPED=False,
            EXPANDS=bool(problem.expansion),
            PROJECTS=bool(problem.projection),
            FINDS_MEANS=problem.finds_means,
            MIXED_PIXELS=layout.projection.pixels,
            MIXED_WAVES=layout.projection.waves[0],
            PROJECTED_FILTERS=layout.projection.filters,
            INPUT_VECTOR=widest_vector(problem.input_shape[1], problem.dtype),
            OUTPUT_VECTOR=_output_vector(problem),
        )
        ending, forms, chain = _endings(problem, target)
        family = Family.FMA if self.is_plain else instruction_for(problem.dtype, target).family
        return Kernel(
            f"{ending.prefix}separable",
            "\n".join((constants, define_window(layout.window), forms)),
            f"{problem.dtype} {layout.tile} {layout.window.spelled} {chain}" + " plain" * self.is_plain,
            layout.threads,
            layout.lds_bytes,
            family,
            epilogue.title_of("separable block", family, ending),
            bool(architecture_of(target).buffer_flags) and not self.is_plain,
            occupancy_for(layout.lds_bytes, layout.threads, self._sums, target),
        )

    def trial(self, kernel: Kernel) -> Trial:
        """Tiles and slabs whole and cut off, padding on every side, two images, and a split."""
        problem, slab, window = self.problem, self.layout.tile.slab, self.layout.window
        count = 2 * slab + VECTOR_BYTES // np.dtype(problem.dtype).itemsize
        window = replace(window, pads=tuple(extent // 2 for extent in window.extents) * 2)
        depthwise = replace(
            reference.tried(problem.depthwise, bias=True, z=problem.depthwise.epilogue.z),
            channels=count,
            filters=count,
            groups=count,
            window=window,
        )
        expansion = problem.expansion and replace(
            reference.tried(problem.expansion, bias=True, z=problem.expansion.epilogue.z), filters=count
        )
        projection = problem.projection and replace(
            reference.tried(problem.projection, bias=True, z=problem.projection.epilogue.z), channels=count
        )
        side = math.isqrt(self.layout.tile.pixels)
        small = replace(problem, depthwise=depthwise, expansion=expansion, projection=projection)
        return replace(self, problem=small.at(2, (side + 3, side + 6)), slabs_per_block=2).on_constants(
            kernel
        )

    def _other_results(self, results: list[Result]) -> dict[str, Result]:
        return reference.means(results[-1]) if self.problem.finds_means else {}

    def _laid_out(self, builder: Builder, tensors: Tensors) -> Tensors:
        operands = dict(tensors)
        for name, layer in self.problem.layers.items():
            if isinstance(layer, IntegerConvProblem):
                own = integers.spread(layer, dict(operands_of(name, tensors)))
                operands |= named(name, integers.packed(builder, layer, own, wants_sums=name != "depthwise"))

        def laid_out(role: str, tensor: Tensor) -> Tensor:
            if role == "x":
                return builder.pixels(tensor, widest_vector(tensor.shape[1], tensor.dtype))
            if role.removeprefix("projection_") in self.problem.last.tensor_operands:
                return builder.pixels(tensor, _output_vector(self.problem))
            return builder.dense(tensor, (1, 2, 3, 0) if role == "depthwise_weights" else None)

        return {role: laid_out(role, each) for role, each in operands.items()}

    def _launch(self, kernel: Kernel, tensors: Tensors, y: Tensor) -> Launch:
        problem, placement, layer = self.problem, self.placement, self.problem.depthwise.as_2d()
        tiles, parts, splits = self.division
        arguments: dict[str, Argument] = {
            "x": tensors["x"],
            "x_pitch": tensors["x"].strides[0],
            "inputs": problem.input_shape[1],
            "channels": layer.channels,
            "filters": problem.result_shape[1],
            **epilogue.image_arguments(layer),
            **dict(zip(("tiles_down", "tiles_across"), placement.counts, strict=True)),
            **dict(zip(("tile_lines", "tile_width"), placement.size, strict=True)),
            **dict(zip(("halo_lines", "halo_width"), placement.halo, strict=True)),
            **dict(zip(("expanded_lines", "expanded_width"), placement.expanded, strict=True)),
            "patches": math.prod(placement.patches),
            "patch_columns": placement.patches[1],
            "mixed_width": placement.patches[1] * self.layout.tile.patch.columns,
            "parts": parts,
            "splits": splits,
            "slabs_per_block": self.slabs_per_block,
        }
        for name, each in problem.layers.items():
            own, result = dict(operands_of(name, tensors)), y if each is problem.last else None
            if isinstance(each, IntegerConvProblem):
                arguments[name] = integers.arguments(each, own, result, is_inner=True)
            else:
                arguments[name] = epilogue.float_arguments(each.epilogue, own, result)
            arguments[f"{name}_weights"] = own["weights"]
        if problem.finds_means:
            pixels = math.prod(layer.output_shape[2:])
            arguments["means"] = means.arguments(tensors["means"], pixels, math.prod(placement.counts), parts)
        if splits > 1:
            shape = (tiles * parts, splits, self.layout.projection.pixels, self.layout.projection.filters)
            arguments |= {
                "partial_sums": Tensor.empty(shape, np.float32),
                "arrivals": Tensor.counters(tiles * parts),
            }
        operations = sum(
            2 * math.prod((*it.output_shape, *it.weight_shape[1:])) for it in problem.layers.values()
        )
        plain = replace(self, is_plain=True)
        return Launch(
            kernel,
            (tiles * parts, splits),
            arguments,
            operations,
            lambda: plain._launch(plain.kernel, tensors, y),
        )


def form_of(problem: SeparableProblem) -> Form:
    window = problem.depthwise.window
    return Form(
        problem.dtype,
        replace(window, pads=(), auto_pad="NOTSET"),
        problem.expansion.channels if problem.expansion else 0,
        problem.projection.filters if problem.projection else 0,
        problem.finds_means,
        isinstance(problem.last, IntegerConvProblem) and problem.last.integers.has_weight_zeros,
    )


def schedules(
    problem: SeparableProblem, target: Target, among: Iterable[SeparableSchedule] = ()
) -> Iterator[SeparableSchedule]:
    """Of a static problem. Raises `UnsupportedError` if there is none."""
    window, terms = problem.depthwise.window, VECTOR_BYTES // np.dtype(problem.dtype).itemsize
    if max(window.extents) > MAX_EXTENT or max(window.strides) > MAX_STRIDE:
        raise UnsupportedError(
            f"its window spans more than {MAX_EXTENT} pixels, or its stride is over {MAX_STRIDE}"
        )
    for channels, unit in ((problem.input_shape[1], min(terms, 8)), (problem.depthwise.channels, terms)):
        if channels % unit:
            raise UnsupportedError(f"its channels are no multiple of {unit}")
    if not (found := [each.layout for each in among] or layouts(form_of(problem), target)):
        raise UnsupportedError("no tile of it fits the chip's registers and LDS")
    for layout in found:
        slabs = ceil_div(problem.depthwise.channels, layout.tile.slab)
        whole = SeparableSchedule(problem, target, layout, slabs)
        if problem.projection:
            counts = [ceil_div(slabs, each) for each in splits_for(math.prod(whole.division), slabs, target)]
        else:
            counts = [each for each in _SLABS_PER_BLOCK if each < slabs]
        yield whole
        yield from (SeparableSchedule(problem, target, layout, each) for each in counts)


def _output_vector(problem: SeparableProblem) -> int:
    return widest_vector(problem.last.filters, epilogue.cell_of(problem.last))


def _endings(problem: SeparableProblem, target: Target) -> tuple[epilogue.Ending, str, str]:
    """The last layer's, the definitions of all, and their label."""
    layers, ending = problem.layers, epilogue.ending_of(problem.last, target)
    if isinstance(last := problem.last, IntegerConvProblem):
        tails = {name: it.integers for name, it in layers.items() if isinstance(it, IntegerConvProblem)}
        inner = {_FORMS[name]: tails.get(name, last.integers) for name in ("expansion", "depthwise")}
        own = integers.ending_of(last, target, inner)
        steps = (replace(each, has_bias=False).after(name) for name, each in tails.items())
        return own, own.definitions, f"{own.operands} {'+'.join(steps)}"
    variants = {name: epilogue.variant_of(layer.epilogue) for name, layer in layers.items()}
    forms = (
        epilogue.form(each, variants.get(name, Epilogue()), problem.dtype) for name, each in _FORMS.items()
    )
    chain = "+".join(step for name, variant in variants.items() for step in (name, *variant.steps))
    return (
        ending,
        "\n".join((define(Element=np.dtype(problem.dtype)), *forms)),
        chain + "+mean" * problem.finds_means,
    )
