"""The reference gated delta rule: step by step for windows, in chunks for prefill.

One step is `M = exp(decay) * M; M += outer(k, beta * (v - k @ M)); out = q @ M`.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from strata_jax.ops.rows import Rows
from strata_jax.ops.specs import DeltaSpec

_CHUNK = 64

Memory = Float[Array, "B Hv Ds Ds"]


class Steps(NamedTuple):
    """The inputs of some steps. In a log, step p of sequence b is at `[b, p % L]`."""

    k: Float[Array, "*steps Hk Ds"]
    v: Float[Array, "*steps Hv Ds"]
    beta: Float[Array, "*steps Hv"]
    decay: Float[Array, "*steps Hv"]


class Replay(NamedTuple):
    """For each run: take its memory from step `folded` to `stop`, and store it as it is at `settled`.

    Steps from `start` on give outputs; those of run r begin at row r. `empty` memory is read as zero.
    """

    sequence: Int[Array, " R"]
    folded: Int[Array, " R"]
    settled: Int[Array, " R"]
    start: Int[Array, " R"]
    stop: Int[Array, " R"]
    empty: Array

    def table(self) -> Int[Array, "R 6"]:
        return jnp.stack(self, axis=1, dtype=jnp.int32)


def _for_value_heads(spec: DeltaSpec, x: Float[Array, "Hk ..."], heads: int) -> Float[Array, "Hv ..."]:
    repeats = heads // len(x)
    return jnp.repeat(x, repeats, axis=0) if spec.grouped else jnp.concatenate([x] * repeats)


def delta_steps(
    spec: DeltaSpec, memory: Memory, q: Float[Array, "T Hk Ds"], log: Steps, replay: Replay
) -> tuple[Memory, Float[Array, "T Hv Ds"]]:
    """Replayed and new steps share one loop body, so they round alike."""

    def one_run(row: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        run = Replay(*(column[row] for column in replay))

        def step(p: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            m, stored, out = carry
            k, v, beta, decay = (x[run.sequence, p % x.shape[1]] for x in log)
            k = _for_value_heads(spec, k, len(m))[..., None]
            m *= jnp.exp(decay)[:, None, None]
            m += k * (beta[:, None] * (v - (m * k).sum(axis=1)))[:, None]
            at = jnp.where(p < run.start, len(q), row + p - run.start)
            answer = (m * _for_value_heads(spec, q[at], len(m))[..., None]).sum(axis=1)
            return m, jnp.where(p + 1 == run.settled, m, stored), out.at[at].set(answer, mode="drop")

        memory, out = carry
        stored = memory[run.sequence]
        m = jnp.where(run.empty, 0, stored)
        _, stored, out = lax.fori_loop(run.folded, run.stop, step, (m, stored, out))
        return memory.at[run.sequence].set(stored), out

    # Up to the last run that has a step to take.
    runs = jnp.where(replay.folded < replay.stop, jnp.arange(len(replay.stop)) + 1, 0).max()
    return lax.fori_loop(0, runs, one_run, (memory, jnp.zeros((len(q), *memory.shape[1:3]), jnp.float32)))


def delta_chunks(
    spec: DeltaSpec, memory: Memory, q: Float[Array, "T Hk Ds"], steps: Steps, rows: Rows
) -> tuple[Memory, Float[Array, "T Hv Ds"]]:
    """All the live rows of a prefill chunk. Within 64 of them, the corrections solve one triangular system."""
    size = min(_CHUNK, len(q))
    einsum = functools.partial(jnp.einsum, precision="highest")
    causal = jnp.tri(size, dtype=bool)

    def cut(x: Array) -> Array:  # dead rows get beta 0 and no decay, and so change nothing
        x = jnp.where(rows.live.reshape(-1, *[1] * (x.ndim - 1)), x, 0)
        x = jnp.pad(x, [(0, -len(x) % size)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(-1, size, *x.shape[1:]).swapaxes(1, 2)

    def chunk(m: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        q, k, v, beta, decay = inputs
        q, k = _for_value_heads(spec, q, len(m)), _for_value_heads(spec, k, len(m))
        total = decay.cumsum(axis=-1)
        kept = jnp.exp(total)[..., None]
        between = jnp.exp(jnp.where(causal, total[..., None] - total[:, None], -jnp.inf))
        overlap = beta[..., None] * einsum("his,hjs->hij", k, k) * between
        errors = beta[..., None] * (v - kept * einsum("his,hst->hit", k, m))
        changes = lax.linalg.triangular_solve(overlap, errors, left_side=True, lower=True, unit_diagonal=True)
        out = kept * einsum("his,hst->hit", q, m)
        out += einsum("hij,hjt->hit", einsum("his,hjs->hij", q, k) * between, changes)
        return kept[:, -1:] * m + einsum("hjs,hjt->hst", k * between[:, -1, :, None], changes), out

    start = jnp.where(rows.position[0] == 0, 0, memory[rows.sequence[0]])
    m, out = lax.scan(chunk, start, tuple(cut(x) for x in (q, *steps)))
    return memory.at[rows.sequence[0]].set(m), out.swapaxes(1, 2).reshape(-1, *m.shape[:2])[: len(q)]
