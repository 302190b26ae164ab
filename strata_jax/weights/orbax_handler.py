"""Orbax's handler of NumPy arrays, made to fail once.

At the first error, Orbax closes its event loop under the other arrays' reads or writes. Each of them then
prints a traceback, and may write into a folder that has been removed. Here all of them end first.
"""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
import orbax.checkpoint as ocp

T = TypeVar("T")


async def _all(tasks: Iterable[Awaitable[T]]) -> list[T]:
    futures = list(map(asyncio.ensure_future, tasks))
    await asyncio.gather(*futures, return_exceptions=True)
    return [future.result() for future in futures]


class _Handler(ocp.type_handlers.NumpyHandler):
    async def serialize(
        self, values: Sequence[np.ndarray], infos: Sequence[Any], args: Any = None
    ) -> list[Any]:
        serialize = super().serialize

        async def write(i: int) -> None:
            for commit in await serialize([values[i]], [infos[i]], args and [args[i]]):
                await asyncio.to_thread(commit.result)

        await _all(map(write, range(len(values))))
        return []

    async def deserialize(self, infos: Sequence[Any], args: Any = None) -> list[np.ndarray]:
        deserialize = super().deserialize
        read = await _all(deserialize([info], args and [args[i]]) for i, info in enumerate(infos))
        return [array for (array,) in read]


def checkpointer(**options: Any) -> ocp.Checkpointer:
    unused = jax.Array, ocp.type_handlers.ArrayHandler()  # Orbax warns if there is none
    registry = ocp.type_handlers.create_type_handler_registry((np.ndarray, _Handler()), unused)
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(type_handler_registry=registry, **options))
