"""Putting model files into Linux's page cache, or out of it, and measuring the outcome."""

import ctypes
import mmap
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

_READ_BYTES = 1 << 24


def _cached_pages(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    pages = np.zeros(-(-len(data) // mmap.PAGESIZE), np.uint8)
    if ctypes.CDLL(None, use_errno=True).mincore(data.ctypes, ctypes.c_size_t(len(data)), pages.ctypes):
        raise OSError(ctypes.get_errno(), f"cannot read the page cache of {path}")
    return pages & 1  # the other bits are undefined


def prepare(paths: Sequence[Path], condition: str) -> float:
    """Read the files or drop them from memory. Returns the share of their pages that is then cached."""
    paths = [path for path in paths if path.stat().st_size]  # an empty file cannot be mapped
    for path in paths:
        with path.open("rb", buffering=0) as file:
            if condition == "cold":
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            elif condition == "warm":
                while file.read(_READ_BYTES):
                    pass
    cached = np.concatenate([_cached_pages(path) for path in paths])
    return round(float(cached.mean()), 3)
