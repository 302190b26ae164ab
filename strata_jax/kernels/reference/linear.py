"""Reference products with quantized matrices, in exact F32."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from pallas_kernels.quant.decoders import QUADS
from strata_jax.base import struct
from strata_jax.kernels.quantized import Matrix, QuantizedArray, inline, is_matrix
from strata_jax.kernels.reference.rowwise import Floats
from strata_jax.kernels.rows import Rows
from strata_jax.kernels.specs import SILU, ActivationSpec

SLAB = 1 << 23  # most weights that exist as floats at one time
_INDEXABLE = 1 << 31  # words that a flat int32 index reaches
_SMALL_GROUP, _LARGE_GROUP = 16, 64  # the large size, where an expert has that many slots on average


class Affine(NamedTuple):
    """What follows the product with a matrix, or with each of a stack: `scale * y + bias`."""

    scale: Float[Floats, "*E"] | None = None
    bias: Float[Floats, "*E N"] | None = None

    def __call__(self, y: Float[Array, "... N"]) -> Float[Array, "... N"]:
        if self.scale is not None:
            y = y * self.scale[..., None]
        return y if self.bias is None else y + self.bias

    def take(self, index: Any) -> Self:
        return jax.tree.map(lambda values: jnp.asarray(values)[index], self)


class Affines(NamedTuple):
    gate: Affine = Affine()
    up: Affine = Affine()
    down: Affine = Affine()


class GLU(struct.PyTreeNode):
    """`down(activation(gate(x), up(x)))`: one network, or a stack of experts. Iterating gives the matrices."""

    gate: Matrix
    up: Matrix
    down: Matrix
    affines: Affines = inline(default=Affines())
    activation: ActivationSpec = SILU

    def __iter__(self) -> Iterator[Matrix]:
        return iter((self.gate, self.up, self.down))

    def take(self, index: Any) -> Self:
        """Return some experts of a stack that is on the host."""
        return jax.tree.map(lambda leaf: leaf[index], self, is_leaf=is_matrix)

    def hidden(
        self, gated: Float[Array, "... F"], lifted: Float[Array, "... F"], expert: Any = ...
    ) -> Float[Array, "... F"]:
        """Activate the bare products with `gate` and `up`. In a stack, `expert` says whose they are."""
        return self.activation(self.affines.gate.take(expert)(gated), self.affines.up.take(expert)(lifted))

    def finish(self, each: Float[Array, "T k d"], ids: Int[Array, "T k"]) -> Float[Array, "T k d"]:
        """Scale and shift the bare products with a stack's `down`. They stay zero where the id is negative."""
        if not jax.tree.leaves(self.affines.down):
            return each
        return jnp.where(ids[..., None] < 0, 0, self.affines.down.take(ids)(each))


def is_matrices(node: object) -> bool:
    return isinstance(node, Matrix | GLU)


def look_up(table: Int[Array, " E"] | None, ids: Int[Array, "*ids"]) -> Int[Array, "*ids"]:
    """Find experts' places in a stack. A negative id has none, and with no table, expert e is in place e."""
    return ids if table is None else jnp.where(ids < 0, -1, jnp.asarray(table)[ids])


class SortedSlots(NamedTuple):
    """Slots sorted into groups of one size, each for a single expert. Unused groups come last."""

    expert: Int[Array, " groups"]  # -1 if unused
    sizes: Int[Array, " groups"]  # how many members count
    members: Int[Array, "groups M"]  # the row of each member
    place: Int[Array, "T k"]  # of each slot, among all members

    def collect(self, results: Float[Array, "members d"]) -> Float[Array, "T k d"]:
        return results.at[self.place].get(mode="fill", fill_value=0)


def group_shape(slots: int, experts: int, size: int | None = None) -> tuple[int, int]:
    """Return a count of groups that is enough for any routing, and their size."""
    if not size:
        size = _LARGE_GROUP if slots >= _LARGE_GROUP * experts else _SMALL_GROUP
    return slots // size + min(experts, slots), size


