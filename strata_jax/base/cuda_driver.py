"""The CUDA driver, for what JAX does not offer: its version, free and pinned memory, and calls in JAX's context."""

import contextlib
import ctypes
import os
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int32

_LIBRARY = "libcuda.so.1"
_PORTABLE_AND_MAPPED = 3  # flags of pinned memory
_RELEASE = Path("/proc/driver/nvidia/version")


def version() -> tuple[int, str]:
    """Return the CUDA version that the driver supports and, where the system tells, its own release."""
    cuda, release = ctypes.c_int(), ""
    with contextlib.suppress(OSError):
        ctypes.CDLL(_LIBRARY).cuDriverGetVersion(ctypes.byref(cuda))
        release = _RELEASE.read_text()
    return cuda.value, release


class DriverError(OSError):
    """A call of the CUDA driver has failed."""


class CudaDevice:
    """A card as the driver sees it. Its primary context is the one that JAX has made, so this takes no more memory."""

    def __init__(self, ordinal: int) -> None:
        self._cuda, self._context, card = ctypes.CDLL(_LIBRARY), ctypes.c_void_p(), ctypes.c_int()
        self._call("cuDeviceGet", ctypes.byref(card), ordinal)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), card)
        self._call("cuDevicePrimaryCtxRelease_v2", card)  # JAX keeps it for the life of the process

    def function(self, name: str) -> Any:
        """Return one of the driver's functions, for native code to call while this card is current."""
        return getattr(self._cuda, name)

    def _call(self, name: str, *args: Any) -> None:
        if status := self.function(name)(*args):
            raise DriverError(f"the CUDA driver's {name} failed with error {status}")

    @contextlib.contextmanager
    def current(self) -> Iterator[Callable[..., None]]:
        """Make this card current, and yield a function that makes one of the driver's calls, by name."""
        self._call("cuCtxPushCurrent_v2", self._context)
        try:
            yield self._call
        finally:
            self._cuda.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))


def free_bytes(ordinal: int) -> int | None:
    """Return the bytes of a card that no process has taken, or None if the driver does not say."""
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    with contextlib.suppress(OSError), CudaDevice(ordinal).current() as call:
        call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return free.value
    return None


def pinned_zeros(ordinal: int, count: int) -> Int32[np.ndarray, " count"]:
    """Allocate words of the host's that a card's kernels can reach. With unified addressing, they have one address."""
    card, address, owner = CudaDevice(ordinal), ctypes.c_void_p(), os.getpid()
    with card.current() as call:
        call("cuMemHostAlloc", ctypes.byref(address), ctypes.c_size_t(4 * count), _PORTABLE_AND_MAPPED)

    def free() -> None:
        if os.getpid() == owner:  # not in a forked child
            with contextlib.suppress(DriverError), card.current() as call:  # every call fails after a fault
                call("cuMemFreeHost", address)

    memory = (ctypes.c_int32 * count).from_address(address.value or 0)
    weakref.finalize(memory, free).atexit = False
    words = np.ctypeslib.as_array(memory)
    words[:] = 0
    return words
