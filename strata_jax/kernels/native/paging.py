"""Reading parts of mapped files ahead of their use. A page fault reads little at once, and much that is not wanted."""

import ctypes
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
