"""A shared library with no code: only symbols, whose values are addresses in this process.

ONNX Runtime loads a provider from a file. Writing that file at run time keeps our wheel pure Python.
"""

import ctypes
import os
import struct
from collections.abc import Mapping
from pathlib import Path

_HEADER = struct.Struct("=16sHHIQQQIHHHHHH")
_SEGMENT = struct.Struct("=IIQQQQQQ")
_DYNAMIC = struct.Struct("=qQ")
_SYMBOL = struct.Struct("=IBBHQQ")
_ET_DYN, _PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 3, 1, 2, 0x6474E551
_DT_NULL, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT = 0, 4, 5, 6, 10, 11
_READ_WRITE, _GLOBAL_FUNCTION, _SHN_ABS = 6, 0x12, 0xFFF1
_SEGMENTS, _DYNAMIC_ENTRIES = 3, 6
_MFD_CLOEXEC = 1


def export(symbols: Mapping[str, int]) -> str:
    """The library's path. It is in memory, so a container with nowhere to write has it too."""
    # Some builds of Python lack os.memfd_create. The file stays open, or another could get its path.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"fusion-provider", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "cannot make the provider's library in memory")
    os.write(descriptor, _elf(symbols))
    return f"/proc/self/fd/{descriptor}"


def _elf(symbols: Mapping[str, int]) -> bytes:
    names, table = b"\0", bytes(_SYMBOL.size)
    for name, address in symbols.items():
        table += _SYMBOL.pack(len(names), _GLOBAL_FUNCTION, 0, _SHN_ABS, address, 0)
        names += name.encode() + b"\0"
    # One bucket, whose chain runs from the last symbol down to the null one.
    count = len(symbols)
    hashes = struct.pack(f"={count + 4}I", 1, count + 1, count, 0, *range(count))

    dynamic_at = _HEADER.size + _SEGMENTS * _SEGMENT.size
    table_at = dynamic_at + _DYNAMIC_ENTRIES * _DYNAMIC.size
    hashes_at = table_at + len(table)
    names_at = hashes_at + len(hashes)
    entries = {
        _DT_SYMTAB: table_at,
        _DT_SYMENT: _SYMBOL.size,
        _DT_HASH: hashes_at,
        _DT_STRTAB: names_at,
        _DT_STRSZ: len(names),
        _DT_NULL: 0,
    }
    dynamic = b"".join(_DYNAMIC.pack(*entry) for entry in entries.items())
    segments = (
        _segment(_PT_LOAD, 0, names_at + len(names), os.sysconf("SC_PAGESIZE")),
        _segment(_PT_DYNAMIC, dynamic_at, len(dynamic), 8),
        _segment(_PT_GNU_STACK, 0, 0, 16),  # Without it, the loader would make every stack executable.
    )
    return b"".join((_header(), *segments, dynamic, table, hashes, names))


def _header() -> bytes:
    """For the machine that this interpreter was built for."""
    with Path("/proc/self/exe").open("rb") as interpreter:
        identity, _, machine, version, _, _, _, flags, *_ = _HEADER.unpack(interpreter.read(_HEADER.size))
    sizes = (_HEADER.size, _SEGMENT.size, _SEGMENTS)
    return _HEADER.pack(identity, _ET_DYN, machine, version, 0, _HEADER.size, 0, flags, *sizes, 0, 0, 0)


def _segment(kind: int, start: int, size: int, alignment: int) -> bytes:
    return _SEGMENT.pack(kind, _READ_WRITE, start, start, start, size, size, alignment)
