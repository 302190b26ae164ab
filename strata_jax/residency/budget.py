"""How much of the bus swaps may take."""

import math
import time
from collections.abc import Callable

BUS_SHARE = 0.25  # of the time, that swaps may take. A window's misses and a chunk's uploads need the rest
_SAVED_S = 0.5  # of bus time, that quiet spells save up for the next prompt


class BusBudget:
    """Bus time for swaps, which accrues with the clock."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._paid_until = clock, -math.inf
        self._byte_s = math.inf

    @property
    def delay(self) -> float:
        """The seconds until there is any."""
        return max(0, self._paid_until - self._clock())

    def refill(self) -> None:
        self._paid_until = -math.inf

    def spend(self, size: int, seconds: float) -> None:
        """Charge an upload at the best rate so far, since a slower one has also waited for the card's kernels."""
        self._byte_s = min(self._byte_s, seconds / size)
        since = max(self._paid_until, self._clock() - _SAVED_S / BUS_SHARE)
        self._paid_until = since + size * self._byte_s / BUS_SHARE
