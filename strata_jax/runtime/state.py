"""The state of some layers on their devices, and offloading a page or a slot of it to the host."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from pallas_kernels.backend.host import arrays_on_host
from strata_jax.base import cuda_driver
from strata_jax.base.display import format_size
from strata_jax.base.errors import StrataError
from strata_jax.kernels.host_kv import Pinned
from strata_jax.kernels.interface import Kernels
from strata_jax.models.state import (
    RECENT,
    Arrays,
    Capacity,
    Home,
    Index,
    Layer,
    LayerStates,
    Saved,
    StateNode,
    nodes_of,
    recent,
)
from strata_jax.planning.devices import Device, sharding
from strata_jax.runtime.programs import Flat, jit_for, kept_result
from strata_jax.scheduling.batch import Action, Move

States = Flat[LayerStates]
Shapes = dict[str, jax.ShapeDtypeStruct]


_NO_STATES: States = Flat.of(LayerStates((), ()))


class _Moves(NamedTuple):
    """Pure functions that read and write the states of some layers. An array's key starts with its layer's name."""

    names: tuple[str, ...]
    kernels: Kernels

    def _read(self, states: States, read: Callable[[StateNode, Home], Arrays]) -> Arrays:
        return {
            f"{name}_{i}_{key}": array
            for layer, (name, home) in enumerate(zip(self.names, states.tree.homes, strict=True))
            for i, node in enumerate(nodes_of(states.tree.of(layer))[0])
            for key, array in read(node, home).items()
        }

    def _change(
        self, states: States, arrays: Arrays, change: Callable[[StateNode, Home, Arrays], StateNode]
    ) -> States:
        def own(prefix: str) -> Arrays:
            return {key.removeprefix(prefix): x for key, x in arrays.items() if key.startswith(prefix)}

        tree = states.tree
        for layer, (name, home) in enumerate(zip(self.names, tree.homes, strict=True)):
            nodes, structure = nodes_of(tree.of(layer))
            changed = [change(node, home, own(f"{name}_{i}_")) for i, node in enumerate(nodes)]
            tree = tree.with_state(layer, structure.unflatten(changed))
        return Flat.of(tree)

    def shapes(self, layers: Sequence[Layer], capacity: Capacity) -> tuple[States, Shapes, Shapes]:
        """Return the shapes of the layers' states, of one page of them, and of one slot."""
        states = jax.eval_shape(
            lambda: Flat.of(LayerStates.zeros(layers, capacity, shared=self.kernels.shares_state))
        )
        return states, jax.eval_shape(self.read_page, states, 0), jax.eval_shape(self.read_slot, states, 0, 0)

    def read_page(self, states: States, page: Index) -> Arrays:
        return self._read(
            states, lambda node, home: node.read_page(home.first_of("pages") + page, self.kernels)
        )

    def write_page(self, states: States, page: Index, arrays: Arrays) -> States:
        return self._change(
            states,
            arrays,
            lambda node, home, own: node.write_page(home.first_of("pages") + page, own, self.kernels),
        )

    def read_slot(self, states: States, slot: Index, length: Index) -> Arrays:
        return self._read(states, lambda node, home: node.read_slot(home.first_of("slots") + slot, length))

    def commit_and_read_slot(self, states: States, slot: Index, length: Index) -> tuple[States, Arrays]:
        states = self._change(
            states, {}, lambda node, home, _: node.commit(home.first_of("slots") + slot, length, self.kernels)
        )
        return states, self.read_slot(states, slot, length)

    def write_slot(self, states: States, slot: Index, arrays: Arrays, length: Index) -> States:
        return self._change(
            states,
            arrays,
            lambda node, home, own: node.write_slot(home.first_of("slots") + slot, own, length),
        )


class _Programs(NamedTuple):
    read_page: Any
    write_page: Any
    read_slot: Any
    write_slot: Any


@functools.cache
def _programs(moves: _Moves, mesh: Any) -> _Programs:
    def program(function: Callable[..., Any], *, donates: bool = True) -> Any:
        def on_each_device(*args: Any) -> Any:  # each has a whole copy
            return jax.shard_map(function, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)(
                *args
            )

        whole = function if mesh is None else on_each_device
        return jit_for(moves.kernels, whole, donate_argnums=0 if donates else None)

    return _Programs(
        read_page=program(moves.read_page, donates=False),
        write_page=program(moves.write_page),
        read_slot=program(moves.commit_and_read_slot),
        write_slot=program(moves.write_slot),
    )


