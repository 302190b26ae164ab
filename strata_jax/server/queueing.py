"""How requests share the server: the queue of answers, and the threads that parse and render."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from strata_jax.api.generation import Generation
from strata_jax.base.pacing import Cancelled, Throttle
from strata_jax.server import exchange
from strata_jax.server.exchange import Failure

T = TypeVar("T")
_Work = Coroutine[Any, Any, None]

_MOST_IDLE = 2  # threads
_UNREAD_S = 0.2  # for which a write may wait before its client counts as not reading


async def _wait(coroutines: Iterable[_Work], until: str) -> None:
    tasks = list(map(asyncio.create_task, coroutines))
    try:
        done, _ = await asyncio.wait(tasks, return_when=until)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()


async def all_of(coroutines: Iterable[_Work]) -> None:
    """Run them all to their ends. The first to fail cancels the rest."""
    await _wait(coroutines, asyncio.FIRST_EXCEPTION)


async def first_of(*coroutines: _Work) -> None:
    """Run them until one ends, and cancel the rest."""
    await _wait(coroutines, asyncio.FIRST_COMPLETED)


def _attempt(function: Callable[[], T]) -> T | Failure:
    """Call a function, and return any error as a failure: a traceback would keep all that was parsed alive."""
    try:
        return function()
    except Cancelled:
        return exchange.stopping()  # or else nobody is waiting
    except Exception as error:
        return exchange.of_request(error)


class ThrottledThreads:
    """The threads that parse and render, off the event loop, at a pace that leaves the engine most of the GIL.

    Each piece of work has one to itself, since those of a pool could all be taken by other requests. The last to
    finish is the next to be used: malloc keeps what a thread has freed for that thread.
    """

    def __init__(self, others_wait: Callable[[], object]) -> None:
        self._others_wait = others_wait
        self._idle: list[ThreadPoolExecutor] = []
        self._throttles: set[Throttle] = set()

    async def run(self, function: Callable[[], T]) -> T:
        """Call a function on a thread. It raises only `Failure`. Cancelling it cancels the work."""
        thread = self._idle.pop() if self._idle else ThreadPoolExecutor(1, "strata-http-work")
        throttle = Throttle(self._others_wait)
        self._throttles.add(throttle)
        try:
            outcome = await asyncio.wrap_future(thread.submit(throttle.run, _attempt, function))
        except BaseException:
            throttle.cancel()
            thread.shutdown(wait=False)
            raise
        finally:
            self._throttles.remove(throttle)
        self._idle.append(thread)
        if len(self._idle) > _MOST_IDLE:
            self._idle.pop(0).shutdown(wait=False)
        if isinstance(outcome, Failure):
            raise outcome
        return outcome

    def stop(self) -> None:
        """Fail the work that is under way. Any thread may call it."""
        for throttle in list(self._throttles):
            throttle.cancel()

    def close(self) -> None:
        """End the idle threads, once the event loop has ended."""
        for thread in self._idle:
            thread.shutdown()


@dataclasses.dataclass(eq=False)
class Reservation:
    """One request's place in the queue."""

    left: int  # answers that have not ended
    begun: list[Generation] = dataclasses.field(default_factory=list)  # those of them that the engine has
    has_begun: bool = False
    unread: int = 0  # answers whose client is not reading them

    @property
    def wants_slots(self) -> bool:
        """Whether it is under way and being read, and so counts when the slots are shared out."""
        return self.has_begun and self.left > 0 and not self.unread


class Queue:
    """The answers that run or wait, and each request's share of the slots. Only the event loop changes it."""

    def __init__(self, slots: int, waiting: int) -> None:
        self._slots, self._capacity = slots, slots + waiting
        self._reservations: set[Reservation] = set()
        self._changed = asyncio.Event()

    @property
    def answers(self) -> int:
        """How many answers run or wait. Any thread may ask."""
        return sum(reservation.left for reservation in list(self._reservations))

    @property
    def running(self) -> int:
        """How many requests have an answer in the engine. Any thread may ask."""
        return sum(bool(reservation.begun) for reservation in list(self._reservations))

    @contextlib.contextmanager
    def reserve(self, count: int) -> Iterator[Reservation]:
        """Reserve room for a request's answers, or refuse it."""
        if count > self._capacity:
            raise Failure(
                400, f"the request asks for {count} answers, and --max_queue leaves {self._capacity}"
            )
        if self.answers + count > self._capacity:
            raise Failure(
                429, f"the queue is full, with {self.answers} answers; try again, or raise --max_queue"
            )
        reservation = Reservation(count)
        self._reservations.add(reservation)
        try:
            yield reservation
        finally:
            self._reservations.remove(reservation)
            self._share_out()

    def _share(self) -> int:
        """How many answers of one request may run: as many as the smallest has, so that a large `n` crowds out none."""
        return min([self._slots, *(each.left for each in self._reservations if each.wants_slots)])

    def _share_out(self) -> None:
        """Pause each request's answers beyond its share, resume the others, and wake those that wait."""
        share = self._share()
        for reservation in self._reservations:
            for number, generation in enumerate(reservation.begun):
                generation.hold(number >= share)
        self._changed.set()
        self._changed.clear()

    @contextlib.contextmanager
    def sending(self, reservation: Reservation) -> Iterator[None]:
        """Mark a write to a client. If it takes long, the request limits no other meanwhile."""
        is_stalled = False

        def stall() -> None:
            nonlocal is_stalled
            is_stalled = True
            reservation.unread += 1
            self._share_out()

        timer = asyncio.get_running_loop().call_later(_UNREAD_S, stall)
        try:
            yield
        finally:
            timer.cancel()
            if is_stalled:
                reservation.unread -= 1
                self._share_out()

    @contextlib.asynccontextmanager
    async def turn(self, reservation: Reservation, generation: Generation) -> AsyncIterator[None]:
        """Wait until one more of a request's answers may run, and count it while the block lasts."""
        while len(reservation.begun) >= self._share():
            await self._changed.wait()
        reservation.begun.append(generation)
        reservation.has_begun = True
        self._share_out()
        try:
            yield
        finally:
            reservation.begun.remove(generation)
            reservation.left -= 1
            self._share_out()
