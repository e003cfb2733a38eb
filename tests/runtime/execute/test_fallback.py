"""Nodes that have no kernel, on ONNX Runtime's CPU provider."""

import itertools
import logging
import random
import sys
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import pytest

import fusion
from fusion.errors import MissingDependencyError, ModelError, UsageError
from fusion.runtime.load.partition import partition
from tests.runtime.models import assert_matches, noise, parse, two_convs, weights

X = noise(1, 8, 5, 6)
CONV = "Conv<pads = [1, 1, 1, 1]>"
SANDWICH = parse(
    f"""g (float[1, 8, h, w] x) => (float[1, 8, h, w] y, float[1, 8, h, w] early) {{
        a = {CONV}(x, W, B)
        early = Relu(a)
        [left] l = Hardmax(early)
        b = {CONV}(early, V)
        r0 = Relu(b)
        r = Hardmax(r0)
        c = {CONV}(l, W)
        d = Add(c, r)
        y = Relu(d)
    }}""",
    **weights(),
)


def load(model, **options):
    return fusion.InferenceSession(model, "emulator", **options)


def sides(session):
    [runner] = session._runners.values()
    return ["cpu" if piece.on_cpu else "device" for piece, _ in runner.stages]


def test_it_warns_once_names_the_nodes_and_matches(caplog):
    with caplog.at_level(logging.WARNING, "fusion"):
        session = load(SANDWICH)
        for x in (X, noise(1, 8, 3, 9)):
            assert_matches(session.run(None, {"x": x}), SANDWICH, {"x": x})
    [warning] = caplog.messages
    assert "2 nodes: Hardmax 'left'" in warning
    assert session.stats.cpu_nodes == ["left", "r"]
    assert sides(session) == ["device", "cpu", "device"]


