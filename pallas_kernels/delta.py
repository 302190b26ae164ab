"""The gated delta rule for a decode window: a strip of each head's memory stays in registers.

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

_STRIP = 32  # columns of a head's memory for one program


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
    """Each run is (sequence, folded, settled, start, stop, empty); `log` is k, v, beta and log-decay.

    A run's memory goes from step `folded` to `stop`, and is stored as it stands at `settled`. Steps
    from `start` on give outputs, from the run's own row on. Other rows are zero. With `grouped`,
    neighbouring value heads share a key head; otherwise they take the key heads in turn.
    """
    _, heads, size, _ = memory.shape
    rows, key_heads, _ = q.shape
    strip, capacity = min(size, _STRIP), log[0].shape[1]

    def kernel(_: Any, q_ref: Any, log_ref: Any, runs_ref: Any, outs: Any) -> None:
        memory_ref, out_ref = outs
        k_ref, v_ref, beta_ref, decay_ref = log_ref
        head, columns = pl.program_id(0), pl.ds(pl.program_id(1) * strip, strip)
        key_head = lax.div(head, heads // key_heads) if grouped else lax.rem(head, key_heads)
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
