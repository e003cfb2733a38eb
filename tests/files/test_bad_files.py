"""Each gets one line that names the cause, exit status 2, and no output."""

import gzip
import io
import pickle
import random
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest

from fusion.errors import FusionError
from fusion.files import limits
from fusion.files.loading import load_bytes
from fusion.files.saving import to_bytes
from tests.files.models import assert_refused, fuse, parse, two_layers, write

WHOLE = two_layers().SerializeToString()
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1234\n"


def zipped(name):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(name, pickle.dumps({}))
    return buffer.getvalue()


def encoded(text, **options):
    return parse(text, **options).SerializeToString()


def with_tensor(**fields):
    model = parse("g () => (w) {}")
    model.graph.initializer.add(name="w", **fields)
    return model.SerializeToString()


def nested(depth):
    model = parse("g (float x, bool c) => (float y) {}")
    graph = model.graph
    for level in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=[graph.output[0].name])
        other = onnx.parser.parse_graph(f"e () => (float e{level}) {{ e{level} = Neg(x) }}")
        node.attribute.append(onnx.helper.make_attribute("else_branch", other))
        graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.name = "t"
        graph.output.append(onnx.helper.make_tensor_value_info(f"t{level}", onnx.TensorProto.FLOAT, []))
    graph.node.add(op_type="Abs", input=["x"], output=[graph.output[0].name])
    return model.SerializeToString()


def functions(*bodies):
    header = '<domain: "f", opset_import: ["": 18, "f": 1]>'
    texts = [f"{header} F{index} (x) => (y) {{ {body} }}" for index, body in enumerate(bodies)]
    return encoded("g (float x) => (float y) { y = f.F0(x) }" + "".join(texts), domains=', "f": 1')


