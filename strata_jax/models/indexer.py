"""QSA: a small attention over pooled blocks picks the blocks that the real attention reads."""

from typing import Self

import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Float

from strata_jax.models.layers import Norm, static
from strata_jax.models.source import Source
from strata_jax.models.state import GROWING, Capacity, History, Saved, StateNode
from strata_jax.models.transfer import fetch, restore
from strata_jax.ops.attention import Sparsity
from strata_jax.ops.kernels import Kernels
from strata_jax.ops.quantized import QuantizedArray
from strata_jax.ops.rows import Rows
from strata_jax.ops.rowwise import Heads, Rotation


class IndexerState(StateNode):
    """A block's key is written by the row that completes it, so again after a rollback reopens it."""

    keys: Float[Array, "B blocks Di"]
    raw: History

    def save(self, since: int, length: int) -> Saved:
        block = self.raw.reach + 1
        keys = fetch(self.keys, 1, since // block, length // block)
        return self.raw.save(since, length) | {f"keys{GROWING}": keys}

    def load(self, saved: Saved, length: int) -> Self:
        keys = restore(self.keys, 1, saved[f"keys{GROWING}"])
        return self.replace(keys=keys, raw=self.raw.load(saved, length))


class Indexer(struct.PyTreeNode):
    projections: list[QuantizedArray]  # queries, key
    q_norm: Norm
    k_norm: Norm
    block: int = static()
    budget: int = static()  # in blocks

    @classmethod
    def read(cls, source: Source, block: int) -> Self:
        heads, width = (
            source.size("attention.indexer.head_count"),
            source.size("attention.indexer.key_length"),
        )
        return cls(
            source.matrices(
                {"indexer.q_proj": heads * width, "indexer.k_proj": width}, source.size("embedding_length")
            ),
            Norm.read(source, "indexer.q_norm", width),
            Norm.read(source, "indexer.k_norm", width),
            block,
            max(1, source.size("attention.indexer.top_k") // block),
        )

    def new_state(self, capacity: Capacity) -> IndexerState:
        width = self.projections[1].shape[0]
        keys = jnp.zeros((capacity.sequences, max(1, capacity.context // self.block), width), jnp.float32)
        return IndexerState(keys, History.zeros(capacity, self.block - 1, width))

    def __call__(
        self, x: Float[Array, "T d"], state: IndexerState, rotation: Rotation, rows: Rows, kernels: Kernels
    ) -> tuple[Sparsity | None, IndexerState]:
        q, k = kernels.dense(x, self.projections, rows)
        members, raw = state.raw.extend(k, rows, range(self.block - 1, -1, -1))
        mean, begin = sum(members[1:], members[0]) / self.block, rows.position - (self.block - 1)
        parts, blocks = [Heads(mean[:, None], self.k_norm, begin)], state.keys.shape[1]
        if blocks > self.budget:  # or the context is too short for any block to be dropped
            parts.append(Heads(q.reshape(len(x), -1, k.shape[1]), self.q_norm, rows.position))
        pooled, *queries = kernels.norm_and_rotate(parts, rotation, rows)
        completes = rows.live & (rows.length % self.block == 0)
        at = rows.sequence, jnp.where(completes, rows.position // self.block, blocks)
        state = IndexerState(state.keys.at[at].set(pooled[:, 0], mode="drop"), raw)
        if not queries:
            return None, state
        chosen = kernels.select_blocks(queries[0], state.keys, rows, self.block, self.budget)
        return Sparsity(chosen, self.block), state
