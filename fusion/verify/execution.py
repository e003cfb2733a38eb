"""One run of a model on ONNX Runtime's CPU provider, with chosen inner values laid bare."""

import tempfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import onnx_ir as ir

from fusion.files import save_model
from fusion.files.loading import copy_model
from fusion.passes.simplify.duplicates import RANDOM_OPERATORS
from fusion.support import extras
from fusion.support.cpu_sessions import gist, open_on_cpu
from fusion.verify.rounding import has_half_precision, round_as_a_gpu


class ExecutionError(Exception):
    """ONNX Runtime refused the model or the inputs. The message is its own."""


def require_onnxruntime(purpose: str = "--verify") -> ModuleType:
    return extras.require("onnxruntime", purpose)


class Evaluator:
    """A loaded model that also gives the values in `watched`, and takes those in `forced` as inputs."""

    def __init__(
        self, model: ir.Model, watched: Sequence[str], forced: Mapping[str, Any] | None = None
    ) -> None:
        model = copy_model(model)
        _seed_random_operators(model)
        if has_half_precision(model):
            round_as_a_gpu(model)
        self._forced = {f"{name}/forced": value for name, value in (forced or {}).items()}
        values = values_by_name(model.graph)
        self._names = list(dict.fromkeys([*(str(value.name) for value in model.graph.outputs), *watched]))
        model.graph.outputs.extend(values[name] for name in self._names if not values[name].is_graph_output())
        for name, array in (forced or {}).items():
            _force(values[name], ir.val(f"{name}/forced", ir.DataType.from_numpy(array.dtype)))
        self._session = _load(model)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return dict(
                zip(self._names, self._session.run(self._names, {**inputs, **self._forced}), strict=True)
            )
        except Exception as error:
            raise ExecutionError(gist(error)) from error


def values_by_name(graph: ir.Graph) -> dict[str, ir.Value]:
    """Those of the graph itself, without its subgraphs, in the order in which they are computed."""
    computed = (value for node in graph for value in node.outputs)
    values = (*graph.inputs, *graph.initializers.values(), *computed)
    return {value.name: value for value in values if value.name}


def _seed_random_operators(model: ir.Model) -> None:
    """Both models then draw the same numbers, and two nodes of one model do not."""
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for node in graph.all_nodes():
            is_random = node.op_type in RANDOM_OPERATORS or (
                node.op_type == "Dropout" and len(node.inputs) > 2
            )
            if is_random and node.domain == "" and "seed" not in node.attributes:
                seed = zlib.crc32(str(node.name or node.outputs[0].name).encode()) % 2**23 + 1
                make = ir.AttrInt64 if node.op_type == "Dropout" else ir.AttrFloat32
                node.attributes.add(make("seed", seed))


def _force(value: ir.Value, source: ir.Value) -> None:
    """Have everything that reads `value` read `source`, a new input, instead."""
    node, graph = value.producer(), value.graph
    assert node is not None and graph is not None
    graph.inputs.append(source)
    cast = ir.node("Cast", [source], {"to": int(value.dtype or source.dtype or 0)})
    [successor] = cast.outputs
    successor.name, value.name = value.name, f"{value.name}/unforced"
    successor.type = value.type
    node.append(cast)
    value.replace_all_uses_with(successor, replace_graph_outputs=True)


def _load(model: ir.Model) -> Any:
    onnxruntime = require_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = False
    with tempfile.TemporaryDirectory(prefix="fuse-verify-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "model.onnx")
        save_model(model, path, external_data=True)
        try:
            return open_on_cpu(str(path), options)
        except Exception as error:
            raise ExecutionError(gist(error).replace(f"Load model from {path} failed:", "")) from error
