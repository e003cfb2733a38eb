"""Runs the kernel files on the host, taking the chosen chip's branches. See machine.cpp."""

import ctypes
import functools
import random
import re
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from fusion.errors import DeviceError
from fusion.kernels.kernel import Kernel
from fusion.runtime.compilers.code_cache import build
from fusion.runtime.compilers.host import EMULATOR_FOLDER, ENTRY_POINT, HostCompiler
from fusion.runtime.devices.emulator.shuffling import Shuffled
from fusion.runtime.devices.protocol import Call, Memory
from fusion.support.native import open_library
from fusion.targets import TARGETS, Target

_ALIGNMENT = 256
_POISON = 0xFF
"""Fills fresh memory, so that reading what nothing wrote gives NaN."""
_loading = threading.Lock()


class _Launch(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("kernel", "arguments", "regions")),
        *(
            (name, ctypes.c_uint)
            for name in ("region_count", "blocks_x", "blocks_y", "threads", "wave_size", "lds_bytes")
        ),
        ("generation", ctypes.c_int),
    )


class Emulator:
    location = (Memory.HOST, 0)
    least_overlap = 0.0

    def __init__(self, target: Target, seed: int = 0) -> None:
        """`seed` decides the orders in which recorded calls run."""
        self._chance = random.Random(seed)
        self.name = f"emulated {target.name}"
        self.target = target
        generation = re.match(r"gfx(1[0-9]|[0-9])", target.name)
        self._generation = int(generation[1]) if generation else 0
        self.compiler = HostCompiler(target)
        self.allocations: dict[int, npt.NDArray[np.uint8]] = {}
        with _loading:
            self._machine = _machine()

    def stream_handle(self) -> None:
        """It has no queue: each call does its work at once."""

    def load(self, kernel: Kernel, code: bytes) -> Any:
        return ctypes.cast(getattr(open_library(code), ENTRY_POINT), ctypes.c_void_p)

    def allocate(self, nbytes: int) -> int:
        try:
            block = np.full(nbytes + _ALIGNMENT, _POISON, np.uint8)
        except MemoryError as error:
            raise DeviceError(f"the emulator is out of memory for {nbytes} bytes") from error
        block = block[-block.ctypes.data % _ALIGNMENT :][:nbytes]
        self.allocations[block.ctypes.data] = block
        return block.ctypes.data

    def free(self, address: int) -> None:
        del self.allocations[address]

    def upload(self, address: int, array: npt.NDArray[Any]) -> None:
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def download(self, array: npt.NDArray[Any], address: int) -> None:
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        ctypes.memmove(destination, source, nbytes)

    def synchronize(self) -> None:
        pass

    def synchronize_all(self) -> None:
        pass

    def launch(self, call: Call) -> None:
        regions, arguments = np.array(call.regions, np.uintp), np.frombuffer(call.arguments, np.uint64)
        pointers = (call.function, arguments.ctypes.data, regions.ctypes.data)
        shape = (*call.grid, call.kernel.threads, self.target.wave_size, call.kernel.lds_bytes)
        request = _Launch(*pointers, len(regions), *shape, self._generation)
        if fault := self._machine.fuse_launch(ctypes.byref(request)):
            raise DeviceError(f"{call.kernel}: {fault.decode()}")

    def record(self, calls: Sequence[Call]) -> Shuffled:
        return Shuffled(self.launch, tuple(calls), self._chance)

    def time(self, enqueue: Callable[[], None]) -> float:
        start = time.perf_counter()
        enqueue()
        return (time.perf_counter() - start) * 1000

    def close(self) -> None:
        self.allocations.clear()


@functools.cache
def _machine() -> ctypes.CDLL:
    files = ("machine.h", "instructions.h", "buffers.h", "machine.cpp")
    source = "".join((EMULATOR_FOLDER / file).read_text(encoding="utf-8") for file in files)
    source = re.sub(r'#pragma once|#include ".*"', "", source)
    # A fortified longjmp refuses to change stacks.
    code, _ = build(HostCompiler(TARGETS["gfx1102"], "-O3"), "#undef _FORTIFY_SOURCE\n" + source)
    machine = open_library(code, ctypes.RTLD_GLOBAL)  # the kernels call into it
    machine.fuse_launch.restype = ctypes.c_char_p
    return machine
