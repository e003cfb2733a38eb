"""Write a chain of residual blocks with a given number of nodes and tiny weights.

python benchmarks/chain_model.py NODES OUT.onnx
"""

import sys

import numpy as np
import onnx
from onnx import helper, numpy_helper

CHANNELS = 4
NODES_PER_BLOCK = 5


def chain(node_count):
    """Each block is Conv, Relu, Conv, Add and Relu, with weights of its own, so nothing can be merged."""
    random = np.random.default_rng(0)
    nodes, weights = [], []

    def node(op_type, *inputs):
        nodes.append(helper.make_node(op_type, inputs, [f"v{len(nodes)}"], name=f"n{len(nodes)}"))
        return nodes[-1].output[0]

    def weight(*shape):
        values = random.normal(0, 0.01, shape).astype(np.float32)
        weights.append(numpy_helper.from_array(values, f"w{len(weights)}"))
        return weights[-1].name

    def conv(x):
        return node("Conv", x, weight(CHANNELS, CHANNELS, 1, 1), weight(CHANNELS))

    value = "x"
    for _ in range(node_count // NODES_PER_BLOCK):
        value = node("Relu", node("Add", conv(node("Relu", conv(value))), value))
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, CHANNELS, 8, 8])
        for name in ("x", value)
    )
    graph = helper.make_graph(nodes, "chain", [x], [y], weights)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


if __name__ == "__main__":
    onnx.save(chain(int(sys.argv[1])), sys.argv[2])
