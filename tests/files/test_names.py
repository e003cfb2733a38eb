"""Names that are defined twice, and text that is not UTF-8, in every kind of model."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import onnx_ir as ir
import pytest

import fusion
from tests.files.models import parse

LATIN_1 = "café".encode("latin-1")
STAND_IN = "caf#"


def model():
    made = parse(
        """g (float[n] x, bool c) => (float[n] y) {
            a = Pad <mode = "edge"> (x, pads)
            y = If(c) <then_branch = t () => (float[n] p) <float[1] k = {2}> { p = Mul(a, k) },
                       else_branch = e () => (float[n] q) { q = f.F <gain = 2.0> (a) }>
        }
        <domain: "f", opset_import: ["": 18]>
        F <gain, kind: string = "edge"> (u) => (v) { v = Elu <alpha: float = @gain> (u) }""",
        domains=', "f": 1',
        pads=np.zeros(2, np.int64),
    )
    made.metadata_props.add(key="author", value="me")
    return made


def branch(made):
    return made.graph.node[1].attribute[0].g


def repeat(entries):
    entries.append(entries[0])


def add_sparse(made, *names):
    for name in names:
        values, indices = (onnx.numpy_helper.from_array(np.zeros(1, np.int64), each) for each in (name, ""))
        made.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [2]))


@pytest.fixture(params=["path", "bytes", "proto"])
def as_argument(request, tmp_path):
    def convert(encoded):
        (path := tmp_path / "m.onnx").write_bytes(encoded)
        return {"path": path, "bytes": encoded, "proto": onnx.load(path)}[request.param]

    return convert


NAMESAKES = {
    "initializer 'pads' is defined twice": lambda made: repeat(made.graph.initializer),
    "initializer 'pads' is": lambda made: add_sparse(made, "pads"),
    "initializer 's'": lambda made: add_sparse(made, "s", "s"),
    "initializer 'k'": lambda made: repeat(branch(made).initializer),
    "input 'x'": lambda made: repeat(made.graph.input),
    "input 'u' of function 'F'": lambda made: repeat(made.functions[0].input),
    "value 'p'": lambda made: repeat(branch(made).node),
    "value 'v'": lambda made: repeat(made.functions[0].node),
    "attribute 'mode' of Pad node 'a'": lambda made: repeat(made.graph.node[0].attribute),
    "attribute 'alpha' of Elu": lambda made: repeat(made.functions[0].node[0].attribute),
    "attribute 'kind' of function 'F'": lambda made: made.functions[0].attribute.append("kind"),
    "function 'F' is defined twice": lambda made: repeat(made.functions),
    "opset 'ai.onnx' is imported twice": lambda made: made.opset_import.add(domain="ai.onnx", version=11),
    "as version 18 and 11": lambda made: made.functions[0].opset_import.add(version=11),
}


@pytest.mark.parametrize("cause", NAMESAKES)
def test_a_name_that_is_defined_twice_is_refused(as_argument, cause):
    NAMESAKES[cause](made := model())
    with pytest.raises(fusion.ModelError, match=cause):
        fusion.unfuse(as_argument(made.SerializeToString()))


def test_an_inputs_default_an_overload_and_a_repeated_import_are_no_namesakes():
    made = model()
    made.graph.input.append(onnx.helper.make_tensor_value_info("pads", onnx.TensorProto.INT64, [2]))
    repeat(made.opset_import)
    repeat(made.functions)
    made.functions[1].overload = "other"
    assert len(fusion.unfuse(made).functions) == 2


def test_graphsurgeon_is_not_left_to_choose_between_two_constants():
    x, y = (gs.Variable(name, np.float32, [1]) for name in "xy")
    constants = [gs.Constant("w", np.float32([value])) for value in (1, 2)]
    graph = gs.Graph([gs.Node("Sum", inputs=[x, *constants], outputs=[y])], [x], [y])
    with pytest.raises(fusion.ModelError, match="'w' is defined twice"):
        fusion.unfuse(graph)
    assert len(fusion.unfuse(gs.import_onnx(model())).nodes) == 2


def in_latin_1(find, field):
    holder = find(made := model())
    setattr(holder, field, STAND_IN.encode() if field == "s" else STAND_IN)
    return made.SerializeToString().replace(STAND_IN.encode(), LATIN_1)


@pytest.mark.parametrize(
    ("find", "field"),
    [
        (lambda made: made, "doc_string"),
        (lambda made: made, "producer_name"),
        (lambda made: made.metadata_props[0], "value"),
        (lambda made: branch(made).node[0], "doc_string"),
        (lambda made: made.graph.initializer[0], "doc_string"),
    ],
)
def test_prose_that_is_not_utf8_is_kept_in_escapes(as_argument, tmp_path, caplog, find, field):
    source = as_argument(in_latin_1(find, field))
    fusion.optimize(source, target="gfx1102", kernels="hip", skip=fusion.list_passes()).save(tmp_path / "o")
    assert getattr(find(onnx.load(tmp_path / "o")), field) == r"caf\xe9"
    assert f"{field} is not UTF-8" in caplog.text


@pytest.mark.parametrize(
    ("find", "field", "place"),
    [
        (lambda made: made.graph.node[0], "name", "graph.node.name"),
        (lambda made: made.graph.input[0].type.tensor_type.shape.dim[0], "dim_param", "dim.dim_param"),
        (lambda made: made.opset_import[1], "domain", "opset_import.domain"),
        (lambda made: made.functions[0].node[0].attribute[0], "ref_attr_name", "attribute.ref_attr_name"),
        (lambda made: made.graph.node[0].attribute[0], "s", "'mode' of Pad node 'a'"),
        (lambda made: made.functions[0].attribute_proto[0], "s", "'kind' of function 'F'"),
    ],
)
def test_other_text_that_is_not_utf8_is_named(as_argument, find, field, place):
    with pytest.raises(fusion.ModelError, match=f"{place} is not UTF-8"):
        fusion.unfuse(as_argument(in_latin_1(find, field)))


def test_text_that_onnx_ir_cannot_write_is_quoted():
    made = ir.from_proto(onnx.load_from_string(in_latin_1(lambda made: made, "doc_string")))
    with pytest.raises(fusion.ModelError, match=r"caf\\xe9' is not UTF-8"):
        fusion.unfuse(made)


def test_a_custom_operator_keeps_its_bytes():
    made = parse("g (float x) => (float y) { y = custom.Op(x) }", domains=', "custom": 1')
    made.graph.node[0].attribute.append(onnx.helper.make_attribute("blob", LATIN_1))
    assert fusion.unfuse(made).graph.node[0].attribute[0].s == LATIN_1
