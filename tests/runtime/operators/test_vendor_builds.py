"""The operators' kernels build with the real hipRTC and NVRTC, and need no scratch memory on AMD."""

import re
import subprocess

import pytest

from fusion.algebra.types import FLOATS
from fusion.runtime.compilers import compiler_for
from fusion.runtime.compilers.code_cache import build_all
from fusion.runtime.operators import CATALOG
from fusion.targets import find_target
from tests.runtime.operators.support import build
from tests.runtime.operators.test_layouts import NODES
from tests.runtime.operators.test_new_sizes import load
from tests.support import installed

pytestmark = pytest.mark.ci

_NOT_UNARY = {"BatchNormalization", "IsInf", "IsNaN", "Pow", "PRelu", "Swish"}
OTHERS = [
    "y = LogSoftmax(x)",
    "y = ReduceLogSumExp(x)",
    "y = LpPool<kernel_shape = [11, 11], p = 3>(x)",
    "i = Cast<to = 7>(x) y = ReduceMax(i)",
    "i = Cast<to = 7>(x) q = Div(i, i) r = Mod(q, i) s = Sign(r) a = Abs(s) y = Cast<to = 11>(a)",
    "a = IsInf(x) b = IsNaN(x) c = Or(a, b) m = Mod<fmod = 1>(x, x) p = Pow(m, x) y = Where(c, p, x)",
    """t = Constant<value_ints = [0, 0, -1, 2]>() grid = Reshape(x, t) p = GridSample(x, grid)
        y = GridSample<mode = "cubic", padding_mode = "reflection">(p, grid)""",
    """t = Constant<value_ints = [0, 0, 1, -1, 3]>() v = Reshape(x, t)
        y = GridSample<padding_mode = "border">(v, v)""",
    """i = Cast<to = 7>(x) depth = Constant<value_int = 5>() values = Constant<value_floats = [0.0, 1.0]>()
        y = OneHot(i, depth, values)""",
    """a = Constant<value_int = 3>() s = CumSum<reverse = 1, exclusive = 1>(x, a) i = Cast<to = 7>(s)
        c = CumSum(i, a) y = ArgMin(c)""",
    """i = Cast<to = 7>(x) s = ScatterElements(x, i, x) t = ScatterElements<reduction = "add">(s, i, x)
        u = Trilu(t) y = GatherElements(u, i)""",
    'i = Cast<to = 7>(x) y = Einsum<equation = "abcd,abed->ace">(i, i)',
]


def kernels(chip, fp16):
    unary = sorted(
        {name for name, each in CATALOG.items() if (each.operator, each.types) == ("pointwise", FLOATS)}
        - _NOT_UNARY
    )
    chain = " ".join(f"v{index + 1} = {name}(v{index})" for index, name in enumerate(unary))
    bodies = [*NODES, *OTHERS, f"v0 = Neg(x) {chain} y = Neg(v{len(unary)})"]
    for body in bodies:
        constants = NODES[body](16) if body in NODES else {}
        _, device = load(build(body, {"x": ["n", 16, "h", "w"]}, constants), chip, fp16=fp16)
        yield from (each for each in device.loaded if each.name not in ("gemm", "copy"))


@pytest.mark.parametrize(("chip", "fp16"), [("gfx1102", True), ("gfx90a", False)])
def test_hiprtc(chip, fp16, monkeypatch, tmp_path):
    rocm = installed("FUSE_TEST_ROCM", "hipRTC and LLVM's tools")
    monkeypatch.setenv("ROCM_PATH", str(rocm))
    scratch, path = {}, tmp_path / "kernel.hsaco"
    for kernel, code, _ in build_all(compiler_for(find_target(chip)), kernels(chip, fp16)):
        path.write_bytes(code)
        notes = subprocess.check_output([rocm / "bin" / "llvm-readelf", "--notes", path], text=True)
        scratch[str(kernel)] = int(re.search(r"\.private_segment_fixed_size:\s+(\d+)", notes)[1])
    assert len(scratch) > 20
    assert not {name: nbytes for name, nbytes in scratch.items() if nbytes}


def test_nvrtc():
    pytest.importorskip("cuda.bindings")
    built = list(build_all(compiler_for(find_target("sm_90")), kernels("sm_90", fp16=True)))
    assert len(built) > 20
    assert all(code.startswith(b"\x7fELF") for _, code, _ in built)
