"""The gated delta rule, step by step: a strip of each head's memory stays in registers.

Shapes: T rows, B sequences, L logged steps, Hk key heads, Hv value heads, S channels.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from pallas_kernels.intrinsics import fma
from pallas_kernels.launch import Tuning, launch
from pallas_kernels.work import rows_of

_STRIP = 32  # columns of a head's memory for one program of a window
# A chunk's program is one warp, so that its many steps wait at no barrier. Four threads share a column, and each has
# four neighbours in every band of its rows.
_CHUNK_STRIP, _BAND = 8, 16


def _key_head(head: Array, heads: int, key_heads: int, *, grouped: bool) -> Array:
    """With `grouped`, neighbouring value heads share a key head; otherwise they take the key heads in turn."""
    return lax.div(head, heads // key_heads) if grouped else lax.rem(head, key_heads)


def _recall(key: Float[Array, " S"], memory: Float[Array, "S strip"]) -> Float[Array, " strip"]:
    return jnp.dot(key, memory, precision="highest")


@functools.partial(jax.jit, static_argnames=("grouped", "tuning"))
def delta_steps(
    memory: Float[Array, "B Hv S S"],
    q: Float[Array, "T Hk S"],
    log: tuple[
        Float[Array, "B L Hk S"], Float[Array, "B L Hv S"], Float[Array, "B L Hv"], Float[Array, "B L Hv"]
    ],
    runs: Int[Array, "R 6"],
    *,
    grouped: bool,
    tuning: Tuning,
) -> tuple[Float[Array, "B Hv S S"], Float[Array, "T Hv S"]]:
    """Replay logged steps. A run is (sequence, folded, settled, start, stop, empty); `log` is k, v, beta, decay.

    A run's memory goes from step `folded` to `stop`, and is stored as it stands at `settled`. Steps
    from `start` on give outputs, from the run's own row on. Other rows are zero.
    """
    _, heads, size, _ = memory.shape
    rows, key_heads, _ = q.shape
    strip, capacity = min(size, _STRIP), log[0].shape[1]

    def kernel(_: Any, q_ref: Any, log_ref: Any, runs_ref: Any, outs: Any) -> None:
        memory_ref, out_ref = outs
        k_ref, v_ref, beta_ref, decay_ref = log_ref
        head, columns = pl.program_id(0), pl.ds(pl.program_id(1) * strip, strip)
        key_head = _key_head(head, heads, key_heads, grouped=grouped)
        for row in range(rows):
            out_ref[row, head, columns] = jnp.zeros(strip, jnp.float32)

        @pl.loop(0, len(runs))
        def _run(row: Array) -> None:
            own, folded, settled, start, stop, empty = (runs_ref[row, i] for i in range(6))

            def step(p: Array, m: Array) -> Array:
                at, out_row = lax.rem(p, capacity), row + jnp.maximum(p - start, 0)
                k = k_ref[own, at, key_head, :]
                m *= jnp.exp(decay_ref[own, at, head])
                change = beta_ref[own, at, head] * (v_ref[own, at, head, columns] - _recall(k, m))
                m = fma(k[:, None], change[None, :], m)

                @pl.when(p >= start)
                def _answer() -> None:
                    out_ref[out_row, head, columns] = _recall(q_ref[out_row, key_head, :], m)

                @pl.when(p + 1 == settled)
                def _store() -> None:
                    memory_ref[own, head, :, columns] = m

                return m

            @pl.when(folded < stop)
            def _steps() -> None:
                lax.fori_loop(folded, stop, step, jnp.where(empty == 0, memory_ref[own, head, :, columns], 0))

    return launch(
        kernel,
        memory,
        q,
        log,
        runs,
        name="delta_steps",
        tuning=tuning,
        grid=(heads, size // strip),
        out_shape=(
            jax.ShapeDtypeStruct(memory.shape, jnp.float32),
            jax.ShapeDtypeStruct((rows, heads, size), jnp.float32),
        ),
        aliases={0: 0},
    )


@functools.partial(jax.jit, static_argnames=("grouped", "tuning"))
def delta_chunk(
    memory: Float[Array, "B Hv S S"],
    q: Float[Array, "T Hk S"],
    steps: tuple[Float[Array, "T Hk S"], Float[Array, "T Hv S"], Float[Array, "T Hv"], Float[Array, "T Hv"]],
    run: Int[Array, " 3"],
    *,
    grouped: bool,
    tuning: Tuning,
) -> tuple[Float[Array, "B Hv S S"], Float[Array, "T Hv S"]]:
    """Take a prefill chunk's steps (k, v, beta, log-decay). `run` is its slot, first position and live rows."""
    _, heads, size, _ = memory.shape
    key_heads, bands = q.shape[1], size // _BAND

    def recall(key: Float[Array, " S"], m: Float[Array, "bands strip band"]) -> Float[Array, " strip"]:
        total = jnp.float32(0)
        for part, band in zip(jnp.unstack(key.reshape(bands, 1, _BAND)), jnp.unstack(m), strict=True):
            total = fma(part, band, total)
        return total.sum(axis=1)

    def kernel(_: Any, q: Any, steps: Any, run: Any, outs: Any) -> None:
        memory, out = outs
        k, v, beta, decay = steps
        own, start, count = run[0], run[1], run[2]
        head, column = pl.program_id(0), rows_of(pl.program_id(1), _CHUNK_STRIP)
        key_head = _key_head(head, heads, key_heads, grouped=grouped)
        strip = own, head, rows_of(0, size).reshape(bands, 1, _BAND), column[None, :, None]

        def load(row: Array) -> tuple[Array, ...]:
            return (
                q[row, key_head, :],
                k[row, key_head, :],
                v[row, head, column],
                beta[row, head],
                decay[row, head],
            )

        def step(row: Array, before: tuple[Array, tuple[Array, ...]]) -> tuple[Array, tuple[Array, ...]]:
            m, (query, key, value, rate, log_decay) = before
            following = load(jnp.minimum(row + 1, count - 1))  # they arrive during this step
            m *= jnp.exp(log_decay)
            change = rate * (value - recall(key, m))
            m = fma(key.reshape(bands, 1, _BAND), change[None, :, None], m)
            out[row, head, column] = recall(query, m)
            return m, following

        first = jnp.where(start == 0, 0, memory[strip]), load(jnp.int32(0))
        memory[strip], _ = lax.fori_loop(0, count, step, first)

    shapes = tuple(jax.ShapeDtypeStruct(x.shape, jnp.float32) for x in (memory, steps[1]))
    return launch(
        kernel,
        *(memory, q, steps, run),
        name="delta_chunk",
        grid=(heads, size // _CHUNK_STRIP),
        out_shape=shapes,
        tuning=tuning,
        warps=1,
        aliases={0: 0},
    )
