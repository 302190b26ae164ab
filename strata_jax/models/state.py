"""What a model remembers between calls.

All of it is addressed by position, so a rollback is nothing but a later call at an earlier position,
and a new sequence is a call at position zero. `save` gives a node's committed part as host arrays
that do not depend on the context, the split or the windows that led there; `load` is its inverse.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Float

from strata_jax.ops import ring
from strata_jax.ops.rows import Rows

Saved = dict[str, np.ndarray]
GROWING = "_by_position"  # ends the key of a saved array that grows along its first axis


@dataclasses.dataclass(frozen=True, kw_only=True)
class Capacity:
    kv: str
    context: int
    pending: int  # most rows that can be written past the committed position
    sequences: int = 1


class StateNode(struct.PyTreeNode):
    def save(self, since: int, length: int) -> Saved:
        """The first sequence at `length`. Arrays with a row for each position leave out those before `since`."""
        raise NotImplementedError

    def load(self, saved: Saved, length: int) -> Self:
        """This node with the first sequence at `length`. Caches are donated; small arrays come back on the host."""
        raise NotImplementedError


def _is_node(x: object) -> bool:
    return isinstance(x, StateNode)


def save(state: Any, name: str, since: int, length: int) -> Saved:
    """All the nodes of one layer, under keys that start with `name`."""
    nodes = enumerate(jax.tree.leaves(state, is_leaf=_is_node))
    return {
        f"{name}_{i}_{key}": array for i, node in nodes for key, array in node.save(since, length).items()
    }


def load(state: Any, name: str, saved: Saved, length: int) -> Any:
    def part(prefix: str) -> Saved:
        return {key.removeprefix(prefix): array for key, array in saved.items() if key.startswith(prefix)}

    nodes, structure = jax.tree.flatten(state, is_leaf=_is_node)
    return jax.tree.unflatten(
        structure, [node.load(part(f"{name}_{i}_"), length) for i, node in enumerate(nodes)]
    )


def placed(like: Any, index: Any, values: np.ndarray | int) -> np.ndarray:
    """Zeros in the shape of `like`, but for `values` at `index`."""
    array = np.zeros(like.shape, like.dtype)
    array[index] = values
    return array


class History(StateNode):
    """The last rows of some activation: `reach` committed ones, and those that are pending."""

    ring: Float[Array, "B L X"]
    reach: int = struct.field(pytree_node=False)

    @classmethod
    def zeros(cls, capacity: Capacity, reach: int, width: int) -> Self:
        return cls(jnp.zeros((capacity.sequences, reach + capacity.pending, width), jnp.float32), reach)

    def at(self, sequence: Array, position: Array) -> Float[Array, "... X"]:
        return ring.read(self.ring, sequence, position)

    def extend(
        self, x: Float[Array, "T X"], rows: Rows, lags: Sequence[int]
    ) -> tuple[list[Float[Array, "T X"]], Self]:
        """Record x, and give for each lag what stood that many positions before each row."""
        earlier, after = ring.extend(self.ring, x, rows, lags)
        return earlier, self.replace(ring=after)

    def _slots(self, length: int) -> np.ndarray:
        return np.arange(max(0, length - self.reach), length) % self.ring.shape[1]

    def save(self, since: int, length: int) -> Saved:
        return {"rows": np.asarray(self.ring)[0, self._slots(length)]}

    def load(self, saved: Saved, length: int) -> Self:
        return self.replace(ring=placed(self.ring, (0, self._slots(length)), saved["rows"]))
