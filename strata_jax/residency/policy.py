"""Which experts deserve a slot. It only decides, so a benchmark can replay recorded routing through it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from strata_jax.residency.heat import Heat

# Uses that a newcomer must gain, of an average expert's. With less, two would keep trading places.
MARGIN = 0.6


class Swap(NamedTuple):
    """Two experts, each as its layer's line and its number there."""

    evicted: tuple[int, int]
    admitted: tuple[int, int]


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
            if (gain := chances[hot] - chances[cold]) > MARGIN * heat.even:
                found.append((gain, Swap(divmod(cold, held.shape[1]), divmod(hot, held.shape[1]))))
    return [swap for _, swap in sorted(found, reverse=True)[:most]]
