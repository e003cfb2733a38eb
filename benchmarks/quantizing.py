"""The ways in which ONNX Runtime's quantizer writes a model, and how to compare one layer by layer."""

import logging
import tempfile
from pathlib import Path

import numpy as np
import onnx
import reference
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

SIGNED, UNSIGNED = QuantType.QInt8, QuantType.QUInt8

_LAYERS = ("Conv", "Gemm", "MatMul", "QGemm")
_OPERATORS = {"quant_format": QuantFormat.QOperator, "activation_type": UNSIGNED}
# With no VNNI, ONNX Runtime's CPU saturates sums of unsigned by signed bytes. So those meet only with a
# reduced range, and in QDQ, which it computes in floats once its optimizer is off.
WAYS = {
    "QDQ": {},
    "QDQ, unsigned, per channel": {"activation_type": UNSIGNED, "per_channel": True},
    "QOperator, per channel": {**_OPERATORS, "per_channel": True, "reduce_range": True},
    "QOperator, unsigned weights": {**_OPERATORS, "weight_type": UNSIGNED},
    "dynamic": {"weight_type": UNSIGNED},
}


class _Feeds(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self._feeds = iter(feeds)

    def get_next(self):
        return next(self._feeds, None)


def quantized(model, way, feeds=(), **more):
    """`model` is a ModelProto. A static way is calibrated on the `feeds`."""
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "float.onnx"), Path(folder, "quantized.onnx")
        onnx.save(model, source)
        logging.disable(logging.WARNING)  # of advice, through the root logger
        try:
            if way == "dynamic":
                quantization.quantize_dynamic(source, result, **WAYS[way] | more)
            else:
                quantization.quantize_static(source, result, _Feeds(feeds), **WAYS[way] | more)
        finally:
            logging.disable(logging.NOTSET)
        return onnx.load(result)


def layer_by_layer(model, feed, run):
    """Of each layer's input: the share of levels that differ from ONNX Runtime's, and by how much at most.

    `run(model, feed)` computes each from ONNX Runtime's levels before it, so that no difference is handed on.
    """
    cut = onnx.ModelProto()
    cut.CopyFrom(model)
    graph, sources = cut.graph, {each: node for node in model.graph.node for each in node.output}
    layers = (
        node for node in graph.node if node.op_type.removeprefix("QLinear").removesuffix("Integer") in _LAYERS
    )
    inputs = (sources.get(node.input[0]) for node in layers)
    names = (
        node.input[0] if node.op_type == "DequantizeLinear" else node.output[0] for node in inputs if node
    )
    names = [*dict.fromkeys(filter(sources.__contains__, names))]
    del graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=each) for each in names)
    expected = dict(zip(names, reference.on_onnxruntime(cut.SerializeToString(), feed), strict=True))

    given = {f"{name} given": each for name, each in expected.items() if each.itemsize == 1}
    for node in graph.node:
        node.input[:] = [f"{each} given" if f"{each} given" in given else each for each in node.input]
    for name, each in given.items():
        element = onnx.helper.np_dtype_to_tensor_dtype(each.dtype)
        graph.input.append(onnx.helper.make_tensor_value_info(name, element, each.shape))
    pairs = zip(run(cut, feed | given), expected.values(), strict=True)
    steps = [np.abs(ours.astype(int) - theirs) for ours, theirs in pairs if theirs.itemsize == 1]
    return [(np.count_nonzero(each) / each.size, int(each.max())) for each in steps]
