"""PP-OCR's detector and recogniser, whole, with no node on the CPU."""

import onnx
import pytest

import fusion
from tests.runtime.operators.support import assert_close, noise, open_session
from tests.support import MODEL_TOLERANCE, installed, run_on_onnxruntime


@pytest.mark.ci
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("name", "shape"), [("ppocr_v4_det", (1, 3, 32, 64)), ("ppocr_v4_rec", (2, 3, 48, 40))]
)
def test_ocr(name, shape, dtype):
    path = installed("FUSE_TEST_CORPUS", "the PP-OCR models") / f"{name}.onnx"
    model = onnx.load(path)
    # On noise the last Sigmoid or Softmax saturates, so the values before it are compared.
    last = next(node for node in reversed(model.graph.node) if node.op_type in ("Sigmoid", "Softmax"))
    model.graph.output[0].CopyFrom(
        onnx.helper.make_tensor_value_info(last.input[0], onnx.TensorProto.FLOAT, None)
    )
    feed = {model.graph.input[0].name: noise(*shape)}
    # At a fixed size, only the variants that are launched are compiled.
    shapes = dict.fromkeys(feed, shape)
    fused = fusion.optimize(
        model, target="gfx1102", kernels="hip", fp16=dtype == "float16", input_shapes=shapes
    )
    with open_session(fused.model) as session:
        assert_close(session.run(None, feed), run_on_onnxruntime(model, feed), MODEL_TOLERANCE[dtype])
