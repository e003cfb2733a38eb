"""Undoes the one rewrite of ONNX Runtime's that costs us launches.

It turns MatMul and Add into Reshape, Gemm and Reshape. A product with no bias stays as it was, and so no
longer shares its input, and its launch, with the others.
"""

import onnx_ir as ir

from fusion.graph.editing import (
    Names,
    constant,
    constant_tensor,
    input_at,
    is_op,
    remove,
    sole_reader,
    take_over,
)

_ITS_RESHAPE = "gemm_input_reshape"


def restore_products(model: ir.Model) -> None:
    names = Names(model)
    for gemm in [each for each in model.graph if is_op(each, "Gemm") and _is_from_matmul(each)]:
        rows, weights, bias = gemm.inputs
        reshape = rows.producer() if rows else None
        assert reshape is not None
        product = ir.Node("", "MatMul", [reshape.inputs[0], weights], name=gemm.name)
        add = ir.Node("", "Add", [product.outputs[0], bias], name=names.fresh(f"{gemm.name}_bias"))
        product.outputs[0].name = names.fresh(f"{gemm.outputs[0].name}_product")
        take_over(add.outputs[0], gemm.outputs[0])
        add.outputs[0].shape = None
        gemm.prepend([product, add])
        remove(gemm)


def _is_from_matmul(gemm: ir.Node) -> bool:
    """The result then has more axes and the same elements, which the Reshape after it does not notice."""
    rows, weights, bias = (input_at(gemm, index) for index in range(3))
    before, after = rows.producer() if rows else None, sole_reader(gemm.outputs[0])
    if not (before and after and is_op(before, "Reshape") and is_op(after, "Reshape")):
        return False
    matrix, vector, target = constant_tensor(weights), constant_tensor(bias), constant(input_at(after, 1))
    shape = before.inputs[0].shape if before.inputs[0] else None
    settings = gemm.attributes
    return bool(
        _ITS_RESHAPE in (before.name or "")
        and not any(settings.get_int(name) for name in ("transA", "transB"))
        and all(settings.get_float(name, 1.0) == 1 for name in ("alpha", "beta"))
        and (matrix and vector and shape and len(vector.shape) == 1 and shape[-1] == matrix.shape[0])
        and (target is not None and target.all())
    )
