"""The threads that parse requests, render their prompts and write their replies, while the streams go on."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from strata_jax.base.pacing import Cancelled, Throttle
from strata_jax.server import errors
from strata_jax.server.errors import Failure

T = TypeVar("T")

_MOST_IDLE = 2


def _attempt(function: Callable[[], T]) -> T | Failure:
    """An error is not passed on, since its traceback would keep all that was parsed until a collection."""
    try:
        return function()
    except Cancelled:
        return errors.stopping()  # or else nobody is waiting
    except Exception as error:
        return errors.of_request(error)


class Helpers:
    """Each piece of work has a thread to itself, since those of a pool could all be taken by other requests.

    The last to finish is the next to be used: malloc keeps what a thread has freed for that thread.
    """

    def __init__(self, others_wait: Callable[[], object]) -> None:
        self._others_wait = others_wait
        self._idle: list[ThreadPoolExecutor] = []
        self._paces: set[Throttle] = set()

    async def run(self, function: Callable[[], T]) -> T:
        """Raises only `Failure`. Cancelling it cancels the work."""
        thread = self._idle.pop() if self._idle else ThreadPoolExecutor(1, "strata-http-helper")
        pace = Throttle(self._others_wait)
        self._paces.add(pace)
        try:
            outcome = await asyncio.wrap_future(thread.submit(pace.run, _attempt, function))
        except BaseException:
            pace.cancel()
            thread.shutdown(wait=False)
            raise
        finally:
            self._paces.remove(pace)
        self._idle.append(thread)
        if len(self._idle) > _MOST_IDLE:
            self._idle.pop(0).shutdown(wait=False)
        if isinstance(outcome, Failure):
            raise outcome
        return outcome

    def stop(self) -> None:
        """Any thread may call it. Work that is under way fails."""
        for pace in list(self._paces):
            pace.cancel()

    def close(self) -> None:
        """Once the event loop has ended."""
        for thread in self._idle:
            thread.shutdown()
