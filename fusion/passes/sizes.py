"""What is proven about the shape of a value."""

import onnx_ir as ir


def same_shape(a: ir.Value, b: ir.Value) -> bool:
    if a.shape is None or a.shape != b.shape:
        return False
    return all(dim >= 0 if isinstance(dim, int) else dim.value not in (None, "", "?") for dim in a.shape)
