"""The steps of an expert's arithmetic that the NumPy reference and the GPU kernels share.

Every operation here is one of IEEE 754's, rounded once. `docs/exactness.md` has the whole, and the native kernels
follow it in C++.
"""

import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

Floats = Any  # of F32: NumPy's, or a kernel's

FLOAT_STRETCH = 1024  # columns
FLOAT_SUMS = 16  # partial sums of a float type's stretch: column c goes to sum `c % 16`
ROUNDER = 1.5 * 2**23  # its last place is one, so adding it leaves the nearest integer in the low bits
ROUNDER_BITS = int(np.float32(ROUNDER).view(np.int32))
_TINY = 1e-30  # the least divisor, whose inverse is still finite
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.12194440e-4  # a small integer times the first is exact
_LOG2_E = 1.44269504


class Instructions(NamedTuple):
    """The operations that a compiler would be free to round otherwise, and the module that has the rest."""

    fma: Callable[[Floats, Floats, Floats], Floats]
    divide: Callable[[Floats, Floats], Floats]
    numpy: ModuleType


class Activation(NamedTuple):
    """The numbers of an `ActivationSpec`."""

    slope: float
    cubic: float
    limit: float
    lift: float


def stretches(width: int) -> int:
    """Count the stretches of a block type's row: enough for a card's threads, and too few to slow a CPU."""
    return min(max(1 << (width // 128).bit_length() >> 1, 4), 16)


def round_groups(ops: Instructions, x: Floats) -> tuple[Any, Floats]:
    """Round each group, the last axis, to int8. Returns codes and scales; a group that is not finite has a NaN."""
    xp = ops.numpy
    peak, most = xp.abs(x).max(axis=-1), np.float32(127)
    scale = xp.where(peak < math.inf, ops.divide(peak, most), math.nan)
    inverse = xp.where(peak > _TINY, ops.divide(most, peak), 0)
    return (x * inverse[..., None] + ROUNDER).view(np.int32) << 24 >> 24, scale


def _exp(ops: Instructions, x: Floats) -> Floats:
    """The Taylor polynomial of degree six, within half a power of two. It stays among the normal floats."""
    x = ops.numpy.minimum(ops.numpy.maximum(x, -87), 88)
    exponent = ops.fma(x, np.float32(_LOG2_E), np.float32(ROUNDER)).view(np.int32) - ROUNDER_BITS
    power = exponent.astype(np.float32)
    rest = ops.fma(power, np.float32(-_LN2_LOW), ops.fma(power, np.float32(-_LN2_HIGH), x))
    series = np.float32(1 / math.factorial(6))
    for degree in reversed(range(6)):
        series = ops.fma(rest, series, np.float32(1 / math.factorial(degree)))
    return series * ((exponent + 127) << 23).view(np.float32)


def activate(ops: Instructions, activation: Activation, gate: Floats, up: Floats) -> Floats:
    xp, (slope, cubic, limit, lift) = ops.numpy, activation
    gate, up = xp.minimum(gate, limit), xp.maximum(xp.minimum(up, limit), -limit)
    return ops.divide(gate, 1 + _exp(ops, -gate * (slope + cubic * gate * gate))) * (up + lift)


def sum_by_halves(terms: Sequence[Floats]) -> Floats:
    """Add the upper half of the terms to the lower, until one is left."""
    while half := len(terms) // 2:
        terms = [low + high for low, high in zip(terms[:half], terms[half:], strict=True)]
    return terms[0]
