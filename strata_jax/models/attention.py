"""Grouped-query attention, with the norms, gate, window, sinks and sparsity that some architectures add."""

import math
from typing import Self

from flax import struct
from jax import Array
from jaxtyping import Float

from strata_jax.models.caches import PagedState, SlidingState, new_cache, pool_spec
from strata_jax.models.indexer import Indexer
from strata_jax.models.layers import Linear, Norm, project, static
from strata_jax.models.rotation import read_rotation
from strata_jax.models.source import TensorReader
from strata_jax.models.state import Capacity
from strata_jax.models.sublayers import FLOAT, Scratch
from strata_jax.ops.attention import SPAN
from strata_jax.ops.kernels import Kernels
from strata_jax.ops.rows import Rows
from strata_jax.ops.rowwise import Floats, Heads, Rope
from strata_jax.ops.specs import AttentionSpec, GateSpec, RopeSpec, Spec

State = PagedState | SlidingState

# Arrays of each size that can be alive at once: queries on their way to outputs, and one span's scores.
_QUERY_COPIES, _SCORE_COPIES = 8, 3


def scratch_floats(rows: int, heads: int, width: int) -> int:
    return rows * heads * (_QUERY_COPIES * width + _SCORE_COPIES * SPAN)


def head_width(source: TensorReader) -> int:
    usual = source.size("embedding_length") // source.size("attention.head_count")
    return source.size("attention.key_length", usual)


def _read_head_norms(source: TensorReader, width: int) -> tuple[Norm, Norm]:
    return Norm.read(source, "attn_q_norm", width), Norm.read(source, "attn_k_norm", width)


class Attention(struct.PyTreeNode):
    qkv: list[Linear]  # without a third, the keys' projection gives the values too
    output: Linear
    norms: tuple[Norm, Norm] | None  # of each query and key head
    rotation: Rope = static()
    spec: AttentionSpec = static()
    scale: float = static()
    gated: bool = static()  # each head's query is followed by a gate for its output
    sinks: Float[Floats, " H"] | None = None
    value_norm: Norm | None = None
    indexer: Indexer | None = None

    @classmethod
    def read(
        cls,
        source: TensorReader,
        *,
        normed: bool,
        rotation: Rope | None = None,
        gated: bool = False,
        window: int = 0,
        sinks: bool = False,
        keys_are_values: bool = False,
    ) -> Self:
        """The usual rotation pairs the two halves of the turned channels."""
        d, heads = source.size("embedding_length"), source.size("attention.head_count")
        kv_heads, width = source.size("attention.head_count_kv", heads), head_width(source)
        if heads % kv_heads:
            raise source.error(f"has {heads} query heads, which {kv_heads} key heads do not divide")
        query_width = 2 * width if gated else width
        heights = {"attn_q": heads * query_width, "attn_k": kv_heads * width}
        if not keys_are_values:
            heights["attn_v"] = kv_heads * width
        return cls(
            qkv=Linear.read_all(source, heights, d),
            output=Linear.read(source, "attn_output", d, heads * width),
            norms=_read_head_norms(source, width) if normed else None,
            rotation=rotation or read_rotation(source, width, adjacent=False),
            spec=AttentionSpec(width=width, window=window, sinks=sinks),
            scale=source.number("attention.scale", 0) or width**-0.5,
            gated=gated,
            sinks=source.floats("attn_sinks", heads) if sinks else None,
        )

    @property
    def can_cut_back(self) -> bool:
        return self.indexer is None and not self.spec.window

    @property
    def page_unit(self) -> int:
        return self.indexer.spec.block if self.indexer else 1

    @property
    def _gate(self) -> GateSpec:
        return GateSpec(width=self.spec.width)

    @property
    def _kv_heads(self) -> int:
        return self.qkv[1].shape[0] // self.spec.width

    def specs(self, capacity: Capacity) -> list[Spec]:
        specs = [
            self.spec,
            pool_spec(self.spec, self._kv_heads, capacity),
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
            floats += self.indexer.scratch_floats(capacity, rows, self.qkv[1].shape[0])
        return Scratch(FLOAT * floats, FLOAT * max(math.prod(w.shape) for w in [*self.qkv, self.output]))

    def new_state(self, capacity: Capacity) -> State:
        state = new_cache(self.spec, self._kv_heads, capacity)
        return state.replace(indexer=self.indexer.new_state(capacity)) if self.indexer else state

    def __call__(
        self, x: Float[Array, "T d"], state: State, rows: Rows, kernels: Kernels
    ) -> tuple[Float[Array, "T d"], State]:
        q, *kv = (y.reshape(len(x), -1, self.spec.width) for y in project(x, self.qkv, rows, kernels))
        k, v = kv[0], kv[-1]  # one array, if the keys' projection gives the values
        gate = None
        if self.gated:
            q, gate = q[:, 0::2], q[:, 1::2]
        if self.value_norm:
            v = self.value_norm(v, rows, kernels)
        q_norm, k_norm = self.norms or (None, None)
        parts = Heads(q, q_norm, rows.position, self.scale), Heads(k, k_norm, rows.position)
        q, k = kernels.norm_and_rotate(parts, self.rotation, rows)
        rows = state.address(rows)
        state = state.replace(cache=kernels.enter(self.spec, state.cache, k, v, rows))
        sparsity = None
        if self.indexer and isinstance(state, PagedState) and state.indexer:
            sparsity, indexed = self.indexer(x, state.indexer, self.rotation, rows, kernels)
            state = state.replace(indexer=indexed)
        mixed = kernels.attend(self.spec, q, state.cache, rows, sparsity, self.sinks)
        if gate is None:
            return self.output(mixed.reshape(len(x), -1), rows, kernels), state
        out = kernels.gated_dense(self._gate, mixed, gate, self.output.weight, rows)
        return self.output.affine(out), state
