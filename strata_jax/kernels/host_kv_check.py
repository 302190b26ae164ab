"""The start-up check of KV on the host, which must give the very bits of KV on the card."""

import functools
import math
from collections.abc import Iterator

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from strata_jax.kernels.checks import normal, scrambled_pages
from strata_jax.kernels.host_kv import Allocate, HostKV, Pinned, least_resident
from strata_jax.kernels.interface import Kernels
from strata_jax.kernels.reference.attention import KVCache, Sparsity
from strata_jax.kernels.rows import PAGE, Rows, Run
from strata_jax.kernels.specs import AttentionSpec, IndexerSpec

_INDEXER = IndexerSpec(width=16, block=4, budget=5)
_HEADS, _KV_HEADS = 4, 2
_LENGTH, _POOL = 5 * PAGE, 7
_WINDOWS = 4  # enough to go round the least cache


def random_choice(rng: np.random.Generator, spec: IndexerSpec, rows: Rows) -> Int[np.ndarray, "T budget"]:
    """Choose blocks as `select_blocks` might."""
    fields, chosen = rows.on_host, np.full((rows.width, spec.budget), -1, np.int32)
    for own, position in zip(chosen, fields.position[: fields.count], strict=False):
        blocks = np.sort(rng.permutation((position + 1) // spec.block)[: spec.budget])
        own[: len(blocks)] = blocks
    return chosen


def both_ways(
    kernels: Kernels,
    spec: AttentionSpec,
    block: int,
    caches: tuple[KVCache, HostKV],
    qkv: list[Float[Array, "T _heads D"]],
    chosen: Int[Array, "T budget"],
    rows: Rows,
) -> tuple[tuple[Float[Array, "T H D"], Float[Array, "T H D"]], tuple[KVCache, HostKV]]:
    """Write and attend with a pool on the card, and with one on the host."""
    (q, k, v), sparsity = qkv, Sparsity(chosen, block)
    plain = kernels.write_kv(spec, caches[0], k, v, rows)
    hosted = kernels.write_host_kv(spec, caches[1], k, v, rows)
    got, hosted = kernels.attend_host_kv(q, hosted, rows, sparsity)
    return (kernels.attend(spec, q, plain, rows, sparsity), got), (plain, hosted)


def _steps(rng: np.random.Generator) -> Iterator[Rows]:
    """A chunk, and then windows of two sequences that overwrite positions which the cache holds."""
    pages = scrambled_pages(rng, [2, _LENGTH], _LENGTH // PAGE, _POOL)
    yield Rows.of([Run(0, _LENGTH - 6, 0, 1)], _LENGTH, prefill=True, pages=pages)
    for _ in range(_WINDOWS):
        yield Rows.of([Run(0, 1, 0, 0), Run(_LENGTH - 7, 6, 0, 1)], pages=pages)


def host_kv_error(kernels: Kernels, spec: AttentionSpec, kv: str, allocate: Allocate) -> float:
    """Return 0 if every bit is equal and the cache has fetched an evicted block, or else infinity."""
    rng, block = np.random.default_rng(0), _INDEXER.block
    card = KVCache.zeros(spec, least_resident(_INDEXER) // block, _KV_HEADS, block, kv)
    hosted = HostKV.behind(card, _POOL, PAGE)
    pinned = Pinned(hosted, allocate)
    caches = KVCache.zeros(spec, _POOL, _KV_HEADS, PAGE, kv), pinned.addressed(hosted)
    run = jax.jit(
        functools.partial(both_ways, kernels, spec, block), compiler_options=kernels.compiler_options
    )
    is_equal = True
    for rows in _steps(rng):
        qkv = [normal(rng, rows.width, heads, spec.width) for heads in (_HEADS, _KV_HEADS, _KV_HEADS)]
        results, caches = run(caches, qkv, random_choice(rng, _INDEXER, rows), rows)
        want, got = (np.asarray(x)[: rows.on_host.count] for x in results)
        is_equal &= np.array_equal(got, want)
    jax.block_until_ready(caches)
    return 0.0 if is_equal and pinned.counts().refetched else math.inf
