"""Running coroutines side by side, so that none outlives the call, and an error comes out as itself."""

import asyncio
from collections.abc import Coroutine, Iterable
from typing import Any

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
