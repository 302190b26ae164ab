"""Random cases for attention and the delta net."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.formats import FORMATS
from strata_jax.ops.attention import Sparsity
from strata_jax.ops.checks import Case
from strata_jax.ops.delta import Replay, Steps
from strata_jax.ops.kernels import Kernels
from strata_jax.ops.kv_cache import CachedRows, KVCache
from strata_jax.ops.random_operands import exact_rows, first_rows, normal, random_weights, scrambled_pages
from strata_jax.ops.rows import PAGE, WINDOW, Rows, Run
from strata_jax.ops.specs import AttentionSpec, DeltaSpec, IndexerSpec

_LONGEST_WINDOW = 100  # so that it slides within a case's sequence


def attention_cases(spec: AttentionSpec, kv: str, heads: int = 6, pool: int = 8) -> Iterator[Case]:
    """Dense and sparse, for a window over two sequences and for a chunk. Unseen positions hold NaN.

    Only plain attention is ever sparse. The size of the pool changes where the pages lie, and nothing else.
    """
    rng = np.random.default_rng(0)
    block, lengths, first_row = 4, (2, 300), 263
    kv_heads = 1 if spec.latent else 2
    spec = dataclasses.replace(spec, window=min(spec.window, _LONGEST_WINDOW))
    oldest = first_row + 1 - spec.window if spec.window else 0
    indexer = IndexerSpec(width=16, block=block, budget=70)
    pages = scrambled_pages(np.random.default_rng(pool), lengths, 6, pool)

    def cached(width: int) -> CachedRows:
        empty = CachedRows.zeros((pool, kv_heads, PAGE, width), kv)
        cache = jax.tree.map(lambda x: x + jnp.nan if jnp.issubdtype(x.dtype, jnp.floating) else x, empty)
        runs = [Run(0, lengths[0], 0, 0), Run(oldest, lengths[1] - oldest, 0, 1)]
        rows = Rows.of(runs, sum(lengths), pages=pages)
        return cache.write(normal(rng, rows.width, kv_heads, width), rows)

    def index_keys() -> np.ndarray:
        keys = np.full((pool, PAGE // block, indexer.width), np.nan, np.float32)
        for sequence, length in enumerate(lengths):
            page, within = np.divmod(np.arange(length // block), PAGE // block)
            keys[pages[sequence, page], within] = np.round(normal(rng, len(page), indexer.width))
        return keys

    def run(
        sparse: bool, kernels: Kernels, q: Any, cache: KVCache, index: Any, sinks: Any, rows: Rows
    ) -> Any:
        index_q, index_k = index
        chosen = kernels.select_blocks(indexer, index_q, index_k, rows)
        return kernels.attend(spec, q, cache, rows, Sparsity(chosen, block) if sparse else None, sinks)

    cache, width = KVCache(cached(spec.width), cached(spec.value_width)), spec.width + spec.latent
    sinks = 5 + normal(rng, heads) if spec.sinks else None
    window = Rows.of([Run(0, 2, 0, 0), Run(295, 5, 0, 1)], pages=pages)
    chunk = Rows.of([Run(first_row, lengths[1] - first_row, 0, 1)], 40, prefill=True, pages=pages)
    for rows in (window, chunk):
        q = normal(rng, rows.width, heads, width) * np.float32(2 / math.sqrt(width))
        # Small integers: their sums are exact on any hardware, and tie often.
        index = np.round(normal(rng, rows.width, 2, indexer.width)), index_keys()
        args, live = (q, cache, index, sinks, rows), int(rows.on_host.count)
        yield Case(functools.partial(run, False), args, live)
        if not (spec.window or spec.latent):
            yield Case(functools.partial(run, True), args, live)


def by_head_cases(heads: int = 3) -> Iterator[Case]:
    """A window, and a chunk whose rows fill more than one group."""
    rng = np.random.default_rng(0)
    stack = random_weights(rng, FORMATS["Q8_0"], heads, 40, 96)
    for size, count in [(WINDOW, 3), (72, 67)]:
        x = exact_rows(rng, size * heads, 96).reshape(size, heads, -1)
        rows = first_rows(count, size)
        yield Case(lambda kernels, *args: kernels.by_head(*args), (x, stack, rows), count)


def delta_cases(spec: DeltaSpec, key_heads: int = 2, heads: int = 4) -> Iterator[Case]:
    """A window that replays a log which has wrapped round, and a prefill chunk."""
    rng, size = np.random.default_rng(0), spec.width

    def steps(*shape: int) -> Steps:
        k = normal(rng, *shape, key_heads, size)
        beta, decay = rng.uniform(0, 1, (2, *shape, heads)).astype(np.float32)
        k /= np.linalg.norm(k, axis=-1, keepdims=True)
        return Steps._make([k, normal(rng, *shape, heads, size), beta, -0.2 * decay])

    def by_row(wrapped: int, fresh: int) -> Any:
        """A run of three rows, and then one of two."""
        return np.array([wrapped, 0, 0, fresh, 0, 0, 0, 0], np.int32)

    replay = Replay(
        sequence=by_row(1, 0),
        folded=by_row(13, 0),
        settled=by_row(15, 1),
        start=by_row(18, 1),
        stop=by_row(21, 3),
        empty=by_row(0, 1),
    )
    memory = normal(rng, 2, heads, size, size)
    args = memory, normal(rng, WINDOW, key_heads, size), steps(2, 16), replay
    yield Case(lambda kernels, *args: kernels.delta_steps(spec, *args), args, 5)
    rows = Rows.of([Run(9, 70, 9, 1)], 80, prefill=True)
    chunk = memory, normal(rng, 80, key_heads, size), steps(80), rows
    yield Case(lambda kernels, *args: kernels.delta_chunks(spec, *args), chunk, 70)
