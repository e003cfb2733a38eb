"""What a model keeps on its way from file to file."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import fusion
from fusion.files import limits, load_model, save_model
from tests.files.models import (
    X,
    assert_equal_results,
    assert_refused,
    contents,
    fuse,
    parse,
    two_layers,
    write,
)
from tests.support import REPOSITORY, run_on_onnxruntime


@pytest.mark.parametrize(
    "layout",
    [
        {"location": "m.onnx.data"},
        {"location": "weights.bin", "size_threshold": 0},
        {"all_tensors_to_one_file": False, "size_threshold": 0},
    ],
)
def test_with_external_data_the_output_loads_in_another_folder(tmp_path, layout):
    path = write(two_layers(), tmp_path / "in/m.onnx", **layout)
    (tmp_path / "out").mkdir()
    assert fuse(path, "-o", tmp_path / "out/fused.onnx").exit_code == 0
    path.parent.rename(tmp_path / "gone")
    assert set(contents(tmp_path / "out")) == {"fused.onnx", "fused.onnx.data"}
    onnx.checker.check_model(tmp_path / "out/fused.onnx")
    assert_equal_results(tmp_path / "out/fused.onnx", two_layers())


@pytest.mark.parametrize("layout", [{}, {"location": "m.onnx.data", "size_threshold": 0}])
def test_the_output_may_be_the_input(tmp_path, layout):
    path = write(two_layers(), tmp_path / "m.onnx", **layout)
    path.chmod(0o640)
    names = set(contents(tmp_path))
    result = fusion.optimize(path, target="gfx1102", kernels="hip")
    result.save(path)
    first = contents(tmp_path)
    assert (set(first), path.stat().st_mode & 0o777) == (names, 0o640)
    assert_equal_results(path, two_layers())
    onnx.checker.check_model(path)

    result.save(path)  # The weights still come from the files that were replaced.
    assert contents(tmp_path) == first
    assert fuse(path, "-o", path).exit_code == 0
    assert contents(tmp_path) == first


def test_the_inputs_data_file_is_not_taken_for_another_output(tmp_path):
    path = write(two_layers(), tmp_path / "original.onnx", location="m.onnx.data")
    before = contents(tmp_path)
    assert fuse(path, "-o", tmp_path / "m.onnx").exit_code == 0
    assert before.items() < contents(tmp_path).items()
    assert_equal_results(tmp_path / "m.onnx", two_layers())


@pytest.mark.parametrize(
    ("layout", "flag", "names"),
    [
        ({}, "--external-data", {"o.onnx", "o.onnx.data"}),
        ({"location": "w"}, "--no-external-data", {"o.onnx"}),
    ],
)
def test_the_layout_can_be_chosen(tmp_path, layout, flag, names):
    assert (
        fuse(write(two_layers(), tmp_path / "in/m.onnx", **layout), "-o", tmp_path / "o.onnx", flag).exit_code
        == 0
    )
    assert set(contents(tmp_path)) == names
    assert_equal_results(tmp_path / "o.onnx", two_layers())


def test_what_outgrows_one_file_gets_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_MESSAGE_BYTES", 3000)
    path = write(two_layers(), tmp_path / "in/m.onnx")
    assert_refused(fuse(path, "-o", tmp_path / "o.onnx", "--no-external-data"), "needs external data")
    assert fuse(path, "-o", tmp_path / "o.onnx").exit_code == 0
    assert set(contents(tmp_path)) == {"o.onnx", "o.onnx.data"}


@pytest.mark.parametrize("external", [False, True])
def test_weights_in_constants_subgraphs_and_functions_travel_too(tmp_path, external):
    numbers = ", ".join(map(str, range(300)))
    constant = f"Constant <value = float[300] {{{numbers}}}> ()"
    proto = parse(
        f"""g (bool c) => (float[300] y) {{
            k = {constant}
            s = If(c) <then_branch = t () => (float[300] p) <float[300] w = {{{numbers}}}>
                                     {{ p = Mul(k, w) }},
                       else_branch = e () => (float[300] q) {{ q = {constant} }}>
            y = f.F(s)
        }}
        <domain: "f", opset_import: ["": 18]> F (x) => (y) {{ k = {constant} y = Add(x, k) }}""",
        domains=', "f": 1',
    )
    save_model(load_model(write(proto, tmp_path / "in/m.onnx")), tmp_path / "o.onnx", external_data=external)
    assert ((tmp_path / "o.onnx").stat().st_size < 1200) == external
    save_model(load_model(tmp_path / "o.onnx"), tmp_path / "inline.onnx", external_data=False)
    for condition in (True, False):
        for name in ("o.onnx", "inline.onnx"):
            assert_equal_results(tmp_path / name, proto, {"c": np.array(condition)})


def test_metadata_functions_and_the_interface_survive(tmp_path):
    proto = parse(
        """net (float[n, 8, 6, 6] x, float[1] unused, float[1] a) => (float[n, 8, 4, 4] z, float[1] b) {
            c = Conv(x, w)
            z = Relu(c)
            [kept] b = f.Twice(a)
        }
        <domain: "f", opset_import: ["": 18], doc_string: "doubles"> Twice (x) => (y) { y = Add(x, x) }""",
        domains=', "f": 1',
        w=(8, 8, 3, 3),
    )
    proto.MergeFrom(onnx.ModelProto(producer_name="p", producer_version="1", domain="d", model_version=7))
    graph = proto.graph
    for holder in (proto, graph, graph.node[2], graph.input[0], graph.output[0], graph.initializer[0]):
        holder.doc_string = "naïve 模型"
        holder.metadata_props.add(key="names", value="{0: 'person'}")
    graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    assert fuse(write(proto, tmp_path / "m.onnx"), "-o", tmp_path / "o.onnx").exit_code == 0

    saved = onnx.load(tmp_path / "o.onnx")
    for field in (
        "producer_name",
        "producer_version",
        "domain",
        "model_version",
        "doc_string",
        "metadata_props",
    ):
        assert getattr(saved, field) == getattr(proto, field)
    for field in ("name", "doc_string", "metadata_props", "input", "output", "initializer"):
        assert getattr(saved.graph, field) == getattr(graph, field)
    assert graph.node[2] in saved.graph.node
    assert [(each.name, each.doc_string) for each in saved.functions] == [("Twice", "doubles")]


def test_a_small_tensors_metadata_is_written_once(tmp_path):
    proto = two_layers()
    proto.graph.initializer[-1].metadata_props.add(key="k", value="v")
    save_model(load_model(write(proto, tmp_path / "m.onnx")), tmp_path / "o.onnx")
    assert onnx.load(tmp_path / "o.onnx").graph.initializer == proto.graph.initializer


def sparse(name, shape, indices):
    values = onnx.numpy_helper.from_array(np.arange(1, len(indices) + 1, dtype=np.float32), name)
    return onnx.helper.make_sparse_tensor(values, onnx.numpy_helper.from_array(np.array(indices)), shape)


def test_sparse_initializers_stay_sparse(tmp_path):
    proto = parse(
        "g (float[1, 8, 6, 6] x) => (float[1, 8, 4, 4] y) { c = Conv(x, w) r = Relu(c) y = Pow(r, e) }"
    )
    proto.graph.sparse_initializer.extend(
        [sparse("w", [8, 8, 3, 3], [3, 80, 575]), sparse("e", [4, 4], [[1, 2]])]
    )
    assert fuse(write(proto, tmp_path / "m.onnx"), "-o", tmp_path / "o.onnx", "--verify").exit_code == 0
    saved = onnx.load(tmp_path / "o.onnx")
    assert (saved.graph.sparse_initializer, saved.graph.initializer) == (proto.graph.sparse_initializer, [])
    assert [node.op_type for node in saved.graph.node] == ["FusedConv", "Pow"]
    assert_equal_results(saved, proto)


@pytest.mark.parametrize("indices", [[3, 80], [[0, 0, 1, 0], [1, 0, 2, 2]]])
def test_a_pass_or_the_runtime_reads_a_sparse_tensor_as_dense(tmp_path, indices):
    proto = two_layers()
    del proto.graph.initializer[0]
    proto.graph.sparse_initializer.append(sparse("w1", [8, 8, 3, 3], indices))
    dense = load_model(write(proto, tmp_path / "m.onnx")).graph.initializers["w1"].const_value.numpy()
    assert (dense.shape, dense[0, 0, 1, 0], dense[1, 0, 2, 2], dense.sum()) == ((8, 8, 3, 3), 1, 2, 3)


def test_a_sparse_constant_node_survives_and_a_bad_index_is_refused(tmp_path):
    proto = parse("g (float[4] x) => (float[4] y) { y = Add(x, k) }")
    proto.graph.node.insert(
        0, onnx.helper.make_node("Constant", [], ["k"], sparse_value=sparse("k", [4], [2]))
    )
    save_model(load_model(write(proto, tmp_path / "m.onnx")), tmp_path / "o.onnx")
    assert onnx.load(tmp_path / "o.onnx").graph.node[0].attribute == proto.graph.node[0].attribute
    proto.graph.node[0].attribute[0].sparse_tensor.dims[0] = 2
    assert_refused(fuse(write(proto, tmp_path / "m.onnx")), "indices of sparse tensor 'k'")


def test_a_classifier_keeps_its_map_output(tmp_path):
    proto = parse(
        """g (float[1, 8, 6, 6] x) => (seq(map(int64, float[])) y) {
            c = Conv(x, w) r = Relu(c) f = Flatten(r)
            y = ai.onnx.ml.ZipMap <classlabels_int64s = [4, 5]> (f)
        }""",
        domains=', "ai.onnx.ml": 1',
        w=(2, 8, 6, 6),
    )
    assert fuse(write(proto, tmp_path / "m.onnx"), "-o", tmp_path / "o.onnx", "--verify").exit_code == 0
    saved = onnx.load(tmp_path / "o.onnx")
    assert (saved.graph.output, saved.graph.node[0].op_type) == (proto.graph.output, "FusedConv")


def peak_mib(*arguments):
    """Of `fuse` as a process. A small parent starts it, since a child inherits its parent's peak."""
    launcher = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", launcher, sys.executable, REPOSITORY / "cli.py", *arguments]
    printed = subprocess.check_output([*command, "--target", "gfx1102", "--kernels", "hip"])
    return int(printed.split()[-1]) / 1024


@pytest.mark.ci
def test_a_model_over_2_gib_is_streamed(tmp_path):
    rows, last_row = 600_000, np.arange(1024, dtype=np.float32)
    with (tmp_path / "table.bin").open("wb") as file:
        file.seek((rows - 1) * last_row.nbytes)
        file.write(last_row)
    proto = two_layers()
    table = proto.graph.initializer.add(name="table", data_type=1, dims=[rows, 1024], data_location=1)
    table.external_data.add(key="location", value="table.bin")
    lookup = parse("g (int64 i) => (float[1024] row) { row = Gather(table, i) }").graph
    proto.graph.MergeFrom(lookup)
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
    try:
        assert peak_mib(tmp_path / "m.onnx", "-o", tmp_path / "o.onnx") < 250
        assert peak_mib("check", tmp_path / "o.onnx") < 200
        assert (tmp_path / "o.onnx.data").stat().st_size > 2**31
        _, row = run_on_onnxruntime(tmp_path / "o.onnx", {**X, "i": np.array(rows - 1)})
        assert row.tolist() == last_row.tolist()
    finally:
        (tmp_path / "o.onnx.data").unlink(missing_ok=True)
