"""Rescue a model that ONNX Runtime's optimizer saved, so that MIGraphX runs all of it.

    python examples/rescue_for_migraphx.py FOLDER

On the command line, the rescue is:

    fuse check saved.onnx --runtime migraphx
    fuse saved.onnx -o rescued.onnx --runtime migraphx --verify
"""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import fusion

NETWORK = """
<ir_version: 8, opset_import: ["": 13]>
classifier (float[1, 3, 32, 32] image) => (float[1, 10] scores) {
    stem = Conv <pads = [1, 1, 1, 1]> (image, stem_weights, stem_bias)
    features = Relu (stem)
    mixed = Conv (features, mix_weights)
    gate = Sigmoid (mixed)
    gated = Mul (mixed, gate)
    pooled = GlobalAveragePool (gated)
    flat = Flatten (pooled)
    logits = Gemm (flat, head_weights, head_bias)
    scores = Tanh (logits)
}
"""
WEIGHTS = {
    "stem_weights": (8, 3, 3, 3),
    "stem_bias": (8,),
    "mix_weights": (8, 8, 1, 1),
    "head_weights": (8, 10),
    "head_bias": (10,),
}


def save_with_onnxruntime(path):
    """How such files come about: it writes FusedConv, QuickGelu and FusedGemm into this one."""
    model = onnx.parser.parse_model(NETWORK)
    random = np.random.default_rng(0)
    for name, shape in WEIGHTS.items():
        weights = random.normal(0, 0.3, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def show_check(path):
    result = fusion.check(path, runtime="migraphx")
    print(f"{path.name}: {'fine' if result.ok else 'rejected'}")
    for finding in result.findings:
        print(f"  {len(finding.nodes)} x {finding.operator}: {finding.cause}")


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    saved, rescued = folder / "saved.onnx", folder / "rescued.onnx"
    save_with_onnxruntime(saved)
    show_check(saved)
    fusion.optimize(saved, runtime="migraphx", verify=True).save(rescued)
    show_check(rescued)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "."))
