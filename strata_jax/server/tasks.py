"""Running work side by side, so that none outlives the call, and an error comes out as itself."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

from strata_jax.base.pacing import Pace

T = TypeVar("T")
_Work = Coroutine[Any, Any, None]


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
    await _wait(coroutines, asyncio.FIRST_EXCEPTION)


async def first_of(*coroutines: _Work) -> None:
    await _wait(coroutines, asyncio.FIRST_COMPLETED)


async def in_thread(pace: Pace, function: Callable[[], T]) -> T:
    """It has a thread of its own, since a pool's could all be taken by other requests."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(pace.run(function))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="strata-http-helper", daemon=True).start()
    try:
        return await asyncio.wrap_future(outcome)
    finally:
        pace.cancel()
        del outcome  # an error's traceback leads here, and the cycle would keep a whole request in memory
