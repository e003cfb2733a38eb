"""`fusion.unfuse`"""

import os
from typing import Any, TypeVar, overload

import onnx_ir as ir

from fusion.files import interop
from fusion.passes.unfuse import rewrite

M = TypeVar("M")


@overload
def unfuse(model: str | os.PathLike[str]) -> ir.Model: ...
@overload
def unfuse(model: M) -> M: ...
def unfuse(model: Any) -> Any:
    """A copy of `model` with standard operators in the place of our fused nodes and ONNX Runtime's.

    It is of the kind that was given; an `onnx_ir.Model` for a path. An operator with no standard form
    stays, and is logged as a warning.

    Raises:
        ModelError: A node is malformed, or its weights were reordered by ORT_ENABLE_ALL.
    """
    private = interop.to_ir(model)
    rewrite.unfuse(private)
    return interop.converter_to_kind_of(model)(private)
