"""A Softmax that is spelled out, and what only looks like one."""

from tests.passes.support import Cases, assert_equivalent, optimize

cases = Cases()
SPELLED = "ReduceMax Sub Exp ReduceSum Div"


def spelled(n, axes=(-1,), *, peak_axes=None, peak_of=None, is_log=False, keepdims=1):
    def reduce(op, x, axes, since, **more):
        return op(x, [*axes], **more) if n.opset >= since else op(x, axes=axes, **more)

    shifted = n.Sub(n.x, reduce(n.ReduceMax, peak_of or n.x, peak_axes or axes, 18))
    powers = n.Exp(shifted)
    total = reduce(n.ReduceSum, powers, axes, 13, keepdims=keepdims)
    return n.Sub(shifted, n.Log(total)) if is_log else n.Div(powers, total)


for opset in (11, 13, 18):
    cases.add(f"at opset {opset}", spelled, "Softmax", opset=opset)
    cases.add(f"its logarithm at opset {opset}", lambda n: spelled(n, is_log=True), "LogSoftmax", opset=opset)
cases.add("an inner axis", lambda n: spelled(n, [1], peak_axes=[-3]), "Softmax")
cases.add("an inner axis before opset 13", lambda n: spelled(n, [1]), SPELLED, opset=12)
cases.add("two axes", lambda n: spelled(n, [2, 3]), SPELLED)
cases.add("a maximum along another axis", lambda n: spelled(n, peak_axes=[2]), SPELLED)
cases.add("the maximum of something else", lambda n: spelled(n, peak_of=n.input()), SPELLED)
cases.add("a sum that drops its axis", lambda n: spelled(n, keepdims=0), SPELLED, shape=(6, 6))


@cases.each
def test_what_is_left_gives_the_same_results(case):
    model, feeds = case.model()
    assert optimize(model).nodes == case.nodes
    assert_equivalent(model, feeds)
