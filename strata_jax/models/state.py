"""What a model remembers between calls.

All of it is addressed by position, so a rollback is nothing but a later call at an earlier position,
and a new sequence is a call at position zero. What grows with a sequence lies in pages of one pool; the
rest has a slot for each running sequence. A page, or a slot's committed part, can be read out as arrays
that do not depend on the context, the split or the windows that led there, and written back anywhere.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from strata_jax.base import struct
from strata_jax.kernels.interface import Kernels
from strata_jax.kernels.reference import delta
from strata_jax.kernels.rows import WINDOW, Rows

Saved = dict[str, np.ndarray]
Arrays = dict[str, Array]  # the same inside a program
Index = Int[Array, ""]
Axis = Literal["slots", "pages"]  # each is a field of `Capacity`
GROWING = "_by_position"  # ends the key of a saved array that grows along its first axis
DRAFTING = "mtp"  # starts the key of a saved array that only drafts need
RECENT = "rows"  # ends the key of a saved array that has the last few positions along its first axis


def recent(key: str, array: np.ndarray, length: int) -> np.ndarray:
    """Return a saved array without its rows from before position zero, if it has any."""
    return array[max(0, len(array) - length) :] if key.endswith(RECENT) else array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Capacity:
    """The sizes that an engine's state and programs are made for."""

    kv: str
    context: int
    chunk: int  # most rows of a prefill chunk
    # The widths of decode windows, rising. Each is for all of its sequences together.
    windows: tuple[int, ...] = (WINDOW,)
    drafts: int = WINDOW - 1  # most drafts of one sequence in a window
    pending: int  # most rows that can be written past the committed position: the length of a ring
    slots: int  # sequences that run at once
    pages: int  # in the pool
    page: int  # positions in a page
    # The positions of a sparse layer's KV on its card, if the pool is in the host's RAM.
    resident: int | None = None

    @property
    def window(self) -> int:
        """The most rows of a decode window."""
        return self.windows[-1]

    def pages_for(self, positions: int) -> int:
        return math.ceil(positions / self.page)

    @property
    def pages_per_sequence(self) -> int:
        return self.pages_for(self.context)


class StateNode(struct.PyTreeNode):
    """A piece of a layer's state. It overrides the methods for pages, slots or both, which run inside programs."""

    @property
    def axis(self) -> Axis | None:
        """The axis that all its arrays begin with, if there is one and they are found by that alone."""
        return None

    def read_page(self, page: Index, kernels: Kernels) -> Arrays:
        return {}

    def write_page(self, page: Index, arrays: Arrays, kernels: Kernels) -> Self:
        return self

    def commit(self, slot: Index, length: Index, kernels: Kernels) -> Self:
        """Make final what is pending before `length`. Windows do this as they go."""
        return self

    def read_slot(self, slot: Index, length: Index) -> Arrays:
        """Return a slot's state after `length` positions, which must have been committed."""
        return {}

    def write_slot(self, slot: Index, arrays: Arrays, length: Index) -> Self:
        return self


def nodes_of(state: Any) -> tuple[list[StateNode], Any]:
    """Return the outermost nodes, and the structure that puts them together again."""
    return jax.tree.flatten(state, is_leaf=lambda x: isinstance(x, StateNode))


class Layer(Protocol):
    def new_state(self, capacity: Capacity) -> Any: ...


class Home(NamedTuple):
    """Where a layer's state is among `LayerStates.states`."""

    state: int
    axis: Axis | None = None  # along which that is shared, if it is
    size: int = 0  # of each layer's part of that axis
    place: int = 0  # among those parts

    def first_of(self, axis: Axis) -> int:
        """The first of the layer's own slots or pages."""
        return self.place * self.size if axis == self.axis else 0


