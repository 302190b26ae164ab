"""How many answers the server holds, and how many of one request's run at once."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Iterator

from strata_jax.api.generation import Generation
from strata_jax.server.errors import Failure

_UNREAD_S = 0.2  # for which a write may wait before its client counts as not reading


@dataclasses.dataclass(eq=False)
class Reservation:
    """Of one request."""

    left: int  # answers that have not ended
    begun: list[Generation] = dataclasses.field(default_factory=list)  # those of them that the engine has
    has_begun: bool = False
    unread: int = 0  # answers whose client is not reading them

    @property
    def wants_rows(self) -> bool:
        return self.has_begun and self.left > 0 and not self.unread


class Queue:
    """Only the event loop's thread changes it."""

    def __init__(self, slots: int, waiting: int) -> None:
        self._slots, self._capacity = slots, slots + waiting
        self._places: set[Reservation] = set()
        self._changed = asyncio.Event()
        self.answers = 0  # that run or wait

    @contextlib.contextmanager
    def place_for(self, count: int) -> Iterator[Reservation]:
        if count > self._capacity:
            raise Failure(
                400, f"the request asks for {count} answers, and --max_queue leaves {self._capacity}"
            )
        if self.answers + count > self._capacity:
            raise Failure(
                429, f"the queue is full, with {self.answers} answers; try again, or raise --max_queue"
            )
        place = Reservation(count)
        self._places.add(place)
        self.answers += count
        try:
            yield place
        finally:
            self._places.remove(place)
            self.answers -= place.left
            self._share_out()

    def _share(self) -> int:
        """How many answers of one request may run: as many as the smallest has, so that a large `n` crowds out none."""
        return min([self._slots, *(place.left for place in self._places if place.wants_rows)])

    def _share_out(self) -> None:
        share = self._share()
        for place in self._places:
            for number, generation in enumerate(place.begun):
                generation.hold(number >= share)
        self._changed.set()
        self._changed.clear()

    @contextlib.contextmanager
    def sending(self, place: Reservation) -> Iterator[None]:
        """If that takes long, the request limits no other meanwhile."""
        is_stalled = False

        def stall() -> None:
            nonlocal is_stalled
            is_stalled = True
            place.unread += 1
            self._share_out()

        timer = asyncio.get_running_loop().call_later(_UNREAD_S, stall)
        try:
            yield
        finally:
            timer.cancel()
            if is_stalled:
                place.unread -= 1
                self._share_out()

    @contextlib.asynccontextmanager
    async def turn(self, place: Reservation, generation: Generation) -> AsyncIterator[None]:
        """For one of a request's answers."""
        while len(place.begun) >= self._share():
            await self._changed.wait()
        place.begun.append(generation)
        place.has_begun = True
        self._share_out()
        try:
            yield
        finally:
            place.begun.remove(generation)
            place.left -= 1
            self.answers -= 1
            self._share_out()
