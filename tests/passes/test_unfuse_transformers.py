"""The fused operators of transformers: unfused for anyone, and run on our kernels."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import fusion
from tests.devices import Dry
from tests.fusions.support import assert_same, run_model
from tests.runtime.operators.support import noise
from tests.support import MODEL_TOLERANCE, run_on_onnxruntime


def one_node(op_type, inputs, outputs=("y",), *, opset=23, dtype="float32", symbolic=False, **attributes):
    """`inputs` are arrays by name, in order, with None for a gap. Those in capitals are constants."""
    arrays = {
        name: it.astype(dtype) if it.dtype.kind == "f" else it
        for name, it in inputs.items()
        if it is not None
    }
    feed = {name: each for name, each in arrays.items() if not name.isupper()}
    domain, _, op_type = op_type.rpartition("::")
    node = helper.make_node(
        op_type, [name * (name in arrays) for name in inputs], outputs, domain=domain, **attributes
    )
    declared = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(it.dtype),
            [f"n{n}" if symbolic and n in (2, 5, 7) else n for n in it.shape],
        )
        for name, it in feed.items()
    ]
    constants = [numpy_helper.from_array(each, name) for name, each in arrays.items() if name.isupper()]
    results = [onnx.ValueInfoProto(name=name) for name in outputs]
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(
        helper.make_graph([node], "g", declared, results, constants), opset_imports=imports, ir_version=10
    )
    for value, result in zip(model.graph.output, run_on_onnxruntime(model, feed), strict=True):
        kind = helper.np_dtype_to_tensor_dtype(result.dtype)
        value.CopyFrom(helper.make_tensor_value_info(value.name, kind, [None] * result.ndim))
    return model, feed


def flags(*shape):
    mask = np.random.default_rng(0).random(shape) < 0.7
    mask[(0,) * (len(shape) - 1)] = False
    return mask


HEADS = {"q": noise(2, 4, 5, 8), "k": noise(2, 4, 7, 8, seed=1), "v": noise(2, 4, 7, 16)}
FLAT = {"q": noise(2, 5, 32), "k": noise(2, 7, 32, seed=1), "v": noise(2, 7, 64)}
SELF = {role: noise(2, 5, 32, seed=seed) for seed, role in enumerate("qkv")}
PACKED = {"x": noise(2, 5, 24), "W": noise(24, 96) / 4, "B": noise(96)}
PADDING = np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]], np.int32)
MICROSOFT, MANY = "com.microsoft::Attention", "com.microsoft::MultiHeadAttention"
OLD = {"opset": 12, "num_heads": 4}
ATTENTIONS = {
    "plain": ("Attention", HEADS, {}),
    "flat": ("Attention", FLAT, {"q_num_heads": 4, "kv_num_heads": 4, "scale": 0.3}),
    "causal and capped": ("Attention", HEADS, {"is_causal": 1, "softcap": 2.0}),
    "shared heads": ("Attention", HEADS | {"q": noise(2, 12, 5, 8)}, {}),
    "one key head": (
        "Attention",
        FLAT | {"k": noise(2, 7, 8), "v": noise(2, 7, 8)},
        {"q_num_heads": 4, "kv_num_heads": 1},
    ),
    "flags": ("Attention", HEADS | {"m": flags(2, 1, 5, 7)}, {"is_causal": 1}),
    "bias": ("Attention", HEADS | {"m": np.where(flags(5, 7), noise(5, 7), -np.inf)}, {}),
    "packed": (MICROSOFT, PACKED, OLD),
    "packed, uneven": (MICROSOFT, PACKED, {**OLD, "num_heads": 2, "qkv_hidden_sizes": [16, 16, 64]}),
    "packed, padded": (MICROSOFT, PACKED | {"m": PADDING}, {**OLD, "unidirectional": 1}),
    "packed, by length": (MICROSOFT, PACKED | {"m": np.int32([5, 2])}, {**OLD, "mask_filter_value": -3.0}),
    "packed, biased": (MICROSOFT, PACKED | {"m": None, "past": None, "b": noise(1, 4, 5, 5)}, OLD),
    "many": (MANY, FLAT | {"B": noise(128)}, {**OLD, "scale": 0.2}),
    "many, padded": (
        MANY,
        SELF | {"B": None, "m": PADDING, "b": noise(2, 1, 5, 5)},
        {**OLD, "unidirectional": 1},
    ),
    "many, by query": (
        MANY,
        FLAT | {"B": None, "m": np.int32(~flags(2, 5, 7) | np.eye(5, 7, dtype=bool))},
        OLD,
    ),
    "many, of an encoder": (MANY, HEADS | {"q": FLAT["q"], "v": noise(2, 4, 7, 8)}, OLD),
}
TABLES = {"COS": noise(9, 4), "SIN": noise(9, 4, seed=1), "places": np.arange(10).reshape(2, 5) % 9}
EMBEDDINGS = {"ids": PADDING * 3, "kinds": 1 - PADDING, "WORDS": noise(6, 16), "PLACES": noise(9, 16)}
EMBEDDINGS |= {"KINDS": noise(2, 16), "G": noise(16), "B": noise(16, seed=1), "m": PADDING}
EMBED = "com.microsoft::EmbedLayerNormalization"
OTHERS = {
    "rotary": ("RotaryEmbedding", {"x": HEADS["q"], **TABLES}, {}),
    "rotary, flat and interleaved": (
        "RotaryEmbedding",
        {"x": FLAT["q"], **TABLES},
        {"num_heads": 4, "interleaved": 1},
    ),
    "rotary, in part": (
        "RotaryEmbedding",
        {"x": FLAT["q"], **TABLES},
        {"num_heads": 2, "rotary_embedding_dim": 8},
    ),
    "rotary, with no places": (
        "RotaryEmbedding",
        {"x": HEADS["q"], "c": noise(2, 5, 4), "s": noise(2, 5, 4, seed=1)},
        {},
    ),
    "RMS": ("RMSNormalization", {"x": FLAT["q"], "G": noise(32)}, {}),
    "embedding": (EMBED, EMBEDDINGS, {"opset": 11, "outputs": ("y", "counts", "sum")}),
    "embedding, bare": (
        EMBED,
        EMBEDDINGS | dict.fromkeys(("kinds", "KINDS", "m")),
        {"outputs": ("y", "counts")},
    ),
    "embedding, placed": (EMBED, EMBEDDINGS | {"places": PADDING[:1] + 2}, {"outputs": ("y", "counts")}),
}


def case(name, **options):
    op_type, inputs, attributes = (ATTENTIONS | OTHERS)[name]
    return one_node(op_type, inputs, **attributes, **options)


@pytest.mark.parametrize("symbolic", [False, True], ids=["fixed", "symbolic"])
@pytest.mark.parametrize("name", ATTENTIONS | OTHERS)
def test_it_unfuses_and_runs_on_our_kernels(name, symbolic):
    model, feed = case(name, symbolic=symbolic)
    plain = fusion.unfuse(model)
    onnx.checker.check_model(plain, full_check=True)
    assert model.graph.node[0].op_type not in {node.op_type for node in plain.graph.node}
    assert_same(run_on_onnxruntime(plain, feed), run_on_onnxruntime(model, feed), 1e-5)
    outcome = run_model(model, feed)
    reported = [each for each in outcome.fusions if each.kind == "attention" and each.fused]
    assert len(reported) == outcome.launches.count("attention") == (name in ATTENTIONS)


@pytest.mark.parametrize("name", ["plain", "bias", "flags", "rotary", "packed, padded", "embedding"])
def test_after_conversion_to_float16(name):
    outcome = run_model(*case(name), fp16=True, tolerance=MODEL_TOLERANCE["float16"])
    assert all("float16" in each.problem for each in outcome.fusions if each.kind == "attention")


@pytest.mark.parametrize("name", ["flat", "bias", "rotary", "RMS"])
def test_in_float16(name):
    run_model(*case(name, dtype="float16"), tolerance=2e-3)


def test_a_rotary_embedding_is_one_pass():
    model, feed = one_node(
        "RotaryEmbedding", {"x": HEADS["q"], "C": noise(2, 5, 4), "S": noise(2, 5, 4, seed=1)}
    )
    assert run_model(model, feed).launches == ["elementwise"]


def test_the_ends_and_starts_of_sequences():
    run_model(*one_node(MICROSOFT, PACKED | {"m": np.int32([5, 4, 2, 0])}, **OLD))


def test_the_lowest_number_hides_a_key_as_it_does_on_onnx_runtime():
    mask = np.where(flags(5, 7), 0, np.finfo(np.float32).min)
    [y] = run_model(*one_node("Attention", HEADS | {"m": mask})).results
    assert not y[:, :, 0].any()


def test_one_with_a_cache_stays_with_the_reason(caplog):
    past = {"m": None, "past_k": HEADS["k"], "past_v": HEADS["v"]}
    model, _ = one_node("Attention", HEADS | past, ("y", "keys", "values"))
    assert [node.op_type for node in fusion.unfuse(model).graph.node] == ["Attention"]
    assert "it has a cache" in caplog.text
    assert fusion.InferenceSession(model, Dry()).stats.cpu_nodes
    [finding] = fusion.check(model, runtime="migraphx").findings
    assert finding.command is None and "it has a cache" in finding.advice


@pytest.mark.parametrize("name", ["flags", "rotary", "RMS"])
def test_migraphx_cannot_parse_the_standard_ones(name):
    model, feed = case(name)
    [finding] = fusion.check(model, runtime="migraphx").findings
    assert (finding.verdict, finding.operator) == ("will-not-load", model.graph.node[0].op_type)
    assert finding.command.endswith("--runtime migraphx")
    mended = fusion.optimize(model, target="gfx1102", runtime="migraphx").model
    assert fusion.check(mended, runtime="migraphx").ok
    assert_same(run_on_onnxruntime(mended, feed), run_on_onnxruntime(model, feed), 1e-5)

    kept = fusion.optimize(model, target="gfx1102", kernels="hip")
    assert [node.op_type for node in kept.model.graph.node] == [finding.operator]
    assert {each.name: each.loads for each in kept.report.runtimes}["migraphx"] is False
    assert fusion.check(model).ok


def test_a_symbolic_batch_is_followed_from_one_layer_to_the_next():
    """Or the second could not tell that its mask has one length for each sequence."""
    model, feed = one_node(MICROSOFT, PACKED | {"m": np.int32([5, 2])}, **OLD, symbolic=True)
    model.graph.node[0].output[0] = "h"
    model.graph.initializer.append(numpy_helper.from_array(noise(32, 96) / 4, "V"))
    model.graph.node.append(
        helper.make_node("Attention", ["h", "V", "B", "m"], ["y"], domain="com.microsoft", num_heads=4)
    )
    assert run_model(model, feed).launches.count("attention") == 2