def _zeros(shapes: Any, where: jax.sharding.Sharding, kernels: Kernels) -> Any:
    """Make buffers of the device's own, which can be donated, without compiling a program for each."""
    leaves, structure = jax.tree.flatten(shapes)
    likes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
    make = _zeros_program(likes, where, kernels)
    return jax.tree.unflatten(structure, make())


@functools.cache
def _zeros_program(
    likes: tuple[jax.ShapeDtypeStruct, ...], where: jax.sharding.Sharding, kernels: Kernels
) -> Any:
    return jit_for(kernels, lambda: kernels.zeros(likes), out_shardings=where)


def _pin(shapes: LayerStates, card: Device) -> Pinned | None:
    """Allocate what the states keep in the host's memory, if anything."""
    if not (size := sum(array.nbytes for array in arrays_on_host(shapes))):
        return None
    try:
        return Pinned(shapes, functools.partial(cuda_driver.pinned_zeros, card.local_hardware_id))
    except cuda_driver.DriverError as error:
        raise StrataError(
            f"{format_size(size)} of RAM could not be pinned for KV ({error}); lower context, or set kv_resident: all"
        ) from None


def _to_host(arrays: Arrays) -> Saved:
    """Copy arrays to the host. On a CPU, a fetched array would be a view of the device's buffer."""
    return {key: np.array(array) for key, array in jax.device_get(arrays).items()}


def _filled(saved: Saved, shapes: Shapes) -> Saved:
    """Pad the saved arrays that `shapes` names with zeros for missing positions. The result is empty if it has none."""
    if saved.keys().isdisjoint(shapes):
        return {}

    def fill(key: str) -> np.ndarray:
        array, whole = saved[key], np.zeros(shapes[key].shape, shapes[key].dtype)
        first = len(whole) - len(array) if key.endswith(RECENT) else 0
        whole[first : first + len(array)] = array
        return whole

    return {key: saved[key] if saved[key].shape == shapes[key].shape else fill(key) for key in shapes}


