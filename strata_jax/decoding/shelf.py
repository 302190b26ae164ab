"""A stage's copies of pages and slots on the host, and the moves that make and use them."""

from collections.abc import Iterable, Sequence

import jax
import numpy as np

from strata_jax.decoding.batch import Action, Move
from strata_jax.decoding.device_state import DeviceState, Shapes
from strata_jax.models.state import Capacity, Saved


class StateLost(Exception):
    """An earlier call failed after the state had been donated to it."""


class HostCache:
    def __init__(self, states: Sequence[DeviceState], capacity: Capacity) -> None:
        self._states, self._capacity = states, capacity
        self.items: dict[int, Saved] = {}
        for state in states:
            state.allocate(capacity)
            jax.block_until_ready(state.arrays)  # `repack` reads the free memory next

    def check(self) -> None:
        if not all(state.is_intact for state in self._states):
            raise StateLost

    def saved_shapes(self, since: int, length: int) -> Shapes:
        each = (state.saved_shapes(since, length, self._capacity.page) for state in self._states)
        return {key: like for shapes in each for key, like in shapes.items()}

    def apply(self, moves: Iterable[Move]) -> list[tuple[int, Saved]]:
        """Returns what is exported, with the sequence that it is for."""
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
        """State needs no clearing between sequences, so what is there is kept."""
        self.items.clear()
        for state in self._states:
            if not state.is_intact:
                state.allocate(self._capacity)

    def _page(self, page: int) -> Saved:
        return {key: array for state in self._states for key, array in state.read_page(page).items()}

    def _slot(self, slot: int, length: int) -> Saved:
        return {key: array for state in self._states for key, array in state.read_slot(slot, length).items()}

    def _read(self, move: Move) -> Saved:
        """One page, or the slot."""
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
