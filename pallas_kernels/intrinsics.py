"""A card's instructions that JAX has no primitive for."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.arithmetic import ROUNDER, Instructions
from pallas_kernels.backend.elementwise import instruction, primitive_with


def _plain_dp4a(a: Array, b: Array, total: Array) -> Array:
    return total + sum(((a << shift) >> 24) * ((b << shift) >> 24) for shift in (0, 8, 16, 24))


def _plain_permute(low: Array, high: Array, picks: Array) -> Array:
    pick = (jnp.expand_dims(picks, -1) >> jnp.arange(0, 16, 4)) & 15
    byte = jnp.where(pick & 4 == 0, jnp.expand_dims(low, -1), jnp.expand_dims(high, -1)) >> (8 * (pick & 3))
    byte = jnp.where(pick < 8, byte, (byte << 24) >> 31) & 255
    return (byte << jnp.arange(0, 32, 8)).sum(axis=-1)


# `a * b + total`. The back end fuses no product with a sum by itself.
fma = instruction("fma", "float32", "fmaf({}, {}, {})", lambda a, b, total: a * b + total)
# `a / b`, correctly rounded, where the back end's own is within two ulp.
divide = instruction("divide", "float32", "__fdiv_rn({}, {})", jnp.divide)
EXACT = Instructions(fma, divide, jnp)
# `total` plus the dot product of the four signed bytes of `a` and of `b`.
dp4a = instruction("dp4a", "int32", "dp4a({}, {}, {})", _plain_dp4a)
# Each of the four lowest nibbles of `picks` takes one of the eight bytes or, from 8 on, only its sign.
permute = instruction("prmt", "int32", "prmt({}, {}, {})", _plain_permute)
# Its operand, kept in a register. The compiler would otherwise compute it again in each branch that uses it.
kept = instruction("kept", "int32", "kept({})", lambda x: x)
# An `fma` whose product must not be rounded, which the twin of that one does not promise.
_unbiased = instruction(
    "unbiased", "float32", "fmaf({}, {}, {})", lambda biased, scale, _: (biased - ROUNDER) * scale
)
# On the tensor cores: `total[m, n]` plus the dot product of the signed bytes of `a[m]` and `b[n]`, four or eight words.
dot_quads = primitive_with(
    "dot_quads", lambda a, b, total: total + _plain_dp4a(a[:, None], b, jnp.int32(0)).sum(axis=2), like=2
).bind


def as_float(total: Array) -> Array:
    """Convert an integer sum that began at `ROUNDER_BITS`. A plain conversion is four times as slow on most cards."""
    return lax.bitcast_convert_type(total, jnp.float32) - ROUNDER


def scaling(scale: Array) -> Callable[[Array], Array]:
    """Return a function that gives `as_float` times `scale` in one instruction.

    A fused product takes `ROUNDER * scale` away again. That is exact for a scale of at most 22 significant bits.
    """
    excess = -ROUNDER * scale
    return lambda total: _unbiased(lax.bitcast_convert_type(total, jnp.float32), scale, excess)
