"""The host's end of a stage's mailbox, through which a card's windows have the CPU compute their misses."""

import ctypes
import weakref
from typing import Any

import numpy as np
from jaxtyping import Int32

from pallas_kernels.backend.host import address_of
from strata_jax.base import jax_settings
from strata_jax.kernels.native import library
from strata_jax.kernels.native.kernels import NativeKernels


def _close(handle: int, _: np.ndarray) -> None:
    """It is given the memory, which must outlive the thread that reads it."""
    if not jax_settings.is_inherited():
        library.core().strata_close_mailbox(handle)


def door_to(memory: Int32[np.ndarray, " words"], polls: int = -1) -> Int32[np.ndarray, " 3"]:
    """Make the operand by which kernels find a mailbox. After so many polls in vain, they take the answer as NaN."""
    return np.append(address_of(memory), np.int32(polls))


class Mailbox:
    """Answers whatever is posted, until it is closed. No window that may post must be running by then."""

    def __init__(self, memory: Int32[np.ndarray, " words"], native: NativeKernels) -> None:
        """`memory` is zeros that the device can reach at the host's own address."""
        library.prepare(native.instruction_set)
        self.memory = memory
        self._handle = library.core().strata_open_mailbox(memory.ctypes, native.how.ctypes)
        self.close = weakref.finalize(self, _close, self._handle, memory)
        self.close.atexit = False  # a window may be waiting

    def attend(self, query: Any, stream: ctypes.c_void_p) -> int:
        """Answer on this thread, which is sooner, until the driver's `query` of a stream has a result to return."""
        return int(library.core().strata_attend_mailbox(self._handle, query, stream))
