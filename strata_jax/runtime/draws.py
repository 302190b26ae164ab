"""From the draws that a window's sequences want to the operands of the program that samples."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int32

from strata_jax.base.arrays import mapped_zeros
from strata_jax.kernels.reference.sampling import Draw
from strata_jax.planning.devices import Device


class HostDraw(NamedTuple):
    """The arrays of a `Draw`. Those that its table does not ask for are None."""

    table: Int32[np.ndarray, " fields"]
    seen: Int32[np.ndarray, " V"] | None = None
    allowed: Int32[np.ndarray, "W words"] | None = None


class DrawOperands:
    """Makes a `Draw` for a device. Its table stays on the host, and an array that is not needed does not travel."""

    def __init__(self, vocabulary: int, device: Device) -> None:
        self._device, self._of_no_row = device, Draw.of_no_row(vocabulary)
        self._seen, self._allowed = jax.device_put((self._of_no_row.seen, self._of_no_row.allowed), device)
        self._stacks: dict[int, list[_HostStack | _CardStack]] = {}  # by their count of draws

    def one(self, draw: HostDraw) -> Draw:
        table, seen, allowed = draw
        return Draw(
            table,
            self._seen if seen is None else jax.device_put(seen, self._device),
            self._allowed if allowed is None else jax.device_put(allowed, self._device),
        )

    def stacked(self, draws: Sequence[HostDraw], count: int) -> Draw:
        """Stack these, and then draws of no rows up to `count`. The result is valid until the next call."""
        if count not in self._stacks:
            stack = _HostStack if self._device.platform == "cpu" else _CardStack
            self._stacks[count] = [stack(count, like, self._device) for like in (self._seen, self._allowed)]
        seen, allowed = self._stacks[count]
        table = np.zeros((count, len(self._of_no_row.table)), np.int32)
        for index, draw in enumerate(draws):
            table[index] = draw.table
        return Draw(
            table, seen.of([draw.seen for draw in draws]), allowed.of([draw.allowed for draw in draws])
        )


class _HostStack:
    """One array of each of many draws, in host memory that a CPU device reads in place. Most is never touched."""

    def __init__(self, count: int, like: jax.Array, device: Device) -> None:
        self._device, self._host = device, mapped_zeros((count, *like.shape), like.dtype)
        self._unread = jax.device_put(mapped_zeros(self._host.shape, like.dtype), device)

    def of(self, arrays: Sequence[np.ndarray | None]) -> Any:
        given = [(index, array) for index, array in enumerate(arrays) if array is not None]
        for index, array in given:
            self._host[index] = array
        return jax.device_put(self._host, self._device) if given else self._unread


@functools.partial(jax.jit, donate_argnums=0)
def _with_line(stack: jax.Array, index: jax.Array, line: jax.Array) -> jax.Array:
    return stack.at[index].set(line)


class _CardStack:
    """The same on a card, where only the arrays that are given cross the bus. The other lines are not read."""

    def __init__(self, count: int, like: jax.Array, device: Device) -> None:
        self._stack = jnp.zeros((count, *like.shape), like.dtype, device=device)
        self.of([np.asarray(like)])  # so that no request compiles it

    def of(self, arrays: Sequence[np.ndarray | None]) -> Any:
        for index, array in enumerate(arrays):
            if array is not None:
                self._stack = _with_line(self._stack, np.int32(index), array)
        return self._stack
