"""How many answers the server holds, and how many of one request's run at once."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Iterator

from strata_jax.server.errors import Failure


@dataclasses.dataclass(eq=False)
class Place:
    """Of one request."""

    left: int  # answers that have not ended
    running: int = 0


class Queue:
    """Only the event loop's thread changes it."""

    def __init__(self, slots: int, waiting: int) -> None:
        self._slots, self._capacity = slots, slots + waiting
        self._places: set[Place] = set()
        self._changed = asyncio.Event()
        self.answers = 0  # that run or wait

    @contextlib.contextmanager
    def place_for(self, count: int) -> Iterator[Place]:
        if count > self._capacity:
            raise Failure(
                400, f"the request asks for {count} answers, and --max_queue leaves {self._capacity}"
            )
        if self.answers + count > self._capacity:
            raise Failure(
                429, f"the queue is full, with {self.answers} answers; try again, or raise --max_queue"
            )
        place = Place(count)
        self._places.add(place)
        self.answers += count
        try:
            yield place
        finally:
            self._places.remove(place)
            self.answers -= place.left
            self._wake()

    def _wake(self) -> None:
        self._changed.set()
        self._changed.clear()

    def _share(self, place: Place) -> int:
        """No more than the smallest other request has, so that a large `n` slows it as one like itself would."""
        return min(
            [self._slots, *(other.left for other in self._places if other is not place and other.left)]
        )

    @contextlib.asynccontextmanager
    async def turn(self, place: Place) -> AsyncIterator[None]:
        """For one of a request's answers."""
        while place.running and place.running >= self._share(place):
            await self._changed.wait()
        place.running += 1
        try:
            yield
        finally:
            place.running -= 1
            place.left -= 1
            self.answers -= 1
            self._wake()
