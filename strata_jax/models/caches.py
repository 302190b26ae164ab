"""Where attention keeps its keys and values: in the pool's pages, or in a ring that holds a sliding window."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from strata_jax.models.indexer import IndexerState
from strata_jax.models.layers import static
from strata_jax.models.state import GROWING, RECENT, Arrays, Capacity, Index, StateNode
from strata_jax.ops.kv_cache import CachedRows, KVCache
from strata_jax.ops.rows import Rows
from strata_jax.ops.specs import AttentionSpec, PoolSpec


class PagedState(StateNode):
    cache: KVCache
    indexer: IndexerState | None = None

    def address(self, rows: Rows) -> Rows:
        """The rows, with the page table that finds their positions in this cache."""
        return rows

    def read_page(self, page: Index) -> Arrays:
        pools = enumerate(jax.tree.leaves(self.cache))
        arrays = {f"cache{i}{GROWING}": pool[page].swapaxes(0, 1) for i, pool in pools}
        return arrays | (self.indexer.read_page(page) if self.indexer else {})

    def write_page(self, page: Index, arrays: Arrays) -> Self:
        pools, structure = jax.tree.flatten(self.cache)
        pools = [
            pool.at[page].set(arrays[f"cache{i}{GROWING}"].swapaxes(0, 1)) for i, pool in enumerate(pools)
        ]
        indexer = self.indexer and self.indexer.write_page(page, arrays)
        return self.replace(cache=jax.tree.unflatten(structure, pools), indexer=indexer)

    def read_slot(self, slot: Index, length: Index) -> Arrays:
        return self.indexer.read_slot(slot, length) if self.indexer else {}

    def write_slot(self, slot: Index, arrays: Arrays, length: Index) -> Self:
        return self.replace(indexer=self.indexer and self.indexer.write_slot(slot, arrays, length))


class SlidingState(StateNode):
    """Each slot has a few pages of its own, which its positions go round. To a kernel they are a pool like any."""

    cache: KVCache
    window: int = static()
    ring: int = static()  # pages of a slot

    def _page(self, slot: Array, index: Array) -> Array:
        return slot * self.ring + index % self.ring

    def address(self, rows: Rows) -> Rows:
        slots, pages = rows.pages.shape
        return rows.replace(page_table=self._page(jnp.arange(slots)[:, None], jnp.arange(pages)))

    def _places(
        self, slot: Index, length: Index
    ) -> tuple[Int[Array, " window"], slice, Int[Array, " window"]]:
        index, offset = jnp.divmod(length + jnp.arange(-self.window, 0), self.cache.keys.items.shape[2])
        return self._page(slot, index), slice(None), offset

    def read_slot(self, slot: Index, length: Index) -> Arrays:
        at = self._places(slot, length)
        return {f"cache{i}_{RECENT}": pool[at] for i, pool in enumerate(jax.tree.leaves(self.cache))}

    def write_slot(self, slot: Index, arrays: Arrays, length: Index) -> Self:
        at = self._places(slot, length)
        pools, structure = jax.tree.flatten(self.cache)
        pools = [pool.at[at].set(arrays[f"cache{i}_{RECENT}"]) for i, pool in enumerate(pools)]
        return self.replace(cache=jax.tree.unflatten(structure, pools))


def _ring(spec: AttentionSpec, capacity: Capacity) -> int:
    """Rows are entered before any of them attends, so the ring holds them as well as the first one's window."""
    positions = min(spec.window + max(capacity.chunk, capacity.pending), capacity.context)
    return capacity.pages_for(positions)


def _pages(spec: AttentionSpec, capacity: Capacity) -> int:
    return capacity.slots * _ring(spec, capacity) if spec.window else capacity.pages


def pool_spec(spec: AttentionSpec, heads: int, capacity: Capacity) -> PoolSpec:
    return PoolSpec(size=_pages(spec, capacity) * heads * capacity.page * max(spec.width, spec.value_width))


def new_cache(spec: AttentionSpec, heads: int, capacity: Capacity) -> PagedState | SlidingState:
    keys, values = (
        CachedRows.zeros((_pages(spec, capacity), heads, capacity.page, width), capacity.kv)
        for width in (spec.width, spec.value_width)
    )
    cache = KVCache(keys, values)
    if not spec.window:
        return PagedState(cache)
    return SlidingState(cache, min(spec.window, capacity.context), _ring(spec, capacity))
