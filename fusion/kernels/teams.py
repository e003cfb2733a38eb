"""The Python side of teams.h: how many threads share a row."""

from dataclasses import dataclass

from fusion.kernels.kernel import THREADS, Argument
from fusion.kernels.tensor import ceil_div
from fusion.kernels.walk import Walk

_COALESCED = 8
"""Neighbouring threads whose wide accesses make a cache line."""


@dataclass(frozen=True)
class Teams:
    rows: Walk
    size: int
    lie_along_rows: bool
    """Whether neighbouring threads read the same row."""

    @staticmethod
    def sharing(rows: Walk, length: int, per_thread: int, *, lie_along_rows: bool) -> "Teams":
        """Teams just large enough that a thread has `per_thread` of a row's `length` accesses."""
        if lie_along_rows:
            return Teams(rows, size_along_rows(length, per_thread), True)
        size = _power_of_two(ceil_div(length, per_thread))
        return Teams(rows, min(size, THREADS // _power_of_two(min(rows.lengths[0], _COALESCED))), False)

    @property
    def blocks(self) -> int:
        return ceil_div(self.rows.items, THREADS // self.size)

    def as_argument(self) -> Argument:
        return {
            "axes": self.rows.as_argument(),
            "rows": self.rows.items,
            "size": self.size,
            "member_shift": 0 if self.lie_along_rows else (THREADS // self.size).bit_length() - 1,
            "team_shift": self.size.bit_length() - 1 if self.lie_along_rows else 0,
        }


def size_along_rows(length: int, per_thread: int) -> int:
    return min(_power_of_two(max(ceil_div(length, per_thread), min(length, _COALESCED))), THREADS)


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
