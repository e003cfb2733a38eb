"""Write detector.onnx as ONNX Runtime's optimizer leaves it: fused for the CPU, whatever the GPU has."""

import numpy as np
import onnx
import onnxruntime

NETWORK = """
<ir_version: 8, opset_import: ["": 13]>
detector (float[1, 3, 64, 64] image) => (float[1, 16, 64, 64] heatmap) {
    stem = Conv <pads = [1, 1, 1, 1]> (image, stem_weights, stem_bias)
    wide = Relu (stem)
    squeeze = Conv (wide, squeeze_weights, squeeze_bias)
    narrow = Relu (squeeze)
    head = Conv <pads = [1, 1, 1, 1]> (narrow, head_weights, head_bias)
    heatmap = LeakyRelu <alpha = 0.1> (head)
}
"""
FILTERS = {"stem": (32, 3, 3, 3), "squeeze": (16, 32, 1, 1), "head": (16, 16, 3, 3)}

model = onnx.parser.parse_model(NETWORK)
random = np.random.default_rng(0)
for layer, shape in FILTERS.items():
    for name, size in ((f"{layer}_weights", shape), (f"{layer}_bias", shape[:1])):
        values = random.normal(0, 0.1, size).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))

options = onnxruntime.SessionOptions()
options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
options.optimized_model_filepath = "detector.onnx"
onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
