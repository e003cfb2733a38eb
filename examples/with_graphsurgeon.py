"""Fusion as one step of a graphsurgeon pipeline: cut a model, fuse it, and go on editing.

python examples/with_graphsurgeon.py FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs

import fusion


def build_classifier():
    """Stands in for `gs.import_onnx(onnx.load(path))`."""
    random = np.random.default_rng(0)
    image = gs.Variable("image", np.float32, ["batch", 3, 32, 32])
    graph = gs.Graph(inputs=[image], opset=17, ir_version=8)

    def layer(op, *inputs, name="value", **attributes):
        return graph.layer(op=op, inputs=inputs, outputs=[name], attrs=attributes)[0]

    def weights(*shape):
        return random.normal(0, 0.2, shape).astype(np.float32)

    stem = layer("Relu", layer("Conv", image, weights(8, 3, 3, 3), weights(8), pads=[1, 1, 1, 1]))
    features = layer("HardSwish", layer("Conv", stem, weights(8, 8, 1, 1), weights(8)))
    features.name = "features"
    scores = layer("Gemm", layer("Flatten", layer("GlobalAveragePool", features)), weights(8, 10))
    graph.outputs = [scores.to_variable(np.float32, ["batch", 10])]
    return graph


def main(folder):
    # Before: keep the backbone, drop the classifier's head.
    graph = build_classifier()
    graph.outputs = [graph.tensors()["features"].to_variable(np.float32, ["batch", 8, 32, 32])]
    graph.cleanup()

    result = fusion.optimize(graph, target="gfx1102", verify=True)
    print("Fused:", ", ".join(convolution.chain for convolution in result.report.fused))

    # After: `result.model` is a Graph again. Have it take bytes from a camera.
    fused = result.model
    [image] = fused.inputs
    pixels = gs.Variable("pixels", np.uint8, image.shape)
    fused.layer(op="Cast", inputs=[pixels], outputs=[image], attrs={"to": onnx.TensorProto.FLOAT})
    fused.inputs = [pixels]
    fused.cleanup().toposort()

    folder.mkdir(parents=True, exist_ok=True)
    result.save(folder / "backbone.onnx")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "."))
