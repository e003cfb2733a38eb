"""Every spelling of an activation is recognised, and no near miss."""

import math

import numpy as np
import pytest

from fusion.algebra.elementwise import evaluate
from fusion.algebra.epilogue import ACTIVATIONS
from fusion.algebra.formula import Variable
from tests.passes.support import Cases, Net, assert_equivalent, optimize
from tests.support import relative_error, run_on_onnxruntime

ROOT_2 = math.sqrt(2)


def hard_swish(n, y, offset=3.0, high=6.0, divisor=6.0):
    return n.Div(n.Mul(y, n.clip(n.Add(y, offset), 0.0, high)), divisor)


def erf_plus_one(n, y, divisor=ROOT_2):
    return n.Add(n.Erf(n.Div(y, divisor)), 1.0)


def gelu_tanh(n, y, cube, factor=0.044715):
    inner = n.Mul(0.7978845608, n.Add(y, n.Mul(factor, cube)))
    return n.Mul(n.Mul(0.5, y), n.Add(1.0, n.Tanh(inner)))


def keras_prelu(n, y):
    return n.Add(n.Relu(y), n.Mul(n.Mul(n.random(4, 1, 1), n.Sub(y, n.Abs(y))), 0.5))


SPELLINGS = [
    ("Relu", 7, lambda n, y: n.Relu(y)),
    ("Relu", 8, lambda n, y: n.Max(0.0, y)),
    ("Relu", 11, lambda n, y: n.Clip(y, 0.0)),
    ("Sigmoid", 7, lambda n, y: n.Sigmoid(y)),
    ("Tanh", 7, lambda n, y: n.Tanh(y)),
    ("LeakyRelu(0.01)", 7, lambda n, y: n.LeakyRelu(y)),
    ("LeakyRelu(0.25)", 8, lambda n, y: n.Max(n.Mul(y, 0.25), y)),
    ("LeakyRelu(0.25)", 9, lambda n, y: n.Where(n.Greater(y, 0.0), y, n.Mul(0.25, y))),
    ("LeakyRelu(0.25)", 7, lambda n, y: n.PRelu(y, np.array([0.25], n.dtype))),
    ("Clip(-1, 2)", 7, lambda n, y: n.clip(y, -1.0, 2.0)),
    ("Clip(-inf, 1)", 11, lambda n, y: n.Clip(y, "", 1.0)),
    ("Clip(-1, inf)", 11, lambda n, y: n.Clip(y, -1.0)),
    ("Clip(0, 1.5)", 8, lambda n, y: n.Min(n.Relu(y), 1.5)),
    ("Clip(-1, 2)", 8, lambda n, y: n.Max(n.Min(y, 2.0), -1.0)),
    ("HardSigmoid(0.2, 0.5)", 7, lambda n, y: n.HardSigmoid(y)),
    ("HardSigmoid(0.5, 0.25)", 7, lambda n, y: n.HardSigmoid(y, alpha=0.5, beta=0.25)),
    ("Elu(1)", 7, lambda n, y: n.Elu(y)),
    ("Elu(0.5)", 7, lambda n, y: n.Elu(y, alpha=0.5)),
    ("PRelu", 7, lambda n, y: n.PRelu(y, n.random(4, 1, 1))),
    ("PRelu", 7, keras_prelu),
    ("SiLU", 7, lambda n, y: n.Mul(n.Sigmoid(y), y)),
    ("SiLU", 7, lambda n, y: n.Mul(y, n.Sigmoid(n.Mul(y, 1.0)))),
    ("SiLU", 7, lambda n, y: n.Div(y, n.Add(1.0, n.Exp(n.Neg(y))))),
    ("SiLU", 13, lambda n, y: n.QuickGelu(y, alpha=1.0, domain="com.microsoft")),
    ("SiLU", 24, lambda n, y: n.Swish(y)),
    ("QuickGelu(1.75)", 7, lambda n, y: n.Mul(y, n.Sigmoid(n.Mul(1.75, y)))),
    ("QuickGelu(1.75)", 13, lambda n, y: n.QuickGelu(y, alpha=1.75, domain="com.microsoft")),
    ("QuickGelu(0.5)", 24, lambda n, y: n.Swish(y, alpha=0.5)),
    ("HardSwish", 14, lambda n, y: n.HardSwish(y)),
    ("HardSwish", 7, hard_swish),
    ("HardSwish", 7, lambda n, y: n.Mul(y, n.HardSigmoid(y, alpha=0.166667))),
    ("HardSwish", 7, lambda n, y: n.Mul(n.Mul(n.clip(n.Add(3.0, y), 0.0, 6.0), 1 / 6), y)),
    ("Gelu", 20, lambda n, y: n.Gelu(y)),
    ("Gelu", 13, lambda n, y: n.Gelu(y, domain="com.microsoft")),
    ("Gelu", 9, lambda n, y: n.Mul(n.Mul(y, erf_plus_one(n, y)), 0.5)),
    ("Gelu", 9, lambda n, y: n.Mul(n.Mul(y, 0.5), erf_plus_one(n, y))),
    ("Gelu", 9, lambda n, y: n.Mul(y, n.Add(0.5, n.Mul(0.5, n.Erf(n.Mul(y, 1 / ROOT_2)))))),
    ("GeluTanh", 20, lambda n, y: n.Gelu(y, approximate="tanh")),
    ("GeluTanh", 7, lambda n, y: gelu_tanh(n, y, n.Pow(y, 3.0))),
    ("GeluTanh", 7, lambda n, y: gelu_tanh(n, y, n.Mul(y, n.Mul(y, y)))),
    ("Mish", 18, lambda n, y: n.Mish(y)),
    ("Mish", 7, lambda n, y: n.Mul(y, n.Tanh(n.Softplus(y)))),
]

