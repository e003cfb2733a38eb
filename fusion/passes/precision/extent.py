"""What is known or presumed of the size of a value's numbers, and how arithmetic changes that."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

LARGEST = float(np.finfo(np.float16).max)
SMALLEST = float(np.finfo(np.float16).smallest_normal)
MOST_GAIN = 1000.0
"""It takes an ordinary value to the edge of the range."""
_LEAST_GAIN = 2.0**-16
"""It scales a 16-bit sample to 1."""
_ORDINARY = 64.0
"""The presumed size of an ordinary value, against which an addend is measured."""


@dataclass(frozen=True, kw_only=True)
class Extent:
    """By default, that of an *ordinary* value: an input or a layer's result, which is presumed to fit.

    Any other is presumed to be about `gain * base ** power`, for some ordinary `base`.
    """

    low: float = -math.inf
    high: float = math.inf
    """These two are proven."""
    gain: float = 1.0
    """Infinite where nothing limits it."""
    power: float = 1.0
    """0 for a constant, whose gain is its largest finite number."""
    base: object = field(default_factory=object)
    """Powers of one base cancel, which is how a norm brings the range back however it is spelled."""
    is_position: bool = False
    """Whether it is large only for having been computed from counts or indices."""
    is_faint: bool = False
    """Whether numbers too small for float16 are to be expected in it, as among probabilities."""

    @property
    def bound(self) -> float:
        return max(-self.low, self.high)

    @property
    def is_bounded(self) -> bool:
        """Whether it is proven to leave room for the sums of a layer."""
        return self.bound < MOST_GAIN

    @property
    def fits(self) -> bool:
        """Whether float16 can hold it."""
        if self.is_bounded and not 0 < self.bound < _LEAST_GAIN:
            return True
        if self.power == 0:
            return self.gain == 0 or _LEAST_GAIN <= self.gain <= LARGEST
        # A cube and its root need not cancel to the last digit.
        return 0 < self.power < 1.001 and _LEAST_GAIN <= self.gain < MOST_GAIN

    @property
    def number(self) -> float | None:
        """If all its elements are known to be one."""
        return self.low if self.low == self.high else None

    def between(self, low: float, high: float) -> Extent:
        return replace(self, low=low, high=high)

    def unproven(self) -> Extent:
        return self.between(-math.inf, math.inf)

    def unrelated(self) -> Extent:
        """As large, but no longer a multiple of its base."""
        return replace(self, base=object())

    def computed(self) -> Extent:
        """What is made of constants alone, as the rows of an embedding are, is a value like any other."""
        if self.power != 0 or self.gain == 0 or self.number is not None or not self.fits:
            return self
        return replace(self.unrelated(), gain=max(min(self.gain, 1), self.gain / _ORDINARY), power=1)

    def negated(self) -> Extent:
        return self.between(-self.high, -self.low)

    def absolute(self) -> Extent:
        return self.between(max(self.low, -self.high, 0), self.bound)

    def raised(self, exponent: float) -> Extent:
        if exponent < 0:
            return self.raised(-exponent).inverted()
        size = self.absolute()
        low, high = _power(size.low, exponent), _power(size.high, exponent)
        return replace(
            self.between(-high if self.low < 0 and exponent % 2 == 1 else low, high),
            gain=_power(self.gain, exponent),
            power=self.power * exponent,
            is_faint=self.is_faint or exponent > 1,
        )

    def inverted(self) -> Extent:
        if self.low < 0 < self.high:
            # A divisor of either sign may be as good as zero. A constant one was chosen not to be.
            return unlimited() if self.power else replace(self.unproven(), gain=_power(self.gain, -1))
        size = self.absolute()
        inverse = size.between(_power(size.high, -1), _power(size.low, -1))
        gain = _power(self.gain if self.power else size.low or self.gain, -1) or math.inf
        return replace(inverse if self.low >= 0 else inverse.negated(), gain=gain, power=-self.power)


def number(value: float) -> Extent:
    gain = abs(value) if math.isfinite(value) else 0
    return Extent(low=value, high=value, gain=gain, power=0, is_faint=0 < value < SMALLEST)


def unlimited(low: float = -math.inf, *, is_position: bool = False) -> Extent:
    return Extent(low=low, gain=math.inf, is_position=is_position)


def product(a: Extent, b: Extent) -> Extent:
    corners = [x * y if x and y else 0.0 for x in (a.low, a.high) for y in (b.low, b.high)]
    if a.base is b.base and a.power == -b.power != 0:
        size = Extent(gain=a.gain * b.gain if max(a.gain, b.gain) < math.inf else 1.0)
    elif a.base is b.base and not a.is_bounded and not b.is_bounded:
        size = replace(a, gain=_times(a.gain, b.gain), power=a.power + b.power)
    else:
        size = _product_of_unrelated(a, b)
    is_faint = (a.is_faint and b.low >= 0) or (b.is_faint and a.low >= 0)
    return replace(size, low=min(corners), high=max(corners), is_faint=is_faint)


def _product_of_unrelated(a: Extent, b: Extent) -> Extent:
    if b.power == 0 or a.power == 0:
        lead, factor = (a, b) if b.power == 0 else (b, a)
        return replace(lead, gain=_times(lead.gain, factor.gain))
    a, b = _settled(a), _settled(b)
    if not a.fits and not b.fits:
        return unlimited(is_position=a.is_position and b.is_position)
    lead = Extent() if a.fits and b.fits else b if a.fits else a
    return replace(lead, gain=_times(a.gain, b.gain))


def total(terms: Sequence[Extent]) -> Extent:
    low, high = sum(each.low for each in terms), sum(each.high for each in terms)
    return either(terms).between(
        -math.inf if math.isnan(low) else low, math.inf if math.isnan(high) else high
    )


def either(options: Sequence[Extent]) -> Extent:
    """Of a value whose elements come from any of several."""
    varying = [each for each in options if each.power != 0]
    if not varying:
        size = max(options, key=lambda each: each.gain)
    else:
        related = all((each.base, each.power) == (varying[0].base, varying[0].power) for each in varying)
        sizes = varying if related else [_settled(each) for each in varying]
        offsets = [each.gain / _ORDINARY for each in options if each.power == 0]
        gain = max(*(each.gain for each in sizes), *offsets, 0)
        powers = [each.power for each in sizes]
        if related:
            size = replace(varying[0], gain=gain)
        else:
            size = Extent(gain=gain, power=max(powers)) if min(powers) > 0 else unlimited()
    wide = [each for each in options if not each.fits]
    return replace(
        size,
        low=min(each.low for each in options),
        high=max(each.high for each in options),
        is_position=bool(wide) and all(each.is_position for each in wide),
        is_faint=any(each.is_faint for each in options),
    )


def _settled(extent: Extent) -> Extent:
    """Proven bounds count for more than the way to them."""
    if not extent.is_bounded:
        return extent
    gain = min(extent.gain, extent.bound) if extent.power == 1 else extent.bound
    return replace(extent, gain=gain, power=1, is_position=False)


def _times(a: float, b: float) -> float:
    return a * b if max(a, b) < math.inf else math.inf


def _power(base: float, exponent: float) -> float:
    """Infinite where Python's own would raise."""
    with np.errstate(all="ignore"):
        return float(np.float64(abs(base)) ** exponent)
