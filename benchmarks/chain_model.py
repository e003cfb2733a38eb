"""Write a chain of blocks with about a given number of nodes and tiny weights.

python benchmarks/chain_model.py {conv-relu,conv-bn-relu,residual} NODES OUT.onnx
"""

import argparse

import numpy as np
import onnx
from onnx import helper, numpy_helper

CHANNELS = 4


class Builder:
    """Gives each node weights of its own, so that nothing can be merged."""

    def __init__(self):
        self.nodes, self.weights = [], []
        self._random = np.random.default_rng(0)

    def node(self, op_type, *inputs):
        index = len(self.nodes)
        self.nodes.append(helper.make_node(op_type, inputs, [f"v{index}"], name=f"n{index}"))
        return f"v{index}"

    def weight(self, *shape, mean=0):
        values = self._random.normal(mean, 0.01, shape).astype(np.float32)
        self.weights.append(numpy_helper.from_array(values, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def conv(self, x):
        return self.node("Conv", x, self.weight(CHANNELS, CHANNELS, 1, 1), self.weight(CHANNELS))

    def batch_norm(self, x):
        gamma, beta, mean, variance = (self.weight(CHANNELS, mean=each) for each in (1, 0, 0, 1))
        return self.node("BatchNormalization", x, gamma, beta, mean, variance)

    def relu(self, x):
        return self.node("Relu", x)


BLOCKS = {
    "conv-relu": lambda add, x: add.relu(add.conv(x)),
    "conv-bn-relu": lambda add, x: add.relu(add.batch_norm(add.conv(x))),
    "residual": lambda add, x: add.relu(add.node("Add", add.conv(add.relu(add.conv(x))), x)),
}


def chain(block, node_count):
    builder, value = Builder(), "x"
    while len(builder.nodes) < node_count:
        value = BLOCKS[block](builder, value)
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, CHANNELS, 8, 8])
        for name in ("x", value)
    )
    graph = helper.make_graph(builder.nodes, "chain", [x], [y], builder.weights)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("block", choices=BLOCKS)
    parser.add_argument("nodes", type=int)
    parser.add_argument("output")
    arguments = parser.parse_args()
    onnx.save(chain(arguments.block, arguments.nodes), arguments.output)


if __name__ == "__main__":
    main()
