"""The ways in which ONNX Runtime's quantizer writes a model."""

import logging
import tempfile
from pathlib import Path

import onnx
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

SIGNED, UNSIGNED = QuantType.QInt8, QuantType.QUInt8

# With no VNNI, ONNX Runtime's CPU saturates sums of unsigned by signed bytes. So they meet only in QDQ, where
# it computes in floats once its optimizer is off, and with a reduced range.
WAYS = {
    "QDQ": {},
    "QDQ, unsigned, per channel": {"activation_type": UNSIGNED, "per_channel": True},
    "QOperator": {"quant_format": QuantFormat.QOperator, "activation_type": UNSIGNED, "reduce_range": True},
    "QOperator, unsigned weights, per channel": {
        "quant_format": QuantFormat.QOperator,
        "activation_type": UNSIGNED,
        "weight_type": UNSIGNED,
        "per_channel": True,
    },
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