def group_by_expert(ids: Int[Array, "T k"], experts: int, size: int | None = None) -> SortedSlots:
    groups, size = group_shape(ids.size, experts, size)
    flat = ids.ravel()
    picks = flat[:, None] == jnp.arange(experts)
    needed = -(-picks.sum(axis=0) // size)  # groups of each expert, rounded up
    rank = jnp.where(picks, picks.cumsum(axis=0) - 1, 0).sum(axis=1)
    place = jnp.where(flat < 0, groups * size, (needed.cumsum() - needed)[flat] * size + rank)
    members = jnp.zeros(groups * size, jnp.int32)
    members = members.at[place].set(jnp.arange(ids.size) // ids.shape[1], mode="drop")
    expert = jnp.full(groups, -1, jnp.int32).at[place // size].set(flat, mode="drop")
    sizes = jnp.zeros(groups, jnp.int32).at[place // size].add(1, mode="drop")
    return SortedSlots(expert, sizes, members.reshape(groups, size), place.reshape(ids.shape))


def _blank(x: Array, *shape: int) -> Array:
    """Make a loop's output out of `x`. XLA would make every layer's zeros at once."""
    return jnp.broadcast_to(x[0, 0], shape)


def _matvec(
    x: Float[Array, "... K"], weight: QuantizedArray, chosen: Int[Array, " k"] | None = None
) -> Float[Array, "... N"]:
    """Multiply by a matrix, or the chosen ones of a stack. XLA fuses the decoder with a sum, but not with a dot."""
    if weight.format.is_float or math.prod(weight.word_shape) >= _INDEXABLE:
        matrices = weight if chosen is None else weight[chosen]
        return (matrices.dequantize() * x[..., None, :]).sum(axis=-1)
    height, inputs = weight.shape[-2], x.reshape(*x.shape[:-1], 1, -1, QUADS, 4)
    quads = weight.quads(jnp.arange(height) + (0 if chosen is None else height * chosen[:, None]))
    return jnp.sum(sum(weights * inputs[..., i] for i, weights in enumerate(quads)), axis=(-2, -1))


def _matmul(x: Float[Array, "T K"], weight: QuantizedArray) -> Float[Array, "T N"]:
    height, width = weight.shape
    slab = max(1, SLAB // width)
    if height <= slab:
        return jnp.einsum("tk,nk->tn", x, weight.dequantize(), precision="highest")

    def add_slab(i: Array, out: Array) -> Array:  # the last slab overlaps the one before it
        part = weight.replace(data=lax.dynamic_slice_in_dim(weight.data, i * slab, slab))
        return lax.dynamic_update_slice_in_dim(out, _matmul(x, part), i * slab, axis=1)

    return lax.fori_loop(0, -(-height // slab), add_slab, _blank(x, len(x), height))


def dense(x: Float[Array, "T K"], matrix: Matrix, rows: Rows) -> Float[Array, "T N"]:
    weight = matrix.as_blocks()
    if rows.prefill or weight.format.name == "F32":
        return _matmul(x, weight)
    blank = _blank(x, len(x), weight.shape[0])
    return lax.fori_loop(0, rows.count, lambda t, out: out.at[t].set(_matvec(x[t], weight)), blank)


def by_head(x: Float[Array, "T H K"], stack: Matrix) -> Float[Array, "T H N"]:
    return jnp.einsum("thk,hnk->thn", x, stack.dequantize(), precision="highest")


def experts(x: Float[Array, "T d"], ids: Int[Array, "T k"], stack: GLU, rows: Rows) -> Float[Array, "T k d"]:
    """Run each row through each of its experts. The result is zero where the id is negative."""
    gate, up, down = (matrix.as_blocks() for matrix in stack)
    if rows.prefill:
        groups = group_by_expert(ids, gate.shape[0])

        def add_group(g: Array, out: Array) -> Array:
            members, e = x[groups.members[g]], groups.expert[g]
            hidden = stack.hidden(_matmul(members, gate[e]), _matmul(members, up[e]), e)
            return out.at[g].set(_matmul(hidden, down[e]))

        blank = _blank(x, *groups.members.shape, x.shape[1])
        results = lax.fori_loop(0, (groups.expert >= 0).sum(), add_group, blank)
        return stack.finish(groups.collect(results.reshape(-1, x.shape[1])), ids)

    def add_row(t: Array, out: Array) -> Array:
        e = jnp.maximum(ids[t], 0)
        hidden = stack.hidden(_matvec(x[t], gate, e), _matvec(x[t], up, e), e)
        return out.at[t].set(jnp.where(ids[t, :, None] < 0, 0, _matvec(hidden, down, e)))

    each = lax.fori_loop(0, rows.count, add_row, _blank(x, *ids.shape, x.shape[1]))
    return stack.finish(each, ids)
