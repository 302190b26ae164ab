"""The pages that weights lie in. A fault on a mapped file reads little at once, and much that is not wanted."""

import contextlib
import ctypes
import mmap
import threading
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int
from numpy.lib.array_utils import byte_bounds

from strata_jax.kernels.native import library
from strata_jax.kernels.quantized import QuantizedArray

_PIECE_BYTES = 4 << 20  # a read that somebody waits for queues behind a few of these


def ask_for_rows(table: QuantizedArray, rows: Int[np.ndarray, "..."]) -> None:
    """Start to read some rows of a table, all at once."""
    addresses = table.data.ctypes.data + table.data.strides[0] * rows.astype(np.int64).ravel()
    library.core().strata_ask_for_rows(addresses.ctypes, len(addresses), table.row_bytes)


def is_any_absent(addresses: Int[np.ndarray, " n"]) -> bool:
    """Whether any of these bytes of mapped files is not in RAM."""
    return bool(library.core().strata_is_any_absent(addresses.ctypes, len(addresses)))


def huge_pages(size: int) -> tuple[mmap.mmap, int]:
    """Map memory for weights, spread over the NUMA nodes, and return it with its address.

    In a virtual machine, small pages cost a product a third of its speed. To a drive they are many more commands.
    """
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # not every system has huge ones
        mapping.madvise(mmap.MADV_HUGEPAGE)
    address = np.frombuffer(mapping, np.uint8).ctypes.data
    library.core().strata_spread_over_nodes(address, size)
    return mapping, address


class Pager:
    """Reads weights into the page cache on threads of its own, in their order, at the disk's speed."""

    def __init__(self, weights: Sequence[QuantizedArray]) -> None:
        self._weights, self._stop = weights, ctypes.c_bool(False)
        self._thread = threading.Thread(target=self._read, name="strata-pager", daemon=True)
        self._thread.start()

    def _read(self) -> None:
        pieces = [
            (at, min(_PIECE_BYTES, end - at))
            for start, end in (byte_bounds(weight.data) for weight in self._weights)
            for at in range(start, end, _PIECE_BYTES)
        ]
        library.core().strata_page_in(
            np.array(pieces, np.int64).ctypes, len(pieces), ctypes.byref(self._stop)
        )

    def close(self) -> None:
        self._stop.value = True
        self._thread.join()
        self._weights = ()
