"""An operand that lies in the host's memory. This module imports no Pallas, so that a layer's state can hold one."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jaxtyping import Int32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class InHostMemory:
    """An array in the host's pinned memory.

    Outside a kernel `ref` begins with its address. Inside, it is a ref that may also be written. XLA knows nothing of
    that, so kernels that must run in order need another operand that says so.

    If it `is_shared`, it has int32, and a thread of the host may use it while the kernel runs. A scalar is then a
    signal: to store one releases the program's earlier stores, and to load one acquires.
    """

    ref: Any
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    dtype: str = dataclasses.field(default="int32", metadata={"static": True})
    is_shared: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


def is_on_host(node: Any) -> bool:
    return isinstance(node, InHostMemory)


def arrays_on_host(tree: Any) -> list[InHostMemory]:
    return list(filter(is_on_host, jax.tree.leaves(tree, is_leaf=is_on_host)))


def address_of(memory: np.ndarray) -> Int32[np.ndarray, " 2"]:
    """Return an array's address as an operand, low word first."""
    return np.array([memory.ctypes.data], np.uint64).view(np.int32)
