"""The reader of AMD's machine code, on listings short enough to count by eye."""

import machine_code
import pytest

from fusion.targets import find_target

WMMA = "v_wmma_f32_16x16x16_f16 v[0:7], v[8:15], v[16:23], v[0:7]"
LOAD = "buffer_load_b128 v[30:33], v40, s[0:3], 0 offen"
FMA, DUAL = "v_fmac_f32_e32 v0, v1, v2", "v_dual_fmac_f32 v0, v1, v2 :: v_dual_fmac_f32 v3, v4, v7"


def function(*loop, wave_size=32):
    """With a product before and after the loop."""
    lines = [FMA, *loop, f"s_cbranch_scc1 {2**16 - len(loop) - 1}", FMA, "s_endpgm"]
    code = tuple(machine_code.Instruction(4 * index, text) for index, text in enumerate(lines))
    return machine_code.Function("listed", 100, 20_000, 0, 128, wave_size, code)


@pytest.mark.parametrize(
    ("loop", "overlapped"),
    [
        ((LOAD, WMMA, WMMA, "s_waitcnt vmcnt(0)"), 2),
        ((LOAD, "s_waitcnt vmcnt(0) lgkmcnt(1)", WMMA, WMMA), 0),
        ((LOAD, "s_waitcnt lgkmcnt(0)", WMMA, "s_wait_loadcnt 0x0", WMMA), 1),
        ((LOAD, LOAD, "s_wait_loadcnt_dscnt 0x100", WMMA, "s_wait_loadcnt_dscnt 0x1", WMMA), 1),
        ((WMMA, "s_waitcnt vmcnt(0)", WMMA, LOAD), 1),
    ],
)
def test_overlap(loop, overlapped):
    issue = function(*loop).issue(find_target("gfx1102"), "float16")
    assert (issue.products, issue.overlapped) == (2, overlapped)


@pytest.mark.parametrize(
    ("chip", "dtype", "loop", "ceiling"),
    [
        (
            "gfx1102",
            "float16",
            (WMMA, *["v_add_nc_u32_e32 v1, v2, v3"] * 4, "v_mul_lo_u32 v1, v2, v3"),
            32 / 40,
        ),
        ("gfx1201", "float16", (WMMA, *["v_add_nc_u32_e32 v1, v2, v3"] * 4, "s_add_i32 s0, s0, 1"), 16 / 20),
        ("gfx1102", "float16", (WMMA, *["ds_load_b128 v[0:3], v4"] * 8), 32 / 64),
        ("gfx1102", "float32", (FMA, FMA), 1 / 2),
        ("gfx1102", "float32", (DUAL, FMA, FMA), 2 / 3),
        ("gfx942", "float16", ("v_mfma_f32_16x16x16_f16 a[0:3]", *["v_mov_b32_e32 v0, v1"] * 3), 1),
        ("gfx942", "float16", ("v_mfma_f32_16x16x16_f16 a[0:3]", "ds_read2_b64 v[0:3], v4"), 16 / 32),
    ],
)
def test_the_ceiling(chip, dtype, loop, ceiling):
    target = find_target(chip)
    issue = function(*loop, wave_size=target.wave_size).issue(target, dtype)
    assert machine_code.ceiling(issue, target, dtype) == pytest.approx(ceiling)


def test_the_lds_limits_the_waves():
    """Six blocks of four waves fit a pair of compute units, which has four SIMDs."""
    assert function(WMMA).waves_per_simd(find_target("gfx1102")) == 6


def test_the_usual_way_skips_arithmetic_but_no_load():
    move = "v_mov_b32_e32 v0, v1"
    listed = function("s_cbranch_scc1 2", LOAD, move, WMMA, "s_cbranch_vccz 3", move, move, move, WMMA)
    every, usual = (listed.issue(find_target("gfx1102"), "float16", usual=each) for each in (False, True))
    assert (every.others, usual.others, usual.products, usual.overlapped) == (4, 1, 2, 2)
