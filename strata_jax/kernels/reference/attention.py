"""The paged KV cache, reference attention over it, and the choice of blocks that makes attention sparse."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, Shaped

from strata_jax.base import struct
from strata_jax.kernels.reference.rowwise import Floats
from strata_jax.kernels.rows import Rows
from strata_jax.kernels.specs import AttentionSpec

SPAN = 256  # positions in one step of the running softmax
BATCH = 32  # prefill rows that gather their own positions at one time
_NOTHING = -1e30  # not -inf, whose difference from itself is NaN
_GROUP = 32  # int8 values that share a scale
_LEAST_SCALE = 1e-30  # so that a group of zeros is not divided by zero
_DTYPES = {"int8": jnp.int8, "f16": jnp.float16, "f32": jnp.float32}


class CachedRows(struct.PyTreeNode):
    """One layer's paged keys or values. Scales are F32, since F16 would overflow or vanish on extreme rows."""

    items: Shaped[Array, "P G S D"]
    scales: Float[Array, "P G S groups"] | None

    @classmethod
    def zeros(cls, shape: tuple[int, int, int, int], kind: str) -> Self:
        groups = shape[-1] // math.gcd(shape[-1], _GROUP)
        scales = jnp.zeros((*shape[:-1], groups), jnp.float32) if kind == "int8" else None
        return cls(jnp.zeros(shape, _DTYPES[kind]), scales)

    def write(self, x: Float[Array, "T G D"], rows: Rows) -> Self:
        _, heads, size, _ = self.items.shape
        page, offset = rows.place(size)
        at = page[:, None], jnp.arange(heads), offset[:, None]
        scales = self.scales
        if scales is None:
            largest = float(jnp.finfo(self.items.dtype).max)
            items = jnp.clip(x, -largest, largest)
        else:
            groups = x.reshape(*x.shape[:-1], scales.shape[-1], -1)
            scale = jnp.abs(groups).max(axis=-1) / 127
            items = jnp.round(groups / jnp.maximum(scale, _LEAST_SCALE)[..., None]).reshape(x.shape)
            scales = scales.at[at].set(scale, mode="drop")
        return type(self)(self.items.at[at].set(items.astype(self.items.dtype), mode="drop"), scales)

    def read(self, pages: Int[Array, " pages"], positions: Int[Array, " n"]) -> Float[Array, "G n D"]:
        """Return these positions, as floats, of the sequence that has these pages."""
        _, heads, size, _ = self.items.shape
        at = pages.at[positions // size].get(mode="clip"), jnp.arange(heads)[:, None], positions % size
        items = self.items.at[at].get(mode="clip").astype(jnp.float32)
        if self.scales is None:
            return items
        scales = self.scales.at[at].get(mode="clip")
        return (items.reshape(*scales.shape, -1) * scales[..., None]).reshape(items.shape)


class KVCache(struct.PyTreeNode):
    keys: CachedRows
    values: CachedRows

    @classmethod
    def zeros(cls, spec: AttentionSpec, pages: int, heads: int, page: int, kind: str) -> Self:
        widths = spec.width, spec.value_width
        return cls(*(CachedRows.zeros((pages, heads, page, width), kind) for width in widths))


class Sparsity(NamedTuple):
    """A row sees its chosen blocks and the unfinished block that it is in."""

    chosen: Int[Array, "T budget"]  # rising, then -1
    block: int


def _attend_spans(
    spec: AttentionSpec,
    cache: KVCache,
    sinks: Float[Floats, " H"] | None,
    q: Float[Array, "T H D"],
    pages: Int[Array, " pages"],
    visible: Int[Array, " T"],
    locate: Callable[[Array], Array],
) -> Float[Array, "T H Dv"]:
    """Attend with a running softmax. Row t sees `locate(0)` to `locate(visible[t] - 1)`, within its window."""
    heads = q.reshape(len(q), cache.keys.items.shape[1], -1, q.shape[-1])
    oldest = jnp.maximum(visible - spec.sliding_window, 0) if spec.sliding_window else jnp.zeros_like(visible)

    def step(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, mixed = carry
        at = i * SPAN + jnp.arange(SPAN)
        positions = locate(jnp.clip(at, oldest[0], visible.max() - 1))  # outside, the cache may hold anything
        keys, values = cache.keys.read(pages, positions), cache.values.read(pages, positions)
        if spec.latent:
            keys = jnp.concatenate([keys, values], axis=-1)
        scores = jnp.einsum("tghd,gnd->tghn", heads, keys, precision="highest")
        seen = (at >= oldest[:, None]) & (at < visible[:, None])
        scores = jnp.where(seen[:, None, None], scores, _NOTHING)
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        keep, weights = jnp.exp(peak - new_peak), jnp.exp(scores - new_peak)
        added = jnp.einsum("tghn,gnd->tghd", weights, values, precision="highest")
        return new_peak, total * keep + weights.sum(axis=-1, keepdims=True), mixed * keep + added

    zeros = jnp.zeros_like(heads[..., :1])
    # A sink is the first score, and has no value.
    peak, total = (_NOTHING, 0) if sinks is None else (sinks.reshape(zeros.shape[1:]), 1)
    start = zeros + peak, zeros + total, jnp.zeros_like(heads[..., : spec.value_width])
    _, total, mixed = lax.fori_loop(oldest[0] // SPAN, -(-visible.max() // SPAN), step, start)
    return (mixed / jnp.maximum(total, 1)).reshape(*q.shape[:2], -1)  # at least 1, unless the row is dead


def attend(
    spec: AttentionSpec,
    q: Float[Array, "T H D"],
    cache: KVCache,
    rows: Rows,
    sparsity: Sparsity | None,
    sinks: Float[Floats, " H"] | None,
) -> Float[Array, "T H Dv"]:
    """Attend over the cache. `q` is already scaled, and the rows' own keys are already written."""
    attend_spans = functools.partial(_attend_spans, spec, cache, sinks)
    if rows.prefill and sparsity is None:
        return attend_spans(q, rows.pages[rows.sequence[0]], rows.length, lambda at: at)

    def one_row(row: tuple[Array, Array, Array, Array | None]) -> Array:
        query, sequence, length, chosen = row
        pages = rows.pages[sequence]
        if sparsity is None or chosen is None:
            return attend_spans(query[None], pages, length[None], lambda at: at)[0]
        block = sparsity.block
        in_blocks = jnp.minimum(length // block, len(chosen)) * block
        dropped = length // block * block - in_blocks

        def locate(at: Array) -> Array:
            return jnp.where(at < in_blocks, chosen[at // block] * block + at % block, at + dropped)

        return attend_spans(query[None], pages, (length - dropped)[None], locate)[0]

    each = q, rows.sequence, rows.length, sparsity.chosen if sparsity else None
    return lax.map(one_row, each, batch_size=BATCH if rows.prefill else None)


def select_blocks(
    q: Float[Array, "T heads D"], keys: Float[Array, "P blocks D"], rows: Rows, block: int, budget: int
) -> Int[Array, "T budget"]:
    """Choose each row's best complete blocks. The earlier block wins a tie."""
    blocks = rows.pages.shape[1] * keys.shape[1]

    def keys_of(sequence: Array) -> Float[Array, "... blocks D"]:
        return keys[rows.pages[sequence]].reshape(*sequence.shape, blocks, -1)

    def choose(dots: Float[Array, "... heads blocks"], length: Array) -> Array:
        complete = (length // block)[..., None]
        scores = jnp.where(jnp.arange(blocks) < complete, jnp.maximum(dots, 0).sum(axis=-2), -1)
        best = jnp.sort(lax.top_k(scores, budget)[1])
        return jnp.where(best < complete, best, -1)

    if not rows.prefill:
        # Not a product and a sum, which XLA's CPU backend of jax 0.10.2 miscompiles for a single row.
        return choose(jnp.einsum("thd,tbd->thb", q, keys_of(rows.sequence), precision="highest"), rows.length)
    own = keys_of(rows.sequence[0])

    def one_row(row: tuple[Array, Array]) -> Array:
        query, length = row
        return choose(jnp.dot(query, own.T, precision="highest"), length)

    return lax.map(one_row, (q, rows.length), batch_size=BATCH)
