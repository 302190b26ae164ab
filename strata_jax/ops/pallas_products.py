"""The Pallas kernels' products with quantized matrices."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from pallas_kernels import matmul, matvec, work
from pallas_kernels.backend import MAX_ELEMENTS
from pallas_kernels.launch import Tuning
from pallas_kernels.products import Inputs
from pallas_kernels.rounding import round_rows
from pallas_kernels.stack import Stack
from strata_jax.base.card_cache import CardCache
from strata_jax.ops.kernels import Kernels, Tree
from strata_jax.ops.linear import GLU, Affine, group_by_expert, is_matrices
from strata_jax.ops.quantized import QuantizedArray
from strata_jax.ops.rows import Rows
from strata_jax.ops.specs import ActivationSpec, ByHeadSpec

_DENSE_GROUP = 64  # rows of a prefill chunk that share one decoding of the weights on the tensor cores


def stack_of(weight: QuantizedArray) -> Stack:
    data = weight.data if weight.planes_of else weight.words
    return Stack.of(weight.format, data, *weight.shape[-2:], in_planes=bool(weight.planes_of))


def _stacked(affine: Affine, weight: QuantizedArray) -> matvec.Affine:
    """The kernels take a single matrix as a stack of one."""
    return matvec.Affine(*(affine if len(weight.shape) == 3 else affine.take(None)))


def live_rows(rows: Rows) -> work.Dense:
    return work.Dense(rows.count[None], rows.width)


@dataclasses.dataclass(frozen=True)
class PallasProducts(Kernels):
    """Block types multiply int8 activations, or F16 ones on the tensor cores. F32 matrices and routers are exact.

    `failed` names the storage types and operations that fall back to XLA.
    """

    tuning: Tuning = dataclasses.field(default_factory=Tuning)
    failed: frozenset[str] = frozenset()
    cache: CardCache | None = None

    def handles(self, weight: QuantizedArray) -> bool:
        fits = weight.row_bytes % 4 == 0 or not weight.format.is_float
        return fits and math.prod(weight.word_shape) < MAX_ELEMENTS and weight.format.name not in self.failed

    def _runs(self, network: GLU) -> bool:
        """XLA runs all of a network if it runs a part."""
        return all(map(self.handles, network)) and ActivationSpec.operation not in self.failed

    def arrange(self, tree: Tree) -> Tree:
        def arranged(node: Any) -> Any:
            if not is_matrices(node):
                return node
            is_ours = self._runs(node) if isinstance(node, GLU) else self.handles(node)
            return node.in_planes() if is_ours else node

        return jax.tree.map(arranged, tree, is_leaf=is_matrices)

    def _on_tensor_cores(self, weights: Iterable[QuantizedArray], rows: Rows) -> bool:
        return rows.prefill and self.tuning.tensor_cores and all(w.format.name != "F32" for w in weights)

    def rounds_to_int8(self, weight: QuantizedArray, rows: Rows) -> bool:
        return not (weight.format.is_float or self._on_tensor_cores([weight], rows))

    def _inputs(self, x: Float[Array, "T K"], weights: Sequence[QuantizedArray], live: work.Dense) -> Inputs:
        is_float = [weight.format.is_float for weight in weights]
        rounded = None if all(is_float) else round_rows(x, live, tuning=self.tuning)
        return Inputs(x if any(is_float) else None, rounded)

    def dense(
        self, x: Float[Array, "T K"], weights: Sequence[QuantizedArray], rows: Rows
    ) -> list[Float[Array, "T N"]]:
        if not all(map(self.handles, weights)):
            on_xla = super().dense
            ways = [self.dense if self.handles(weight) else on_xla for weight in weights]
            return [dense(x, [weight], rows)[0] for dense, weight in zip(ways, weights, strict=True)]
        stacks = list(map(stack_of, weights))
        if not self._on_tensor_cores(weights, rows):
            live = live_rows(rows)
            return matvec.matvec(self._inputs(x, weights, live), stacks, live, tuning=self.tuning)
        first, halves = jnp.arange(0, len(x), _DENSE_GROUP), matmul.Halves.of(x)
        members = jnp.minimum(first[:, None] + jnp.arange(_DENSE_GROUP), len(x) - 1)
        groups = work.Groups(jnp.zeros_like(first), rows.count - first, members, len(first))
        return [matmul.matmul(halves, stack, groups, tuning=self.tuning)[: len(x)] for stack in stacks]

    def score(
        self, x: Float[Array, "T d"], routers: Sequence[QuantizedArray], rows: Rows
    ) -> list[Float[Array, "T N"]]:
        if not all(map(self.handles, routers)):
            return super().dense(x, routers, rows)
        return matvec.matvec(Inputs(x), list(map(stack_of, routers)), live_rows(rows), tuning=self.tuning)

    def by_head(self, x: Float[Array, "T H K"], stack: QuantizedArray, rows: Rows) -> Float[Array, "T H N"]:
        if not self.handles(stack) or ByHeadSpec.operation in self.failed:
            return super().by_head(x, stack, rows)
        width, heads, _ = x.shape
        tensor_cores = self._on_tensor_cores([stack], rows)
        size = _DENSE_GROUP if tensor_cores else work.GROUP
        head, first = (grid.ravel() for grid in jnp.mgrid[:heads, :width:size].astype(jnp.int32))
        members = jnp.minimum(first[:, None] + jnp.arange(size), width - 1) * heads + head[:, None]
        groups, flat = work.Groups(head, rows.count - first, members, len(head)), x.reshape(width * heads, -1)
        if tensor_cores:
            out = matmul.matmul(matmul.Halves.of(flat), stack_of(stack), groups, tuning=self.tuning)
        else:
            inputs = self._inputs(flat, [stack], work.Dense(heads * rows.count[None], len(flat)))
            (out,) = matvec.matvec(inputs, [stack_of(stack)], groups, tuning=self.tuning)
        return out.reshape(heads, -1, out.shape[1])[:, :width].swapaxes(0, 1)

    def _network(self, x: Array, network: GLU, job: work.Work, rows: Rows) -> Float[Array, "outputs d"]:
        """Up to the bare products with `down`."""
        gate, up, down = map(stack_of, network)
        inputs = self._inputs(x, [network.gate, network.up], live_rows(rows))
        affines = [_stacked(network.affines.gate, network.gate), _stacked(network.affines.up, network.up)]
        hidden = matvec.glu(
            *(inputs, gate, up, affines, job),
            activation=network.activation,
            rounded=not down.format.is_float,
            tuning=self.tuning,
        )
        return matvec.matvec(hidden, [down], job.onward, tuning=self.tuning)[0]

    def glu(self, x: Float[Array, "T d"], network: GLU, rows: Rows) -> Float[Array, "T d"]:
        if self._on_tensor_cores(network, rows) or not self._runs(network):
            return super().glu(x, network, rows)
        return network.affines.down(self._network(x, network, live_rows(rows), rows))

    def experts(
        self, x: Float[Array, "T d"], ids: Int[Array, "T k"], stack: GLU, rows: Rows
    ) -> Float[Array, "T k d"]:
        if not self._runs(stack):
            return super().experts(x, ids, stack, rows)
        return stack.finish(self._experts(x, ids, stack, rows), ids)

    def _experts(
        self, x: Float[Array, "T d"], ids: Int[Array, "T k"], stack: GLU, rows: Rows
    ) -> Float[Array, "T k d"]:
        if not rows.prefill:
            return self._network(x, stack, work.Slots(rows.count[None], ids), rows).reshape(*ids.shape, -1)
        tensor_cores = self._on_tensor_cores(stack, rows)
        sorted_slots = group_by_expert(ids, stack.gate.shape[0], None if tensor_cores else work.GROUP)
        busy = -(-ids.size // work.GROUP)
        groups = work.Groups(sorted_slots.expert, sorted_slots.sizes, sorted_slots.members, busy)
        if not tensor_cores:
            return sorted_slots.collect(self._network(x, stack, groups, rows))

        def product(x: matmul.Halves, weight: QuantizedArray, groups: work.Groups) -> Array:
            return matmul.matmul(x, stack_of(weight), groups, tuning=self.tuning)

        halves = matmul.Halves.of(x)
        gated, lifted = (product(halves, weight, groups) for weight in (stack.gate, stack.up))
        expert = jnp.repeat(groups.ids, groups.members.shape[1])
        hidden = matmul.Halves.of(stack.hidden(gated, lifted, expert))
        return sorted_slots.collect(product(hidden, stack.down, groups.onward))
