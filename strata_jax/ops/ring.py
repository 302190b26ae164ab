"""The last rows of an activation, each kept at its position modulo the ring's length."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from strata_jax.ops.rows import Rows
from strata_jax.ops.rowwise import Floats

Ring = Float[Array, "B L ..."]


def write(ring: Ring, x: Float[Array, "T ..."], rows: Rows) -> Ring:
    """Of a long chunk, only the last L rows stay."""
    size = ring.shape[1]
    keep = rows.live & (jnp.arange(len(x)) >= rows.count - size)
    return ring.at[rows.sequence, jnp.where(keep, rows.position % size, size)].set(x, mode="drop")


def read(ring: Ring, sequence: Array, position: Array) -> Float[Array, "... X"]:
    """Zero before the start."""
    return jnp.where(position[..., None] < 0, 0, ring[sequence, position % ring.shape[1]])


def extend(
    ring: Ring, x: Float[Array, "T X"], rows: Rows, lags: Sequence[int]
) -> tuple[list[Float[Array, "T X"]], Ring]:
    """Record x, and give for each lag what stood that many positions before each row."""
    after, reach = write(ring, x, rows), max(lags)
    if not rows.prefill:
        return [read(after, rows.sequence, rows.position - lag) if lag else x for lag in lags], after
    joined = jnp.concatenate([read(ring, rows.sequence[0], rows.position[0] + jnp.arange(-reach, 0)), x])
    return [joined[reach - lag :][: len(x)] for lag in lags], after


def convolve(
    ring: Ring, x: Float[Array, "T X"], taps: Float[Floats, "taps X"], rows: Rows, dilation: int = 1
) -> tuple[Float[Array, "T X"], Ring]:
    """SiLU of a causal depthwise convolution."""
    earlier, ring = extend(ring, x, rows, [dilation * i for i in reversed(range(len(taps)))])
    return jax.nn.silu(sum(taps[i] * row for i, row in enumerate(earlier))), ring