def test_the_warning_shows_in_a_program_that_set_up_no_logging(capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    load(SANDWICH)
    assert capsys.readouterr().err.count("Hardmax 'left'") == 1


def test_pieces_that_no_chosen_output_needs_are_not_run():
    session = load(SANDWICH)
    session.run(None, {"x": X})
    launches = session.stats.launches
    session.run(["early"], {"x": X})
    assert 0 < session.stats.launches < launches


def test_it_can_be_forbidden():
    with pytest.raises(ModelError, match=r"CPU is forbidden.*Hardmax 'left'"):
        load(SANDWICH, cpu_fallback=False)


def test_only_a_model_that_falls_back_needs_onnx_runtime(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    load(two_convs()).run(None, {"x": X})
    with pytest.raises(MissingDependencyError, match=r"Hardmax.*pip install onnxruntime"):
        load(SANDWICH)


def test_an_operator_that_nobody_knows_is_refused_at_load():
    model = parse("g (float[2] x) => (float[2] y) { y = acme.Mystery(x) }", '"": 17, "acme": 1')
    with pytest.raises(ModelError, match="Mystery"):
        load(model)


def test_bodies_read_values_and_weights_from_around_them():
    model = parse(
        f"""g (float[1, 8, h, w] x, bool which, int64 turns) => (float[1, 8, h, w] y) {{
            a = {CONV}(x, W, B)
            outer = Relu(a)
            chosen = If(which) <
                then_branch = yes () => (float[1, 8, h, w] t) {{ c = {CONV}(outer, V)  t = Relu(c) }},
                else_branch = no () => (float[1, 8, h, w] e) {{ e = Neg(x) }}
            >
            looped = Loop(turns, , chosen) <
                body = turn (int64 i, bool go, float[1, 8, h, w] sum) => (bool on, float[1, 8, h, w] next) {{
                    on = Identity(go)  next = Add(sum, outer)
                }}
            >
            b = {CONV}(looped, V)
            y = Relu(b)
        }}""",
        **weights(),
    )
    session = load(model)
    assert sides(session) == ["device", "cpu", "device"]
    for which, turns in ((True, 0), (False, 3)):
        feed = {"x": X, "which": np.array(which), "turns": np.array(turns)}
        assert_matches(session.run(None, feed), model, feed)


def test_sequences_enter_pass_a_device_piece_and_leave():
    model = parse(
        f"""g (seq(float[1, 8, h, w]) given) => (seq(float[1, 8, h, w]) all) <int64 zero = {{0}}> {{
            x = SequenceAt(given, zero)
            longer = SequenceInsert(given, x)
            a = {CONV}(x, W, B)
            y = Relu(a)
            all = SequenceInsert(longer, y)
        }}""",
        **weights(),
    )
    session = load(model)
    [results] = session.run(None, {"given": [X]})
    assert sides(session) == ["cpu", "device", "cpu"]
    np.testing.assert_array_equal(results[:2], [X, X])
    assert_matches(session.run_on_device(None, {"given": [X]})[0][2:], _first_conv(), {"x": X})


def _first_conv():
    model = two_convs()
    del model.graph.output[0]
    return model


def test_a_shape_that_depends_on_the_data_is_planned_as_it_comes():
    model = parse(
        f"""g (float[1, 8, h, w] x, bool[?] keep) => (float[1, 8, h, ?] y) {{
            kept = Compress<axis = 3>(x, keep)
            a = {CONV}(kept, W, B)
            y = Relu(a)
        }}""",
        **weights(),
    )
    session = load(model)
    for keep in ([1, 0, 1, 1, 0, 0], [0, 0, 0, 0, 0, 1]):
        feed = {"x": X, "keep": np.array(keep, bool)}
        assert_matches(session.run(None, feed), model, feed)
    with pytest.raises(UsageError, match="smaller than the window"):
        session.run(None, {"x": X, "keep": np.zeros(6, bool)})


def test_a_shape_that_the_device_computes_is_brought_to_the_host():
    model = parse(
        """g (float[2] sizes, float[n] x) => (float[?, ?] y) {
            magnitudes = Abs(sizes)
            shape = Cast<to = 7>(magnitudes)
            laid_out = Reshape(x, shape)
            y = Relu(laid_out)
        }"""
    )
    session = load(model)
    for sizes in ([2, -6], [-4, 3]):
        feed = {"sizes": np.float32(sizes), "x": noise(12)}
        assert_matches(session.run(None, feed), model, feed)


def test_strings_and_absent_optional_inputs_reach_the_cpu():
    model = parse(
        """g (string[n] words, optional(float[1]) maybe) => (string[?] loud, bool has) {
            loud = StringNormalizer<case_change_action = "UPPER", locale = "C">(words)
            has = OptionalHasElement(maybe)
        }"""
    )
    loud, has = load(model).run(None, {"words": ["a", "b"]})
    assert list(loud) == ["A", "B"] and not has


def test_the_shape_of_a_tensor_that_no_kernel_can_hold_is_known():
    model = parse("g (string[n, m] words) => (int64[2] shape) { shape = Shape(words) }")
    np.testing.assert_array_equal(load(model).run(None, {"words": [["a", "b", "c"]]}), [[1, 3]])


def test_a_value_whose_type_only_onnx_runtime_knows_passes_between_pieces():
    model = parse(
        f"""g (float[1, 8, h, w] x, float[2, 2] m) => (float[?] u, float[1, 8, h, w] y) {{
            inverse = com.microsoft.Inverse(m)
            hard = Hardmax(x)
            a = {CONV}(hard, W, B)
            b = Relu(a)
            y = Hardmax(b)
            u = Einsum<equation = "ij,abcd->i">(inverse, y)
        }}""",
        '"": 17, "com.microsoft": 1',
        **weights(),
    )
    feed = {"x": X, "m": noise(2, 2)}
    assert_matches(load(model).run(None, feed), model, feed)


def test_a_rank_that_is_declared_wrongly_is_an_error_and_no_wrong_number():
    model = parse(
        """g (float[2, 2] x) => (int64 y, float[] z) <float[2, 2, 2] inverse> {
            inverse = com.microsoft.Inverse(x)  shape = Shape(inverse)  y = Size(shape)  z = Relu(inverse)
        }""",
        '"": 17, "com.microsoft": 1',
    )
    with pytest.raises(ModelError, match="'inverse' has 2 axes"):
        load(model).run(None, {"x": np.eye(2, dtype=np.float32)})


def test_a_failure_on_the_cpu_is_one_line_and_the_session_stays_usable():
    session = load(parse("g (float[a, b] x) => (float y) { y = Det(x) }"))
    with pytest.raises(UsageError, match="on the CPU failed") as caught:
        session.run(None, {"x": noise(2, 3)})
    assert "\n" not in str(caught.value)
    assert session.run(None, {"x": np.eye(2, dtype=np.float32)}) == [1]


@pytest.mark.parametrize("seed", range(30))
def test_no_order_of_the_nodes_has_fewer_pieces(seed):
    chance, values, nodes = random.Random(seed), [ir.val("x")], []
    for _ in range(6):
        nodes.append(ir.node("Sum", chance.choices(values, k=chance.randint(1, 2))))
        values += nodes[-1].outputs
    on_cpu = {node for node in nodes if chance.random() < 0.5}
    pieces = partition(
        ir.Graph(values[:1], values[1:], nodes=nodes), SimpleNamespace(refusals=on_cpu, on_host=(), cuts={})
    )

    def is_sorted(order):
        return all(
            value.producer() in (None, *order[:at]) for at, node in enumerate(order) for value in node.inputs
        )

    orders = filter(is_sorted, itertools.permutations(nodes))
    assert len(pieces) == min(len(list(itertools.groupby(order, on_cpu.__contains__))) for order in orders)
    assert is_sorted([node for piece in pieces for node in piece.nodes])
    assert all((node in on_cpu) == piece.on_cpu for piece in pieces for node in piece.nodes)
