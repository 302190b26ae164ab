"""A caller's end of a request."""

import asyncio
import contextlib
import queue
from collections.abc import Callable

from strata_jax.scheduling.request import Request, Update


class Ticket:
    """Updates wait here, so that the loop never waits for a caller."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.number: int | None = None  # of its sequence, once the loop has taken it
        self._updates: queue.SimpleQueue[Update] = queue.SimpleQueue()  # unlike a lock, safe in a finalizer
        self._wake: Callable[[], object] | None = None

    def put(self, update: Update) -> None:
        self._updates.put(update)
        if wake := self._wake:
            with contextlib.suppress(RuntimeError):  # the reader's event loop has closed
                wake()

    def get(self) -> Update:
        return self._updates.get()

    async def aget(self) -> Update:
        loop, woken = asyncio.get_running_loop(), asyncio.Event()
        self._wake = lambda: loop.call_soon_threadsafe(woken.set)
        try:
            while self._updates.empty():
                await woken.wait()
                woken.clear()
        finally:
            self._wake = None
        return self._updates.get()
