"""The operators that take a tensor of indices, in NumPy. An index out of range raises `IndexError`."""

from typing import Any

import numpy as np
import onnx_ir as ir

from fusion.graph.editing import Array

SCATTERS = ("ScatterElements", "ScatterND")
_REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "mean": np.add,
}


def reduction_of(scatter: ir.Node) -> str:
    return scatter.attributes.get_string("reduction", "none")


def gather_elements(node: ir.Node, x: Array, indices: Array) -> Any:
    return x[_elements(node, x, indices)]


def gather_nd(node: ir.Node, x: Array, indices: Array) -> Any:
    batch = node.attributes.get_int("batch_dims", 0)
    if not 0 <= batch < indices.ndim or x.shape[:batch] != indices.shape[:batch] or not indices.shape[-1]:
        raise ValueError("the indices do not fit")
    return x[(*np.indices(indices.shape[:-1], sparse=True)[:batch], *np.moveaxis(indices, -1, 0))]


def scatter(node: ir.Node, x: Array, indices: Array, updates: Array) -> Array:
    positions = np.arange(x.size).reshape(x.shape)
    if node.op_type == "ScatterND":
        # The new axis gives the result its shape even if the tuples are empty.
        places = positions[None][(np.zeros(indices.shape[:-1], int), *np.moveaxis(indices, -1, 0))]
    else:
        places = gather_elements(node, positions, indices)
    if places.shape != updates.shape:
        raise ValueError("the updates do not fit")
    return _updated(x.reshape(-1), places.reshape(-1), updates.reshape(-1), reduction_of(node)).reshape(
        x.shape
    )


def one_hot(node: ir.Node, indices: Array, depth: Array, values: Array) -> Any:
    length, (off, on) = int(depth.item()), values
    if length < 1:
        raise ValueError("the depth is not positive")
    wanted, positions = indices.astype(np.int64)[..., None], np.arange(length)
    is_hot = (wanted == positions) | (wanted == positions - length)
    return np.moveaxis(np.where(is_hot, on, off), -1, node.attributes.get_int("axis", -1))


def _elements(node: ir.Node, x: Array, indices: Array) -> tuple[Array, ...]:
    if indices.ndim != x.ndim:
        raise ValueError("the indices do not fit")
    coordinates: list[Array] = list(np.indices(indices.shape, sparse=True))
    coordinates[node.attributes.get_int("axis", 0)] = indices
    return tuple(coordinates)


def _updated(x: Array, places: Array, updates: Array, reduction: str) -> Array:
    """Of vectors. The updates of one place apply in their order."""
    if reduction == "none":
        y = x.astype(np.result_type(x, updates))
        written, last = np.unique(places[::-1], return_index=True)
        y[written] = updates[::-1][last]
        return y
    is_whole_mean = reduction == "mean" and x.dtype.kind != "f"
    y = x.astype(object if is_whole_mean else np.float32 if x.dtype == np.float16 else x.dtype)
    _REDUCTIONS[reduction].at(y, places, updates.astype(y.dtype))
    if reduction == "mean":
        counts = (np.bincount(places, minlength=x.size) + 1).astype(y.dtype)
        y = y // counts if is_whole_mean else y / counts
    return y.astype(x.dtype)
