"""Reference attention over the filled part of the cache, and the choice of blocks that makes it sparse."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from strata_jax.ops.kv_cache import KVCache
from strata_jax.ops.rows import Rows

SPAN = 256  # positions in one step of the running softmax
BATCH = 32  # prefill rows that gather their own positions at one time
_NOTHING = -1e30  # not -inf, whose difference from itself is NaN


class Sparsity(NamedTuple):
    """A row sees its chosen blocks and the unfinished block that it is in."""

    chosen: Int[Array, "T budget"]  # rising, then -1
    block: int


def _attend_spans(
    q: Float[Array, "T H D"],
    cache: KVCache,
    pages: Int[Array, " pages"],
    visible: Int[Array, " T"],
    locate: Callable[[Array], Array],
) -> Float[Array, "T H D"]:
    """Row t sees the positions `locate(0)` to `locate(visible[t] - 1)`."""
    heads = q.reshape(len(q), cache.keys.items.shape[1], -1, q.shape[-1])

    def step(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, mixed = carry
        at = i * SPAN + jnp.arange(SPAN)
        positions = locate(jnp.minimum(at, visible.max() - 1))  # beyond, the cache may hold anything
        scores = jnp.einsum("tghd,gnd->tghn", heads, cache.keys.read(pages, positions), precision="highest")
        scores = jnp.where(at < visible[:, None, None, None], scores, _NOTHING)
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        keep, weights = jnp.exp(peak - new_peak), jnp.exp(scores - new_peak)
        added = jnp.einsum(
            "tghn,gnd->tghd", weights, cache.values.read(pages, positions), precision="highest"
        )
        return new_peak, total * keep + weights.sum(axis=-1, keepdims=True), mixed * keep + added

    zeros = jnp.zeros_like(heads[..., :1])
    _, total, mixed = lax.fori_loop(
        0, -(-visible.max() // SPAN), step, (zeros + _NOTHING, zeros, jnp.zeros_like(heads))
    )
    return (mixed / jnp.maximum(total, 1)).reshape(q.shape)  # at least 1 anyway, unless the row is dead


def attend(
    q: Float[Array, "T H D"], cache: KVCache, rows: Rows, sparsity: Sparsity | None
) -> Float[Array, "T H D"]:
    """`q` is already scaled, and the rows' own keys are already in the cache."""
    if rows.prefill and sparsity is None:
        return _attend_spans(q, cache, rows.pages[rows.sequence[0]], rows.length, lambda at: at)

    def one_row(row: tuple[Array, Array, Array, Array | None]) -> Array:
        query, sequence, length, chosen = row
        pages = rows.pages[sequence]
        if sparsity is None or chosen is None:
            return _attend_spans(query[None], cache, pages, length[None], lambda at: at)[0]
        block = sparsity.block
        in_blocks = jnp.minimum(length // block, len(chosen)) * block
        dropped = length // block * block - in_blocks

        def locate(at: Array) -> Array:
            return jnp.where(at < in_blocks, chosen[at // block] * block + at % block, at + dropped)

        return _attend_spans(query[None], cache, pages, (length - dropped)[None], locate)[0]

    each = q, rows.sequence, rows.length, sparsity.chosen if sparsity else None
    return lax.map(one_row, each, batch_size=BATCH if rows.prefill else None)


def select_blocks(
    q: Float[Array, "T heads D"], keys: Float[Array, "P blocks D"], rows: Rows, block: int, budget: int
) -> Int[Array, "T budget"]:
    """Each row's best complete blocks. The earlier block wins a tie."""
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
    return lax.map(
        lambda row: choose(jnp.dot(row[0], own.T, precision="highest"), row[1]),
        (q, rows.length),
        batch_size=BATCH,
    )
