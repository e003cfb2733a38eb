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

THREADS, BLOCKS = 64, 2
X = np.arange(BLOCKS * THREADS, dtype=np.float32)

SOURCE = """
struct Arguments { Input<float> x; Output<float> y; int test, fault; };
struct Shared { float values[THREADS]; };

KERNEL faulty(const Arguments a) {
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
    }
}
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    (folder / "faulty.hip").write_text(f'#include "kernel.h"\n{SOURCE}')
    kernel = Kernel("faulty", "", "for a test", THREADS, lds_bytes=4 * THREADS)

    def flattened_here(_name, *others):
        return flattened(str(folder / "faulty"), *others)

    with contextlib.closing(open_device("emulator:gfx1102")) as device:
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


def test_memory_that_nothing_wrote_reads_as_nan(run):
    assert np.isnan(run(5, fault=False)).all()
