"""Products that JAX can differentiate, and for which only a piece of a matrix exists as floats at a time.

Each is a loop of fixed length whose body decodes its piece, and decodes it again for the gradient. So no rule of
ours is needed, and forward mode and higher orders work too.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from strata_jax.ops.linear import GLU, group_by_expert
from strata_jax.ops.quantized import QuantizedArray
from strata_jax.training.matrices import FloatMatrix

_PIECE = 1 << 20  # weights, whose floats stay in a cache
_LEAST_PIECES = 2  # XLA unrolls a loop of one, and may then decode every layer's matrices at the start


def _each(body: Callable[..., Array], *operands: Any) -> Array:
    return lax.map(jax.checkpoint(lambda own: body(*own), prevent_cse=False), operands)


def _product(x: Float[Array, "T K"], weight: QuantizedArray) -> Float[Array, "T N"]:
    return jnp.dot(x, weight.transposed(), precision="highest")


def dense(x: Float[Array, "T K"], weight: QuantizedArray) -> Float[Array, "T N"]:
    if isinstance(weight, FloatMatrix):
        return _product(x, weight)
    height = weight.shape[0]
    pieces = max(_LEAST_PIECES, math.ceil(math.prod(weight.shape) / _PIECE))
    rows = jnp.arange(pieces * math.ceil(height / pieces)).reshape(pieces, -1)
    products = _each(lambda own: _product(x, weight.take(own)), rows)
    return products.swapaxes(0, 1).reshape(len(x), -1)[:, :height]


def by_head(x: Float[Array, "T H K"], stack: QuantizedArray) -> Float[Array, "T H N"]:
    heads = jnp.arange(stack.shape[0])
    products = _each(lambda own, head: _product(own, stack.take(head)), x.swapaxes(0, 1), heads)
    return products.swapaxes(0, 1)


def experts(x: Float[Array, "T d"], ids: Int[Array, "T k"], stack: GLU) -> Float[Array, "T k d"]:
    """Each slot's expert on its row; zero where the id is negative."""
    count = stack.gate.shape[0]
    # Twice a fair share, so that few experts are decoded more than once.
    size = min(len(x), math.ceil(2 * ids.size / count))
    groups = group_by_expert(ids, count, size)

    def network(members: Float[Array, "M d"], expert: Int[Array, ""]) -> Float[Array, "M d"]:
        gate, up, down = (weight.take(expert) for weight in stack)
        return _product(stack.hidden(_product(members, gate), _product(members, up), expert), down)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def group(members: Int[Array, " M"], expert: Int[Array, ""]) -> Float[Array, "M d"]:
        return lax.cond(expert >= 0, network, lambda own, _: jnp.zeros_like(own), x[members], expert)

    def add_group(each: Array, own: tuple[Array, Array, Array]) -> tuple[Array, None]:
        members, expert, slots = own
        return each.at[slots].add(group(members, expert), mode="drop"), None

    unused = jnp.full(groups.members.size, ids.size)
    slots = unused.at[groups.place.ravel()].set(jnp.arange(ids.size), mode="drop")
    # Made of `x`, since XLA would make every layer's plain zeros at the start, and hold them all.
    zeros = jnp.broadcast_to(0 * lax.stop_gradient(x[0]), (ids.size, x.shape[1]))
    each, _ = lax.scan(add_group, zeros, (groups.members, groups.expert, slots.reshape(-1, size)))
    return stack.finish(each.reshape(*ids.shape, -1), ids)
