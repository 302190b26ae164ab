"""Getting a window's small results to the host as soon as a card has them.

JAX learns from a callback of the driver's that a program has ended, only then starts a copy, and learns of that from
another. On an H100's host the two took 0.4 ms. DLPack lets a stream of ours wait for an array on the card itself.
"""

import contextlib
import ctypes
import weakref
from typing import Any, TypeVar

import jax
import numpy as np

from strata_jax.base import cuda_driver, jax_settings
from strata_jax.kernels.mailbox import Mailbox

Tree = TypeVar("Tree")

_NON_BLOCKING = 1


class CardReader:
    """Copies arrays from one card to the host. One thread at a time uses it, and spins while it waits.

    Meanwhile that thread answers the stage's mailbox, if there is one.
    """

    def __init__(self, device: Any, mailbox: Mailbox | None = None) -> None:
        self._mailbox = mailbox
        self._card, self._stream = cuda_driver.CudaDevice(device.local_hardware_id), ctypes.c_void_p()
        with self._card.current() as call:
            call("cuStreamCreate", ctypes.byref(self._stream), _NON_BLOCKING)
        weakref.finalize(self, _destroy, self._card, self._stream).atexit = False

    def __call__(self, tree: Tree) -> Tree:
        """Return the tree with NumPy arrays, as `jax.device_get` does."""
        arrays, structure = jax.tree.flatten(tree)
        copies = [np.empty(array.shape, array.dtype) for array in arrays]
        try:
            with self._card.current() as call:
                for array in arrays:
                    array.__dlpack__(stream=self._stream.value)
                # After a fault, the wait that follows names it.
                if not self._mailbox or self._mailbox.attend(
                    self._card.function("cuStreamQuery"), self._stream
                ):
                    call("cuStreamSynchronize", self._stream)
                for array, copy in zip(arrays, copies, strict=True):  # to pageable memory, so each waits
                    source = ctypes.c_uint64(array.unsafe_buffer_pointer())
                    size = ctypes.c_size_t(copy.nbytes)
                    call("cuMemcpyDtoHAsync_v2", copy.ctypes, source, size, self._stream)
        except cuda_driver.DriverError:
            return jax.device_get(tree)  # the program has failed, and JAX knows why
        return jax.tree.unflatten(structure, copies)


def _destroy(card: cuda_driver.CudaDevice, stream: ctypes.c_void_p) -> None:
    """Free a stream. Errors are ignored, since every call fails after a fault of the card's."""
    if not jax_settings.is_inherited():
        with contextlib.suppress(cuda_driver.DriverError), card.current() as call:
            call("cuStreamDestroy_v2", stream)
