"""Seeded graphs that mix what has a kernel with what has none, and with what runs nowhere."""

import random

import numpy as np

from tests.runtime.models import noise, parse

SHAPE = (1, 8, 4, 4)
_TYPE = "float[1, 8, 4, 4]"
# Each makes a tensor like its operands `a` and `b`. `@` starts a name of its own.
_ON_THE_DEVICE = (
    "@y = Relu({a})",
    "@y = Add({a}, {b})",
    "@y = MatMul({a}, M)",
    "@c = Conv({a}, W)  @y = Relu(@c)",
    "@c = Conv({a}, W)  @y = BatchNormalization(@c, G, G, G, G)",
    "@s = Shape({b})  @y = Reshape({a}, @s)",
    "@y = Transpose<perm = [0, 1, 3, 2]>({a})",
    "@y = com.microsoft.QuickGelu({a})",
    "@y = local.Plain({a})",
    "@h = Hardmax(W)  @y = Conv({a}, @h)",
    "@t = Transpose<perm = [0, 1, 3, 2]>(LARGE)  @m = ReduceMax<axes = [3]>(@t)  @y = Add({a}, @m)",
)
_ON_THE_CPU = (
    "@y = Hardmax({a})",
    "@t = Tanh({a})  @d = Add(@t, DIAGONAL)  @y = com.microsoft.Inverse(@d)",
    "@y = RandomUniformLike({a})",
    "@y = local.Hard({a})",
    "@d = Cast<to = 11>({a})  @e = Abs(@d)  @y = Cast<to = 1>(@e)",
    "@d = Cast<to = 16>({a})  @y = Cast<to = 1>(@d)",
    "@n = NonZero({a})  @f = Cast<to = 1>(@n)  @m = ReduceSum(@f)  @r = Tanh(@m)"
    "  @k = ReduceMax<keepdims = 0>(@r)  @y = Add({b}, @k)",
    "@s = Shape({a})  @f = Flatten({a})  @n = ai.onnx.ml.Normalizer(@f)  @y = Reshape(@n, @s)",
    "@q = SequenceConstruct({a}, {b})  @y = SequenceAt(@q, ZERO)",
    "@y = If(which) <then_branch = t () => (float[] @p) {{ @p = Neg({a}) }},"
    " else_branch = e () => (float[] @q) {{ @q = Hardmax({b}) }}>",
    "@y = If(TRUE) <then_branch = t () => (float[] @p) {{ @p = Hardmax({a}) }},"
    " else_branch = e () => (float[] @q) {{ @q = Neg({b}) }}>",
    "@y = Loop(TWO, TRUE, {a}) <body = b (int64 @i, bool @go, float[?, ?, ?, ?] @s)"
    " => (bool @on, float[?, ?, ?, ?] @n) {{ @on = Identity(@go)  @n = Add(@s, {b}) }}>",
    "@u = Unsqueeze({a}, ZERO1)  @c = Conv(@u, CUBE)  @n = Mul(@c, HALF)  @y = Squeeze(@n, ZERO1)",
)
_NOWHERE = (
    "@d = Cast<to = 16>({a})  @w = Cast<to = 16>(W)  @c = Conv(@d, @w)  @y = Cast<to = 1>(@c)",
    "@y = acme.Mystery({a})",
    "@y = com.microsoft.Mystery({a})",
    "@c = Add({a}, G)  @y = Relu(@c)",
)
_IMPORTS = '"": 17, "com.microsoft": 1, "ai.onnx.ml": 3, "local": 1, "acme": 1'
_FUNCTIONS = """
<domain: "local", opset_import: ["": 17]> Plain (x) => (y) { n = Neg(x)  y = Relu(n) }
<domain: "local", opset_import: ["": 17, "local": 1]> Hard (x) => (y) { h = Hardmax(x)  y = local.Plain(h) }
"""


def mixed_graph(seed):
    """Its inputs are `x` and `which`. `K` and `C` are constants, and `D` an input that has a default."""
    chance = random.Random(seed)
    values, lines = ["x", "x", "K", "D", "C"], []
    odds = chance.choice([(1, 0, 0), (6, 3, 0), (6, 3, 0), (6, 3, 1)])
    for index in range(chance.randint(2, 8)):
        [kind] = chance.choices((_ON_THE_DEVICE, _ON_THE_CPU, _NOWHERE), odds)
        a, b = (
            chance.choice(values[-2:] if chance.random() < 0.6 and index else values),
            chance.choice(values),
        )
        lines.append(chance.choice(kind).format(a=a, b=b).replace("@", f"v{index}_"))
        values.append(f"v{index}_y")
    outputs = ", ".join(f"{_TYPE} {name}" for name in dict.fromkeys([values[-1], chance.choice(values[5:])]))
    numbers = ", ".join(map(str, noise(*SHAPE, seed=3).flat))
    shapes = {
        "K": SHAPE,
        "D": SHAPE,
        "W": (8, 8, 1, 1),
        "M": (4, 4),
        "CUBE": (1,) * 5,
        "LARGE": (1, 8, 4096, 4),
    }
    model = parse(
        f"""g ({_TYPE} x, bool which, {_TYPE} D) => ({outputs})
        <int64 ZERO = {{0}}, int64[1] ZERO1 = {{0}}, int64 TWO = {{2}}, bool TRUE = {{1}}> {{
            C = Constant<value = {_TYPE} {{{numbers}}}>()  {"  ".join(lines)}
        }} {_FUNCTIONS}""",
        _IMPORTS,
        G=abs(noise(8)) + 1,
        HALF=np.float32(0.5),
        DIAGONAL=8 * np.eye(4, dtype=np.float32),
        **{name: noise(*shape, seed=at) for at, (name, shape) in enumerate(shapes.items(), 5)},
    )
    for index, node in enumerate(model.graph.node):
        node.name = f"node{index}" if chance.random() < 0.5 else ""
    return model