NEAR_MISSES = {
    "hard-swish over 5": lambda n, y: hard_swish(n, y, divisor=5.0),
    "hard-swish over 6.001": lambda n, y: hard_swish(n, y, divisor=6.001),
    "hard-swish plus 2": lambda n, y: hard_swish(n, y, offset=2.0),
    "hard-swish clipped at 5": lambda n, y: hard_swish(n, y, high=5.0),
    "hard-swish with HardSigmoid's defaults": lambda n, y: n.Mul(y, n.HardSigmoid(y)),
    "hard-swish upside down": lambda n, y: n.Div(6.0, n.Add(n.Mul(y, n.clip(n.Add(y, 3.0), 0.0, 6.0)), 9.0)),
    "SiLU with an offset": lambda n, y: n.Mul(y, n.Sigmoid(n.Add(y, 1.702))),
    "a gate from elsewhere": lambda n, y: n.Mul(y, n.Sigmoid(n.x)),
    "a gate that is also an output": lambda n, y: [gate := n.Sigmoid(y), n.Mul(y, gate)],
    "a gate with a second reader": lambda n, y: n.Add(n.Mul(y, gate := n.Sigmoid(y)), gate),
    "GELU over 1.4": lambda n, y: n.Mul(n.Mul(y, erf_plus_one(n, y, 1.4)), 0.5),
    "GELU with a square": lambda n, y: gelu_tanh(n, y, n.Pow(y, 2.0)),
    "GELU with 0.045": lambda n, y: gelu_tanh(n, y, n.Pow(y, 3.0), 0.045),
    "the larger of x and 2x": lambda n, y: n.Max(y, n.Mul(y, 2.0)),
    "Min then Max with crossed bounds": lambda n, y: n.Max(n.Min(y, -1.0), n.Mul(y, 3.0)),
    "a slope along the width": lambda n, y: n.PRelu(y, n.random(6)),
    "a slope that may be overridden": lambda n, y: n.PRelu(y, n.overridable(n.random(4, 1, 1))),
    "a computed bound": lambda n, y: n.Clip(y, 0.0, n.fed(np.array(1, "float32"))),
    "Selu": lambda n, y: n.Selu(y),
}

