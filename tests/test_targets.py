import pytest

from fusion.errors import UsageError
from fusion.targets import Family, find_target


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (" GFX1102 ", "gfx1102"),
        ("gfx90a:sramecc+:xnack-", "gfx90a"),
        ("RX 7600", "gfx1102"),
        ("AMD Radeon RX 7900 XTX", "gfx1100"),
        ("7900xtx", "gfx1100"),
        ("Radeon 780M Graphics", "gfx1103"),
        ("Instinct MI300X", "gfx942"),
        ("sm_90", "sm_90"),
    ],
)
def test_a_target_is_found_as_people_spell_it(text, name):
    assert find_target(text).name == name


@pytest.mark.parametrize(
    ("name", "family", "wave_size"),
    [
        ("gfx9-generic", Family.FMA, 64),
        ("gfx9-4-generic", Family.MFMA, 64),
        ("gfx10-1-generic", Family.FMA, 32),
        ("gfx10-3-generic", Family.DOT2, 32),
        ("gfx11-generic", Family.WMMA_GFX11, 32),
        ("gfx12-generic", Family.WMMA_GFX12, 32),
    ],
)
def test_a_generic_target_takes_the_instructions_that_all_its_chips_have(name, family, wave_size):
    target = find_target(name)
    assert (target.name, target.family, target.wave_size) == (name, family, wave_size)


def test_a_chip_without_a_row_keeps_its_name_and_takes_its_relatives_instructions():
    target = find_target("gfx941")
    assert (target.name, target.family, target.wave_size) == ("gfx941", Family.MFMA, 64)


@pytest.mark.parametrize(
    ("text", "advice"),
    [("gfx11022", "did you mean gfx1102"), ("", "such as gfx1102"), ("gfx90a:fast", "unknown feature")],
)
def test_an_unknown_target_gets_advice(text, advice):
    with pytest.raises(UsageError, match=advice):
        find_target(text)


@pytest.mark.parametrize(("name", "wave_size"), [("gfx701", 64), ("gfx1250", 32)])
def test_a_chip_of_a_generation_that_has_no_row_takes_plain_arithmetic(name, wave_size):
    target = find_target(name)
    assert (target.name, target.family, target.wave_size) == (name, Family.FMA, wave_size)
