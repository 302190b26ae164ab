"""A card's instructions that JAX has no primitive for."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.backend.elementwise import instruction

BIAS = 1.5 * 2**23


def _plain_dp4a(a: Array, b: Array, total: Array) -> Array:
    return total + sum(((a << shift) >> 24) * ((b << shift) >> 24) for shift in (0, 8, 16, 24))


def _plain_permute(low: Array, high: Array, picks: Array) -> Array:
    pick = (jnp.expand_dims(picks, -1) >> jnp.arange(0, 16, 4)) & 15
    byte = jnp.where(pick & 4 == 0, jnp.expand_dims(low, -1), jnp.expand_dims(high, -1)) >> (8 * (pick & 3))
    byte = jnp.where(pick < 8, byte, (byte << 24) >> 31) & 255
    return (byte << jnp.arange(0, 32, 8)).sum(axis=-1)


# `a * b + total`. The back end fuses no product with a sum by itself.
fma = instruction("fma", "float32", "fmaf({}, {}, {})", lambda a, b, total: a * b + total)
# `total` plus the dot product of the four signed bytes of `a` and of `b`.
dp4a = instruction("dp4a", "int32", "dp4a({}, {}, {})", _plain_dp4a)
# Each of the four lowest nibbles of `picks` takes one of the eight bytes or, from 8 on, only its sign.
permute = instruction("prmt", "int32", "prmt({}, {}, {})", _plain_permute)
# Its operand, kept in a register. The compiler would otherwise compute it again in each branch that uses it.
kept = instruction("kept", "int32", "kept({})", lambda x: x)
# An `fma` whose product must not be rounded, which the twin of that one does not promise.
_unbiased = instruction(
    "unbiased", "float32", "fmaf({}, {}, {})", lambda biased, scale, _: (biased - BIAS) * scale
)


def scaled_dot(codes: Sequence[Array], scale: Array) -> Callable[[Sequence[Array]], Array]:
    """Return a function that gives the dot product of other int8 words with `codes`, as a float, times `scale`.

    Converting an integer takes four times as long as a product on most cards. So the sum starts from the bits of
    `BIAS`, whose last place is one, and a fused product takes `BIAS * scale` away again. That is exact for a scale
    of at most 22 significant bits.
    """
    excess = -BIAS * scale

    def dot(others: Sequence[Array]) -> Array:
        total = jnp.int32(np.float32(BIAS).view(np.int32))
        for a, b in zip(codes, others, strict=True):
            total = dp4a(a, b, total)
        return _unbiased(lax.bitcast_convert_type(total, jnp.float32), scale, excess)

    return dot
