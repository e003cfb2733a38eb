"""A variant of a kernel file, its full source for a chip, and one launch of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from fusion.algebra.problems import Window
from fusion.kernels import layout
from fusion.kernels.architectures import architecture_of, instruction_for
from fusion.kernels.slices import Slice
from fusion.kernels.sources import flattened
from fusion.kernels.tensor import Tensor, ceil_div
from fusion.targets import Family, Target

GENERATED = "generated.h"
"""A kernel file includes this name to get its variant's definitions."""
THREADS = 256
"""Per block, unless a kernel has reasons of its own."""
BUFFER_BYTES = 2**31

DEVICE_TYPES = {
    "float32": "float",
    "float16": "f16",
    "float64": "double",
    "bool": "bool",
    "int8": "signed char",
    "uint8": "unsigned char",
    "int16": "short",
    "uint16": "unsigned short",
    "int32": "int",
    "uint32": "unsigned",
    "int64": "long long",
    "uint64": "unsigned long long",
}


@dataclass(frozen=True)
class Kernel:
    """What a code object is built from. It holds no batch and no size."""

    name: str
    """Of the file in `source/`, and of the function in it."""
    definitions: str
    label: str
    """Tells variants apart for a reader."""
    threads: int = THREADS
    lds_bytes: int = 0
    family: Family = Family.FMA
    """The branch of matrix.h that it takes."""
    title: str = ""
    """What reports call it, if not by its name."""
    uses_buffers: bool = False
    """With buffer loads and 32-bit offsets, every tensor must be under `BUFFER_BYTES`."""
    occupancy: int = 2
    """What the compiler must leave registers for: on AMD waves of a SIMD, on NVIDIA blocks of a unit."""
    minds_nans: bool = False
    """Whether it is slow on them, so that it must not be timed on whatever memory holds."""
    trial: Callable[[], Trial] | None = field(default=None, compare=False, repr=False)
    """Unless it is plain: what a GPU must get right before it is trusted with this variant."""

    def source(self, target: Target, extra_headers: Path | None = None) -> str:
        """One self-contained text. Includes of headers that are in neither folder stay as they are."""
        macros = {
            "VENDOR_AMD" if target.is_amd else "VENDOR_NVIDIA": 1,
            f"MATRIX_{self.family.name}": 1,
            "MATRIX_CHUNKS": self.family.chunks,
            "HAS_DEEP_MFMA": int("16x16x32" in instruction_for("int8", target).mnemonic),
            "BUFFER_FLAGS": architecture_of(target).buffer_flags if self.uses_buffers else 0,
            "WAVE_SIZE": target.wave_size,
            "THREADS": self.threads,
            "OCCUPANCY": self.occupancy,
            "LDS_BYTES": self.lds_bytes,
        }
        head = "".join(f"#define {name} {value}\n" for name, value in macros.items())
        body = flattened(self.name, target.is_amd, extra_headers)
        return head + body.replace(f'#include "{GENERATED}"', self.definitions) + layout.assertions(self.name)

    @property
    def is_plain(self) -> bool:
        return self.family is Family.FMA and not self.uses_buffers

    def reaching(self, tensors: Iterable[Tensor]) -> Kernel:
        """Itself, or the variant with pointers if one of these is too large for a buffer."""
        if not self.uses_buffers or all(map(_fits_a_buffer, tensors)):
            return self
        return replace(self, label=f"{self.label} by pointers", uses_buffers=False)

    def __str__(self) -> str:
        return f"{self.name} {self.label}"


def _fits_a_buffer(tensor: Tensor) -> bool:
    return tensor.storage.nbytes < BUFFER_BYTES or tensor.span * tensor.dtype.itemsize < BUFFER_BYTES


Argument: TypeAlias = Tensor | int | float | Sequence["Argument"] | Mapping[str, "Argument"] | None


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    grid: tuple[int, int]
    """In blocks."""
    arguments: Mapping[str, Argument]
    """By the field names of the kernel file's `struct Arguments`."""
    operations: int = 0
    """The floating-point operations that the job needs, for a profile's floor."""
    plain: Callable[[], Launch] | None = None
    """If its kernel has a trial: the same job with no matrix instruction, buffer load or split depth."""
    sliced: Callable[[Slice], Launch] | None = None
    """The same sums, in the same order, for some of the images. It may raise `IndivisibleError`."""

    @staticmethod
    def per_item(
        kernel: Kernel,
        items: int,
        arguments: Mapping[str, Argument],
        operations: int = 0,
        sliced: Callable[[Slice], Launch] | None = None,
    ) -> Launch:
        """A thread for each of `items`."""
        return Launch(kernel, (ceil_div(items, kernel.threads), 1), arguments, operations, sliced=sliced)


class Trial(NamedTuple):
    """A small launch on constants."""

    launch: Launch
    result: Tensor
    """Contiguous."""
    expected: npt.NDArray[np.float64]


def define_window(window: Window) -> str:
    names = ("KERNEL_HEIGHT", "KERNEL_WIDTH", "STRIDE_Y", "STRIDE_X", "DILATION_Y", "DILATION_X")
    return define(**dict(zip(names, window.kernel + window.strides + window.dilations, strict=True)))


def define(**constants: bool | int | np.dtype[Any]) -> str:
    """C++ definitions of constants, and of types where the value is a dtype."""
    return "\n".join(
        f"using {name} = {DEVICE_TYPES[value.name]};"
        if isinstance(value, np.dtype)
        else f"constexpr {'bool' if isinstance(value, bool) else 'int'} {name} = {str(value).lower()};"
        for name, value in constants.items()
    )
