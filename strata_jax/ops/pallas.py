"""The Pallas kernels, for NVIDIA cards of compute capability 8.0 and up."""

import dataclasses
import math
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from pallas_kernels import attention, delta, matmul
from pallas_kernels.decoders import LANE
from pallas_kernels.launch import MAX_ELEMENTS, Tuning
from strata_jax.ops.attention import Sparsity
from strata_jax.ops.delta import Memory, Replay, Steps
from strata_jax.ops.kernels import Kernels
from strata_jax.ops.kv_cache import KVCache
from strata_jax.ops.linear import SwiGLU, group_by_expert
from strata_jax.ops.quantized import QuantizedArray
from strata_jax.ops.rows import Rows

_DENSE_GROUP = 64  # rows of a prefill chunk that share one decoding of the weights
_SPLITS = 16  # programs that share one row's attention in a window


def _stack(weight: QuantizedArray) -> matmul.Stack:
    return matmul.Stack(weight.format, weight.words.reshape(-1, *weight.word_shape[-2:]))


def _is_tile(size: int) -> bool:
    return size >= 16 and size & (size - 1) == 0


@dataclasses.dataclass(frozen=True)
class PallasKernels(Kernels):
    """`failed` names the storage types and operations that fall back to XLA."""

    name: ClassVar[str] = "pallas"

    tuning: Tuning = dataclasses.field(default_factory=Tuning)
    failed: frozenset[str] = frozenset()

    def handles(self, weight: QuantizedArray) -> bool:
        fits = weight.shape[-1] % LANE == 0 and math.prod(weight.word_shape) < MAX_ELEMENTS
        return fits and weight.format.name not in self.failed

    def dense(
        self, x: Float[Array, "T K"], weights: Sequence[QuantizedArray], rows: Rows
    ) -> list[Float[Array, "T N"]]:
        if not all(map(self.handles, weights)):
            return super().dense(x, weights, rows)
        stacks = [_stack(weight) for weight in weights]
        if not rows.prefill:
            return matmul.matvec(x, jnp.where(rows.live, 0, -1), stacks, swiglu=False, tuning=self.tuning)
        members = jnp.arange(0, len(x), _DENSE_GROUP)[:, None] + jnp.arange(_DENSE_GROUP)
        ids, members = jnp.where(members[:, 0] < rows.count, 0, -1), jnp.minimum(members, len(x) - 1)
        return [
            # F32 matrices are the routers, whose choices TF32 could flip.
            Kernels.dense(self, x, [weight], rows)[0]
            if weight.format.name == "F32"
            else matmul.grouped_matmul(x, members, ids, stack, tuning=self.tuning)[: len(x)]
            for weight, stack in zip(weights, stacks, strict=True)
        ]

    def swiglu(self, x: Float[Array, "T d"], network: SwiGLU, rows: Rows) -> Float[Array, "T d"]:
        if rows.prefill or not all(map(self.handles, network)):
            return super().swiglu(x, network, rows)
        return self.experts(x, jnp.where(rows.live, 0, -1)[:, None], network, rows)[:, 0]

    def experts(
        self, x: Float[Array, "T d"], ids: Int[Array, "T k"], stack: SwiGLU, rows: Rows
    ) -> Float[Array, "T k d"]:
        if not all(map(self.handles, stack)):
            return super().experts(x, ids, stack, rows)
        gate, up, down = map(_stack, stack)
        if not rows.prefill:
            (hidden,) = matmul.matvec(x, ids.ravel(), [gate, up], swiglu=True, tuning=self.tuning)
            (out,) = matmul.matvec(hidden, ids.ravel(), [down], swiglu=False, tuning=self.tuning)
            return out.reshape(*ids.shape, -1)
        groups = group_by_expert(ids, len(gate.words))

        def product(x: Array, members: Array, stack: matmul.Stack) -> Array:
            return matmul.grouped_matmul(x, members, groups.expert, stack, tuning=self.tuning)

        hidden = jax.nn.silu(product(x, groups.members, gate)) * product(x, groups.members, up)
        return groups.collect(product(hidden, jnp.arange(len(hidden)).reshape(groups.members.shape), down))

    def attend(
        self, q: Float[Array, "T H D"], cache: KVCache, rows: Rows, sparsity: Sparsity | None
    ) -> Float[Array, "T H D"]:
        fits = (
            _is_tile(q.shape[-1]) and cache.keys.items.size < MAX_ELEMENTS and "attention" not in self.failed
        )
        if not fits or (rows.prefill and sparsity is None):  # rows that see the same keys want XLA's matmuls
            return super().attend(q, cache, rows, sparsity)
        keys, values = ((cached.items, cached.scales) for cached in (cache.keys, cache.values))
        chosen, block = sparsity or (None, 0)
        splits = 1 if rows.prefill else _SPLITS
        return attention.attend(
            q,
            keys,
            values,
            rows.sequence,
            rows.length,
            chosen,
            block=block,
            splits=splits,
            tuning=self.tuning,
        )

    def delta_steps(
        self, memory: Memory, q: Float[Array, "T Hk Ds"], log: Steps, replay: Replay
    ) -> tuple[Memory, Float[Array, "T Hv Ds"]]:
        if not _is_tile(q.shape[-1]) or "delta net" in self.failed:
            return super().delta_steps(memory, q, log, replay)
        return delta.delta_steps(memory, q, log, replay.table(), tuning=self.tuning)
