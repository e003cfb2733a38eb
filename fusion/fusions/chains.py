"""Reading elementwise nodes as the steps of a chain, and writing those as nodes again."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from fusion.algebra.chain import MAX_NUMBERS, MAX_TENSORS, Chain, Scale, Step
from fusion.algebra.elementwise import ELEMENTWISE, formula
from fusion.algebra.formula import Variable
from fusion.algebra.types import FLOATS, QUANTIZED
from fusion.errors import UnsupportedError
from fusion.graph.editing import constant, constant_tensor, is_op, loose_constant, scalar, settings_of
from fusion.graph.emitter import Emitter
from fusion.graph.quantizers import BYTES, Quantizer, dequantized_from, read_quantizer
from fusion.graph.reading import check_types, dtype_of, known_dims
from fusion.graph.sizes import dims_of

MAX_NODES = 32
TYPES = {name: row.types for name, row in ELEMENTWISE.items() if name != "GeluTanh"} | {
    "QuantizeLinear": (*FLOATS, "int32"),
    "DequantizeLinear": (*QUANTIZED, "int32"),
}
"""The operators that a chain may hold, each with the types of its first input."""
_HALF, _SINGLE = np.dtype(np.float16), np.dtype(np.float32)
ORDINARY_SCALES = 2.0**-60, 2.0**60
_MOST_RATIO = 256
"""Of an addend's scale to the sum's. Beyond it, taking the zero points off last would lose digits."""


class Input(NamedTuple):
    value: ir.Value
    trailing_axes: int = 0
    """Of length 1, added to line it up with the channels."""
    is_zero_point: bool = False

    @property
    def is_number(self) -> bool:
        """A constant that a float holds. It is an argument, so that kernels are few."""
        tensor, types = constant_tensor(self.value), QUANTIZED if self.is_zero_point else FLOATS
        return tensor is not None and tensor.size == 1 and tensor.dtype.numpy().name in types


Steps: TypeAlias = dict[ir.Value, Step]
"""By their results, in order. Their inputs are `Input`s."""


def is_link(node: ir.Node) -> bool:
    return node.domain == "" and node.op_type in TYPES


def read(node: ir.Node) -> Steps:
    check_types(node, TYPES[node.op_type])
    op_type, result, settings = node.op_type, node.outputs[0], settings_of(node)
    if op_type not in ELEMENTWISE:
        return {result: _quantizing(node)}
    inputs = [Input(value) if value else None for value in node.inputs]
    if op_type in ("Cast", "CastLike"):
        op_type, inputs, settings = "Cast", inputs[:1], {"to": int(result.dtype or 0)}
    formula(op_type, [Variable("") if each else None for each in inputs], settings)  # Refuses misfits.
    x, *others = (each.value for each in inputs if each)
    if op_type == "BatchNormalization":
        if settings.get("training_mode") or len(node.outputs) > 1:
            raise UnsupportedError("it is in training mode")
        if not settings.get("spatial", 1):
            raise UnsupportedError("its statistics are not per channel")
        axes = max(len(known_dims(x)) - 2, 0)
        if folded := _folded_statistics(others, settings.get("epsilon", 1e-5), axes):
            return _in_turn(x, zip(("Sub", "Mul", "Add"), folded, strict=True), result)
        inputs[1:] = [Input(each, axes) for each in others]
    power = scalar(others[0]) if op_type == "Pow" else None
    if power in (2, 3) and len(known_dims(others[0])) <= len(dims_of(x) or ()):
        return _in_turn(x, [("Mul", x)] * (int(power) - 1), result)
    kept = tuple(each for each in settings.items() if isinstance(each[1], int | float | str))
    return checked({result: Step(op_type, tuple(inputs), kept, dtype_of(result))})


def leaves(steps: Steps) -> list[Input]:
    """What the steps read."""
    inputs = (each for step in steps.values() for each in step.inputs if each and each.value not in steps)
    return list(dict.fromkeys(inputs))


def checked(steps: Steps) -> Steps:
    """If one kernel has room for them."""
    numbers = [each.is_number for each in leaves(steps)]
    if numbers.count(False) > MAX_TENSORS or numbers.count(True) > MAX_NUMBERS:
        raise UnsupportedError(f"it has more than {MAX_TENSORS} inputs")
    if any(it and it.trailing_axes and it.value in steps for step in steps.values() for it in step.inputs):
        raise UnsupportedError("it would compute statistics for each element")
    return steps


def as_chain(steps: Steps, first: Iterable[Input] = ()) -> tuple[Chain, dict[str, Input]]:
    """With its operands by their names. The tensors begin with `first`."""
    found = list(dict.fromkeys([*first, *leaves(steps)]))
    tensors = [each for each in found if not each.is_number]
    names = {each: f"x{index}" for index, each in enumerate(tensors)}
    names |= {each: f"p[{index}]" for index, each in enumerate(it for it in found if it.is_number)}
    results = {value: f"v{index}" for index, value in enumerate(steps)}

    def named(step: Step) -> Step:
        return step._replace(inputs=tuple(it and (results.get(it.value) or names[it]) for it in step.inputs))

    types = tuple((dtype_of(each.value), each.trailing_axes) for each in tensors)
    return Chain(types, tuple(map(named, steps.values()))), {name: each for each, name in names.items()}


def write(emitter: Emitter, chain: Chain, operands: Mapping[str, ir.Value]) -> ir.Value:
    """float16 is computed in float32."""

    def widened(value: ir.Value, dtype: np.dtype[Any] | None) -> ir.Value:
        return emitter.cast(value, _HALF, _SINGLE) if dtype == _HALF else value

    values = {name: widened(each, dtype_of(each) if each.dtype else None) for name, each in operands.items()}
    for index, step in enumerate(chain.steps):
        attributes = ir.convenience.convert_attributes(dict(step.settings))
        y = emitter.op(step.op_type, [*map(values.get, step.inputs)], attributes)
        values[f"v{index}"] = y = widened(y, step.dtype) if step.op_type == "Cast" else y
    return emitter.cast(y, _SINGLE, _HALF) if chain.result == _HALF else y


def _quantizing(node: ir.Node) -> Step:
    """A QuantizeLinear or a DequantizeLinear."""
    quantizer, dtype = read_quantizer(node), dtype_of(node.outputs[0])
    is_quantizing, axes = node.op_type == "QuantizeLinear", 0
    if dtype.name not in (QUANTIZED if is_quantizing else FLOATS):
        raise UnsupportedError(f"it has no kernel for {dtype.name}")
    if quantizer.block_size:
        raise UnsupportedError("its scales are for blocks")
    if node.attributes.get_int("precision", 0) not in (0, ir.DataType.FLOAT):
        raise UnsupportedError("it does not divide in float32")
    if quantizer.axis is not None:
        rank = len(known_dims(quantizer.x))
        axes = rank - 1 - quantizer.axis_in(rank)
    elif dims_of(quantizer.x) == () and any(map(dims_of, node.inputs[1:])):
        raise UnsupportedError("its scale has more axes than its input")
    scale = _kind_of_scale(quantizer) if is_quantizing else Scale.ANY
    zero = quantizer.zero and Input(quantizer.zero, axes, is_zero_point=True)
    wanted = ("axis", "output_dtype") if is_quantizing else ("axis",)
    settings = tuple(each for each in settings_of(node).items() if each[0] in wanted)
    return Step(
        node.op_type, (Input(quantizer.x), Input(quantizer.scale, axes), zero), settings, dtype, scale
    )


def _kind_of_scale(quantizer: Quantizer) -> Scale:
    scale, (low, high), source = scalar(quantizer.scale) or 0, ORDINARY_SCALES, quantizer.x.producer()
    if not low < scale < high:
        return Scale.ANY
    addends = [*map(dequantized_from, source.inputs)] if source and is_op(source, "Add") else [None]
    if all(
        it and it.x.dtype in BYTES and 0 < (scalar(it.scale) or 0) < _MOST_RATIO * scale for it in addends
    ):
        return Scale.OF_SUM
    return Scale.ONE if scale == 1 else Scale.ORDINARY


def _folded_statistics(statistics: Sequence[ir.Value], epsilon: float, axes: int) -> list[ir.Value]:
    """The mean, scale and shift of a BatchNormalization, if they are constant."""
    known = [array.astype(np.float64) for value in statistics if (array := constant(value)) is not None]
    if len(known) < len(statistics) or len({each.shape for each in known}) > 1:
        return []
    gamma, beta, mean, variance = (each.reshape(each.shape + (1,) * axes) for each in known)
    with np.errstate(all="ignore"):
        scale = gamma / np.sqrt(variance + epsilon)
        return [loose_constant(each.astype(_SINGLE)) for each in (mean, scale, beta)]


def _in_turn(x: ir.Value, steps: Iterable[tuple[str, ir.Value]], result: ir.Value) -> Steps:
    """Binary operators, each of the result so far and another value."""
    *first, last = steps
    found: Steps = {}
    for (op_type, other), y in zip([*first, last], [*(ir.Value() for _ in first), result], strict=True):
        found[y], x = Step(op_type, (Input(x), Input(other)), (), dtype_of(result)), y
    return found
