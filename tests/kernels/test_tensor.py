"""Strided views, against NumPy's."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fusion.kernels.tensor import Tensor, channels_last, widest_vector

repeatable = settings(deadline=None, derandomize=True, database=None, max_examples=200)


@st.composite
def views(draw):
    """A tensor, and the same view of an array. Each element is its own position in memory."""
    shape = draw(st.lists(st.integers(1, 8), max_size=4))
    array = np.arange(np.prod(shape, dtype=int), dtype=np.int32).reshape(shape)
    tensor = Tensor.constant(array)
    for axis, length in enumerate(shape):
        if draw(st.booleans()):
            taken = slice(draw(st.integers(0, length - 1)), None, draw(st.integers(1, 3)))
            array = array[(slice(None),) * axis + (taken,)]
            tensor = tensor.narrow(axis, taken.start, array.shape[axis], taken.step)
    axes = draw(st.permutations(range(len(shape))))
    tensor, array = tensor.permute(axes), array.transpose(axes)
    if draw(st.booleans()):
        wider = (2, *(3 if length == 1 else length for length in array.shape))
        return tensor.broadcast_to(wider), np.broadcast_to(array, wider)
    return tensor, array


@st.composite
def shapes_of(draw, size):
    shape = []
    for _ in range(draw(st.integers(0, 3))):
        shape.append(draw(st.sampled_from([each for each in range(1, size + 1) if size % each == 0])))
        size //= shape[-1]
    return (*shape, size)


@repeatable
@given(views())
def test_a_view_shows_what_numpys_does(view):
    tensor, array = view
    np.testing.assert_array_equal(tensor.numpy(), array, strict=True)
    assert tensor.span == array.max() - array.min() + 1
    assert tensor.is_contiguous == array.flags.c_contiguous


@repeatable
@given(views(), st.data())
def test_a_reshape_is_a_view_exactly_where_numpys_is(view, data):
    tensor, array = view
    shape = data.draw(shapes_of(array.size))
    reshaped, expected = tensor.reshape(shape), array.reshape(shape)
    assert (reshaped is not None) == np.may_share_memory(expected, array)
    if reshaped is not None:
        np.testing.assert_array_equal(reshaped.numpy(), expected, strict=True)


@repeatable
@given(views(), st.sampled_from([2, 4]))
def test_it_moves_in_vectors_only_if_each_is_adjacent_and_aligned(view, vector):
    tensor, array = view
    for axis, length in enumerate(array.shape):
        is_so = length % vector == 0
        if is_so:
            vectors = np.moveaxis(array, axis, -1).reshape(-1, vector)
            is_so = (np.diff(vectors) == 1).all() and (vectors[:, 0] % vector == 0).all()
        assert tensor.moves_in_vectors(axis, vector) == is_so


def test_a_tensor_lies_in_the_order_asked_for():
    tensor = Tensor.empty((2, 3, 4, 5), np.float16, channels_last(4))
    assert (tensor.strides, tensor.order, tensor.storage.nbytes) == ((60, 1, 15, 3), (0, 2, 3, 1), 240)
    assert not tensor.is_contiguous and not tensor.is_constant
    assert [channels_last(rank) for rank in range(4)] == [(), (0,), (0, 1), (0, 2, 1)]


def test_an_empty_tensor_spans_nothing_and_takes_any_empty_shape():
    tensor = Tensor.empty((4, 6), np.float32).narrow(1, 2, 0)
    assert (tensor.span, tensor.is_contiguous, tensor.view((0, 7)).shape) == (0, True, (0, 7))


def test_a_constant_cannot_be_written_through():
    with pytest.raises(ValueError, match="read-only"):
        Tensor.constant(np.zeros(3)).numpy()[0] = 1


@pytest.mark.parametrize(
    ("length", "dtype", "vector"), [(64, "f2", 8), (64, "f4", 4), (6, "f2", 2), (7, "u1", 1)]
)
def test_the_widest_vector_divides_the_length(length, dtype, vector):
    assert widest_vector(length, dtype) == vector
