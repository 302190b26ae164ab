"""Grouped-query attention, with the norms, output gate and sparsity that some architectures add."""

import math
from typing import Self

import jax
from flax import struct
from jax import Array
from jaxtyping import Float

from strata_jax.models.indexer import Indexer, IndexerState
from strata_jax.models.layers import Norm, read_rotation, static
from strata_jax.models.source import Source
from strata_jax.models.state import GROWING, Arrays, Capacity, Index, StateNode
from strata_jax.models.sublayers import FLOAT, Scratch
from strata_jax.ops.attention import SPAN
from strata_jax.ops.kernels import Kernels
from strata_jax.ops.kv_cache import CachedRows, KVCache
from strata_jax.ops.quantized import QuantizedArray
from strata_jax.ops.rows import Rows
from strata_jax.ops.rowwise import Floats, Heads, Rotation
from strata_jax.ops.specs import (
    AttentionSpec,
    GateSpec,
    PoolSpec,
    RotationSpec,
    Spec,
)

# Arrays of each size that can be alive at once: queries on their way to outputs, and one span's scores.
_QUERY_COPIES, _SCORE_COPIES = 8, 3


class AttentionState(StateNode):
    cache: KVCache
    indexer: IndexerState | None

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


class Attention(struct.PyTreeNode):
    qkv: list[QuantizedArray]
    output: QuantizedArray
    biases: list[Floats | None]  # of q, k, v and the output
    norms: tuple[Norm, Norm] | None  # of each query and key head
    indexer: Indexer | None
    rotation: Rotation = static()
    spec: AttentionSpec = static()
    scale: float = static()
    gated: bool = static()  # each head's query is followed by a gate for its output

    @classmethod
    def read(cls, source: Source, *, qwen: bool, gated: bool = False, indexer: Indexer | None = None) -> Self:
        d, heads = source.size("embedding_length"), source.size("attention.head_count")
        kv_heads, width = (
            source.size("attention.head_count_kv", heads),
            source.size("attention.key_length", d // heads),
        )
        if heads % kv_heads:
            raise source.error(f"has {heads} query heads, which {kv_heads} key heads do not divide")
        heights = {
            "attn_q": heads * width * (1 + gated),
            "attn_k": kv_heads * width,
            "attn_v": kv_heads * width,
        }
        biases = {f"{name}.bias": height for name, height in (heights | {"attn_output": d}).items()}
        return cls(
            qkv=source.matrices(heights, d),
            output=source.matrix("attn_output", d, heads * width),
            biases=[
                source.floats(name, height) if source.has(name) else None for name, height in biases.items()
            ],
            norms=(Norm.read(source, "attn_q_norm", width), Norm.read(source, "attn_k_norm", width))
            if qwen
            else None,
            rotation=read_rotation(source, width, adjacent=not qwen),
            indexer=indexer,
            spec=AttentionSpec(width=width),
            scale=source.number("attention.scale", 0) or width**-0.5,
            gated=gated,
        )

    @property
    def can_cut_back(self) -> bool:
        return self.indexer is None

    @property
    def page_unit(self) -> int:
        return self.indexer.spec.block if self.indexer else 1

    @property
    def _gate(self) -> GateSpec:
        return GateSpec(width=self.spec.width)

    def _pool_shape(self, capacity: Capacity) -> tuple[int, int, int, int]:
        return capacity.pages, self.qkv[1].shape[0] // self.spec.width, capacity.page, self.spec.width

    def specs(self, capacity: Capacity) -> list[Spec]:
        specs = [
            self.spec,
            PoolSpec(size=math.prod(self._pool_shape(capacity))),
            RotationSpec(width=self.spec.width),
        ]
        if self.gated:
            specs.append(self._gate)
        if self.indexer:
            specs += self.indexer.specs(capacity)
        return specs

    def scratch(self, capacity: Capacity, rows: int) -> Scratch:
        queries, keys = self.output.shape[1], self.qkv[1].shape[0]
        scores = queries // self.spec.width * SPAN
        floats = rows * (_QUERY_COPIES * queries + _SCORE_COPIES * scores)
        if self.indexer:
            floats += self.indexer.scratch_floats(capacity, rows, keys)
        return Scratch(FLOAT * floats, FLOAT * max(math.prod(w.shape) for w in [*self.qkv, self.output]))

    def new_state(self, capacity: Capacity) -> AttentionState:
        shape = self._pool_shape(capacity)
        cache = KVCache(CachedRows.zeros(shape, capacity.kv), CachedRows.zeros(shape, capacity.kv))
        return AttentionState(cache, self.indexer.new_state(capacity) if self.indexer else None)

    def __call__(
        self, x: Float[Array, "T d"], state: AttentionState, rows: Rows, kernels: Kernels
    ) -> tuple[Float[Array, "T d"], AttentionState]:
        projected = zip(kernels.dense(x, self.qkv, rows), self.biases, strict=False)
        q, k, v = (_biased(y, bias).reshape(len(x), -1, self.spec.width) for y, bias in projected)
        q, gate = (q[:, 0::2], q[:, 1::2]) if self.gated else (q, None)
        q_norm, k_norm = self.norms or (None, None)
        parts = Heads(q, q_norm, rows.position, self.scale), Heads(k, k_norm, rows.position)
        q, k = kernels.norm_and_rotate(parts, self.rotation, rows)
        cache = kernels.enter(self.spec, state.cache, k, v, rows)
        sparsity, indexed = None, state.indexer
        if self.indexer and indexed:
            sparsity, indexed = self.indexer(x, indexed, self.rotation, rows, kernels)
        mixed = kernels.attend(self.spec, q, cache, rows, sparsity)
        if gate is None:
            (out,) = kernels.dense(mixed.reshape(len(x), -1), [self.output], rows)
        else:
            out = kernels.gated_dense(self._gate, mixed, gate, self.output, rows)
        return _biased(out, self.biases[3]), AttentionState(cache, indexed)


def _biased(x: Array, bias: Floats | None) -> Array:
    return x if bias is None else x + bias
