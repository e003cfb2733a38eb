"""What kernels must know of a chip: its SIMDs, the instruction that multiplies each type, and its memory.

The figures are from the vendors' ISA manuals and data sheets.
"""

import functools
import re
from dataclasses import dataclass, replace

from fusion.kernels.tensor import ceil_div
from fusion.targets import Family, Target

SIMDS = 4
"""Of a processor, which is what runs a block: a compute unit, or on RDNA a pair of them."""
LDS_BYTES, LDS_BYTES_PER_CYCLE = 64 * 1024, 128
"""Of one of AMD's compute units."""
REGISTERS_PER_UNIT = 2**16
"""Of one of NVIDIA's."""


@dataclass(frozen=True)
class Architecture:
    name: str
    chips: str
    """A pattern for their names."""
    wave_size: int
    units: int
    """Compute units to a processor."""
    cycles_to_issue: int
    """A vector instruction for a whole wave."""
    registers: int
    """Per lane of one SIMD."""
    granule: int
    """A wave gets a multiple of this many registers."""
    most_waves: int
    """On one SIMD."""
    buffer_flags: int = 0
    """The last word of the descriptor of a plain, range-checked buffer. Zero if we know of none."""

    @property
    def spare_registers(self) -> int:
        """For a lane's sums and the copies on their way, beside what a product and its addresses take."""
        return 104 if self.registers > 256 else 56

    def resident_blocks(self, threads: int, registers: int, lds_bytes: int) -> int:
        """That one of AMD's processors holds at once."""
        waves = min(self.most_waves, self.registers // (ceil_div(registers, self.granule) * self.granule))
        return min(waves * SIMDS * self.wave_size // threads, self.units * LDS_BYTES // max(lds_bytes, 1))


@dataclass(frozen=True)
class Instruction:
    family: Family
    mnemonic: str
    """As a listing begins it."""
    rate: int
    """Multiply-adds of one compute unit in a cycle."""


@dataclass(frozen=True)
class Memory:
    gigabytes_per_second: int
    gigahertz: float
    """Of the compute units."""
    cache_mib: float
    """The last level."""

    @property
    def bytes_per_cycle(self) -> float:
        return self.gigabytes_per_second / self.gigahertz

    @property
    def cache_bytes(self) -> float:
        return self.cache_mib * 2**20


_GCN_BUFFER, _RDNA_BUFFER, _RDNA3_BUFFER = 0x00020000, 0x31014000, 0x31004000

ARCHITECTURES = (
    Architecture("GCN", r"gfx([78]..|90[0249c]|9-generic)", 64, 1, 4, 256, 4, 10, _GCN_BUFFER),
    Architecture("Vega20", r"gfx906", 64, 1, 4, 256, 4, 10, _GCN_BUFFER),
    Architecture("CDNA1", r"gfx908", 64, 1, 4, 256, 4, 10, _GCN_BUFFER),
    Architecture("CDNA2", r"gfx90a", 64, 1, 4, 512, 8, 8, _GCN_BUFFER),
    Architecture("CDNA3", r"gfx9(4.|50|-4-generic)", 64, 1, 4, 512, 8, 8, _GCN_BUFFER),
    Architecture("RDNA1", r"gfx10(1[03]|-1-generic)", 32, 2, 1, 1024, 8, 20, _RDNA_BUFFER),
    Architecture("RDNA2", r"gfx10(1[12]|3.|-3-generic)", 32, 2, 1, 1024, 16, 16, _RDNA_BUFFER),
    Architecture("RDNA3", r"gfx11(0[23]|5[^1]|-generic)", 32, 2, 1, 1024, 16, 16, _RDNA3_BUFFER),
    Architecture("RDNA3", r"gfx11(0[01]|51)", 32, 2, 1, 1536, 24, 16, _RDNA3_BUFFER),
    Architecture("RDNA4", r"gfx12(0.|-generic)", 32, 2, 1, 1536, 24, 16, _RDNA3_BUFFER),
    Architecture("NVIDIA", r"sm_.*", 32, 1, 1, 512, 8, 16),
)

INSTRUCTIONS = {
    ("GCN", "float16"): Instruction(Family.FMA, "v_fma", 64),
    ("GCN", "float32"): Instruction(Family.FMA, "v_fma", 64),
    ("GCN", "int8"): Instruction(Family.FMA, "v_mul_i32_i24", 64),
    ("Vega20", "float16"): Instruction(Family.DOT2, "v_dot2", 128),
    ("Vega20", "float32"): Instruction(Family.FMA, "v_fma", 64),
    ("Vega20", "int8"): Instruction(Family.DOT2, "v_dot4", 256),
    ("CDNA1", "float16"): Instruction(Family.MFMA, "v_mfma_f32_16x16x16", 512),
    ("CDNA1", "float32"): Instruction(Family.MFMA, "v_mfma_f32_16x16x4", 128),
    ("CDNA1", "int8"): Instruction(Family.MFMA, "v_mfma_i32_16x16x16", 512),
    ("CDNA2", "float16"): Instruction(Family.MFMA, "v_mfma_f32_16x16x16", 512),
    ("CDNA2", "float32"): Instruction(Family.MFMA, "v_mfma_f32_16x16x4", 128),
    ("CDNA2", "int8"): Instruction(Family.MFMA, "v_mfma_i32_16x16x16", 512),
    ("CDNA3", "float16"): Instruction(Family.MFMA, "v_mfma_f32_16x16x16", 1024),
    ("CDNA3", "float32"): Instruction(Family.MFMA, "v_mfma_f32_16x16x4", 128),
    ("CDNA3", "int8"): Instruction(Family.MFMA, "v_mfma_i32_16x16x32", 2048),
    ("RDNA1", "float16"): Instruction(Family.FMA, "v_fma", 64),
    ("RDNA1", "float32"): Instruction(Family.FMA, "v_fma", 64),
    ("RDNA1", "int8"): Instruction(Family.FMA, "v_mul_i32_i24", 64),
    ("RDNA2", "float16"): Instruction(Family.DOT2, "v_dot2", 128),
    ("RDNA2", "float32"): Instruction(Family.FMA, "v_fma", 64),
    ("RDNA2", "int8"): Instruction(Family.DOT2, "v_dot4", 256),
    ("RDNA3", "float16"): Instruction(Family.WMMA_GFX11, "v_wmma_f32_16x16x16_f16", 256),
    ("RDNA3", "float32"): Instruction(Family.FMA, "v_dual_fmac_f32", 128),
    ("RDNA3", "int8"): Instruction(Family.WMMA_GFX11, "v_wmma_i32_16x16x16_iu8", 256),
    ("RDNA4", "float16"): Instruction(Family.WMMA_GFX12, "v_wmma_f32_16x16x16_f16", 512),
    ("RDNA4", "float32"): Instruction(Family.FMA, "v_dual_fmac_f32", 128),
    ("RDNA4", "int8"): Instruction(Family.WMMA_GFX12, "v_wmma_i32_16x16x16_iu8", 1024),
    # As fitted on an H100.
    ("NVIDIA", "float16"): Instruction(Family.MMA, "HMMA", 1450),
    ("NVIDIA", "float32"): Instruction(Family.FMA, "FFMA", 117),
    ("NVIDIA", "int8"): Instruction(Family.MMA, "IMMA", 2900),
}
"""By architecture and type. Each sums in 32 bits, and none rounds a float32 operand."""

_MEMORIES = {
    "gfx803": Memory(256, 1.4, 2),
    "gfx900": Memory(484, 1.5, 4),
    "gfx906": Memory(1024, 1.8, 4),
    "gfx908": Memory(1229, 1.5, 8),
    "gfx90a": Memory(1638, 1.7, 8),
    "gfx90c": Memory(51, 2.0, 1),
    "gfx942": Memory(5300, 2.1, 256),
    "gfx950": Memory(8000, 2.4, 256),
    "gfx1010": Memory(448, 1.9, 4),
    "gfx1012": Memory(224, 1.8, 2),
    "gfx1030": Memory(512, 2.25, 128),
    "gfx1031": Memory(384, 2.6, 96),
    "gfx1032": Memory(256, 2.6, 32),
    "gfx1033": Memory(88, 1.6, 1),
    "gfx1034": Memory(144, 2.8, 16),
    "gfx1035": Memory(77, 2.2, 2),
    "gfx1100": Memory(960, 2.5, 96),
    "gfx1101": Memory(624, 2.4, 64),
    "gfx1102": Memory(288, 2.65, 32),
    "gfx1103": Memory(90, 2.7, 2),
    "gfx1150": Memory(120, 2.9, 2),
    "gfx1151": Memory(256, 2.9, 32),
    "gfx1200": Memory(320, 3.1, 32),
    "gfx1201": Memory(640, 3.0, 64),
    "sm_80": Memory(2039, 1.4, 40),
    "sm_90": Memory(3350, 2.0, 50),
}
"""Of each chip's largest product; of an integrated one, with the memory that it commonly has."""
_ANY_CARD, _ANY_INTEGRATED = Memory(400, 2.0, 4), Memory(80, 2.2, 1)


@functools.cache
def architecture_of(target: Target) -> Architecture:
    """A chip that has no row borrows one with its instructions, and does without buffer loads."""
    alike = [
        each
        for each in ARCHITECTURES
        if (INSTRUCTIONS[each.name, "float16"].family, each.wave_size) == (target.family, target.wave_size)
    ]
    own = (each for each in alike if re.fullmatch(each.chips, target.name))
    return next(own, replace(alike[0], buffer_flags=0))


def most_lds_bytes(target: Target) -> int:
    """For one block. On AMD a second must fit, to run while the first waits. NVIDIA keeps 1 KiB back."""
    return target.lds_per_unit // 2 if target.is_amd else target.lds_per_unit - 1024


def fits_lds(nbytes: int, threads: int, target: Target) -> bool:
    """As `most_lds_bytes`; but RDNA's pair of units takes larger blocks, if four waves a SIMD fit."""
    if architecture_of(target).units == 1:
        return nbytes <= most_lds_bytes(target)
    return nbytes <= 2 * LDS_BYTES // max(ceil_div(4 * SIMDS * target.wave_size, threads), 2)


def occupancy_for(lds_bytes: int, threads: int, sums: int, target: Target) -> int:
    """As `Kernel.occupancy`: two, unless one of NVIDIA's units has no room for them."""
    has_room = 2 * lds_bytes <= target.lds_per_unit and 2 * threads * (sums + 56) <= REGISTERS_PER_UNIT
    return 2 if target.is_amd or has_room else 1


def instruction_for(dtype: str, target: Target) -> Instruction:
    return INSTRUCTIONS[architecture_of(target).name, dtype]


@functools.cache
def memory_of(target: Target) -> Memory:
    return _MEMORIES.get(target.name, _ANY_INTEGRATED if target.is_integrated else _ANY_CARD)
