"""Instructions that Triton does not emit by itself. Each has a plain twin, since the interpreter runs no assembly."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.pallas import triton

BIAS = 1.5 * 2**23


def _assembly(instruction: str, *operands: Any) -> Array:
    args = jnp.broadcast_arrays(*operands)
    return triton.elementwise_inline_asm(
        f"{instruction} $0, $1, $2, $3;",
        args=args,
        constraints="=r,r,r,r",
        pack=1,
        result_shape_dtypes=[jax.ShapeDtypeStruct(args[0].shape, args[0].dtype)],
    )[0]


def fma(a: Array, b: Array, total: Array, *, interpret: bool) -> Array:
    """XLA keeps Triton from fusing a product with a sum."""
    return a * b + total if interpret else _assembly("fma.rn.f32", a, b, total)


@jax.jit
def _plain_dp4a(a: Array, b: Array, total: Array) -> Array:
    return total + sum(((a << shift) >> 24) * ((b << shift) >> 24) for shift in (0, 8, 16, 24))


def dp4a(a: Array, b: Array | int, total: Array | int, *, interpret: bool) -> Array:
    """`total` plus the dot product of the four signed bytes of `a` and of `b`."""
    return _plain_dp4a(a, b, total) if interpret else _assembly("dp4a.s32.s32", a, b, total)


@jax.jit
def _plain_permute(low: Array, high: Array, picks: Array) -> Array:
    pick = (jnp.expand_dims(picks, -1) >> jnp.arange(0, 16, 4)) & 15
    byte = jnp.where(pick & 4 == 0, jnp.expand_dims(low, -1), jnp.expand_dims(high, -1)) >> (8 * (pick & 3))
    byte = jnp.where(pick < 8, byte, (byte << 24) >> 31) & 255
    return (byte << jnp.arange(0, 32, 8)).sum(axis=-1)


def permute(low: Array | int, high: Array | int, picks: Array | int, *, interpret: bool) -> Array:
    """Each of the four lowest nibbles of `picks` takes one of the eight bytes or, from 8 on, only its sign."""
    return _plain_permute(low, high, picks) if interpret else _assembly("prmt.b32", low, high, picks)


def scaled_dot(
    codes: Sequence[Array], scale: Array, *, interpret: bool
) -> Callable[[Sequence[Array]], Array]:
    """A function of other words: their dot product with `codes`, as a float, times `scale`.

    Converting an integer takes four times as long as a product on most cards. So the sum starts from the bits of
    `BIAS`, whose last place is one, and a fused product takes `BIAS * scale` away again. That is exact for a scale
    of at most 22 significant bits.
    """
    excess = -BIAS * scale

    def dot(others: Sequence[Array]) -> Array:
        total = jnp.int32(np.float32(BIAS).view(np.int32))
        for a, b in zip(codes, others, strict=True):
            total = dp4a(a, b, total, interpret=interpret)
        biased = lax.bitcast_convert_type(total, jnp.float32)
        return (biased - BIAS) * scale if interpret else _assembly("fma.rn.f32", biased, scale, excess)

    return dot
