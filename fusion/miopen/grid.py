"""Common layers, for a look at what a chip fuses when there is no model at hand."""

from fusion.algebra.epilogue import Epilogue
from fusion.algebra.problems import ConvProblem, Window

DTYPES = ("float32", "float16")
LAYERS = {
    # Channels, size, filters, taps, stride, groups.
    "7x7 stride 2": (3, 224, 64, 7, 2, 1),
    "3x3": (64, 56, 64, 3, 1, 1),
    "3x3 stride 2": (64, 56, 128, 3, 2, 1),
    "1x1": (256, 56, 64, 1, 1, 1),
    "3x3 depthwise": (96, 56, 96, 3, 1, 96),
}
EPILOGUES = {
    "Relu": Epilogue(bias=True, activation="Relu"),
    "Leaky": Epilogue(bias=True, activation="LeakyRelu", parameters=(0.1,)),
    "Relu6": Epilogue(bias=True, activation="Clip", parameters=(0, 6)),
    "Sigmoid": Epilogue(bias=True, activation="Sigmoid"),
    "SiLU": Epilogue(bias=True, activation="SiLU"),
    "HSwish": Epilogue(bias=True, activation="HardSwish"),
    "Z+Relu": Epilogue(bias=True, z=True, activation="Relu"),
}


def grid_row(dtype: str, layer: str) -> list[ConvProblem]:
    """The layer with each of `EPILOGUES`, at batch 1."""
    channels, size, filters, taps, stride, groups = LAYERS[layer]
    window = Window((taps, taps), (stride, stride), (1, 1), (taps // 2,) * 4)
    return [
        ConvProblem(dtype, 1, channels, (size, size), filters, window, groups, epilogue)
        for epilogue in EPILOGUES.values()
    ]


def grid() -> list[ConvProblem]:
    return [problem for dtype in DTYPES for layer in LAYERS for problem in grid_row(dtype, layer)]
