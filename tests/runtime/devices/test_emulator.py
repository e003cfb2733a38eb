"""The emulator is worth what it catches. Each faulty kernel here stands beside its sound twin."""

import contextlib
import struct

import numpy as np
import pytest

from fusion.errors import DeviceError
from fusion.kernels.kernel import Kernel
from fusion.kernels.sources import flattened
from fusion.runtime.compilers.code_cache import build_all
from fusion.runtime.devices import open_device
from fusion.runtime.devices.protocol import Call
from fusion.targets import find_target

THREADS, BLOCKS = 64, 2
X = np.arange(BLOCKS * THREADS, dtype=np.float32)

SOURCE = """
struct Arguments { Input<float> x; Output<float> y; int test, fault; };
struct Shared { float values[THREADS]; };

constexpr unsigned RAW = 0x31004000;

DEVICE float from_buffer(Input<float> x, unsigned offset, unsigned range, unsigned flags) {
    const auto base = reinterpret_cast<unsigned long long>(x.data);
    return bit_cast<float>(buffer_load<4>({unsigned(base), unsigned(base >> 32), range, flags}, offset));
}

KERNEL tried(const Arguments a) {
    const int i = grid_index(), thread = thread_index();
    float* lds = block_memory<Shared>().values;
    switch (a.test) {
    case 0: return a.y.store(i, a.x[i + a.fault]);
    case 1: return a.y.store(i - a.fault, a.x[i]);
    case 2: return a.y.store(i, a.x.load<4>(4 + a.fault)[0]);
    case 3: {
        Pack<f16, 16> row;
        for (int e = 0; e < 16; ++e) row[e] = narrow(lane_index() % (a.fault ? 32 : 16));
        return a.y.store(i, __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(row, row, Pack<float, 8>{})[0]);
    }
    case 4:
        if (!a.fault || lane_index() > 0) __builtin_amdgcn_wmma_f32_16x16x16_f16_w32({}, {}, {});
        return;
    case 5:
        if (!a.fault || thread < 32) barrier();
        return;
    case 6:
        lds[thread + a.fault] = 0;
        return;
    case 7:
        lds[thread] = a.x[i];
        if (!a.fault) barrier();
        return a.y.store(i, lds[THREADS - 1 - thread]);
    case 8: {
        lds[thread] = a.x[i];
        barrier();
        const float opposite = lds[THREADS - 1 - thread];
        if (!a.fault) barrier();
        lds[thread] = -1;
        return a.y.store(i, opposite);
    }
    case 9: return a.y.store(i, from_buffer(a.x, 4 * (i + a.fault), 1u << 31, RAW));
    case 10: return a.y.store(i, from_buffer(a.x, 4 * i, 1u << 31, a.fault ? RAW & ~0x3f000 : RAW));
    case 11: return a.y.store(i, from_buffer(a.x, 4 * i, 4 * THREADS + 2 * a.fault, RAW));
    case 12: return a.y.store(i, from_buffer(a.x, 4 * i, 4 * THREADS, RAW & ~(a.fault << 28)));
    }
}
"""


@contextlib.contextmanager
def running(source, chip, folder):
    (folder / "tried.hip").write_text(source)
    kernel = Kernel("tried", "", "for a test", THREADS, lds_bytes=4 * THREADS)

    def flattened_here(_name, *others):
        return flattened(str(folder / "tried"), *others)

    with contextlib.closing(open_device(f"emulator:{chip}")) as device:
        with pytest.MonkeyPatch.context() as patch:
            for module in ("kernel", "layout"):
                patch.setattr(f"fusion.kernels.{module}.flattened", flattened_here)
            [(_, code, _)] = build_all(device.compiler, [kernel])
        function = device.load(kernel, code)

        def run(test, *, fault):
            # Neighbours, as in an arena: what leaves one buffer lands in the other.
            x = device.allocate(2 * X.nbytes)
            y, result = x + X.nbytes, np.empty_like(X)
            device.upload(x, X)
            arguments, regions = struct.pack("QQii", x, y, test, fault), ((x, y), (y, y + X.nbytes))
            device.launch(Call(kernel, function, (BLOCKS, 1), arguments, regions))
            device.download(result, y)
            return result

        yield run


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with running(f'#include "kernel.h"\n{SOURCE}', "gfx1102", tmp_path_factory.mktemp("kernel")) as run:
        yield run


@pytest.mark.parametrize(
    ("test", "message"),
    [
        (0, "4 bytes at offset 512 is outside its buffer, in thread 63 of block 1"),
        (1, "offset -4 is outside its buffer, in thread 0 of block 0"),
        (2, "16 bytes at offset 20 is misaligned"),
        (3, "lanes 16-31 to repeat"),
        (4, "only some lanes of a wave reached an instruction that needs them all"),
        (5, "only some threads of a block reached a barrier"),
        (6, "outside the LDS"),
        (9, "4 bytes at offset 512 is outside its buffer"),
        (10, "no format"),
        (11, "straddles the end of its range"),
    ],
)
def test_a_fault_is_reported_and_the_next_launch_works(run, test, message):
    with pytest.raises(DeviceError, match=message):
        run(test, fault=True)
    run(test, fault=False)


@pytest.mark.parametrize("test", [7, 8], ids=["before a read", "before a write"])
def test_a_missing_barrier_gives_wrong_numbers_in_every_block(run, test):
    mirrored = X.reshape(BLOCKS, THREADS)[:, ::-1]
    np.testing.assert_array_equal(run(test, fault=False).reshape(mirrored.shape), mirrored)
    assert (run(test, fault=True).reshape(mirrored.shape) != mirrored).any(axis=1).all()


def test_a_buffer_reads_zeros_past_its_range_unless_its_descriptor_checks_something_else(run):
    np.testing.assert_array_equal(run(12, fault=False), X * (X < THREADS))
    np.testing.assert_array_equal(run(12, fault=True), X)


@pytest.mark.parametrize("chip", ["gfx1102", "gfx942", "sm_90"])
def test_a_reduction_across_lanes_reaches_just_those_that_it_names(chip, tmp_path):
    source = """#include "wave.h"
    struct Arguments { Input<float> x; Output<float> y; int test, fault; };
    KERNEL tried(const Arguments a) {
        const auto add = [](double x, double y) { return x + y; };
        a.y.store(grid_index(), across_lanes(double(a.x[grid_index()]), a.test, add));
    }"""
    lanes = np.arange(X.size)
    with running(source, chip, tmp_path) as run:
        for bits in (0, 1, 6, 21, 31, find_target(chip).wave_size - 1):
            together = (lanes[:, None] | bits) == (lanes | bits)
            np.testing.assert_array_equal(run(bits, fault=False), together @ X)


def test_memory_that_nothing_wrote_reads_as_nan(run):
    assert np.isnan(run(5, fault=False)).all()