cases = Cases()
for index, (name, oldest, spell) in enumerate(SPELLINGS):
    for opset, dtype in ((oldest, "float32"), (max(oldest, 22), "float16")):
        cases.add(
            f"{name} {index} opset {opset} {dtype}",
            lambda n, spell=spell: spell(n, n.conv()),
            f"Conv+bias+{name}",
            opset=opset,
            dtype=dtype,
        )
cases.add(
    "bounds in Constant nodes",
    lambda n: n.Clip(n.conv(), n.Constant(value_float=0.0), n.Constant(value_float=6.0)),
    "Conv+bias+Clip(0, 6)",
)
cases.add(
    "one bound as an attribute", lambda n: n.Clip(n.conv(), max=1.0), "Conv+bias+Clip(-inf, 1)", opset=9
)
cases.add(
    "two parameters of one activation",
    lambda n: n.Elu(n.conv(n.Elu(n.conv(), alpha=0.5)), alpha=2.0),
    "Conv+bias+Elu(0.5) Conv+bias+Elu(2)",
)
cases.add("two activations in a row", lambda n: n.Tanh(n.Relu(n.conv())), "Conv+bias+Relu Tanh")


@cases.each
def test_structure(case):
    assert optimize(case.model()[0]).nodes == case.nodes


@cases.each
def test_numbers(case):
    assert_equivalent(*case.model())


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_not_taken_for_an_activation(name):
    net = Net()
    model = net.model(NEAR_MISSES[name](net, net.conv()))
    assert not optimize(model).decisions[0].fused
    assert_equivalent(model, net.feeds)


def test_a_formula_that_reuses_its_results_is_not_written_out():
    """It would mention x ten billion times."""
    net = Net()
    y = net.conv()
    for _ in range(10):
        y = net.Max(*[y] * 10)
    assert not optimize(net.model(y)).decisions[0].fused


def test_every_activation_has_a_spelling_here():
    assert {name.partition("(")[0] for name, _, _ in SPELLINGS} == set(ACTIVATIONS)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_spellings_in_an_entry_compute_its_formula(name):
    """A wrong one would make the matcher change results."""
    activation = ACTIVATIONS[name]
    parameters = (0.25, 0.75)[: len(activation.parameters)] if name != "Clip" else (0.0, 0.75)
    arguments = (Variable("x"), *[0.25] * activation.has_slope, *parameters)
    for spell in activation.spellings:
        net = Net(opset=24)
        model = net.model(_as_nodes(net, spell(*arguments)))
        expected = evaluate(activation.formula(*arguments), {"x": net.feeds[net.x] * 3.0})
        assert relative_error(run_on_onnxruntime(model, {net.x: net.feeds[net.x] * 3})[0], expected) < 1e-6


def _as_nodes(net, term):
    if isinstance(term, Variable | float):
        return term if isinstance(term, float) else net.x
    if term.op == "Swish":
        return net.Swish(net.x, alpha=term.arguments[1])
    if term.op == "GeluTanh":
        return net.Gelu(net.x, approximate="tanh")
    return getattr(net, term.op)(*(_as_nodes(net, each) for each in term.arguments))


def test_gelu_stays_apart_at_an_opset_without_erf():
    net = Net(opset=8)
    model = net.model(net.Gelu(net.conv(), domain="com.microsoft"))
    assert optimize(model).nodes == "Conv Gelu"


@pytest.mark.parametrize(("factor", "version"), [(1.0, 1), (1.702, 2)])
def test_only_an_activation_that_version_1_lacks_raises_the_version(factor, version):
    net = Net()
    y = net.conv()
    assert (
        optimize(net.model(net.Mul(y, net.Sigmoid(net.Mul(y, factor))))).model.opset_imports["fusion"]
        == version
    )
