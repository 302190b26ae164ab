"""The directory of a card's cache of KV blocks. This module imports no Pallas, so that a layer's state can hold one."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp

# The shape of a cache's counts: low and high digits of the blocks fetched, evicted and fetched again, and padding.
COUNTS = 2, 4
DIGIT = 30  # bits of the low digit


class Directory(NamedTuple):
    """Which of the host's blocks lie in which of the card's frames. Numbers count from 1, so zeros are an empty one."""

    frame: Any  # (blocks,): or 0 if the block was never fetched, and negative if it was evicted
    block: Any  # (frames,): or 0
    mark: Any  # (frames,): whether it was used since the hand passed it
    hand: Any  # (1,): the frame at which the search for one to evict goes on

    @classmethod
    def empty(cls, blocks: int, frames: int) -> Self:
        return cls(*(jnp.zeros(size, jnp.int32) for size in (blocks, frames, frames, 1)))