class DeviceState:
    """Owns `arrays`, which programs take as a donation and give back. One thread at a time uses it.

    Pages, slots and lengths are operands, so each method compiles once for a capacity.
    """

    def __init__(self, layers: Mapping[str, Layer], devices: Sequence[Device], kernels: Kernels) -> None:
        # Only their shapes, so that no weight is kept alive here.
        self._layers = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), list(layers.values()))
        self._device, self._where = devices[0], sharding(devices)
        self._moves = _Moves(tuple(layers), kernels)
        self._programs = _programs(self._moves, self._where.mesh if len(devices) > 1 else None)
        self._page: Shapes = {}
        self._slot: Shapes = {}
        self.arrays: States = _NO_STATES
        self.pinned: Pinned | None = None

    def allocate(self, capacity: Capacity) -> None:
        self.arrays = _NO_STATES  # first, so that the device never holds two states
        kernels, find = self._moves.kernels, functools.partial(self._moves.shapes, self._layers, capacity)
        shapes, self._page, self._slot = kept_result(kernels, find)
        # A lost state's memory is used again, since a program of its may still be running.
        self.pinned = self.pinned or _pin(shapes.tree, self._device)
        arrays = _zeros(shapes, self._where, kernels)
        if self.pinned:
            arrays = Flat.of(self.pinned.addressed(arrays.tree, lambda x: jax.device_put(x, self._where)))
        self.arrays = arrays

    @property
    def is_intact(self) -> bool:
        """Whether the arrays exist. They do not once a program has taken them, all at once, and failed."""
        leaves = self.arrays.leaves
        return bool(leaves) and not leaves[-1].is_deleted()

    def drop_if_failed(self) -> None:
        """A program that fails once it is under way leaves arrays that only pass its error on."""
        try:
            jax.block_until_ready(self.arrays)
        except RuntimeError:
            self.arrays = _NO_STATES

    def saved_shapes(self, since: int, length: int, page: int) -> Shapes:
        """Return the shapes of a slot after `length` positions, and of the pages' rows from `since` up to there."""

        def with_rows(like: jax.ShapeDtypeStruct, rows: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((rows, *like.shape[1:]), like.dtype)

        grown = {
            key: with_rows(like, len(like) * length // page - len(like) * since // page)
            for key, like in self._page.items()
        }
        return grown | {
            key: with_rows(like, min(len(like), length)) if key.endswith(RECENT) else like
            for key, like in self._slot.items()
        }

    def _run(self, program: Any, *operands: Any) -> Any:
        with jax.default_device(self._device):  # it is part of a program's key
            return program(self.arrays, *operands)

    def read_page(self, page: int) -> Saved:
        """Read all of a page's positions, whether or not they have been written."""
        return _to_host(self._run(self._programs.read_page, np.int32(page))) if self._page else {}

    def write_page(self, page: int, saved: Saved) -> None:
        """Write a page, unless `saved` has none of our keys. It may be short of a page, and may have other keys."""
        if arrays := _filled(saved, self._page):
            self.arrays = self._run(self._programs.write_page, np.int32(page), arrays)

    def read_slot(self, slot: int, length: int) -> Saved:
        """Read what is not in pages, after `length` positions. Those can no longer be rolled back."""
        if not self._slot:
            return {}
        self.arrays, arrays = self._run(self._programs.read_slot, np.int32(slot), np.int32(length))
        return {key: recent(key, array, length) for key, array in _to_host(arrays).items()}

    def write_slot(self, slot: int, saved: Saved, length: int) -> None:
        """Write a slot, unless `saved` has none of our keys. It may have other keys too."""
        if arrays := _filled(saved, self._slot):
            self.arrays = self._run(self._programs.write_slot, np.int32(slot), arrays, np.int32(length))


class StateLost(Exception):
    """An earlier call failed after the state had been donated to it."""


class HostCache:
    """Allocates one stage's state, and holds the pages and slots that are offloaded from it, by name."""

    def __init__(self, states: Sequence[DeviceState], capacity: Capacity) -> None:
        self._states, self._capacity = states, capacity
        self.items: dict[int, Saved] = {}
        for state in states:
            state.allocate(capacity)
            jax.block_until_ready(state.arrays)  # so that a device's lack of memory shows at load

    def check(self) -> None:
        if not all(state.is_intact for state in self._states):
            raise StateLost

    def saved_shapes(self, since: int, length: int) -> Shapes:
        each = (state.saved_shapes(since, length, self._capacity.page) for state in self._states)
        return {key: like for shapes in each for key, like in shapes.items()}

    def apply(self, moves: Iterable[Move]) -> list[tuple[int, Saved]]:
        """Carry out the moves. Return what is exported, with the sequence that it is for."""
        exports = []
        for move in moves:
            if move.action == Action.RESET:
                self._reset()
                continue
            self.check()
            match move.action:
                case Action.SAVE:
                    self.items[move.name] = self._read(move)
                case Action.LOAD:
                    self._write(move, self.items[move.name])
                case Action.FORGET:
                    del self.items[move.name]
                case Action.EXPORT:
                    exports.append((move.sequence, self._export(move)))
                case Action.IMPORT:
                    self._import(move)
        return exports

    def _reset(self) -> None:
        """Empty the cache, and allocate any state that was lost. The rest needs no clearing between sequences."""
        self.items.clear()
        for state in self._states:
            if not state.is_intact:
                state.allocate(self._capacity)

    def _page(self, page: int) -> Saved:
        return {key: array for state in self._states for key, array in state.read_page(page).items()}

    def _slot(self, slot: int, length: int) -> Saved:
        return {key: array for state in self._states for key, array in state.read_slot(slot, length).items()}

    def _read(self, move: Move) -> Saved:
        """Read the page or the slot that a move names."""
        return self._page(move.pages[0]) if move.slot is None else self._slot(move.slot, move.length)

    def _write(self, move: Move, saved: Saved) -> None:
        for state in self._states:
            if move.slot is None:
                state.write_page(move.pages[0], saved)
            else:
                state.write_slot(move.slot, saved, move.length)

    def _export(self, move: Move) -> Saved:
        pages = [self._page(page) for page in move.pages]
        saved = self._read(move)
        if not pages:
            return saved
        for key, first in pages[0].items():  # some arrays have a row for each few positions
            rows = len(first) * move.length // self._capacity.page
            saved[key] = np.concatenate([page[key] for page in pages])[:rows]
        return saved

    def _import(self, move: Move) -> None:
        assert move.saved is not None
        rows = {key: len(array) for key, array in self._page(move.pages[0]).items() if key in move.saved}
        for i, page in enumerate(move.pages):
            part = {key: move.saved[key][i * count :][:count] for key, count in rows.items()}
            self._write(Move(Action.LOAD, pages=(page,)), part)
        self._write(move, move.saved)
