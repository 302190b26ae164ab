"""Asking the CUDA driver what JAX does not know: its version, and how much of a card is free outside JAX's pool."""

import contextlib
import ctypes
from pathlib import Path

_LIBRARY = "libcuda.so.1"
_RELEASE = Path("/proc/driver/nvidia/version")


def version() -> tuple[int, str]:
    """The CUDA that it supports and, where the system tells, its own release."""
    cuda, release = ctypes.c_int(), ""
    with contextlib.suppress(OSError):
        ctypes.CDLL(_LIBRARY).cuDriverGetVersion(ctypes.byref(cuda))
        release = _RELEASE.read_text()
    return cuda.value, release


def free_bytes(ordinal: int) -> int | None:
    """What no process has taken, or None if the driver does not say. Each call returns zero on success."""
    try:
        cuda = ctypes.CDLL(_LIBRARY)
    except OSError:
        return None
    card, context = ctypes.c_int(), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    if cuda.cuDeviceGet(ctypes.byref(card), ordinal):
        return None
    # The primary context is the one that JAX has made, so it takes no more memory.
    if cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), card):
        return None
    try:
        if cuda.cuCtxPushCurrent_v2(context):
            return None
        failed = cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
        cuda.cuCtxPopCurrent_v2(ctypes.byref(context))
        return None if failed else free.value
    finally:
        cuda.cuDevicePrimaryCtxRelease_v2(card)
