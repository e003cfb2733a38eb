"""The model's inputs: which of them a caller supplies, and at what size."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from numbers import Integral

import onnx_ir as ir

from fusion.errors import UsageError
from fusion.graph.declarations import fits, length_of, symbol_of
from fusion.graph.editing import graphs
from fusion.graph.sizes import dims_of

_FIRST_IR_WITH_OVERRIDES = 4


def separate_weights_from_inputs(model: ir.Model) -> None:
    """IR 3 lists every initializer as an input. From IR 4 on, that would let a caller override it."""
    if model.ir_version >= _FIRST_IR_WITH_OVERRIDES:
        return
    for graph in graphs(model.graph):
        take_defaults_as_constants(graph)
    model.ir_version = _FIRST_IR_WITH_OVERRIDES


def take_defaults_as_constants(graph: ir.Graph) -> None:
    supplied = [value for value in graph.inputs if not value.is_initializer()]
    graph.inputs.clear()
    graph.inputs.extend(supplied)


def fix_input_shapes(model: ir.Model, shapes: Mapping[str, Sequence[int]]) -> None:
    """Write sizes into the inputs. A name that is given one size takes it in every input."""
    inputs = {value.name: value for value in model.graph.inputs}
    given: defaultdict[str | None, set[int]] = defaultdict(set)
    for name, sizes in shapes.items():
        if name not in inputs:
            supplied = ", ".join(repr(each.name) for each in inputs.values() if not each.is_initializer())
            raise UsageError(f"the model has no input {name!r}; its inputs are {supplied}")
        _check_fit(inputs[name], sizes)
        for dim, size in zip(inputs[name].shape or (), sizes, strict=False):
            given[symbol_of(dim)].add(size)
    named = {symbol: min(sizes) for symbol, sizes in given.items() if symbol and len(sizes) == 1}
    for value in model.graph.inputs:
        if value.name is not None and value.name in shapes:
            value.shape = ir.Shape(shapes[value.name])
        elif named and value.shape is not None:
            value.shape = ir.Shape(named.get(symbol_of(dim) or "", dim) for dim in value.shape)


def fix_output_shapes(model: ir.Model) -> None:
    """Write into the outputs the sizes that follow from those of the inputs."""
    for value in model.graph.outputs:
        if (dims := dims_of(value)) is None:
            continue
        declared = (
            value.shape if value.shape is not None and len(value.shape) == len(dims) else [None] * len(dims)
        )
        value.shape = ir.Shape(
            new if isinstance(new, int) else old for new, old in zip(dims, declared, strict=True)
        )


def _check_fit(value: ir.Value, sizes: Sequence[int]) -> None:
    if not all(isinstance(size, Integral) and 0 < int(size) < 2**63 for size in sizes):
        raise UsageError(f"the sizes of input {value.name!r} must be positive integers, not {list(sizes)}")
    if value.shape is None:
        return
    # Some exporters write 0 for any size, though no runtime reads it so.
    if not fits(sizes, ir.Shape(length_of(dim) or None for dim in value.shape)):
        raise UsageError(f"input {value.name!r} has shape {value.shape}, which {list(sizes)} does not fit")
