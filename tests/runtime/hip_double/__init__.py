"""A Radeon for the real hip-python: a double of libamdhip64 that hands its launches to the emulator.

A process has one HIP runtime, so the double needs a process of its own, whose `ROCM_PATH` is the
folder that `build_rocm` filled. There, `plugged_in` provides the GPU, and
`python -m tests.runtime.hip_double CHIP ARGUMENTS...` is `fuse ARGUMENTS...` on it.
"""

import contextlib
import ctypes
import gc
import itertools
import os
import subprocess
import sys
import traceback
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path
from unittest import mock

from fusion.miopen.portable.finder import find_rocm
from fusion.runtime.compilers import code_cache
from fusion.runtime.compilers.host import HostCompiler
from fusion.runtime.devices import gpu, open_device
from fusion.runtime.devices.protocol import Call
from tests.support import REPOSITORY

LIBRARY = "libamdhip64.so.6"

_NO_BINARY_FOR_GPU = 209
_Load = CFUNCTYPE(c_int, c_void_p, POINTER(c_int))
_Find = CFUNCTYPE(c_int, c_int, c_char_p)
_Run = CFUNCTYPE(c_int, c_int, POINTER(c_uint), c_void_p, c_size_t, POINTER(c_size_t), c_size_t)


class Bench(ctypes.Structure):
    """The double's settings and counts; see libamdhip64.cpp."""

    _fields_ = (
        ("chips", ctypes.c_char * 64 * 4),
        ("integrated", c_int),
        ("multiprocessors", c_int),
        ("lazy", c_int),
        ("memory_bytes", c_size_t),
        ("load", _Load),
        ("find", _Find),
        ("run", _Run),
        ("used_bytes", c_size_t),
        ("live_objects", c_size_t),
        ("uploaded_bytes", c_size_t),
        ("downloaded_bytes", c_size_t),
        ("graph_launches", c_size_t),
        ("pinned_bytes", c_size_t),
        ("pinned_limit", c_size_t),
        ("pageable_copies", c_size_t),
        ("mallocs", c_size_t),
        ("forks", c_size_t),
        ("fault", c_int),
    )

    def plug_in(self, *chips):
        for slot, chip in itertools.zip_longest(self.chips, chips, fillvalue=""):
            slot.value = chip.encode()


def build_rocm(root, real_rocm=None):
    """Fills `root`/lib. Without the hipRTC of `real_rocm`, the host's compiler makes the code objects.

    As on a machine with no development packages, no library has a name without a version.
    """
    lib = root / "lib"
    lib.mkdir(parents=True, exist_ok=True)
    for library in (real_rocm / "lib").iterdir() if real_rocm else ():
        if not library.name.startswith("libamdhip64") and library.suffix != ".so":
            (lib / library.name).symlink_to(library)
    source = Path(__file__).with_name("libamdhip64.cpp").read_text()
    code, _ = code_cache.build(HostCompiler(None, "-O0"), source)
    (lib / LIBRARY).write_bytes(code)
    return root


@contextlib.contextmanager
def plugged_in(chip="gfx1102", *, multiprocessors=16, memory_bytes=2**32, lazy=False):
    """Yields the `Bench`, and fails if the block leaks anything.

    Under `lazy`, whatever else reads the GPU's memory must call hipStreamSynchronize first.
    """
    rocm = find_rocm()
    bench = Bench.in_dll(ctypes.CDLL(rocm.hip), "double_bench")
    bench.plug_in(chip)
    bench.multiprocessors, bench.memory_bytes = multiprocessors, memory_bytes
    bench.lazy, bench.fault, bench.integrated, bench.pinned_limit = lazy, 0, 0, 2**30
    programs = _Programs(chip, is_hiprtc=rocm.hiprtc is not None)
    bench.load, bench.find, bench.run = _Load(programs.load), _Find(programs.find), _Run(programs.run)
    real_load, before = gpu.Gpu.load, bench.live_objects

    def load(device, kernel, code):
        programs.announced.append((kernel, code))
        return real_load(device, kernel, code)

    with (
        mock.patch.object(gpu.Gpu, "load", load),
        mock.patch.object(gpu, "compiler_for", gpu.compiler_for if programs.is_hiprtc else HostCompiler),
    ):
        try:
            yield bench
            gc.collect()
            assert bench.live_objects <= before, f"{bench.live_objects - before} HIP objects leaked"
        finally:
            bench.plug_in()


class _Programs:
    """Runs, for each code object that is loaded, the emulator's build of the same kernel."""

    def __init__(self, chip, is_hiprtc):
        self.chip, self.is_hiprtc = chip.partition(":")[0], is_hiprtc
        self.announced = []
        self._emulator = open_device(f"emulator:{chip}")
        self._functions = {}

    def load(self, image, program):
        for index, (_, code) in reversed(list(enumerate(self.announced))):
            if ctypes.cast(code, c_void_p).value == image:
                program[0] = index
                is_for_chip = f"amdgcn-amd-amdhsa--{self.chip}".encode() in code
                return 0 if is_for_chip or not self.is_hiprtc else _NO_BINARY_FOR_GPU
        return _NO_BINARY_FOR_GPU

    def find(self, program, name):
        kernel, code = self.announced[program]
        return b"\0" + name + b".kd\0" in code if self.is_hiprtc else name.decode() == kernel.name

    def run(self, program, shape, arguments, nbytes, regions, region_count):
        kernel, code = self.announced[program]
        try:
            assert shape[2:6] == [1, kernel.threads, 1, 1]
            assert not self.is_hiprtc or nbytes == _declared_argument_bytes(code)
            bounds = regions[: 2 * region_count]
            buffers = tuple(zip(bounds[::2], bounds[1::2], strict=True))
            packed = ctypes.string_at(arguments, nbytes)
            self._emulator.launch(Call(kernel, self._function(kernel), tuple(shape[:2]), packed, buffers))
        except Exception:
            traceback.print_exc()
            return 1
        return 0

    def _function(self, kernel):
        if kernel not in self._functions:
            [(_, code, _)] = code_cache.build_all(self._emulator.compiler, [kernel])
            self._functions[kernel] = self._emulator.load(kernel, code)
        return self._functions[kernel]


def _declared_argument_bytes(code):
    """The size of the kernel's one parameter, from the MessagePack metadata that AMD's compiler wrote."""
    number = code.partition(b"\xa5.args")[2].partition(b"\xa5.size")[2]
    width = {0xCC: 1, 0xCD: 2}.get(number[0])
    return int.from_bytes(number[1 : 1 + width], "big") if width else number[0]


def run_python(rocm, *arguments, **variables):
    """Runs Python in the repository, with the double of `build_rocm` as its HIP."""
    environment = os.environ | {"ROCM_PATH": str(rocm)} | variables
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=REPOSITORY, env=environment, capture_output=True, text=True, check=False
    )
