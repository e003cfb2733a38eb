"""The chains after a layer of integers, as a session makes them of what ONNX Runtime's quantizer writes."""

import functools

import onnx

from fusion import pipeline
from fusion.capability import CapabilityTable
from fusion.files.interop import to_ir
from fusion.targets import find_target

_CONSTANTS = """float s = {0.1}, float t = {0.2}, float u = {0.3}, uint8 z = {3}, uint8 o = {5},
    int8[2, 1, 1, 1] W = {1, 2}, uint8[2, 1, 1, 1] U = {1, 2}, float[2] S = {0.1, 0.2}, int32[2] B = {1, 2},
    float[2, 1, 1] F = {1, 2}, uint8[2, 1, 1] Q = {1, 2}"""
_STATIC = "q = QLinearConv(x, s, z, W, S, , t, o, B)"


def integers_of(result, body):
    header = '<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]>'
    inputs = "uint8[1, 1, 4, 4] x, float[1, 1, 4, 4] f, uint8[1, 2, 4, 4] a, float[1, 2, 4, 4] b"
    model = onnx.parser.parse_model(f"{header} g ({inputs}) => ({result}) <{_CONSTANTS}> {{ {body} }}")
    table = CapabilityTable(find_target("gfx1102"), kernels="hip")
    job = pipeline.run(to_ir(model), table, pipeline.Options(for_session=True))
    [found] = (each.problem.integers for each in job.at_load if each.kind == "conv")
    return found


@functools.cache
def requantizing():
    return integers_of("uint8[1, 2, 4, 4] q", _STATIC)


@functools.cache
def residual():
    return integers_of(
        "uint8[1, 2, 4, 4] y", f"{_STATIC}  y = com.microsoft.QLinearAdd(q, t, o, a, s, z, u, z)"
    )


@functools.cache
def silu():
    """With weights that are unsigned, and have a zero point."""
    body = """q = QLinearConv(x, s, z, U, s, o, t, o, B)  g = com.microsoft.QLinearSigmoid(q, t, o, s, z)
        y = com.microsoft.QLinearMul(q, t, o, g, s, z, u, z)"""
    return integers_of("uint8[1, 2, 4, 4] y", body)


@functools.cache
def before_a_norm():
    """As in a transformer: two additions, and floats."""
    body = f"""{_STATIC}  r = com.microsoft.QLinearAdd(q, t, o, Q, s, z, u, z)
        p = com.microsoft.QLinearAdd(r, u, z, a, s, z, t, o)  y = DequantizeLinear(p, t, o)"""
    return integers_of("float[1, 2, 4, 4] y", body)


@functools.cache
def dynamic(adds=True):
    body = f"""q, k, zero = DynamicQuantizeLinear(f)  c = ConvInteger(q, U, zero, o)  d = Cast<to = 1>(c)
        m = Mul(k, s)  p = Mul(d, m)  e = Add(p, F)  r = {"Add(e, b)" if adds else "Identity(e)"}  y = Relu(r)
        unused, next, unread = DynamicQuantizeLinear(y)"""
    return integers_of("float[1, 2, 4, 4] y, float next", body)
