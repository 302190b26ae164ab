"""How hot each expert is. The devices' slots, the RAM and the repacked copies all go by this."""

import copy
from typing import Self

import numpy as np
from jaxtyping import Float, Int

# Of a use, in the rows that it takes an average expert to be chosen once, so they suit sparse routers and dense ones.
_HALF_LIVES = np.array([4.0, 64.0])  # the first follows a paragraph, and the second a conversation


class Heat:
    """How often each expert has been chosen of late. One thread at a time counts for a line, and any may read."""

    def __init__(self, used: int, counts: Float[np.ndarray, "lines E"]) -> None:
        """`counts` is what earlier runs know. A line of zeros says nothing."""
        self._used, self.even = used, used / counts.shape[1]  # the chance of an expert, were all alike
        totals = counts.sum(axis=1, keepdims=True)
        chances = np.where(totals > 0, used * counts / np.maximum(totals, 1), self.even)
        self._decays = 0.5 ** (self.even / _HALF_LIVES)[:, None, None]
        # Both are by half-life. At first, the rows are those that the guess is worth.
        self._rows = np.where(totals > 0, _HALF_LIVES[:, None, None] / 2, 1) / self.even
        self._chances = np.stack([chances, chances])
        self._observed = np.zeros(len(counts), bool)
        self.period = round(1 / self.even)  # rows between two looks for swaps

    def __getitem__(self, lines: slice) -> Self:
        """Return a view of some lines. What it observes, the whole does."""
        view = copy.copy(self)
        vars(view).update(
            _rows=self._rows[:, lines], _chances=self._chances[:, lines], _observed=self._observed[lines]
        )
        return view

    def observe(self, chosen: Int[np.ndarray, "lines T k"]) -> None:
        """Count some consecutive rows."""
        (_, lines, experts), rows = self._chances.shape, chosen.shape[1]
        places = (chosen + experts * np.arange(lines)[:, None, None]).ravel()
        weights = self._decays[:, 0] ** np.arange(rows)[::-1]  # of each row
        each = (np.broadcast_to(own[:, None], chosen.shape).ravel() for own in weights)
        uses = np.reshape([np.bincount(places, own, lines * experts) for own in each], self._chances.shape)
        self._add(uses, np.full((lines, 1), rows))

    def observe_uses(self, uses: Int[np.ndarray, "lines E"]) -> None:
        """Count rows of which only the totals are known. Lines may differ in how many that makes."""
        rows = uses.sum(axis=1, keepdims=True) / self._used
        self._add(uses * self._weight_of(rows) / np.where(rows, rows, 1), rows)

    def _weight_of(self, rows: Float[np.ndarray, "lines 1"]) -> Float[np.ndarray, "2 lines 1"]:
        return (1 - self._decays**rows) / (1 - self._decays)

    def _add(self, uses: Float[np.ndarray, "2 lines E"], rows: Float[np.ndarray, "lines 1"]) -> None:
        kept = self._rows * self._decays**rows
        self._rows[...] = kept + self._weight_of(rows)
        self._chances[...] = (self._chances * kept + uses) / self._rows
        self._observed |= rows[:, 0] > 0

    @property
    def has_observed(self) -> bool:
        return bool(self._observed.any())

    @property
    def chances(self) -> Float[np.ndarray, "lines E"]:
        """The chance that the next row chooses each expert."""
        return self._chances.mean(axis=0)

    @property
    def lasting(self) -> Float[np.ndarray, "lines E"]:
        """The same for a row long after."""
        return self._chances[-1].copy()

    @property
    def of_a_use(self) -> float:
        """What one more use adds to an expert's chance."""
        return float((1 / (1 + self._rows)).mean())
