"""QSA: a small attention over pooled blocks picks the blocks that the real attention reads."""

from typing import Self

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from pallas_kernels import SCORED_ROWS
from strata_jax.base import struct
from strata_jax.kernels.interface import Kernels
from strata_jax.kernels.quantized import Matrix, static
from strata_jax.kernels.reference.attention import BATCH, SPAN, Sparsity
from strata_jax.kernels.reference.rowwise import Heads, Rope
from strata_jax.kernels.rows import Rows
from strata_jax.kernels.specs import IndexerSpec, PoolSpec, RopeSpec, Spec
from strata_jax.models.layers.basic import Norm
from strata_jax.models.reader import TensorReader
from strata_jax.models.state import GROWING, Arrays, Capacity, Index, RecentRows, StateNode

_SPAN_COPIES = 4  # a row gathers a span of keys and of values, and widens both
_RANKING_FLOATS = 16  # for each position, while a row scores and sorts the blocks


class IndexerState(StateNode):
    """The pooled key of each block. The row that completes a block writes it, and again after a rollback."""

    keys: Float[Array, "P blocks Di"]
    raw: RecentRows

    def read_page(self, page: Index, kernels: Kernels) -> Arrays:
        return {f"keys{GROWING}": self.keys[page]}

    def write_page(self, page: Index, arrays: Arrays, kernels: Kernels) -> Self:
        return self.replace(keys=self.keys.at[page].set(arrays[f"keys{GROWING}"]))

    def read_slot(self, slot: Index, length: Index) -> Arrays:
        return self.raw.read_slot(slot, length)

    def write_slot(self, slot: Index, arrays: Arrays, length: Index) -> Self:
        return self.replace(raw=self.raw.write_slot(slot, arrays, length))


class Indexer(struct.PyTreeNode):
    q: Matrix
    k: Matrix
    q_norm: Norm
    k_norm: Norm
    spec: IndexerSpec = static()

    @classmethod
    def read(cls, reader: TensorReader, block: int) -> Self:
        heads = reader.size("attention.indexer.head_count")
        width = reader.size("attention.indexer.key_length")
        budget = max(1, reader.size("attention.indexer.top_k") // block)
        heights = {"indexer.q_proj": heads * width, "indexer.k_proj": width}
        q, k = reader.matrices(heights, reader.size("embedding_length"))
        return cls(
            q=q,
            k=k,
            q_norm=Norm.read(reader, "indexer.q_norm", width),
            k_norm=Norm.read(reader, "indexer.k_norm", width),
            spec=IndexerSpec(width=width, block=block, budget=budget),
        )

    def specs(self, capacity: Capacity) -> list[Spec]:
        blocks = capacity.pages * capacity.page // self.spec.block
        return [self.spec, PoolSpec(size=blocks * self.spec.width), RopeSpec(width=self.spec.width)]

    def scratch_floats(self, capacity: Capacity, rows: int, keys: int) -> int:
        """Count what sparsity adds to an attention that caches `keys` key values for each position."""
        scores = min(rows, SCORED_ROWS) * capacity.context // self.spec.block  # of a card's kernels
        if capacity.resident:  # which is planned only where those have passed their checks
            return scores
        each_row = _SPAN_COPIES * SPAN * keys + _RANKING_FLOATS * capacity.context
        gathered_keys = capacity.window * capacity.context // self.spec.block * self.spec.width
        return max(min(rows, BATCH) * each_row + gathered_keys, scores)

    def new_state(self, capacity: Capacity) -> IndexerState:
        width, block = self.spec.width, self.spec.block
        keys = jnp.zeros((capacity.pages, capacity.page // block, width), jnp.float32)
        return IndexerState(keys, RecentRows.zeros(capacity, block - 1, width))

    def __call__(
        self, x: Float[Array, "T d"], state: IndexerState, rope: Rope, rows: Rows, kernels: Kernels
    ) -> tuple[Sparsity | None, IndexerState]:
        block, per_page = self.spec.block, state.keys.shape[1]
        q, k = kernels.dense(x, [self.q, self.k], rows)
        members, raw = state.raw.extend(k, rows, range(block - 1, -1, -1))
        mean = sum(members[1:], members[0]) / block
        begin = rows.rotary - (block - 1)
        parts = [Heads(mean[:, None], self.k_norm, begin)]
        if rows.pages.shape[1] * per_page > self.spec.budget:  # or the context is too short to drop any block
            parts.append(Heads(q.reshape(len(x), -1, k.shape[1]), self.q_norm, rows.rotary))
        pooled, *queries = kernels.norm_and_rotate(parts, rope, rows)
        page, offset = rows.place(per_page * block)
        completes = rows.length % block == 0
        at = page, jnp.where(completes, offset // block, per_page)
        state = IndexerState(state.keys.at[at].set(pooled[:, 0], mode="drop"), raw)
        if not queries:
            return None, state
        chosen = kernels.select_blocks(self.spec, queries[0], state.keys, rows)
        return Sparsity(chosen, block), state
