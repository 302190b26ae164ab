"""The CUDA driver, for what JAX does not offer: its version, a card's free memory, and calls in JAX's context."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_LIBRARY = "libcuda.so.1"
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

    def _call(self, name: str, *args: Any) -> None:
        if status := getattr(self._cuda, name)(*args):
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
