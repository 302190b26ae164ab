"""A sparse layer's KV in the host's pinned memory: its arrays, the memory behind them, and its counters."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int32

from pallas_kernels.backend.host import InHostMemory, address_of, arrays_on_host, is_on_host
from pallas_kernels.directory import COUNTS, DIGIT, Directory
from strata_jax.base import struct
from strata_jax.kernels.quantized import static
from strata_jax.kernels.reference.attention import KVCache
from strata_jax.kernels.rows import WINDOW
from strata_jax.kernels.specs import IndexerSpec

Tree = TypeVar("Tree")
# Gives zeros that a card can reach at the host's own address.
Allocate = Callable[[int], Int32[np.ndarray, " words"]]


def least_resident(spec: IndexerSpec) -> int:
    """Count the positions that a narrow window's rows can see. A cache must hold them all at once."""
    return WINDOW * (spec.budget + 1) * spec.block


def _unplaced(shape: tuple[int, ...], dtype: Any) -> InHostMemory:
    return InHostMemory(jnp.zeros(2, jnp.int32), shape, np.dtype(dtype).name)


class HostKV(struct.PyTreeNode):
    """A pool of pages on the host, and the card's cache of its blocks. `pallas_kernels.block_cache` works on it."""

    host: KVCache  # of `InHostMemory`, each (P * S, G, D)
    card: KVCache  # a pool whose pages are one block long
    directory: Directory
    counts: InHostMemory  # on the host, so that reading them takes no transfer
    page: int = static()

    @classmethod
    def behind(cls, card: KVCache, pages: int, page: int) -> Self:
        """Make an empty one with this cache. It is of no use until `Pinned` has given it addresses."""
        frames, _, block, _ = card.keys.items.shape
        host = jax.tree.map(lambda x: _unplaced((pages * page, x.shape[1], x.shape[3]), x.dtype), card)
        return cls(
            host, card, Directory.empty(pages * page // block, frames), _unplaced(COUNTS, np.int32), page
        )

    def blank_page(self, size: int) -> KVCache:
        """Make a pool of one page, in which `size` positions can be rounded on their way here."""

        def page(like: Array) -> Array:
            return jnp.zeros((1, like.shape[1], size, like.shape[3]), like.dtype)

        return jax.tree.map(page, self.card)


class KVCounts(NamedTuple):
    """Blocks that decode windows have moved, in all sparse layers together."""

    fetched: int = 0
    evicted: int = 0
    refetched: int = 0  # fetched from a place in the pool whose block had been evicted

    @classmethod
    def total(cls, each: Iterable[Iterable[int]]) -> Self:
        return cls(*map(sum, zip(*each, strict=True)))


def _is_host_kv(node: Any) -> bool:
    return isinstance(node, HostKV)


class Pinned:
    """The memory behind every `HostKV` of a tree. It must outlive all programs that are given its addresses."""

    def __init__(self, tree: Any, allocate: Allocate) -> None:
        arrays = arrays_on_host(tree)
        self._memory = [allocate(-(-array.nbytes // 4)) for array in arrays]
        by_array = dict(zip(map(id, arrays), self._memory, strict=True))
        layers = filter(_is_host_kv, jax.tree.leaves(tree, is_leaf=_is_host_kv))
        self._counts = [by_array[id(layer.counts)].reshape(COUNTS) for layer in layers]

    def addressed(self, tree: Tree, place: Callable[[np.ndarray], Any] = jnp.asarray) -> Tree:
        """Give a tree like the first one the addresses, which `place` puts on its device."""
        memory = iter(self._memory)

        def with_address(node: Any) -> Any:
            return jax.tree.map(lambda _: place(address_of(next(memory))), node) if is_on_host(node) else node

        return jax.tree.map(with_address, tree, is_leaf=is_on_host)

    def counts(self) -> KVCounts:
        """Read the counters. Any thread may, at any time."""
        wide = ((high.astype(np.int64) << DIGIT) + low for low, high in self._counts)
        return KVCounts.total(each[: len(KVCounts._fields)].tolist() for each in wide)
