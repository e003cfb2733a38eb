"""Putting nodes that an `Emitter` collected in the place of one."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from fusion.graph.editing import Names, add_initializer, is_op, remove, take_over

_LAYERS = ("Conv", "ConvInteger", "Gemm", "MatMul", "MatMulInteger")


class Splicer:
    def __init__(self, model: ir.Model) -> None:
        self.names = Names(model)
        self._constants: dict[tuple[ir.Graph, ir.DataType, tuple[int, ...], bytes], ir.Value] = {}

    def replace(self, node: ir.Node, nodes: Sequence[ir.Node], results: Mapping[ir.Value, ir.Value]) -> None:
        """`results` are by the value that each replaces. A walk at `node` comes to the new ones next."""
        assert node.graph is not None
        stem = node.outputs[0].name or node.op_type
        steps = []
        for step in nodes:
            if is_op(step, "Constant"):
                step.outputs[0].replace_all_uses_with(self._initializer(node.graph, step))
            else:
                for output in step.outputs:
                    output.name = self.names.fresh(f"{stem}_{step.op_type}")
                steps.append(step)
        anchors = [step for step in steps if is_op(step, "Softmax")] or steps
        heir = next((step for step in anchors if is_op(step, *_LAYERS)), anchors[-1])
        heir.name, heir.doc_string = node.name, node.doc_string
        heir.metadata_props.update(node.metadata_props)
        for old, new in results.items():
            if old.name:
                take_over(new, old)
        node.append(steps)
        remove(node)

    def _initializer(self, graph: ir.Graph, constant: ir.Node) -> ir.Value:
        """One for all the readers of a number in a graph."""
        tensor = constant.attributes["value"].as_tensor()
        key = (graph, tensor.dtype, tuple(tensor.shape.numpy()), tensor.tobytes())
        if key not in self._constants:
            self._constants[key] = add_initializer(graph, self.names.fresh("constant"), tensor)
        return self._constants[key]
