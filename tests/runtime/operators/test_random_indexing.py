"""Seeded nodes that index, scan or sample, against ONNX Runtime. Each input lies in a layout of its own."""

import random

import numpy as np
import pytest

from tests.runtime.operators.support import assert_close, build, open_session
from tests.support import KERNEL_TOLERANCE, run_on_onnxruntime

pytestmark = pytest.mark.ci


class Case:
    """A node's inputs: constants, or views of inputs that are transposed, sliced or broadcast."""

    def __init__(self, seed, dtype):
        self.rng, self.dtype, self._values = random.Random(seed), dtype, np.random.default_rng(seed)
        self.nodes, self.feed, self.constants = [], {}, {}

    def shape(self, rank, *, may_be_empty=True):
        lengths = [1, 2, 3, 5, 8, 8, 16] * 5 + [0] * may_be_empty
        return [self.rng.choice(lengths if rank < 5 else [1, 2, 3, 8]) for _ in range(rank)]

    def data(self, name, shape):
        """Multiples of 1/8, which float16 holds."""
        scale = 1 / 8 if self.dtype.startswith("float") else 1
        dtype = self.dtype.replace("float16", "float32")
        self.add(name, (self._values.integers(-12, 13, shape) * scale).astype(dtype))

    def indices(self, name, shape, lengths):
        """Of either sign, with many repeats."""
        self.add(name, np.asarray(self._values.integers(-np.array(lengths), lengths, shape)))

    def add(self, name, array):
        rng, axes = self.rng, list(range(array.ndim))
        if rng.random() < 0.2 or not axes:
            self.constants[name] = array
            return
        # The last axis may hold tuples of indices, which have ranges of their own.
        repeats = [axis < axes[-1] and rng.random() < 0.2 for axis in axes]
        kept = array[tuple(slice(1 if each else None) for each in repeats)]
        starts = [rng.choice([0, 0, 0, 1, 8]) for _ in axes]
        order = rng.choice([axes, [*axes[:1], *axes[2:], *axes[1:2]], rng.sample(axes, len(axes))])
        self.feed[f"{name}_given"] = np.pad(kept, [(each, 0) for each in starts]).transpose(order).copy()
        self.constants |= {
            f"{name}_starts": starts,
            f"{name}_ends": [99] * len(axes),
            f"{name}_shape": array.shape,
        }
        self.nodes += [
            f"{name}_turned = Transpose<perm = {np.argsort(order).tolist()}>({name}_given)",
            f"{name}_cut = Slice({name}_turned, {name}_starts, {name}_ends)",
            f"{name} = Expand({name}_cut, {name}_shape)",
        ]

    def check(self, node):
        def halved(arrays):
            is_half = self.dtype == "float16"
            return {
                name: each.astype("f2") if is_half and np.asarray(each).dtype == "f4" else each
                for name, each in arrays.items()
            }

        body = " ".join([*self.nodes, node])
        print(body, {name: np.shape(each) for name, each in self.feed.items()})  # shown on a failure
        expected = run_on_onnxruntime(build(body, self.feed, self.constants), self.feed)
        model, tolerance = (
            build(body, halved(self.feed), halved(self.constants)),
            KERNEL_TOLERANCE.get(self.dtype, 1e-12),
        )
        for value in model.graph.input if self.rng.random() < 0.5 else ():
            for dim in value.type.tensor_type.shape.dim:
                dim.Clear()
        with open_session(model) as session:
            assert_close(session.run(None, halved(self.feed)), expected, tolerance)


def gather_elements(case):
    shape = case.shape(case.rng.randint(1, 4), may_be_empty=False)
    axis, reach = elements_of(case, shape)
    case.data("x", shape)
    case.indices("i", reach, shape[axis])
    return f"y = GatherElements<axis = {axis}>(x, i)"


def elements_of(case, shape):
    """An axis, and a shape for indices along it."""
    axis = case.rng.randrange(-len(shape), len(shape))
    reach = [length if case.rng.random() < 0.8 else case.rng.randint(0, length) for length in shape]
    reach[axis] = case.rng.choice([1, 3, 8, 20, 70])
    return axis, reach


def gather_nd(case):
    batch, indexed = (case.shape(case.rng.randint(least, 2), may_be_empty=False) for least in (0, 1))
    case.data("x", batch + indexed + case.shape(case.rng.randint(0, 1)))
    case.indices("i", [*batch, *case.shape(case.rng.randint(0, 2)), len(indexed)], indexed)
    return f"y = GatherND<batch_dims = {len(batch)}>(x, i)"


def reduction(case):
    # float16 would overflow a product.
    return case.rng.choice(["none", "add", "max", "min", "add" if case.dtype == "float16" else "mul"])


