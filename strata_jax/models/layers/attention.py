"""Grouped-query attention and its KV cache, paged or sliding, with optional norms, gate, sinks and sparsity."""

import dataclasses
import math
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from strata_jax.base import struct
from strata_jax.kernels.host_kv import HostKV
from strata_jax.kernels.interface import Kernels
from strata_jax.kernels.quantized import static
from strata_jax.kernels.reference.attention import SPAN, KVCache
from strata_jax.kernels.reference.rowwise import Floats, Heads, Rope
from strata_jax.kernels.rows import Rows
from strata_jax.kernels.specs import AttentionSpec, GateSpec, PoolSpec, RopeSpec, Spec
from strata_jax.models.layers.basic import FLOAT, Linear, Norm, Scratch, project
from strata_jax.models.layers.indexer import Indexer, IndexerState
from strata_jax.models.layers.rope import read_rope
from strata_jax.models.reader import TensorReader
from strata_jax.models.state import GROWING, RECENT, Arrays, Axis, Capacity, Index, StateNode

# Arrays of each size that can be alive at once: queries on their way to outputs, and one span's scores.
_QUERY_COPIES, _SCORE_COPIES = 8, 3


def _read_page(cache: KVCache, page: Index | int) -> Arrays:
    return {f"cache{i}{GROWING}": pool[page].swapaxes(0, 1) for i, pool in enumerate(jax.tree.leaves(cache))}


def _write_page(cache: KVCache, page: Index | int, arrays: Arrays) -> KVCache:
    pools, structure = jax.tree.flatten(cache)
    pools = [pool.at[page].set(arrays[f"cache{i}{GROWING}"].swapaxes(0, 1)) for i, pool in enumerate(pools)]
    return jax.tree.unflatten(structure, pools)


class PagedState(StateNode):
    """A KV cache in the pages that all sequences share."""

    cache: KVCache
    indexer: IndexerState | None = None

    @property
    def axis(self) -> Axis | None:
        return None if self.indexer else "pages"

    def address(self, rows: Rows) -> Rows:
        """Return the rows, with the page table that finds their positions in this cache."""
        return rows

    def read_page(self, page: Index, kernels: Kernels) -> Arrays:
        return _read_page(self.cache, page) | (self.indexer.read_page(page, kernels) if self.indexer else {})

    def write_page(self, page: Index, arrays: Arrays, kernels: Kernels) -> Self:
        indexer = self.indexer and self.indexer.write_page(page, arrays, kernels)
        return self.replace(cache=_write_page(self.cache, page, arrays), indexer=indexer)

    def read_slot(self, slot: Index, length: Index) -> Arrays:
        return self.indexer.read_slot(slot, length) if self.indexer else {}

    def write_slot(self, slot: Index, arrays: Arrays, length: Index) -> Self:
        return self.replace(indexer=self.indexer and self.indexer.write_slot(slot, arrays, length))


class HostState(StateNode):
    """A sparse layer's pages on the host. What is read out of them is the same as of a `PagedState`."""

    kv: HostKV
    indexer: IndexerState

    def read_page(self, page: Index, kernels: Kernels) -> Arrays:
        return _read_page(kernels.copy_from_host(self.kv, page), 0) | self.indexer.read_page(page, kernels)

    def write_page(self, page: Index, arrays: Arrays, kernels: Kernels) -> Self:
        size = self.kv.page
        fresh = _write_page(self.kv.blank_page(size), 0, arrays)
        kv = kernels.copy_to_host(self.kv, fresh, page * size + jnp.arange(size))
        return self.replace(kv=kv, indexer=self.indexer.write_page(page, arrays, kernels))

    def read_slot(self, slot: Index, length: Index) -> Arrays:
        return self.indexer.read_slot(slot, length)

    def write_slot(self, slot: Index, arrays: Arrays, length: Index) -> Self:
        return self.replace(indexer=self.indexer.write_slot(slot, arrays, length))


class SlidingState(StateNode):
    """A sliding window's KV cache: each slot has a ring of pages. To a kernel they are a pool like any other."""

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
    """Count a ring's pages. Rows are written before any attends, so it holds them and the first one's window."""
    positions = min(spec.sliding_window + max(capacity.chunk, capacity.pending), capacity.context)
    return capacity.pages_for(positions)


