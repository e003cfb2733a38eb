"""The chips: a row of data for each."""

import difflib
import enum
import re
from dataclasses import dataclass, replace

from fusion.errors import UsageError


class Family(enum.Enum):
    """A row for each way to multiply matrices. Each has a branch in `kernels/source/matrix.h`."""

    FMA = "FMA", 1, (32, 64)
    DOT2 = "packed dot products", 1, (32, 64)
    WMMA_GFX11 = "WMMA (gfx11)", 2, (32,)
    WMMA_GFX12 = "WMMA (gfx12)", 2, (32,)
    MFMA = "MFMA", 4, (64,)
    MMA = "mma.sync", 2, (32,)

    chunks: int
    """The depth of one `Matrix::multiply`, in units of 16 bytes."""
    wave_sizes: tuple[int, ...]

    def __new__(cls, title: str, chunks: int, wave_sizes: tuple[int, ...]) -> "Family":
        row = object.__new__(cls)
        row._value_, row.chunks, row.wave_sizes = title, chunks, wave_sizes
        return row


@dataclass(frozen=True)
class Target:
    name: str
    family: Family
    """For float16."""
    wave_size: int
    compute_units: int
    """Of the chip's largest product. A device reports its own count."""
    products: tuple[str, ...] = ()
    lds_per_unit: int = 64 * 1024
    """Bytes of LDS that the blocks on one compute unit share."""
    features: tuple[str, ...] = ()
    """Such as `xnack-`. They change no decision: our code objects load under any setting."""

    def __post_init__(self) -> None:
        if self.wave_size not in self.family.wave_sizes:
            raise UsageError(f"{self.name} cannot use {self.family.value} with waves of {self.wave_size}")

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def is_generic(self) -> bool:
        """Whether it stands for a whole generation, as `gfx11-generic` does."""
        return self.name.endswith("-generic")

    @property
    def is_integrated(self) -> bool:
        """Whether the chip comes only inside a processor."""
        return bool(re.fullmatch(r"gfx(90[29c]|103[356]|1103|11[57][0-9])", self.name))

    @property
    def nominal(self) -> "Target":
        """The chip, whichever of its products this is.

        Kernels are chosen for it and not for a device's own count of compute units, so that a cache
        which was filled with no GPU serves every product.
        """
        try:
            return replace(self, compute_units=find_target(self.name).compute_units)
        except UsageError:
            return self


_GFX11, _GFX12 = Family.WMMA_GFX11, Family.WMMA_GFX12

