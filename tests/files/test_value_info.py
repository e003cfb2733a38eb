import onnx_ir as ir

from fusion.files.saving import to_proto

MODEL = """
<ir_version: 10, opset_import: ["" : 17]>
example (float[n, 2] x) => (float[n, 2] y)
<float[2] w = {1, 2}, float[2] noted = {3, 4}, float[n, 2] a, float[n, 2] b, int64[2] c, float[] d,
 seq(float[n, 2]) e>
{
    a = Add(x, w)
    b = Add(a, noted)
    c = Shape(b)
    d = Reshape(b, c)
    e = SequenceConstruct(d)
    untyped = Relu(d)
    y = Relu(untyped)
}
"""


def test_all_but_a_bare_initializer_is_described_as_onnx_ir_would():
    model = ir.from_onnx_text(MODEL)
    values = ir.convenience.create_value_mapping(model.graph)
    values["noted"].doc_string = "a weight"
    values["b"].metadata_props["key"] = "value"
    values["c"].shape.set_denotation(0, "DATA_FEATURE")
    before = ir.serde.serialize_model(model)

    written = to_proto(model).graph.value_info

    expected = {each.name: each for each in before.graph.value_info if each.name != "w"}
    assert len(written) == len(expected)
    assert {each.name: each for each in written} == expected
    assert ir.serde.serialize_model(model) == before