def scatter_elements(case):
    shape = case.shape(case.rng.randint(1, 4), may_be_empty=False)
    axis, reach = elements_of(case, shape)
    case.data("x", shape)
    case.indices("i", reach, shape[axis])
    case.data("u", reach)
    return f'y = ScatterElements<axis = {axis}, reduction = "{reduction(case)}">(x, i, u)'


def scatter_nd(case):
    indexed = case.shape(case.rng.randint(1, 3), may_be_empty=False)
    points, inner = (case.shape(case.rng.randint(0, 2)) for _ in range(2))
    case.data("x", indexed + inner)
    case.indices("i", [*points, len(indexed)], indexed)
    case.data("u", points + inner)
    return f'y = ScatterND<reduction = "{reduction(case)}">(x, i, u)'


def cumulative_sum(case):
    rank = case.rng.randint(1, 4)
    case.data("x", case.shape(rank))
    case.constants["axis"] = case.rng.randrange(-rank, rank)
    return f"y = CumSum<exclusive = {case.rng.randint(0, 1)}, reverse = {case.rng.randint(0, 1)}>(x, axis)"


def triangle(case):
    case.data("x", case.shape(case.rng.randint(2, 4)))
    case.constants["k"] = case.rng.randint(-9, 9)
    return f"y = Trilu<upper = {case.rng.randint(0, 1)}>({case.rng.choice(['x', 'x, k'])})"


def one_hot(case):
    rank, depth = case.rng.randint(1, 3), case.rng.choice([1, 3, 8])
    case.indices("i", case.shape(rank, may_be_empty=False), depth + 2)
    case.data("values", [2])
    case.constants["depth"] = depth
    return f"y = OneHot<axis = {case.rng.randint(-rank - 1, rank)}>(i, depth, values)"


def arg_extreme(case):
    rank = case.rng.randint(1, 4)
    case.data("x", case.shape(rank, may_be_empty=False))
    how = f"axis = {case.rng.randrange(-rank, rank)}, select_last_index = {case.rng.randint(0, 1)}"
    return f"y = {case.rng.choice(['ArgMax', 'ArgMin'])}<{how}>(x)"


def grid_sample(case):
    mode, padding = (
        case.rng.choice(["nearest", "linear", "cubic"]),
        case.rng.choice(["zeros", "border", "reflection"]),
    )
    sides = 2 if mode == "cubic" or case.rng.random() < 0.7 else 3
    batch, *rest = case.shape(2 + sides, may_be_empty=False)
    case.data("x", [batch, *rest])
    case.data("near", [batch, *case.shape(sides), sides])
    case.constants["reach"] = np.float32(case.rng.choice([1, 1, 4]))
    how = f'mode = "{mode}", padding_mode = "{padding}", align_corners = {case.rng.randint(0, 1)}'
    return f"grid = Mul(near, reach) y = GridSample<{how}>(x, grid)"


def einsum(case):
    rng = case.rng
    lengths = dict(zip("abcdE", case.shape(5), strict=True))
    batch = case.shape(rng.choice([0, 0, 1, 2]), may_be_empty=False)
    terms = []
    for name in "pqr"[: rng.choice([1, 2, 2, 2, 3 if case.dtype in KERNEL_TOLERANCE else 2])]:
        letters = rng.sample([*lengths], rng.randint(1, 3))
        letters += letters[:1] * (rng.random() < 0.1)
        case.data(name, [rng.choice([1, each, each]) for each in batch] + [lengths[each] for each in letters])
        terms.append("..." * bool(batch) + "".join(letters))
    present = sorted({each for each in "".join(terms) if each != "."})
    result = "..." * bool(batch) + "".join(rng.sample(present, rng.randint(0, len(present))))
    equation = ",".join(terms) + (f"->{result}" if "E" in present or rng.random() < 0.8 else "")
    return f'y = Einsum<equation = "{equation}">({", ".join("pqr"[: len(terms)])})'


TYPES = {
    gather_elements: ["float32"],
    gather_nd: ["float16", "int64"],
    scatter_elements: ["float32", "int64"],
    scatter_nd: ["float32", "float16"],
    cumulative_sum: ["float16", "int64"],
    triangle: ["float32"],
    one_hot: ["float32"],
    arg_extreme: ["int32", "int64"],
    grid_sample: ["float32"],
    einsum: ["float32", "int64"],
}


@pytest.mark.parametrize(
    ("make", "dtype"), [(make, dtype) for make, types in TYPES.items() for dtype in types]
)
def test_random_nodes(make, dtype):
    for seed in range(40):
        case = Case(seed, dtype)
        case.check(make(case))
