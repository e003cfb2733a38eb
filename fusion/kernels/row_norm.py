"""The kernel of Softmax and layer normalization."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fusion.algebra.types import MAX_RANK
from fusion.errors import UsageError
from fusion.kernels.builder import Builder, collapsed, long_axes, order_like
from fusion.kernels.kernel import THREADS, Argument, Kernel, Launch, define
from fusion.kernels.teams import Teams, size_along_rows
from fusion.kernels.tensor import Tensor, Tensors, ceil_div, stretched
from fusion.kernels.walk import Walk, first_of_rows, vector_of

_HELD_VECTORS, _HELD_ELEMENTS = 4, 24
"""Of a row, that one thread keeps in registers: if the row is made of whole vectors, and if not."""
_MANY_ROWS = 1024
"""With fewer, more threads share each."""
_MOST_AXES = 3
"""That tell rows apart, in a variant for one length."""


@dataclass(frozen=True)
class RowNorm:
    op_type: str
    """Softmax, LogSoftmax, LayerNormalization or RMSNormalization."""
    types: tuple[tuple[str, str], ...]
    """Of `x` and `y`, and of those present among `addend`, `sum`, `scale`, `bias` and `offset`."""
    epsilon: float = 0.0
    length: int | None = None
    """Of a row, if that is the last axis and is known."""
    cost = 0.0

    @functools.cached_property
    def _dtypes(self) -> Mapping[str, np.dtype[np.generic]]:
        return {role: np.dtype(name) for role, name in self.types}

    @functools.cached_property
    def _vector(self) -> int:
        return max(map(vector_of, self._dtypes.values()))

    @functools.cached_property
    def _count(self) -> int:
        """The length that its variant is for, or 0 if that is for any."""
        vectors, rest = divmod(self.length or 0, self._vector)
        return vectors * self._vector if not rest and vectors <= _HELD_VECTORS * THREADS else 0

    @functools.cached_property
    def kernel(self) -> Kernel:
        dtypes, x, vectors = self._dtypes, self._dtypes["x"], self._count // self._vector
        team = size_along_rows(vectors, _HELD_VECTORS)
        constants = define(
            Element=x,
            Result=dtypes["y"],
            Weight=dtypes.get("scale", dtypes.get("bias", x)),
            **{role.title(): dtypes.get(role, x) for role in ("addend", "sum", "offset")},
            **{
                f"HAS_{role.upper()}": role in dtypes for role in ("addend", "sum", "scale", "bias", "offset")
            },
            COUNT=self._count,
            TEAM_SIZE=team,
            TEAM_SHIFT=team.bit_length() - 1,
            MOST_AXES=_MOST_AXES if vectors else MAX_RANK,
            VECTOR=self._vector,
            HELD_VECTORS=ceil_div(vectors, team) or _HELD_VECTORS,
            HELD_ELEMENTS=_HELD_ELEMENTS,
            IS_SOFTMAX=self.op_type in ("Softmax", "LogSoftmax"),
            IS_LOG=self.op_type == "LogSoftmax",
            IS_CENTRED=self.op_type == "LayerNormalization",
        )
        steps = "+".join(["Add"] * ("addend" in dtypes) + [self.op_type] + ["Add"] * ("offset" in dtypes))
        types = " and ".join(sorted({each.name for each in dtypes.values()}))
        return Kernel(
            "row_norm",
            constants,
            f"{types} {steps}" + f" of {self._count}" * bool(vectors),
            lds_bytes=THREADS * 4,
        )

    def emit(
        self, builder: Builder, inputs: Tensors, shape: tuple[int, ...], axes: range, statistics: Tensors
    ) -> dict[str, Tensor]:
        """Its results by their roles. The inputs broadcast to `shape`, and a row is all its `axes`.

        The statistics `centres` and `factors` lack those axes, and share one layout.
        """
        merged = (*shape[: axes.start], math.prod(shape[axes.start : axes.stop]), *shape[axes.stop :])
        to_rows = (*range(axes.start), *range(axes.start + 1, len(merged)), axes.start)
        given = {role: builder.reshape(stretched(each, shape), merged) for role, each in inputs.items()}
        if self._count:
            if merged[-1] != self._count:
                raise UsageError(f"its rows have length {merged[-1]}, not {self._count}")
            given = self._in_vectors(builder, given)
        results = self._results_like(given)
        if self._count and len(_rows_of(given | results, {}).lengths) > _MOST_AXES:
            given = {role: builder.dense(each) for role, each in given.items()}
            results = self._results_like(given)
        if math.prod(shape) or statistics:
            rows = {role: each.permute(to_rows) for role, each in (given | results).items()}
            builder.launch(self._launch(rows, statistics))
        return {role: each.view(shape) for role, each in results.items()}

    def _results_like(self, given: Tensors) -> dict[str, Tensor]:
        shape, dtypes = given["x"].shape, {role: self._dtypes.get(role) for role in ("y", "sum")}
        dtypes["moved"] = dtypes["y"] if "offset" in given else None
        # Of two layouts, the one nearer to ONNX's.
        terms = sorted((given[role] for role in ("x", "addend") if role in given), key=long_axes)
        order = sorted(
            order_like(terms, len(shape)), key=lambda it: bool(self._count) and it == len(shape) - 1
        )
        return {
            role: Tensor.empty(shape, dtype, order) for role, dtype in dtypes.items() if dtype is not None
        }

    def _in_vectors(self, builder: Builder, tensors: Tensors) -> dict[str, Tensor]:
        """As a variant for one length wants them. Any other layout is rare, and is copied."""

        def laid_out(tensor: Tensor) -> Tensor:
            if tensor.moves_in_vectors(-1, self._vector):
                return tensor
            rows = collapsed(tensor)
            return builder.dense(rows.broadcast_to((*rows.shape[:-1], self._count))).broadcast_to(
                tensor.shape
            )

        return {role: laid_out(each) for role, each in tensors.items()}

    def _launch(self, tensors: Tensors, statistics: Tensors) -> Launch:
        x, whole = tensors["x"], tensors.values()
        vector = self._vector if all(each.moves_in_vectors(-1, self._vector) for each in whole) else 1
        rows = _rows_of(tensors, statistics)
        lie_along_rows = bool(self._count) or rows.items == 1 or x.strides[-1] < rows.strides[0][0]
        held = _HELD_ELEMENTS if vector == 1 and rows.items >= _MANY_ROWS else _HELD_VECTORS
        teams = Teams.sharing(rows, x.shape[-1] // vector, held, lie_along_rows=lie_along_rows)
        arguments: dict[str, Argument] = {
            **{
                role: {"data": tensor, "step": tensor.strides[-1] * vector, "strides": strides}
                for (role, tensor), strides in zip(tensors.items(), rows.strides, strict=False)
            },
            **statistics,
            "teams": teams.as_argument(),
            "is_wide": vector > 1,
            "count": x.shape[-1],
            "epsilon": self.epsilon,
            "statistic_strides": rows.strides[-1],
        }
        return Launch(self.kernel, (teams.blocks, 1), arguments)


def _rows_of(tensors: Tensors, statistics: Tensors) -> Walk:
    return Walk.over([*map(first_of_rows, tensors.values()), *statistics.values()])
