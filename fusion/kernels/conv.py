"""Which convolutions our kernels accept."""

from fusion.errors import UnsupportedError
from fusion.problem import ConvProblem
from fusion.targets import Target


def kernel_name(problem: ConvProblem, target: Target) -> str:
    """The kernel that executes `problem` in one launch. Raises `UnsupportedError` with the reason."""
    if problem.dtype not in ("float32", "float16"):
        raise UnsupportedError(f"no kernel computes in {problem.dtype}")
    if problem.window.rank > 2:
        raise UnsupportedError(f"no kernel computes a {problem.window.rank}-D convolution")
    return f"implicit GEMM on {target.family.value if problem.dtype == 'float16' else 'FMA'}"
