import os
import threading

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from fusion.errors import ModelError
from fusion.files import load_model, save_model, sources
from tests.files.models import assert_equal_results, parse, two_layers, write


def weights_of(model):
    return {name: value.const_value.numpy() for name, value in model.graph.initializers.items()}


def assert_same_weights(model, proto):
    expected = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}
    np.testing.assert_equal(weights_of(model), expected)


@pytest.mark.parametrize("external", [{}, {"location": "weights.bin"}])
def test_loading_reads_no_weights(tmp_path, monkeypatch, external):
    lengths, read = [], sources.FileSource.read
    monkeypatch.setattr(sources.FileSource, "read", lambda *call: lengths.append(call[2]) or read(*call))
    model = load_model(write(two_layers(), tmp_path / "m.onnx", **external))
    assert sum(lengths) < 100
    assert_same_weights(model, two_layers())
    assert sum(lengths) >= 2 * 8 * 8 * 9 * 4


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("count", [3, 4097])
@pytest.mark.parametrize(
    "dtype", ["FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16", "INT64", "UINT8", "BOOL", "INT4", "COMPLEX64"]
)
def test_every_encoding_of_a_tensor_is_read_and_written_back(tmp_path, dtype, count, raw):
    array = (np.arange(count) % 7).astype(ir.DataType[dtype].numpy())
    proto = parse("g () => (w) {}")
    typed = onnx.helper.make_tensor("w", ir.DataType[dtype], [count], array)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(array, "w") if raw else typed)
    model = load_model(write(proto, tmp_path / "in.onnx"))
    assert weights_of(model)["w"].tolist() == array.tolist()
    assert weights_of(model)["w"].flags.aligned
    save_model(model, tmp_path / "out.onnx")
    [saved] = onnx.load(tmp_path / "out.onnx").graph.initializer
    assert onnx.numpy_helper.to_array(saved).tolist() == array.tolist()


def test_a_file_per_tensor_does_not_exhaust_the_descriptors(tmp_path):
    proto = parse("g () => (w0) {}", **{f"w{index}": (4,) for index in range(200)})
    path = write(proto, tmp_path / "m.onnx", all_tensors_to_one_file=False, size_threshold=0)
    first_free = os.dup(0)
    os.close(first_free)
    model = load_model(path)
    os.close(now_free := os.dup(0))
    assert now_free - first_free < 50
    assert_same_weights(model, proto)


def test_a_model_in_a_hugging_face_cache_finds_its_data(tmp_path):
    write(two_layers(), tmp_path / "blobs/m.onnx", location="m.onnx_data")
    (tmp_path / "snapshot").mkdir()
    for name, blob in {"m.onnx": "12ab", "m.onnx_data": "34cd"}.items():
        (tmp_path / "snapshot" / name).symlink_to(
            (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob)
        )
    assert_same_weights(load_model(tmp_path / "snapshot/m.onnx"), two_layers())


def test_a_relative_path_outlives_a_change_of_folder(tmp_path, monkeypatch):
    write(two_layers(), tmp_path / "m.onnx", location="weights.bin")
    monkeypatch.chdir(tmp_path)
    model = load_model("m.onnx")
    monkeypatch.chdir(tmp_path.parent)
    assert_same_weights(model, two_layers())


def test_a_model_is_read_from_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[two_layers().SerializeToString()], daemon=True).start()
    assert_same_weights(load_model(pipe), two_layers())


def test_a_file_rewritten_in_place_is_an_error_and_not_other_numbers(tmp_path):
    model = load_model(write(two_layers(), path := tmp_path / "m.onnx"))
    os.utime(write(two_layers(seed=1), path), (1, 1))
    with pytest.raises(ModelError, match="has changed since the model was loaded"):
        weights_of(model)


def test_unsorted_nodes_are_sorted_also_where_only_a_subgraph_reads_ahead(tmp_path):
    proto = parse("""g (float[2] x, bool c) => (float[2] y) {
        y = If(c) <then_branch = t () => (float[2] p) { p = Neg(late) },
                   else_branch = e () => (float[2] q) { q = Abs(x) }>
        late = Relu(x)
    }""")
    save_model(load_model(write(proto, tmp_path / "in.onnx")), tmp_path / "out.onnx")
    onnx.checker.check_model(tmp_path / "out.onnx")


def test_the_default_domain_may_be_spelled_out(tmp_path):
    proto = two_layers()
    proto.opset_import[0].domain = "ai.onnx"
    model = load_model(write(proto, tmp_path / "in.onnx"))
    assert model.opset_imports == {"": 18}
    save_model(model, tmp_path / "out.onnx")
    assert_equal_results(tmp_path / "out.onnx", two_layers())
