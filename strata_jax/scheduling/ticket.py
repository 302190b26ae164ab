"""A caller's end of a request."""

import asyncio
import contextlib
import math
import queue
from collections.abc import Callable

from strata_jax.scheduling.request import Request, Update

_WAKE_AT_SHARE = 1 / 4  # of the tokens that a stream may run ahead, so that it is read before it has to pause


class Ticket:
    """Updates wait here, so that the loop never waits for a caller."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.number: int | None = None  # of its sequence, once the loop has taken it
        self._updates: queue.SimpleQueue[Update] = queue.SimpleQueue()  # unlike a lock, safe in a finalizer
        self._wake: Callable[[Update], None] | None = None

    def put(self, update: Update) -> None:
        self._updates.put(update)
        if wake := self._wake:
            with contextlib.suppress(RuntimeError):  # the reader's event loop has closed
                wake(update)

    def get(self) -> Update:
        return self._updates.get()

    async def aget(self) -> Update:
        await self._until_any(0)
        return self._updates.get()

    async def agather(self, seconds: float) -> Update:
        """The updates of about so many seconds as one. None of them waits more than twice that."""
        await self._until_any(seconds)
        updates = [self._updates.get() for _ in range(self._updates.qsize())]
        tokens = tuple(token for update in updates for token in update.tokens)
        return updates[-1]._replace(read=sum(update.read for update in updates), tokens=tokens)

    async def _until_any(self, gather_s: float) -> None:
        """The loop's thread wakes the reader, between two windows: a timer would do so in the middle of one."""
        loop, woken = asyncio.get_running_loop(), asyncio.Event()
        due = loop.time() + gather_s
        room = _WAKE_AT_SHARE * (self.request.ahead or math.inf)  # in tokens

        def wake(update: Update) -> None:
            nonlocal room
            room -= len(update.tokens)
            if update.is_last or room <= 0 or loop.time() >= due:
                loop.call_soon_threadsafe(woken.set)

        overdue = loop.call_at(due + gather_s, woken.set)
        self._wake = wake
        try:
            while self._updates.empty():
                await woken.wait()
                woken.clear()
        finally:
            self._wake = None
            overdue.cancel()
