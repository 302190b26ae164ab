"""Which experts deserve a slot. It only decides, so a benchmark can replay recorded routing through it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

# Both count in the rows that it takes an average expert to be chosen once, so they suit sparse routers and dense ones.
_HALF_LIVES = np.array([4.0, 64.0])  # of a use: the first follows a paragraph, and the second a conversation
_MARGIN = 0.6  # uses that a newcomer must gain. With less, chance would keep two experts trading places


class Swap(NamedTuple):
    """Two experts, each as its layer's line and its number there."""

    evicted: tuple[int, int]
    admitted: tuple[int, int]


class Heat:
    """How often each expert has been chosen of late."""

    def __init__(self, used: int, counts: Float[np.ndarray, "layers E"]) -> None:
        """`counts` is what earlier runs know. A line of zeros says nothing."""
        self.even = used / counts.shape[1]  # the chance of an expert, were all alike
        totals = counts.sum(axis=1, keepdims=True)
        chances = np.where(totals > 0, used * counts / np.maximum(totals, 1), self.even)
        self._decays = 0.5 ** (self.even / _HALF_LIVES)
        rows = (_HALF_LIVES / 2 if totals.any() else np.ones(2)) / self.even  # that the first guess is worth
        self._rows = rows[:, None, None]
        self._chances = np.stack([chances, chances])  # by half-life. Another thread may read it at any time
        self.observed = 0  # rows
        self.period = round(1 / self.even)  # rows between two looks for swaps

    def observe(self, chosen: Int[np.ndarray, "layers T k"]) -> None:
        """Count some consecutive rows."""
        (_, layers, experts), rows = self._chances.shape, chosen.shape[1]
        places = (chosen + experts * np.arange(layers)[:, None, None]).ravel()
        weights = self._decays[:, None] ** np.arange(rows)[::-1]  # of each row
        each = (np.broadcast_to(own[:, None], chosen.shape).ravel() for own in weights)
        uses = np.reshape([np.bincount(places, own, layers * experts) for own in each], self._chances.shape)
        kept = self._rows * self._decays[:, None, None] ** rows
        self._rows = kept + weights.sum(axis=1)[:, None, None]
        self._chances = (self._chances * kept + uses) / self._rows
        self.observed += rows

    @property
    def chances(self) -> Float[np.ndarray, "layers E"]:
        """The chance that the next row chooses each expert."""
        return self._chances.mean(axis=0)

    @property
    def lasting(self) -> Float[np.ndarray, "layers E"]:
        """The same for a row long after."""
        return self._chances[-1]


def best_swaps(
    heat: Heat, held: Bool[np.ndarray, "layers E"], pools: Sequence[Int[np.ndarray, " n"]], most: int
) -> list[Swap]:
    """List the swaps that pay, the best first. A pool has the flat indices of the experts that share some slots."""
    chances, found = heat.chances.ravel(), []
    for pool in pools:
        order = pool[np.argsort(chances[pool])]
        is_held = held.ravel()[order]
        coldest, hottest = order[is_held][:most].tolist(), order[~is_held][::-1][:most].tolist()
        for cold, hot in zip(coldest, hottest, strict=False):
            if (gain := chances[hot] - chances[cold]) > _MARGIN * heat.even:
                found.append((gain, Swap(divmod(cold, held.shape[1]), divmod(hot, held.shape[1]))))
    return [swap for _, swap in sorted(found, reverse=True)[:most]]
