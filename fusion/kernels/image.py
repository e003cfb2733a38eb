"""The arguments that say where a convolution's window lies in its image."""

from fusion.algebra.problems import ConvProblem
from fusion.kernels.kernel import Argument


def image_arguments(problem: ConvProblem) -> dict[str, Argument]:
    names = ("height", "width", "output_height", "output_width", "pad_top", "pad_left")
    values = (*problem.input_shape[2:], *problem.output_shape[2:], *problem.window.pads[:2])
    return dict(zip(names, values, strict=True))