BAD_FILES = {
    "the file is empty": b"",
    "truncated or corrupt": WHOLE[: len(WHOLE) // 2],
    "imports no opset; the file may be truncated": WHOLE[:-6],
    "git lfs pull": LFS_POINTER,
    "a PyTorch checkpoint, not ONNX": zipped("resnet/data.pkl"),
    "a pickle": pickle.dumps({"weights": [1.0]}, protocol=2),
    "a zip archive": zipped("model.onnx"),
    "a compressed file": gzip.compress(WHOLE),
    "a safetensors file": (14).to_bytes(8, "little") + b'{"weights":{}}',
    "a web page": b"\n<!DOCTYPE html><title>404</title>",
    "a text file": onnx.printer.to_text(two_layers()).encode(),
    "not an ONNX model": random.Random(0).randbytes(5000),
    "it has no graph": onnx.numpy_helper.from_array(np.zeros(3)).SerializeToString(),
    "a cycle through": encoded("g (float x) => (float b) { a = Add(x, b) b = Relu(a) }"),
    "a cycle through Relu": encoded("g (float x) => (float a) { a = Relu(a) }"),
    "calls itself": functions("y = f.F1(x)", "y = f.F0(x)"),
    "reads 'lost', which nothing produces": encoded("g (float x) => (float y) { y = Add(x, lost) }"),
    "nothing produces the output 'y'": encoded("g (float x) => (float y) { z = Relu(x) }"),
    "'y' is defined twice": encoded("g (float x) => (float y) { y = Relu(x) y = Abs(x) }"),
    "does not match its shape [4]": with_tensor(data_type=1, dims=[4], raw_data=bytes(15)),
    "does not match its shape [4000]": with_tensor(data_type=1, dims=[4000], raw_data=bytes(8000)),
    "does not match its shape [1000000000000]": with_tensor(data_type=1, dims=[10**12]),
    "unknown type": with_tensor(data_type=999, dims=[1], raw_data=bytes(4)),
    "negative dimension": with_tensor(data_type=1, dims=[-1, -1], raw_data=bytes(4)),
    "nest more than 30 deep": nested(limits.MAX_NESTING + 1),
    "more than 30 deep, which is the limit": nested(200),
    "functions nest more than 30": functions(
        *(f"y = f.F{index + 1}(x)" for index in range(40)), "y = Abs(x)"
    ),
    "more than 1,000,000 nodes": functions(
        *(f"t = f.F{index + 1}(x) y = f.F{index + 1}(t)" for index in range(25)), "y = Abs(x)"
    ),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused(tmp_path, cause):
    (path := tmp_path / "m.onnx").write_bytes(BAD_FILES[cause])
    result = fuse(path, "-o", tmp_path / "out.onnx")
    assert_refused(result, cause)
    assert str(path) in result.stderr
    assert list(tmp_path.iterdir()) == [path]


def test_a_real_ort_file_is_named(tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.optimized_model_filepath = str(tmp_path / "m.ort")
    onnxruntime.InferenceSession(WHOLE, options)
    assert_refused(fuse((tmp_path / "m.ort").rename(tmp_path / "m.onnx")), "an ONNX Runtime .ort file")


def test_a_path_that_is_no_file(tmp_path):
    assert_refused(fuse(tmp_path / "absent.onnx"), "absent.onnx: No such file")
    assert_refused(fuse(tmp_path), "a folder, not an ONNX file")


def test_nesting_up_to_the_limit_works(tmp_path):
    (tmp_path / "m.onnx").write_bytes(nested(limits.MAX_NESTING))
    assert fuse(tmp_path / "m.onnx", "-o", tmp_path / "out.onnx").exit_code == 0
    onnx.checker.check_model(tmp_path / "out.onnx")


def test_too_many_nodes_are_refused_before_they_are_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_NODES", 5)
    monkeypatch.delattr("fusion.files.loading.validate")
    assert_refused(fuse(write(two_layers(), tmp_path / "m.onnx")), "more than 5 nodes")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data.unlink(), "'w.bin' is missing"),
        (lambda data: data.write_bytes(data.read_bytes()[:-1]), "'w.bin' is truncated"),
        (lambda data: data.write_bytes(LFS_POINTER), "'w.bin' is a Git LFS pointer"),
        (
            lambda data: data.symlink_to(data.rename(data.parent.parent / "w.bin")),
            "leaves the model's folder",
        ),
    ],
)
def test_damaged_external_data_is_refused(tmp_path, damage, cause):
    path = write(two_layers(), tmp_path / "in/m.onnx", location="w.bin")
    damage(path.with_name("w.bin"))
    assert_refused(fuse(path), cause)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("location", "../w.bin", "leaves the model's folder"),
        ("location", "sub/../../w.bin", "leaves the model's folder"),
        ("location", "{outside}/w.bin", "leaves the model's folder"),
        ("location", "C:\\w.bin", "leaves the model's folder"),
        ("location", "", "not the name of an external data file"),
        ("offset", "many", "malformed"),
        ("offset", "-8", "m.onnx"),
        ("length", "12", "does not match its shape"),
    ],
)
def test_a_bad_reference_to_external_data_is_refused(tmp_path, key, value, cause):
    path = write(two_layers(), tmp_path / "in/m.onnx", location="w.bin")
    (tmp_path / "w.bin").write_bytes(path.with_name("w.bin").read_bytes())
    model = onnx.load(path, load_external_data=False)
    [entry] = [each for each in model.graph.initializer[0].external_data if each.key == key]
    entry.value = value.format(outside=tmp_path)
    path.write_bytes(model.SerializeToString())
    assert_refused(fuse(path), cause)


def test_any_truncation_or_damaged_byte_loads_or_is_refused_in_one_line():
    generator = random.Random(0)
    graph = [*range(400), *range(len(WHOLE) - 400, len(WHOLE))]
    damaged = [WHOLE[:at] + generator.randbytes(1) + WHOLE[at + 1 :] for at in graph]
    refusals = []
    for content in (*damaged, *(WHOLE[:at] for at in graph[::4])):
        try:
            to_bytes(load_bytes(content))
        except FusionError as error:
            refusals.append(str(error))
    assert len(refusals) > len(graph) / 2
    assert not any("\n" in refusal for refusal in refusals)
