"""The MIOpen double, and problems to put to it."""

import enum
import subprocess
from pathlib import Path

from fusion.algebra.epilogue import Epilogue
from fusion.algebra.problems import ConvProblem, Window
from fusion.runtime.devices.emulator import Emulator
from fusion.targets import find_target

DOUBLES = Path(__file__).with_name("doubles")
RELU = Epilogue(bias=True, activation="Relu")


class Filters(enum.IntEnum):
    """The filter counts at which the double misbehaves."""

    CRASHES = 13
    HANGS = 17
    WRONG = 19
    NOT_BUILT = 23
    NO_SOLVER = 29
    TWO_LAUNCHES = 31
    SKIPS_ONE = 37
    LEAKY_ONLY = 41
    MISCOMPILED = 43
    DIRECT = 44


class EmulatedGpu(Emulator):
    """A device that MIOpen may share: the double computes in the emulator's memory."""

    stream = 0

    def __init__(self):
        super().__init__(find_target("gfx1030"))

    def select(self):
        pass


def build_rocm(root, *flags, hip=None):
    """A ROCm installation of doubles. Its HIP, unless given, is not taken for the one of this process."""
    lib = root / "lib"
    lib.mkdir(exist_ok=True)
    shared = ["c++", "-std=c++17", "-shared", "-fPIC"]
    if hip is None:
        hip = lib / "libdouble.so"
        subprocess.run([*shared, DOUBLES / "hip.cpp", f"-Wl,-soname,{hip.name}", "-o", hip], check=True)
        (lib / "libamdhip64.so.0").symlink_to(hip)
    linking = ["-Wl,--no-as-needed,-rpath,$ORIGIN", hip, "-ldl", "-o", lib / "libMIOpen.so.1"]
    subprocess.run([*shared, *flags, DOUBLES / "miopen.cpp", *linking], check=True)
    return root


def problem(
    filters=8, epilogue=RELU, *, dtype="float32", batch=1, channels=4, size=(6, 7), groups=1, **window
):
    rank = len(size)
    defaults = {
        "kernel": (3,) * rank,
        "strides": (1,) * rank,
        "dilations": (1,) * rank,
        "pads": (1, 1) * rank,
    }
    return ConvProblem(
        dtype, batch, channels, size, int(filters), Window(**defaults | window), groups, epilogue
    )