def _pages(spec: AttentionSpec, capacity: Capacity) -> int:
    return capacity.slots * _ring(spec, capacity) if spec.sliding_window else capacity.pages


def pool_spec(spec: AttentionSpec, heads: int, capacity: Capacity) -> PoolSpec:
    return PoolSpec(size=_pages(spec, capacity) * heads * capacity.page * max(spec.width, spec.value_width))


def new_cache(spec: AttentionSpec, heads: int, capacity: Capacity) -> PagedState | SlidingState:
    cache = KVCache.zeros(spec, _pages(spec, capacity), heads, capacity.page, capacity.kv)
    if not spec.sliding_window:
        return PagedState(cache)
    return SlidingState(cache, min(spec.sliding_window, capacity.context), _ring(spec, capacity))


State = PagedState | SlidingState
_Projections = tuple[Float[Array, "T H D"], Float[Array, "T G D"], Float[Array, "T G D"]]  # q, k and v


def scratch_floats(rows: int, heads: int, width: int) -> int:
    return rows * heads * (_QUERY_COPIES * width + _SCORE_COPIES * SPAN)


def head_width(reader: TensorReader) -> int:
    usual = reader.size("embedding_length") // reader.size("attention.head_count")
    return reader.size("attention.key_length", usual)


class Attention(struct.PyTreeNode):
    q: Linear
    k: Linear
    v: Linear | None  # if None, the keys' projection gives the values too
    output: Linear
    q_norm: Norm | None  # of each head
    k_norm: Norm | None
    rope: Rope = static()
    spec: AttentionSpec = static()
    scale: float = static()
    gated: bool = static()  # each head's query is followed by a gate for its output
    sinks: Float[Floats, " H"] | None = None
    value_norm: Norm | None = None
    indexer: Indexer | None = None
    paged: bool = static(default=False)  # a sliding window keeps pages and no ring, so prefixes can be shared

    @classmethod
    def read(
        cls,
        reader: TensorReader,
        *,
        normed: bool,
        rope: Rope | None = None,
        gated: bool = False,
        sliding_window: int = 0,
        sinks: bool = False,
        keys_are_values: bool = False,
    ) -> Self:
        """Read a layer's attention. The usual RoPE pairs the two halves of the rotary channels."""
        d, heads = reader.size("embedding_length"), reader.size("attention.head_count")
        kv_heads, width = reader.size("attention.head_count_kv", heads), head_width(reader)
        if heads % kv_heads:
            raise reader.error(f"has {heads} query heads, which {kv_heads} key heads do not divide")
        query_width = 2 * width if gated else width
        heights = {"attn_q": heads * query_width, "attn_k": kv_heads * width}
        if not keys_are_values:
            heights["attn_v"] = kv_heads * width
        q, k, *v = Linear.read_all(reader, heights, d)
        return cls(
            q=q,
            k=k,
            v=v[0] if v else None,
            output=Linear.read(reader, "attn_output", d, heads * width),
            q_norm=Norm.read(reader, "attn_q_norm", width) if normed else None,
            k_norm=Norm.read(reader, "attn_k_norm", width) if normed else None,
            rope=rope or read_rope(reader, width, adjacent=False),
            spec=AttentionSpec(width=width, sliding_window=sliding_window, sinks=sinks),
            scale=reader.number("attention.scale", 0) or width**-0.5,
            gated=gated,
            sinks=reader.floats("attn_sinks", heads) if sinks else None,
        )

    @property
    def _cache_spec(self) -> AttentionSpec:
        return dataclasses.replace(self.spec, sliding_window=0) if self.paged else self.spec

    @property
    def can_cut_back(self) -> bool:
        return self.indexer is None and not self._cache_spec.sliding_window

    @property
    def page_unit(self) -> int:
        return self.indexer.spec.block if self.indexer else 1

    @property
    def _gate(self) -> GateSpec:
        return GateSpec(width=self.spec.width)

    @property
    def _kv_heads(self) -> int:
        return self.k.shape[0] // self.spec.width

    def specs(self, capacity: Capacity) -> list[Spec]:
        specs = [
            self.spec,
            pool_spec(self._cache_spec, self._kv_heads, capacity),
            RopeSpec(width=self.spec.width),
        ]
        if self.gated:
            specs.append(self._gate)
        if self.indexer:
            specs += self.indexer.specs(capacity)
        return specs

    def scratch(self, capacity: Capacity, rows: int) -> Scratch:
        floats = scratch_floats(rows, self.output.shape[1] // self.spec.width, self.spec.width)
        if self.indexer:
            floats += self.indexer.scratch_floats(capacity, rows, self.k.shape[0])
        return Scratch(FLOAT * floats, FLOAT * max(math.prod(w.shape) for w in (self.q, self.output)))

    def new_state(self, capacity: Capacity) -> State | HostState:
        if self.indexer and capacity.resident:
            block = self.indexer.spec.block
            card = KVCache.zeros(self.spec, capacity.resident // block, self._kv_heads, block, capacity.kv)
            return HostState(
                HostKV.behind(card, capacity.pages, capacity.page), self.indexer.new_state(capacity)
            )
        state = new_cache(self._cache_spec, self._kv_heads, capacity)
        return state.replace(indexer=self.indexer.new_state(capacity)) if self.indexer else state

    def __call__(
        self, x: Float[Array, "T d"], state: State | HostState, rows: Rows, kernels: Kernels
    ) -> tuple[Float[Array, "T d"], State | HostState]:
        projections = [self.q, self.k, self.v] if self.v else [self.q, self.k]
        q, *kv = (y.reshape(len(x), -1, self.spec.width) for y in project(x, projections, rows, kernels))
        k, v = kv[0], kv[-1]  # one array, if the keys' projection gives the values
        gate = None
        if self.gated:
            q, gate = q[:, 0::2], q[:, 1::2]
        if self.value_norm:
            v = self.value_norm(v, rows, kernels)
        parts = Heads(q, self.q_norm, rows.rotary, self.scale), Heads(k, self.k_norm, rows.rotary)
        q, k = kernels.norm_and_rotate(parts, self.rope, rows)
        if self.indexer:  # so that they round alike wherever they are written to
            k, v = jax.lax.optimization_barrier((k, v))
        if isinstance(state, HostState):
            mixed, state = self._attend_on_host(x, (q, k, v), state, rows, kernels)
        else:
            mixed, state = self._attend(x, (q, k, v), state, state.address(rows), kernels)
        if gate is None:
            return self.output(mixed.reshape(len(x), -1), rows, kernels), state
        out = kernels.gated_dense(self._gate, mixed, gate, self.output.weight, rows)
        return self.output.affine(out), state

    def _attend(
        self, x: Float[Array, "T d"], qkv: _Projections, state: State, rows: Rows, kernels: Kernels
    ) -> tuple[Float[Array, "T H D"], State]:
        (q, k, v), sparsity = qkv, None
        state = state.replace(cache=kernels.write_kv(self.spec, state.cache, k, v, rows))
        if self.indexer and isinstance(state, PagedState) and state.indexer:
            sparsity, indexed = self.indexer(x, state.indexer, self.rope, rows, kernels)
            state = state.replace(indexer=indexed)
        return kernels.attend(self.spec, q, state.cache, rows, sparsity, self.sinks), state

    def _attend_on_host(
        self, x: Float[Array, "T d"], qkv: _Projections, state: HostState, rows: Rows, kernels: Kernels
    ) -> tuple[Float[Array, "T H D"], HostState]:
        assert self.indexer
        q, k, v = qkv
        written = kernels.write_host_kv(self.spec, state.kv, k, v, rows)
        sparsity, indexed = self.indexer(x, state.indexer, self.rope, rows, kernels)
        assert sparsity, "a context that drops no block is less than the least cache"
        mixed, fetched = kernels.attend_host_kv(q, written, rows, sparsity, self.sinks)
        # Where nothing uses the result, keeping the fetched blocks would stop XLA from dropping the work.
        return mixed, HostState(written if rows.only_write else fetched, indexed)
