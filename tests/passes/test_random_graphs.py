"""Random graphs, with forks, shared weights, broadcasts, extra outputs and subgraphs."""

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.passes.support import Net, assert_equivalent

SIDE = 4
"""Batch, channels, height and width are all equal, so that a mistaken axis gives a wrong number."""
FULL = (SIDE,) * 4
CONSTANT_SHAPES = [(), (1,), (SIDE,), (SIDE, 1), (SIDE, 1, 1), (1, SIDE, 1, 1), (SIDE, 1, 1, 1), FULL]

ACTIVATIONS = [
    lambda n, y: n.Relu(y),
    lambda n, y: n.Tanh(y),
    lambda n, y: n.LeakyRelu(y, alpha=0.3),
    lambda n, y: n.clip(y, -1.0, 2.0),
    lambda n, y: n.PRelu(y, n.random(SIDE, 1, 1)),
    lambda n, y: n.Mul(y, n.Sigmoid(y)),
    lambda n, y: n.Div(n.Mul(y, n.clip(n.Add(y, 3.0), 0.0, 6.0)), 6.0),
    lambda n, y: n.Mul(n.Mul(y, 0.5), n.Add(n.Erf(n.Div(y, 2**0.5)), 1.0)),
]


class Grower:
    """Adds random nodes to a net. Every value in `values` has the shape `FULL` when the net is run."""

    def __init__(self, draw, net):
        self.draw, self.net = draw, net
        self.values = [net.x]
        self.weights = [net.constant(net.random(SIDE, SIDE, 3, 3) / 6)]
        self.depth = 0

    def pick(self, options):
        return self.draw(st.sampled_from(options))

    def grow(self, steps):
        moves = [self.conv] * 3 + [self.activation, self.combine, self.constant] * 2
        moves += [self.norm, self.no_op, self.pooled, self.narrow_input]
        if self.depth < 2:
            moves += [self.branch, self.loop]
        for _ in range(steps):
            # Mostly the newest value, which makes chains; now and then an older one, which makes forks.
            x = self.pick([self.values[-1]] * 3 * len(self.values) + self.values)
            self.values.append(self.pick(moves)(x))
        return self.values[-1]

    def conv(self, x):
        n = self.net
        kind = self.pick(["own", "own", "shared", "overridable", "depthwise", "padded", "same"])
        bias = self.draw(st.booleans())
        if kind == "shared":
            return n.conv(x, bias=bias, weights=self.weights[0])
        if kind == "overridable":
            return n.conv(x, bias=bias, weights=n.overridable(n.random(SIDE, SIDE, 3, 3) / 12))
        if kind == "padded":
            pads = [0, 0, 2, 1, 0, 0, 0, 1]
            return n.conv(n.Pad(x, pads=pads) if n.opset < 11 else n.Pad(x, pads), bias=bias, pads=[0] * 4)
        if kind == "same":
            return n.conv(x, bias=bias, kernel=2, auto_pad="SAME_UPPER")
        return n.conv(x, bias=bias, group=SIDE if kind == "depthwise" else 1)

    def activation(self, x):
        return self.pick(ACTIVATIONS)(self.net, x)

    def combine(self, x):
        return self.binary(["Add", "Add", "Sum", "Max"], x, self.pick(self.values))

    def constant(self, x):
        operand = self.net.positive(*self.pick(CONSTANT_SHAPES))
        if self.draw(st.booleans()):
            return self.net.Div(x, operand)
        return self.binary(["Add", "Sub", "Mul"], x, operand)

    def pooled(self, x):
        return self.binary(["Add"], x, self.net.GlobalMaxPool(self.pick(self.values)))

    def narrow_input(self, x):
        """Declared as any shape, and given one that broadcasts."""
        return self.binary(["Add"], x, self.net.input((1, SIDE, 1, SIDE), ("?", SIDE, "?", "?")))

    def binary(self, op_types, *operands):
        return getattr(self.net, self.pick(op_types))(*self.draw(st.permutations(operands)))

    def norm(self, x):
        return self.net.norm(x)

    def no_op(self, x):
        n = self.net
        return self.pick([n.Identity, n.Dropout, lambda x: n.Reshape(x, n.Shape(self.pick(self.values)))])(x)

    def nested(self, x):
        outer = self.values
        self.values, self.depth = [*outer, x], self.depth + 1
        result = self.grow(self.draw(st.integers(1, 4)))
        self.values, self.depth = outer, self.depth - 1
        return result

    def branch(self, x):
        condition, fixed = self.draw(st.booleans()), self.pick([False, False, True])
        return self.net.branch(lambda: self.nested(x), lambda: self.nested(x), condition, fixed)

    def loop(self, x):
        return self.net.loop(x, self.nested, self.pick([FULL, [None] * 4]), turns=2)


@st.composite
def models(draw):
    declared = draw(st.sampled_from([FULL, ("n", SIDE, "h", "w"), (-1, SIDE, "?", "?")]))
    grower = Grower(draw, Net(FULL, opset=draw(st.sampled_from([9, 11, 13, 18, 22])), declared=declared))
    grower.values.append(grower.conv(grower.net.x))
    last = grower.grow(draw(st.integers(3, 16)))
    extra = draw(st.lists(st.sampled_from(grower.values[1:-1]), max_size=2, unique=True))
    return grower.net.model([last, *extra]), grower.net.feeds


@settings(max_examples=150, derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
@given(models())
def test_results_are_equal_before_and_after(model_and_inputs):
    assert_equivalent(*model_and_inputs)