TARGETS = {
    target.name: target
    for target in (
        Target("gfx803", Family.FMA, 64, 36, ("RX 470", "RX 480", "RX 570", "RX 580", "RX 590")),
        Target("gfx900", Family.FMA, 64, 64, ("RX Vega 56", "RX Vega 64", "MI25")),
        Target("gfx906", Family.DOT2, 64, 60, ("Radeon VII", "MI50", "MI60")),
        Target("gfx908", Family.MFMA, 64, 120, ("MI100",)),
        Target("gfx90a", Family.MFMA, 64, 110, ("MI210", "MI250", "MI250X")),
        Target("gfx90c", Family.FMA, 64, 8),
        Target("gfx942", Family.MFMA, 64, 304, ("MI300A", "MI300X", "MI325X")),
        Target("gfx950", Family.MFMA, 64, 256, ("MI350X", "MI355X")),
        Target("gfx1010", Family.FMA, 32, 40, ("RX 5600 XT", "RX 5700", "RX 5700 XT")),
        Target("gfx1011", Family.DOT2, 32, 40, ("V520",)),
        Target("gfx1012", Family.DOT2, 32, 24, ("RX 5500", "RX 5500 XT")),
        Target(
            "gfx1030", Family.DOT2, 32, 80, ("RX 6800", "RX 6800 XT", "RX 6900 XT", "RX 6950 XT", "W6800")
        ),
        Target("gfx1031", Family.DOT2, 32, 40, ("RX 6700", "RX 6700 XT", "RX 6750 XT")),
        Target("gfx1032", Family.DOT2, 32, 32, ("RX 6600", "RX 6600 XT", "RX 6650 XT", "W6600")),
        Target("gfx1033", Family.DOT2, 32, 8, ("Steam Deck",)),
        Target("gfx1034", Family.DOT2, 32, 16, ("RX 6400", "RX 6500 XT")),
        Target("gfx1035", Family.DOT2, 32, 12, ("660M", "680M")),
        Target("gfx1036", Family.DOT2, 32, 2),
        Target("gfx1100", _GFX11, 32, 96, ("RX 7900 GRE", "RX 7900 XT", "RX 7900 XTX", "W7800", "W7900")),
        Target("gfx1101", _GFX11, 32, 60, ("RX 7700 XT", "RX 7800 XT", "W7700")),
        Target("gfx1102", _GFX11, 32, 32, ("RX 7600", "RX 7600 XT", "W7500", "W7600")),
        Target("gfx1103", _GFX11, 32, 12, ("740M", "760M", "780M")),
        Target("gfx1150", _GFX11, 32, 16, ("880M", "890M")),
        Target("gfx1151", _GFX11, 32, 40, ("8050S", "8060S")),
        Target("gfx1152", _GFX11, 32, 8, ("840M", "860M")),
        Target("gfx1200", _GFX12, 32, 32, ("RX 9060", "RX 9060 XT")),
        Target("gfx1201", _GFX12, 32, 64, ("RX 9070", "RX 9070 XT", "R9700")),
        Target("sm_80", Family.MMA, 32, 108, ("A100",), 164 * 1024),
        Target("sm_86", Family.MMA, 32, 84, (), 100 * 1024),
        Target("sm_89", Family.MMA, 32, 128, (), 100 * 1024),
        Target("sm_90", Family.MMA, 32, 132, ("H100", "H200"), 228 * 1024),
    )
}

# A chip without a row takes that of a relative with the same instructions, or a subset of them.
_RELATIVES = {
    r"gfx(70[0-5]|80[125]|810|90[249])": "gfx90c",
    r"gfx94[01]": "gfx942",
    r"gfx(1013|117[0-9]|125[0-9]|13[0-9]{2})": "gfx1010",
    r"gfx115[3-9]": "gfx1152",
    r"gfx9-generic": "gfx900",
    r"gfx9-4-generic": "gfx942",
    r"gfx10-1-generic": "gfx1010",
    r"gfx10-3-generic": "gfx1030",
    r"gfx11-generic": "gfx1102",
    r"gfx12-generic": "gfx1200",
    r"sm_(8[78]|1[0-2][0-3])": "sm_86",
}
_BRANDS = re.compile(r"\b(amd|radeon|instinct|pro|ai|nvidia|graphics)\b|[\s_-]")


def find_target(text: str) -> Target:
    """The target that `gfx1102`, `gfx90a:xnack-`, `RX 7600` or `sm_90` names."""
    if not isinstance(text, str):
        raise UsageError(f"expected one target, such as 'gfx1102', not {text!r}")
    name, *features = text.strip().lower().split(":")
    for feature in features:
        if not re.fullmatch(r"(xnack|sramecc)[+-]", feature):
            raise UsageError(f"unknown feature {feature!r} in target {text!r}; expected one such as 'xnack-'")
    return replace(_find_chip(name, text), features=tuple(sorted(features)))


def target_id(target: Target) -> str:
    """Such as `gfx90a:xnack-`."""
    return ":".join((target.name, *target.features))


def _find_chip(name: str, text: str) -> Target:
    spellings = {
        _squeeze(spelling): (spelling, target)
        for target in TARGETS.values()
        for spelling in (target.name, *target.products)
    }
    for key in (_squeeze(name), "rx" + _squeeze(name)):
        if key in spellings:
            return spellings[key][1]
    for pattern, relative in _RELATIVES.items():
        if re.fullmatch(pattern, name):
            return replace(TARGETS[relative], name=name, products=())
    nearest = difflib.get_close_matches(_squeeze(name), spellings, n=1, cutoff=0.5)
    advice = f"did you mean {spellings[nearest[0]][0]}?" if nearest else "expected a name such as gfx1102"
    raise UsageError(f"unknown target {text!r}; {advice}")


def _squeeze(name: str) -> str:
    return _BRANDS.sub("", name.lower())
