"""A model's inputs and outputs as its file declares them, and the check of what a caller feeds."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from fusion.errors import UsageError
from fusion.graph.declarations import fits, length_of, symbol_of
from fusion.runtime.execute.dlpack import Borrowed


@dataclass(frozen=True)
class NodeArg:
    """An input or output, described as ONNX Runtime does."""

    name: str
    type: str
    """Such as `tensor(float)`."""
    shape: list[int | str | None]
    """A length, a symbolic name, or None."""


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]

    @staticmethod
    def of(model: ir.Model) -> "ModelMetadata":
        texts = (
            model.producer_name,
            model.graph.name,
            model.graph.doc_string,
            model.domain,
            model.doc_string,
        )
        producer, graph, graph_description, domain, description = (text or "" for text in texts)
        version, custom = model.model_version or 0, dict(model.metadata_props)
        return ModelMetadata(producer, graph, graph_description, domain, description, version, custom)


class Signature:
    def __init__(self, graph: ir.Graph) -> None:
        self.inputs = [_describe(value) for value in graph.inputs if not value.is_initializer()]
        self.overridable = [_describe(value) for value in graph.inputs if value.is_initializer()]
        self.outputs = [_describe(value) for value in graph.outputs]
        self._declared = {str(value.name): (value.type, value.shape) for value in graph.inputs}
        self._output_names = tuple(each.name for each in self.outputs)
        self._input_names = {each.name for each in self.inputs}
        self._last_fit: dict[str, tuple[tuple[int, ...], np.dtype[Any]]] = {}
        """By input, the shape and type that passed its check last."""
        symbols = [symbol for value in graph.inputs for symbol in map(symbol_of, value.shape or ()) if symbol]
        self.allows_exceptions = bool(self.overridable) or len(set(symbols)) < len(symbols)
        """Whether a run may override an initializer, or give one symbol two lengths."""

    def chosen_outputs(self, names: Iterable[str] | None) -> tuple[str, ...]:
        known = self._output_names
        if names is None:
            return known
        if isinstance(names, str | Mapping) or not isinstance(names, Iterable):
            raise UsageError(f"the output names must be a list or None, not {type(names).__name__}")
        chosen = tuple(names)
        for name in chosen:
            if name not in known:
                raise UsageError(f"the model has no output {name!r}; its outputs are {_listed(self.outputs)}")
        return chosen or known

    def check_names(self, feed: object) -> None:
        if type(feed) is dict and feed.keys() == self._input_names:
            return
        if not isinstance(feed, Mapping):
            raise UsageError(f"the inputs must be a dict of arrays by name, not {type(feed).__name__}")
        for name in feed:
            if name not in self._declared:
                raise UsageError(f"the model has no input {name!r}; its inputs are {_listed(self.inputs)}")
        for each in self.inputs:
            if each.name not in feed and not each.type.startswith("optional"):
                raise UsageError(f"input {each.name!r} is missing; the model needs {_listed(self.inputs)}")

    def checked(self, name: str, given: Any) -> Any:
        """`given` as an array that fits the input. Sequences and maps are for ONNX Runtime to check."""
        if type(given) in (np.ndarray, Borrowed) and self._last_fit.get(name) == (given.shape, given.dtype):
            return given
        kind, shape = self._declared[name]
        if not isinstance(kind, ir.TensorType):
            return given
        array = given if isinstance(given, Borrowed) else _as_array(given, kind.dtype)
        if array.dtype != kind.dtype.numpy():
            raise UsageError(f"it must be {kind.dtype.numpy()}, not {array.dtype}")
        if shape is not None and not fits(array.shape, shape):
            wanted = ", ".join("?" if dim is None else str(dim) for dim in _dims(shape))
            raise UsageError(f"its shape must be [{wanted}], not {list(array.shape)}")
        self._last_fit[name] = array.shape, array.dtype
        return array

    def symbols_agree(self, feed: Mapping[str, Any]) -> bool:
        """Whether the dimensions that share a name have one length. ONNX Runtime does not insist."""
        lengths: dict[str, int] = {}
        for name, array in feed.items():
            kind, shape = self._declared[name]
            if isinstance(kind, ir.TensorType) and shape is not None:
                for symbol, length in zip(map(symbol_of, shape), array.shape, strict=True):
                    if symbol and lengths.setdefault(symbol, length) != length:
                        return False
        return True


def _as_array(given: Any, dtype: ir.DataType) -> Any:
    """Python's numbers and lists take the input's type. Arrays keep their own, as in ONNX Runtime."""
    try:
        is_only_dlpack = hasattr(given, "__dlpack__") and not hasattr(given, "__array__")
        array = np.from_dlpack(given) if is_only_dlpack else np.asarray(given)
        if dtype == ir.DataType.STRING and array.dtype.kind in "US":
            return array.astype(object)
        is_untyped = isinstance(given, list | tuple | int | float) and not isinstance(given, np.generic)
        kinds = "biuf" if dtype.is_floating_point() else "b" if dtype == ir.DataType.BOOL else "biu"
        if is_untyped and (array.dtype.kind in kinds or not array.size):
            return np.array(given, dtype.numpy())
    except (ValueError, TypeError, OverflowError, RuntimeError, BufferError) as error:
        raise UsageError(f"it is not an array of {dtype.numpy()}: {' '.join(str(error).split())}") from error
    if array.dtype.hasobject and not isinstance(given, np.ndarray | list | tuple):
        raise UsageError(f"it must be an array, not {type(given).__name__}")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _dims(shape: ir.Shape) -> list[int | str | None]:
    return [length_of(dim) if isinstance(dim, int) else dim.value for dim in shape]


def _describe(value: ir.Value) -> NodeArg:
    has_shape = value.shape is not None and not isinstance(value.type, ir.SequenceType)
    return NodeArg(
        str(value.name), _spell(value.type), _dims(value.shape) if value.shape and has_shape else []
    )


def _spell(kind: object) -> str:
    if isinstance(kind, ir.SequenceType):
        return f"seq({_spell(kind.elem_type)})"
    if isinstance(kind, ir.OptionalType):
        return f"optional({_spell(kind.elem_type)})"
    return f"tensor({kind.dtype.name.lower()})" if isinstance(kind, ir.TensorType) else "unknown"


def _listed(arguments: Iterable[NodeArg]) -> str:
    return ", ".join(repr(each.name) for each in arguments) or "none"
