"""The set of operations that a model is run with. This one is the reference; others override parts of it.

In a window, every operation gives a live row the same bits whatever the other rows hold, and
wherever in the window it stands. What dead rows hold is unspecified.
"""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

import jax
from jax import Array
from jaxtyping import Float, Int

from strata_jax.ops import attention, delta, linear, rowwise, sampling
from strata_jax.ops.kv_cache import CachedRows, KVCache
from strata_jax.ops.quantized import QuantizedArray
from strata_jax.ops.rows import Rows


@dataclasses.dataclass(frozen=True)
class Kernels:
    """Plain XLA in exact F32. Hashable, so that it can be a static argument."""

    name: ClassVar[str] = "xla"

    def handles(self, weight: QuantizedArray) -> bool:
        """Whether this set has a kernel of its own for the weight."""
        return True

    def dense(
        self, x: Float[Array, "T K"], weights: Sequence[QuantizedArray], rows: Rows
    ) -> list[Float[Array, "T N"]]:
        """Several matrices on one input."""
        return [linear.dense(x, weight, rows) for weight in weights]

    def swiglu(self, x: Float[Array, "T d"], network: linear.SwiGLU, rows: Rows) -> Float[Array, "T d"]:
        gate, up = self.dense(x, [network.gate, network.up], rows)
        return self.dense(jax.nn.silu(gate) * up, [network.down], rows)[0]

    def experts(
        self, x: Float[Array, "T d"], ids: Int[Array, "T k"], stack: linear.SwiGLU, rows: Rows
    ) -> Float[Array, "T k d"]:
        return linear.experts(x, ids, stack, rows)

    def norm(
        self, x: Float[Array, "T ... d"], weight: rowwise.Floats, epsilon: float, rows: Rows
    ) -> Float[Array, "T ... d"]:
        return rowwise.norm(x, weight, epsilon)

    def rotate(
        self,
        x: Float[Array, "T heads D"],
        position: Int[Array, " T"],
        rotation: rowwise.Rotation,
        rows: Rows,
        scale: float = 1.0,
    ) -> Float[Array, "T heads D"]:
        return rowwise.rotate(x, position, rotation) * scale

    def route(self, logits: Float[Array, "T E"], used: int, scale: float, rows: Rows) -> rowwise.Routing:
        return rowwise.route(logits, used, scale, rows)

    def weighted_sum(
        self, each: Float[Array, "T k d"], weights: Float[Array, "T k"], rows: Rows
    ) -> Float[Array, "T d"]:
        return rowwise.weighted_sum(each, weights)

    def store(self, cached: CachedRows, x: Float[Array, "T G D"], rows: Rows) -> CachedRows:
        return cached.write(x, rows)

    def attend(
        self, q: Float[Array, "T H D"], cache: KVCache, rows: Rows, sparsity: attention.Sparsity | None
    ) -> Float[Array, "T H D"]:
        return attention.attend(q, cache, rows, sparsity)

    def select_blocks(
        self,
        q: Float[Array, "T heads D"],
        keys: Float[Array, "B blocks D"],
        rows: Rows,
        block: int,
        budget: int,
    ) -> Int[Array, "T budget"]:
        return attention.select_blocks(q, keys, rows, block, budget)

    def delta_steps(
        self, memory: delta.Memory, q: Float[Array, "T Hk Ds"], log: delta.Steps, replay: delta.Replay
    ) -> tuple[delta.Memory, Float[Array, "T Hv Ds"]]:
        return delta.delta_steps(memory, q, log, replay)

    def delta_chunks(
        self, memory: delta.Memory, q: Float[Array, "T Hk Ds"], steps: delta.Steps, rows: Rows
    ) -> tuple[delta.Memory, Float[Array, "T Hv Ds"]]:
        return delta.delta_chunks(memory, q, steps, rows)

    def sample(
        self, raw: Float[Array, "W V"], logits: Float[Array, "W V"], draw: sampling.Draw
    ) -> sampling.Choices:
        return sampling.sample(raw, logits, draw)
