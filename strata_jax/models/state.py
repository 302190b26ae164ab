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

from strata_jax.ops.rows import Rows

Saved = dict[str, np.ndarray]
GROWING = "_by_position"  # ends the key of a saved array that grows along its first axis


@dataclasses.dataclass(frozen=True, kw_only=True)
class StateSpec:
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


def write_ring(
    ring: Float[Array, "B L ..."], x: Float[Array, "T ..."], rows: Rows
) -> Float[Array, "B L ..."]:
    """Put each live row at its position modulo L. Of a long chunk, only the last L rows stay."""
    size = ring.shape[1]
    keep = rows.live & (jnp.arange(len(x)) >= rows.count - size)
    return ring.at[rows.sequence, jnp.where(keep, rows.position % size, size)].set(x, mode="drop")


class History(StateNode):
    """The last rows of some activation: `reach` committed ones, and those that are pending."""

    ring: Float[Array, "B L X"]
    reach: int = struct.field(pytree_node=False)

    @classmethod
    def zeros(cls, spec: StateSpec, reach: int, width: int) -> Self:
        return cls(jnp.zeros((spec.sequences, reach + spec.pending, width), jnp.float32), reach)

    def at(self, sequence: Array, position: Array) -> Float[Array, "... X"]:
        """Zero before the start."""
        return jnp.where(position[..., None] < 0, 0, self.ring[sequence, position % self.ring.shape[1]])

    def extend(
        self, x: Float[Array, "T X"], rows: Rows, lags: Sequence[int]
    ) -> tuple[list[Float[Array, "T X"]], Self]:
        """Record x, and give for each lag what stood that many positions before each row."""
        after = self.replace(ring=write_ring(self.ring, x, rows))
        if not rows.prefill:
            return [after.at(rows.sequence, rows.position - lag) if lag else x for lag in lags], after
        joined = jnp.concatenate(
            [self.at(rows.sequence[0], rows.position[0] + jnp.arange(-self.reach, 0)), x]
        )
        return [joined[self.reach - lag :][: len(x)] for lag in lags], after

    def _slots(self, length: int) -> np.ndarray:
        return np.arange(max(0, length - self.reach), length) % self.ring.shape[1]

    def save(self, since: int, length: int) -> Saved:
        return {"rows": np.asarray(self.ring)[0, self._slots(length)]}

    def load(self, saved: Saved, length: int) -> Self:
        return self.replace(ring=placed(self.ring, (0, self._slots(length)), saved["rows"]))


def convolve(
    x: Float[Array, "T X"], taps: Float[Array | np.ndarray, "taps X"], history: History, rows: Rows
) -> tuple[Float[Array, "T X"], History]:
    """SiLU of a causal depthwise convolution whose taps are spread evenly over the history's reach."""
    dilation = history.reach // max(1, len(taps) - 1)
    earlier, history = history.extend(x, rows, [dilation * i for i in reversed(range(len(taps)))])
    return jax.nn.silu(sum(taps[i] * row for i, row in enumerate(earlier))), history
