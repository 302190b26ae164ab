"""An index of the state that earlier requests made, by the keys of their positions.

It holds no arrays. A node stands for one page's rows, which are in the pool, in the stages' host caches, or in
both; a checkpoint for a slot's recurrent state in those caches.
"""

import bisect
import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from strata_jax.scheduling.positions import Keys, common_length


class CacheBudget(NamedTuple):
    total: int  # bytes; a node counts in full even before it is offloaded
    page: int  # bytes of one
    checkpoint: int  # bytes of one; 0 if the model's state can be cut back to any length
    checkpoints: int  # the most that are kept


@dataclasses.dataclass(eq=False)
class CacheNode:
    """One page of a cached prefix. Only a full page has children, and no child's keys begin with another's."""

    parent: "CacheNode | None"
    keys: bytes
    page: int | None = None
    on_host: int | None = None  # its name in the host caches
    children: list["CacheNode"] = dataclasses.field(default_factory=list)  # sorted by their keys

    def place_of(self, keys: bytes) -> int:
        return bisect.bisect_left(self.children, keys, key=lambda child: child.keys)

    def nearest_child(self, keys: Keys) -> tuple["CacheNode | None", int]:
        """The child that has most of `keys`, and how many. In sorted order, it is one of their neighbours."""
        place = self.place_of(keys.tobytes())
        neighbours = self.children[max(place - 1, 0) : place + 1]
        shares = [(child, common_length(np.frombuffer(child.keys, keys.dtype), keys)) for child in neighbours]
        return max(shares, key=lambda pair: pair[1], default=(None, 0))


@dataclasses.dataclass(frozen=True, eq=False)
class Checkpoint:
    """A copy of a slot's recurrent state, as it stood after `keys`."""

    keys: Keys
    on_host: int
    once: bool  # it is only for a sequence that was preempted

    def begins(self, keys: Keys) -> bool:
        return np.array_equal(self.keys, keys[: len(self.keys)])


class Match(NamedTuple):
    length: int = 0  # positions that can be reused
    nodes: Sequence[CacheNode] = ()  # of their pages
    checkpoint: Checkpoint | None = None
    found: int = 0  # positions whose pages are there, with or without a checkpoint


class PrefixCache:
    """A tree of cached pages, with LRU eviction. Parents are used after their children, so only leaves are evicted."""

    def __init__(self, budget: CacheBudget, page: int) -> None:
        self.budget, self._page = budget, page
        self._root = CacheNode(None, b"")
        # Each with its bytes, the least recently used first.
        self._by_age: collections.OrderedDict[CacheNode | Checkpoint, int] = collections.OrderedDict()
        self._checkpoints: list[Checkpoint] = []  # by age too
        self._in_pool: dict[int, CacheNode] = {}
        self._names = itertools.count()
        self.nbytes = 0
        self.forgotten: list[int] = []  # names that the host caches should drop

    def _pieces(self, keys: Keys) -> Iterator[Keys]:
        return (keys[at : at + self._page] for at in range(0, len(keys), self._page))

    def find(self, keys: Keys, restart: Callable[[int], int], shareable: Callable[[int], int] = int) -> Match:
        """The longest start of `keys` that is here, that is `shareable`, and that ends at a `restart`."""
        nodes, found = [self._root], 0
        for piece in self._pieces(keys):
            child, common = nodes[-1].nearest_child(piece)
            if child is None or not common:
                break
            nodes.append(child)
            found += common
            if common < self._page:
                break
        found = shareable(found)
        length, checkpoint = restart(found), None
        if self.budget.checkpoint:
            usable = [c for c in self._on_the_way(keys[:found]) if restart(len(c.keys)) == len(c.keys)]
            checkpoint = usable[-1] if usable else None
            length = len(checkpoint.keys) if checkpoint else 0
        return Match(length, nodes[1:][: math.ceil(length / self._page)], checkpoint, found)

    def _on_the_way(self, keys: Keys) -> list[Checkpoint]:
        return sorted((c for c in self._checkpoints if c.begins(keys)), key=lambda c: len(c.keys))

    def use(self, match: Match) -> None:
        if match.checkpoint:
            # The first is the system prompt's, which the next new conversation wants.
            for checkpoint in (self._on_the_way(match.checkpoint.keys)[0], match.checkpoint):
                self._renew(checkpoint)
            if match.checkpoint.once:
                self._remove(match.checkpoint)
        for node in reversed(match.nodes):
            self._by_age.move_to_end(node)

    def _renew(self, checkpoint: Checkpoint) -> None:
        self._checkpoints.remove(checkpoint)
        self._checkpoints.append(checkpoint)
        self._by_age.move_to_end(checkpoint)

    def add_pages(self, keys: Keys, pages: Sequence[int]) -> None:
        """The pool's `pages` hold final rows for all of `keys`."""
        path = [self._root]
        for piece, page in zip(self._pieces(keys), pages, strict=False):
            path.append(self._child(path[-1], piece, page))
        for node in reversed(path[1:]):
            self._by_age.move_to_end(node)
        self._evict()

    def _child(self, parent: CacheNode, piece: Keys, page: int) -> CacheNode:
        keys = piece.tobytes()
        child, common = parent.nearest_child(piece)
        if child and common == len(piece):
            if child.page is None and child.keys == keys:
                self.place(child, page)
            return child
        if child and keys.startswith(child.keys):  # a page that has filled up since
            self._remove(child)
        child = CacheNode(parent, keys)
        parent.children.insert(parent.place_of(keys), child)
        self._enter(child, self.budget.page)
        self.place(child, page)
        return child

    def add_checkpoint(self, keys: Keys, *, once: bool) -> int | None:
        """The name under which to offload the state after `keys`, unless it is not needed."""
        for checkpoint in self._checkpoints:
            if np.array_equal(checkpoint.keys, keys):
                self._renew(checkpoint)
                return None
        if not 0 < self.budget.checkpoint <= self.budget.total:
            return None
        checkpoint = Checkpoint(keys, next(self._names), once)
        self._checkpoints.append(checkpoint)
        self._enter(checkpoint, self.budget.checkpoint)
        if len(self._checkpoints) > self.budget.checkpoints:
            self._remove(self._checkpoints[0])
        self._evict()
        return checkpoint.on_host

    def node_in(self, page: int) -> CacheNode | None:
        return self._in_pool.get(page)

    def place(self, node: CacheNode, page: int | None) -> None:
        """Note where in the pool a node's rows now are, if anywhere."""
        if node.page is not None:
            del self._in_pool[node.page]
        node.page = page
        if page is not None:
            self._in_pool[page] = node

    def name_on_host(self, node: CacheNode) -> int:
        node.on_host = next(self._names)
        return node.on_host

    def _enter(self, item: CacheNode | Checkpoint, size: int) -> None:
        self._by_age[item] = size
        self.nbytes += size

    def _remove(self, item: CacheNode | Checkpoint) -> None:
        self.nbytes -= self._by_age.pop(item)
        if item.on_host is not None:
            self.forgotten.append(item.on_host)
        if isinstance(item, Checkpoint):
            self._checkpoints.remove(item)
        else:
            assert item.parent and not item.children
            del item.parent.children[item.parent.place_of(item.keys)]
            self.place(item, None)

    def _evict(self) -> None:
        while self.nbytes > self.budget.total:
            self._remove(next(iter(self._by_age)))
