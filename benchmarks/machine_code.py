"""Reads AMD code objects: what a kernel holds, and what its main loop issues. Nothing here is timed.

docs/amd-code.md defines each figure.
"""

import functools
import itertools
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fusion.kernels.architectures import LDS_BYTES_PER_CYCLE, SIMDS, architecture_of, instruction_for
from fusion.runtime.compilers.code_cache import build_all
from fusion.runtime.compilers.hiprtc import HipCompiler

_LINE = re.compile(r"\t(.*?)\s*// ([0-9A-F]+):")
_MATRIX = re.compile(r"v_(?:wmma|mfma)_[fi]32_(\d+)x(\d+)x(\d+)")
_PACKED = re.compile(r"v_(dual_)?dot2|v_pk_fma_f32")
_BYTES = re.compile(r"v_dot4")
_SHORT_MAD = re.compile(r"v_(mad|mul)_i32_i24")
_FMA = re.compile(r"v_(dual_)?(fmac?|mac|mad)_(mix_)?f32")
_QUARTER_RATE = re.compile(r"v_(mul_(lo|hi)_[iu]32|mad_(co_)?[iu]64_[iu]32|(rcp|rsq|sqrt|exp|log)_)")
_LOAD = re.compile(r"(global|buffer|flat)_load")
_LOAD_WAIT = re.compile(r"s_waitcnt .*vmcnt\((\d+)\)|s_wait_loadcnt (\w+)|s_wait_loadcnt_dscnt (\w+)")
_LDS_ACCESS = re.compile(r"ds_(?:read|write|load|store)(2|_2addr)?\w*?_[biu](\d+)")


class Instruction(NamedTuple):
    address: int
    text: str

    @property
    def halves(self):
        """The two operations of a dual issue, or the only one."""
        return self.text.split(" :: ")

    @property
    def target(self):
        """The address that it may jump to. A listing gives the distance in words, as 16 unsigned bits."""
        jump = re.match(r"s_c?branch\w* (\d+)", self.text)
        return jump and self.address + 4 + 4 * ((int(jump[1]) ^ 2**15) - 2**15)


@dataclass(frozen=True)
class Issue:
    """What one wave issues in a stretch of code."""

    products: int
    """Matrix instructions, or else FMAs and dot products."""
    terms: int
    """The multiply-adds that they compute."""
    is_matrix: bool
    overlapped: int
    """Products that are issued while a global load is in flight."""
    dual: int
    """Products that share their cycle with another."""
    others: int
    """The remaining vector instructions."""
    product_cycles: int
    """For which the products hold the vector unit."""
    other_cycles: int
    lds_instructions: int
    lds_bytes: int


