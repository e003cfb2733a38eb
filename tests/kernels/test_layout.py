import pytest

from fusion.errors import DeviceError
from fusion.kernels.kernel import Kernel
from fusion.runtime.compilers.host import HostCompiler
from fusion.targets import find_target


def build(declarations, tmp_path):
    (tmp_path / "k.hip").write_text(f'#include "kernel.h"\n{declarations}\n')
    kernel = Kernel(str(tmp_path / "k"), "", "for a test")
    compiler = HostCompiler(find_target("gfx1102"), "-O0")
    without_entry_point = compiler.source(kernel).rpartition('extern "C"')[0]
    return compiler.compile(without_entry_point)


def test_what_is_read_right_builds(tmp_path):
    inner = "struct alignas(8) Inner { int a; Input<float> p; float b[3]; };"
    assert build(f"{inner} struct Arguments {{ int n; Inner inner[2]; Divisor d; long long q; }};", tmp_path)


@pytest.mark.parametrize(
    "declarations",
    [
        "struct Arguments { Input<float> x; int lengths[2 * 2]; };",
        "struct Arguments { Input<float> x; int grid[2][3]; };",
        "struct Inner { int a; }; struct Arguments { int n; Inner inner; Input<float> x; };",
    ],
    ids=["a computed length", "two dimensions", "a struct that is not aligned"],
)
def test_what_is_misread_does_not(declarations, tmp_path):
    with pytest.raises(DeviceError, match="misreads this struct"):
        build(declarations, tmp_path)
