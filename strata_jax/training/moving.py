"""Taking a jitted step to the devices that have its weights, in a way that gradients can follow back."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from strata_jax.ops.kernels import Tree
from strata_jax.ops.quantized import is_quantized
from strata_jax.training.matrices import FloatMatrix

Sharding = jax.sharding.Sharding


def _known(leaf: Any) -> Array | None:
    """Under `jax.grad` an array's place is known. Under `jax.jit` it is not, and the caller's program decides."""
    array = leaf.to_concrete_value() if isinstance(leaf, jax.core.Tracer) else leaf
    return array if isinstance(array, jax.Array) else None


def place_of(tree: Any) -> Sharding | None:
    """A copy on each device of the first leaf that is committed to any. Blocks come first: they must not move."""
    blocks = list(filter(is_quantized, jax.tree.leaves(tree, is_leaf=is_quantized)))
    stored = [leaf for leaf in blocks if not isinstance(leaf, FloatMatrix)]
    for array in map(_known, jax.tree.leaves([stored, tree])):
        if array is not None and array.committed:
            where = array.sharding
            return where.update(spec=jax.P()) if isinstance(where, jax.NamedSharding) else where
    return None


def moved(tree: Tree, where: Sharding | None, source: Sharding | None = None) -> Tree:
    """`source` is for leaves that cannot say where they are."""

    def one(leaf: Any) -> Any:
        if where and isinstance(
            leaf, np.generic
        ):  # the number of host weights, which decides where a step runs
            return jax.device_put(leaf, where)
        array = _known(leaf)
        origin = source if array is None else array.sharding
        if where is None or origin is None or origin.device_set == where.device_set:
            return leaf
        return jax.device_put(leaf, where, src=origin)  # without `src`, the gradient would stay behind

    return jax.tree.map(one, tree)


def visit(step: Callable[..., Array], weights: Any, *operands: Any, home: Sharding | None) -> Array:
    """`step(weights, *operands)` where the weights are. The operands come from `home`, and the result returns there."""
    there = place_of(weights) or home
    result = step(moved(weights, there), *moved(operands, there, source=home))
    return moved(result, home, source=there)
