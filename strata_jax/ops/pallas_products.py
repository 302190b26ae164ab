"""The Pallas kernels' products with quantized matrices."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from pallas_kernels import matmul, matvec, work
from pallas_kernels.launch import MAX_ELEMENTS, Tuning
from pallas_kernels.products import Inputs
from pallas_kernels.rounding import round_rows
from pallas_kernels.stack import Stack
from strata_jax.ops.kernels import Kernels, Tree
from strata_jax.ops.linear import SwiGLU, group_by_expert, is_matrices
from strata_jax.ops.quantized import QuantizedArray, is_quantized
from strata_jax.ops.rows import Rows

_DENSE_GROUP = 64  # rows of a prefill chunk that share one decoding of the weights on the tensor cores


def stack_of(weight: QuantizedArray) -> Stack:
    data = weight.data if weight.planes_of else weight.words
    return Stack.of(weight.format, data, *weight.shape[-2:], in_planes=bool(weight.planes_of))


def live_rows(rows: Rows) -> work.Dense:
    return work.Dense(rows.count[None], rows.width)


@dataclasses.dataclass(frozen=True)
class PallasProducts(Kernels):
    """Block types multiply int8 activations, or F16 ones on the tensor cores. F32 matrices and routers are exact.

    `failed` names the storage types and operations that fall back to XLA.
    """

    tuning: Tuning = dataclasses.field(default_factory=Tuning)
    failed: frozenset[str] = frozenset()

    def handles(self, weight: QuantizedArray) -> bool:
        fits = weight.row_bytes % 4 == 0 or not weight.format.is_float
        return fits and math.prod(weight.word_shape) < MAX_ELEMENTS and weight.format.name not in self.failed

    def arrange(self, tree: Tree) -> Tree:
        def arranged(node: Any) -> Any:  # XLA runs all of a network if it runs a part
            weights = list(node) if isinstance(node, SwiGLU) else [node]
            if not (is_matrices(node) and all(map(self.handles, weights))):
                return node
            return jax.tree.map(QuantizedArray.in_planes, node, is_leaf=is_quantized)

        return jax.tree.map(arranged, tree, is_leaf=is_matrices)

    def _on_tensor_cores(self, weights: Sequence[QuantizedArray], rows: Rows) -> bool:
        return rows.prefill and not self.tuning.ptx and all(w.format.name != "F32" for w in weights)

    def rounds_to_int8(self, weight: QuantizedArray, rows: Rows) -> bool:
        return not (weight.format.is_float or self._on_tensor_cores([weight], rows))

    def _inputs(self, x: Float[Array, "T K"], weights: Sequence[QuantizedArray], rows: Rows) -> Inputs:
        kinds = {weight.format.is_float for weight in weights}
        rounded = round_rows(x, live_rows(rows), tuning=self.tuning) if False in kinds else None
        return Inputs(x if True in kinds else None, rounded)

    def dense(
        self, x: Float[Array, "T K"], weights: Sequence[QuantizedArray], rows: Rows
    ) -> list[Float[Array, "T N"]]:
        if not all(map(self.handles, weights)):
            on_xla = super().dense
            return [
                (self.dense if self.handles(weight) else on_xla)(x, [weight], rows)[0] for weight in weights
            ]
        stacks = list(map(stack_of, weights))
        if not self._on_tensor_cores(weights, rows):
            return matvec.matvec(self._inputs(x, weights, rows), stacks, live_rows(rows), tuning=self.tuning)
        first, halves = jnp.arange(0, len(x), _DENSE_GROUP), matmul.Halves.of(x)
        members = jnp.minimum(first[:, None] + jnp.arange(_DENSE_GROUP), len(x) - 1)
        groups = work.Groups(jnp.zeros_like(first), rows.count - first, members)
        return [matmul.matmul(halves, stack, groups, tuning=self.tuning)[: len(x)] for stack in stacks]

    def score(
        self, x: Float[Array, "T d"], routers: Sequence[QuantizedArray], rows: Rows
    ) -> list[Float[Array, "T N"]]:
        if not all(map(self.handles, routers)):
            return super().dense(x, routers, rows)
        return matvec.matvec(Inputs(x), list(map(stack_of, routers)), live_rows(rows), tuning=self.tuning)

    def _network(self, x: Array, network: SwiGLU, job: work.Work, rows: Rows) -> Float[Array, "outputs d"]:
        gate, up, down = map(stack_of, network)
        inputs = self._inputs(x, [network.gate, network.up], rows)
        hidden = matvec.swiglu(inputs, gate, up, job, rounded=not down.format.is_float, tuning=self.tuning)
        return matvec.matvec(hidden, [down], job.onward, tuning=self.tuning)[0]

    def swiglu(self, x: Float[Array, "T d"], network: SwiGLU, rows: Rows) -> Float[Array, "T d"]:
        if self._on_tensor_cores(network, rows) or not all(map(self.handles, network)):
            return super().swiglu(x, network, rows)
        return self._network(x, network, live_rows(rows), rows)

    def experts(
        self, x: Float[Array, "T d"], ids: Int[Array, "T k"], stack: SwiGLU, rows: Rows
    ) -> Float[Array, "T k d"]:
        if not all(map(self.handles, stack)):
            return super().experts(x, ids, stack, rows)
        if not rows.prefill:
            return self._network(x, stack, work.Slots(rows.count[None], ids), rows).reshape(*ids.shape, -1)
        tensor_cores = self._on_tensor_cores(stack, rows)
        sorted_slots = group_by_expert(ids, stack.gate.shape[0], None if tensor_cores else work.GROUP)
        groups = work.Groups(sorted_slots.expert, sorted_slots.sizes, sorted_slots.members)
        if not tensor_cores:
            return sorted_slots.collect(self._network(x, stack, groups, rows))

        def product(x: matmul.Halves, weight: QuantizedArray, groups: work.Groups) -> Array:
            return matmul.matmul(x, stack_of(weight), groups, tuning=self.tuning)

        halves = matmul.Halves.of(x)
        gated, lifted = (product(halves, weight, groups) for weight in (stack.gate, stack.up))
        hidden = matmul.Halves.of(jax.nn.silu(gated) * lifted)
        return sorted_slots.collect(product(hidden, stack.down, groups.onward))
