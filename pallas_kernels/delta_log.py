"""All that comes between a delta net's projections and its steps, for a window, in one launch.

Shapes: T rows, B sequences, L logged steps, X channels, Hk key heads, Hv value heads, S channels of a head.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from pallas_kernels.intrinsics import fma
from pallas_kernels.launch import Tuning, launch


class Rings(NamedTuple):
    inputs: Any  # (B, L, X), of the convolution
    k: Any  # (B, L, Hk, S)
    v: Any  # (B, L, Hv, S)
    beta: Any  # (B, L, Hv)
    decay: Any
    folded: Any  # (B,)


class WindowRows(NamedTuple):
    count: Any  # (1,)
    sequence: Any  # (T,), as are the others
    position: Any
    settled: Any
    first: Any  # of its run
    stop: Any  # of its run


def _convolve(mixed: Any, taps: Any, inputs: Any, window: WindowRows, row: Array, channels: Any) -> Array:
    """Convolve one row. Rows of this window are read from `mixed`, since another thread may record them."""
    own, position, size = window.sequence[row], window.position[row], inputs.shape[1]
    total = jnp.float32(0)
    for tap, lag in enumerate(reversed(range(len(taps)))):
        earlier, at = jnp.maximum(row - lag, 0), jnp.maximum(position - lag, 0)
        recorded = jnp.where(position < lag, 0, inputs[own, lax.rem(at, size), channels])
        is_here = (row >= lag) & (window.sequence[earlier] == own)
        total = fma(taps[tap, channels], jnp.where(is_here, mixed[earlier, channels], recorded), total)
    return jax.nn.silu(total)


def _plan_replay(window: WindowRows, folded: Any, runs: Any) -> None:
    @pl.loop(0, len(runs))
    def _(row: Array) -> None:
        own, start, settled = window.sequence[row], window.position[row], window.settled[row]
        first, stop = window.first[row], window.stop[row]
        since = jnp.where(first == 1, jnp.minimum(folded[own], start), stop)
        for i, value in enumerate([own, since, settled, start, stop, (since == 0).astype(jnp.int32)]):
            runs[row, i] = value

        @pl.when(first == 1)
        def _() -> None:
            folded[own] = jnp.maximum(since, settled)


@functools.partial(jax.jit, static_argnames=("epsilon", "tuning"))
def record(
    state: Rings,
    projected: tuple[Float[Array, "T X"], Float[Array, "T Hv"], Float[Array, "T Hv"]],
    weights: tuple[Float[Array, "taps X"], Float[Array, " Hv"], Float[Array, " Hv"]],
    window: WindowRows,
    *,
    epsilon: float,
    tuning: Tuning,
) -> tuple[Rings, Float[Array, "T Hk S"], Int[Array, "T 6"]]:
    """Log a window's steps, made of `Projected` and `Intake`'s arrays. Also return `delta_steps`'s queries and runs."""
    _, capacity, key_heads, size = state.k.shape
    heads, rows = state.v.shape[2], len(projected[0])

    def kernel(aliased: Rings, projected: Any, weights: Any, window: WindowRows, outs: Any) -> None:
        mixed, beta, alpha = projected
        taps, rate, bias = weights
        state, q, runs = outs
        program = pl.program_id(0)
        channels = pl.ds(program * size, size)
        pl.when(program == 0)(lambda: _plan_replay(window, state.folded, runs))

        @pl.loop(0, window.count[0])
        def _(row: Array) -> None:
            own, position = window.sequence[row], window.position[row]
            y = _convolve(mixed, taps, state.inputs, window, row, channels)
            at = lax.rem(position, capacity)
            unit = y * lax.rsqrt((y * y).sum() + epsilon)
            state.inputs[own, lax.rem(position, state.inputs.shape[1]), channels] = mixed[row, channels]

            @pl.when(program < key_heads)
            def _query() -> None:
                q[row, program, :] = unit * size**-0.5

            @pl.when((program >= key_heads) & (program < 2 * key_heads))
            def _key() -> None:
                state.k[own, at, program - key_heads, :] = unit

            @pl.when(program >= 2 * key_heads)
            def _value() -> None:
                head = program - 2 * key_heads
                raised = alpha[row, head] + bias[head]
                softplus = jnp.maximum(raised, 0) + jnp.log1p(jnp.exp(-jnp.abs(raised)))
                state.v[own, at, head, :] = y
                state.beta[own, at, head] = jax.nn.sigmoid(beta[row, head])
                state.decay[own, at, head] = softplus * rate[head]

    shapes = (
        jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), state),
        jax.ShapeDtypeStruct((rows, key_heads, size), jnp.float32),
        jax.ShapeDtypeStruct((rows, 6), jnp.int32),
    )
    return launch(
        kernel,
        *(state, projected, weights, window),
        name="delta_record",
        grid=(2 * key_heads + heads,),
        out_shape=shapes,
        tuning=tuning,
        warps=1,
        aliases={i: i for i in range(len(state))},
    )
