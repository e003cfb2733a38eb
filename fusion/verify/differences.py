"""How far one value is from another."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Difference:
    error: float
    """‖actual - expected‖ / ‖expected‖; infinite where no tolerance can excuse it."""
    description: str = ""
    is_nan: bool = False
    magnitude: float = 0.0
    """The root mean square of `expected`."""


def difference(actual: Any, expected: Any, floor: float = 0.0) -> Difference:
    """Of tensors, sequences or maps. Where the elements' typical size is below `floor`, that stands in."""
    if isinstance(expected, dict) and isinstance(actual, dict) and actual.keys() == expected.keys():
        return difference(np.array([actual[key] for key in expected]), np.array([*expected.values()]), floor)
    if isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
        parts = (difference(*pair, floor) for pair in zip(actual, expected, strict=True))
        return max(parts, key=lambda part: part.error, default=Difference(0.0))
    if isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray):
        return _of_tensors(actual, expected, floor)
    if actual is None and expected is None:
        return Difference(0.0)
    return Difference(math.inf, "holds other elements than in the original")


def is_informative(value: Any) -> bool:
    """Whether there is a number in it to compare."""
    return not isinstance(value, np.ndarray) or value.dtype.kind != "f" or bool(np.isfinite(value).any())


def _of_tensors(actual: np.ndarray, expected: np.ndarray, floor: float) -> Difference:
    if actual.shape != expected.shape:
        return Difference(math.inf, f"has shape {list(actual.shape)} instead of {list(expected.shape)}")
    if expected.dtype.kind != "f" or actual.dtype.kind != "f":
        count = np.count_nonzero(actual != expected)
        return Difference(math.inf if count else 0.0, f"differs in {count} of {expected.size} elements")
    finite = np.isfinite(expected)
    if not np.isfinite(actual[finite]).all():
        largest = np.abs(expected[finite]).max()
        description = f"has NaN or infinity where the original has numbers, of up to {largest:.1e}"
        return Difference(math.inf, description, is_nan=True)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return Difference(math.inf, "has a number where the original has NaN or infinity")
    reference = expected[finite].astype(np.float64)
    deviation, magnitude = _root_mean_square(actual[finite] - reference), _root_mean_square(reference)
    if max(magnitude, floor) == 0:
        return Difference(math.inf if deviation else 0.0, "is not zero, and the original's is")
    error = deviation / max(magnitude, floor)
    return Difference(error, f"has a relative error of {error:.1e}", magnitude=magnitude)


def _root_mean_square(values: np.ndarray) -> float:
    return float(np.linalg.norm(values)) / math.sqrt(values.size or 1)