class LayerStates(struct.PyTreeNode):
    """The states of consecutive layers.

    Each array is an operand and a result of every step, and those cost a microsecond each. So like layers that have
    only slots, or only pages, may share one state, in which each has a run of those.
    """

    states: tuple[Any, ...]
    homes: tuple[Home, ...] = struct.field(pytree_node=False)  # of each layer

    @classmethod
    def zeros(cls, layers: Sequence[Layer], capacity: Capacity, *, shared: bool = False) -> Self:
        groups: dict[tuple[Axis | None, Any], list[int]] = {}  # of the layers that share a state
        for index, layer in enumerate(layers):
            axis, form = _form(layer, capacity) if shared else (None, None)
            groups.setdefault((axis, form if axis else index), []).append(index)
        states: list[Any] = []
        homes = {}
        for (axis, _), group in groups.items():
            whole = capacity
            homes[group[0]] = Home(len(states))
            if axis and len(group) > 1:
                each = getattr(capacity, axis)
                whole = dataclasses.replace(capacity, **{axis: len(group) * each})
                homes |= {layer: Home(len(states), axis, each, place) for place, layer in enumerate(group)}
            states.append(layers[group[0]].new_state(whole))
        return cls(tuple(states), tuple(homes[layer] for layer in range(len(layers))))

    def of(self, layer: int) -> Any:
        return self.states[self.homes[layer].state]

    def rows_by_layer(self, rows: Rows, kernels: Kernels) -> Iterator[Rows]:
        """Yield the rows as they address each layer's state."""
        further = {state: _further(rows, axis, size, kernels) for state, axis, size, _ in self.homes if axis}
        return (next(further[home.state]) if home.axis else rows for home in self.homes)

    def with_state(self, layer: int, state: Any) -> Self:
        at = self.homes[layer].state
        return self.replace(states=(*self.states[:at], state, *self.states[at + 1 :]))


def _further(rows: Rows, axis: Axis, step: int, kernels: Kernels) -> Iterator[Rows]:
    """Yield the rows for each layer that shares a state. The page table of all slots would be slow to move on."""
    slots, pages = (rows.sequence, None) if axis == "slots" else rows.own_pages()
    while True:
        yield rows.readdressed(slots, pages)
        if pages is None:
            slots = kernels.advance(slots, step)
        else:
            pages = kernels.advance(pages, step)


def _form(layer: Layer, capacity: Capacity) -> tuple[Axis | None, Any]:
    """Return the axis along which a layer's state can be shared, if any, and a value that is equal for like states."""
    state = jax.eval_shape(lambda: layer.new_state(capacity))
    leaves, structure = jax.tree.flatten(state)
    axes = {node.axis for node in nodes_of(state)[0]}
    return axes.pop() if len(axes) == 1 else None, (structure, *leaves)


class RecentRows(StateNode):
    """The last rows of some activation: `reach` committed ones, and those that are pending."""

    ring: Float[Array, "B L X"]
    reach: int = struct.field(pytree_node=False)

    @property
    def axis(self) -> Axis:
        return "slots"

    @classmethod
    def zeros(cls, capacity: Capacity, reach: int, width: int) -> Self:
        return cls(jnp.zeros((capacity.slots, reach + capacity.pending, width), jnp.float32), reach)

    def at(self, sequence: Array, position: Array) -> Float[Array, "... X"]:
        return delta.read(self.ring, sequence, position)

    def extend(
        self, x: Float[Array, "T X"], rows: Rows, lags: Sequence[int]
    ) -> tuple[list[Float[Array, "T X"]], Self]:
        """Record x, and give for each lag what stood that many positions before each row."""
        earlier, after = delta.extend(self.ring, x, rows, lags)
        return earlier, self.replace(ring=after)

    def _places(self, length: Index) -> Int[Array, " reach"]:
        return (length + jnp.arange(-self.reach, 0)) % self.ring.shape[1]

    def read_slot(self, slot: Index, length: Index) -> Arrays:
        return {RECENT: self.ring[slot, self._places(length)]}

    def write_slot(self, slot: Index, arrays: Arrays, length: Index) -> Self:
        return self.replace(ring=self.ring.at[slot, self._places(length)].set(arrays[RECENT]))