@dataclass(frozen=True)
class Function:
    name: str
    registers: int
    lds_bytes: int
    scratch_bytes: int
    threads: int
    wave_size: int
    instructions: tuple

    def waves_per_simd(self, target):
        blocks = architecture_of(target).resident_blocks(self.threads, self.registers, self.lds_bytes)
        return blocks * self.threads / self.wave_size / SIMDS

    @functools.cached_property
    def main_loop(self):
        """The instructions of the innermost loop with the most products, or None."""
        counted = ((sum(map(_is_product, _operations(it))), -len(it), it) for it in _loops(self.instructions))
        products, _, loop = max(counted, default=(0, 0, None))
        return loop if products else None

    def issue(self, target, dtype, *, whole=False, rounds=1, usual=False):
        """Of its main loop, or that loop's `usual` way; or of the `whole` function, with its `rounds`."""
        loop, code, count = self.main_loop, self.instructions, Counter()
        if usual:
            code = loop = _usual_way(loop)
        elif loop:
            start = code.index(loop[0])
            code = [*code[:start], *loop * (rounds - 1), *code[start:]] if whole else loop
        is_matrix = any(_MATRIX.match(each.text) for each in code)
        is_product, cycles = (
            _MATRIX.match if is_matrix else _is_product,
            architecture_of(target).cycles_to_issue,
        )
        for instruction, in_flight in zip(code, _loads_in_flight(code, code is loop), strict=True):
            text = instruction.text
            if access := _LDS_ACCESS.match(text):
                nbytes = self.wave_size * int(access[2]) // 8 * (2 if access[1] else 1)
                count.update(lds_instructions=1, lds_bytes=nbytes)
            elif products := [*filter(is_product, instruction.halves)]:
                terms = sum(_terms(each, self.wave_size) for each in products)
                # A WMMA holds the vector unit. An MFMA runs beside it.
                held = _at_peak(terms, target, dtype) if text.startswith("v_wmma") else cycles
                count.update(products=len(products), terms=terms, product_cycles=round(held))
                count.update(overlapped=len(products) * (in_flight > 0), dual=len(products) // 2 * 2)
            elif text.startswith("v_"):
                count.update(others=1, other_cycles=cycles * (4 if _QUARTER_RATE.match(text) else 1))
        return Issue(**{name: count[name] for name in Issue.__annotations__} | {"is_matrix": is_matrix})


def ceiling(issue, target, dtype):
    """The share of peak that issuing and the LDS allow, with latency free and every SIMD at work."""
    at_peak = _at_peak(issue.terms, target, dtype)
    lds_cycles = issue.lds_bytes / LDS_BYTES_PER_CYCLE * SIMDS / architecture_of(target).units
    return at_peak / max(at_peak, issue.product_cycles + issue.other_cycles, lds_cycles)


def compiled(kernels, target):
    """Each of our kernels, as the installed hipRTC builds it."""
    built = {kernel: code for kernel, code, _ in build_all(HipCompiler(target), kernels)}
    assert all(f"amdgcn-amd-amdhsa--{target.name}".encode() in code for code in built.values())
    return {kernel: next(read(code)) for kernel, code in built.items()}


def read(code):
    """The functions in a code object."""

    def run(tool, option):
        return subprocess.run([_find(tool), option, "-"], input=code, capture_output=True, check=True).stdout

    listings = dict(
        re.findall(r"(?s)\n[0-9a-f]+ <(.+?)>:\n(.*?)(?=\n\n|\Z)", run("llvm-objdump", "-d").decode())
    )
    for notes in re.split(r"\n  - \.(?=a)", run("llvm-readelf", "--notes").decode())[1:]:
        fields = dict(re.findall(r"\n    \.(\w+): +(\S+)", notes))
        name = fields["name"].strip("'")
        sizes = ("vgpr_count", "group_segment_fixed_size", "private_segment_fixed_size")
        shape = ("max_flat_workgroup_size", "wavefront_size")
        lines = tuple(Instruction(int(address, 16), text) for text, address in _LINE.findall(listings[name]))
        yield Function(name, *(int(fields[each]) for each in (*sizes, *shape)), lines)


def _find(tool):
    rocm = Path(os.environ.get("ROCM_PATH", "/opt/rocm"))
    folders = os.pathsep.join((str(rocm / "llvm" / "bin"), str(rocm / "bin"), os.environ["PATH"]))
    return shutil.which(tool, path=folders) or sys.exit(f"{tool} is in neither {rocm} nor the PATH")


def _loops(code):
    """What lies between a jump and its earlier target, if the target leads back to the jump."""
    for end, jump in enumerate(code):
        if jump.target is None or jump.target > jump.address:
            continue
        body, reached = [each for each in code[: end + 1] if each.address >= jump.target], {jump.target}
        for each, following in itertools.pairwise(body):
            if each.address in reached:
                falls_through = not each.text.startswith(("s_branch", "s_endpgm"))
                reached |= {each.target, following.address if falls_through else None}
        if jump.address in reached:
            yield [each for each in body if each.address in reached]


def _usual_way(loop):
    """Of the ways through a loop that move the most data, the shortest."""
    ways = {loop[0].address: (0, ())}
    for each, following in itertools.pairwise(loop):
        if each.address in ways:
            moves, way = ways[each.address]
            further = moves + bool(_LOAD.match(each.text) or _LDS_ACCESS.match(each.text)), (*way, each)
            for address in (each.target, None if each.text.startswith("s_branch") else following.address):
                ways[address] = max(further, ways.get(address, further), key=lambda it: (it[0], -len(it[1])))
    return ways[loop[-1].address][1]


def _at_peak(terms, target, dtype):
    """The cycles of one SIMD."""
    return terms * SIMDS / architecture_of(target).units / instruction_for(dtype, target).rate


def _operations(code):
    return (half for each in code for half in each.halves)


def _is_product(text):
    return any(pattern.match(text) for pattern in (_MATRIX, _PACKED, _FMA, _BYTES, _SHORT_MAD))


def _terms(text, wave_size):
    if shape := _MATRIX.match(text):
        return int(shape[1]) * int(shape[2]) * int(shape[3])
    return wave_size * (4 if _BYTES.match(text) else 2 if _PACKED.match(text) else 1)


def _loads_in_flight(code, is_loop):
    """At each instruction. A loop is followed twice, since a load may be awaited in the next round."""
    in_flight, counts = 0, []
    for _, text in [*code] * (2 if is_loop else 1):
        if _LOAD.match(text):
            in_flight += 1
        elif wait := _LOAD_WAIT.match(text):
            alone = wait[1] or wait[2]
            in_flight = min(in_flight, int(alone, 0) if alone else int(wait[3], 0) >> 8)
        counts.append(in_flight)
    return counts[-len(code) :]
