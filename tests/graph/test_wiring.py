"""Each edit of `wiring` does what onnx-ir's public method does."""

import onnx_ir as ir
import pytest

from fusion.graph import wiring

MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
example (float[2] x) => (float[2] a, float[6] c, float[2] a, float[2] d) {
    a = Relu(x)
    b = Neg(x)
    c = Concat<axis = 0>(a, b, a)
    d = Add(a, x)
    unread = Abs(x)
}
"""


def set_inputs(node, values):
    node.resize_inputs(0)
    node.resize_inputs(len(values))
    for index, value in enumerate(values):
        node.replace_input_with(index, value)


def replace(old, new):
    wiring.replace_output(old, new)
    wiring.redirect(old, new)


OURS = {"set_inputs": wiring.set_inputs, "replace": replace, "unlink": wiring.unlink}
THEIRS = {
    "set_inputs": set_inputs,
    "replace": lambda old, new: old.replace_all_uses_with(new, replace_graph_outputs=True),
    "unlink": lambda node: node.graph.remove(node),
}


def reorder_outputs_between(do, v):
    do["replace"](v["d"], v["unread"])
    v["x"].graph.outputs.pop(0)
    do["replace"](v["a"], v["b"])


def state_after(edit, methods):
    graph = ir.from_onnx_text(MODEL).graph
    values = ir.convenience.create_value_mapping(graph)
    edit(methods, values)
    for value in values.values():
        assert list(wiring.readings(value)) == list(value.uses())
    return ir.serde.serialize_graph(graph), {
        name: (
            [(node.op_type, index) for node, index in value.uses()],
            value.is_graph_output(),
            value.graph is graph,
        )
        for name, value in values.items()
    }


@pytest.mark.parametrize(
    "edit",
    [
        lambda do, v: do["set_inputs"](v["c"].producer(), []),
        lambda do, v: do["set_inputs"](v["c"].producer(), [v["b"], None, v["x"], v["b"]]),
        lambda do, v: do["replace"](v["a"], v["b"]),
        lambda do, v: do["replace"](v["b"], v["x"]),
        lambda do, v: do["unlink"](v["unread"].producer()),
        reorder_outputs_between,
    ],
)
def test_an_edit_equals_the_public_one(edit):
    assert state_after(edit, OURS) == state_after(edit, THEIRS)
