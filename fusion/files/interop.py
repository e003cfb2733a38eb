"""The kinds of model that the Python interface takes, and gives back."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir

from fusion.errors import ModelError, UsageError
from fusion.files import loading, saving


@dataclass(frozen=True)
class HandedOver:
    """A model that its loader no longer needs, which spares a copy of the graph."""

    model: ir.Model


def to_ir(model: object) -> ir.Model:
    """A private copy of a path, bytes, ModelProto, ir.Model, graphsurgeon Graph or ONNXProgram."""
    if isinstance(model, HandedOver):
        return model.model
    if isinstance(model, str | os.PathLike):
        return loading.load_model(model)
    if isinstance(model, bytes | bytearray | memoryview):
        return loading.load_bytes(bytes(model))
    if isinstance(model, onnx.ModelProto):
        return loading.load_proto(model)
    if isinstance(model, ir.Model):
        return loading.copy_model(model)
    if _is_instance(model, "onnx_graphsurgeon", "Graph"):
        _check_distinct_tensors(model)
        return loading.load_proto(sys.modules["onnx_graphsurgeon"].export_onnx(model))
    if _is_instance(model, "torch.onnx", "ONNXProgram"):
        return loading.copy_model(vars(model)["model"])
    advice = "; export it with torch.onnx.export first" if _is_instance(model, "torch.nn", "Module") else ""
    raise UsageError(
        "expected a path, bytes, onnx.ModelProto, onnx_ir.Model, graphsurgeon Graph or ONNXProgram, "
        f"not {type(model).__name__}{advice}"
    )


def converter_to_kind_of(like: object) -> Callable[[ir.Model], Any]:
    """Gives an ir.Model for a path. It does not keep `like` and its weights alive."""
    if isinstance(like, bytes | bytearray | memoryview):
        return saving.to_bytes
    if isinstance(like, onnx.ModelProto):
        return saving.to_proto
    if _is_instance(like, "onnx_graphsurgeon", "Graph"):
        return lambda model: sys.modules["onnx_graphsurgeon"].import_onnx(saving.to_proto(model))
    if _is_instance(like, "torch.onnx", "ONNXProgram"):
        exported = vars(like)["exported_program"]
        return lambda model: sys.modules["torch.onnx"].ONNXProgram(model, exported)
    return lambda model: model


def _check_distinct_tensors(graph: Any) -> None:
    """Of two tensors with one name, graphsurgeon exports the last."""
    for body in (graph, *graph.functions):
        for scope in (body, *body.subgraphs(recursive=True)):
            named: dict[str, object] = {}
            used = (tensor for node in scope.nodes for tensor in (*node.inputs, *node.outputs))
            for tensor in (*scope.inputs, *used, *scope.outputs):
                if tensor.name and named.setdefault(tensor.name, tensor) is not tensor:
                    raise ModelError(f"the value {tensor.name!r} is defined twice")


def _is_instance(model: object, module: str, class_name: str) -> bool:
    """Without importing the module: whoever has such an object has imported it already."""
    return isinstance(model, getattr(sys.modules.get(module), class_name, ()))
