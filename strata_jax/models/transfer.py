"""Moving some positions of a cache between its device and the host.

A cache is as long as the context, and a turn touches little of it. Positions travel in pieces of one
size, so that a single program serves every length. Even an empty range runs it, which warm-up relies on.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Shaped

PIECE = 512  # positions; a few hundred kB, which outweighs the cost of a launch


def _index(axis: int, start: Array | int, count: int) -> tuple[Any, ...]:
    """Positions of the first sequence. Indexing with it puts them on the first axis."""
    return 0, *[slice(None)] * (axis - 1), start + jnp.arange(count)


@functools.partial(jax.jit, static_argnames=("axis", "count"))
def _take(cache: Array, start: int, *, axis: int, count: int) -> Array:
    return cache.at[_index(axis, start, count)].get(mode="clip")


@functools.partial(jax.jit, static_argnames="axis", donate_argnames="cache")
def _put(cache: Array, start: int, piece: np.ndarray, *, axis: int) -> Array:
    return cache.at[_index(axis, start, len(piece))].set(piece, mode="drop", unique_indices=True)


def fetch(cache: Shaped[Array, "B ..."], axis: int, start: int, stop: int) -> Shaped[np.ndarray, "n ..."]:
    """The first sequence's positions from `start` to `stop`, which lie along `axis`."""
    pieces = [
        np.asarray(_take(cache, at, axis=axis, count=PIECE))[: stop - at]
        for at in range(start, max(stop, start + 1), PIECE)
    ]
    return np.concatenate(pieces)


def restore(
    cache: Shaped[Array, "B ..."], axis: int, values: Shaped[np.ndarray, "n ..."]
) -> Shaped[Array, "B ..."]:
    """`cache`, which is donated, with `values` as the first sequence's first positions."""
    for at in range(0, max(len(values), 1), PIECE):
        piece = np.zeros((PIECE, *values.shape[1:]), cache.dtype)
        piece[: len(values) - at] = values[at : at + PIECE]
        cache = _put(cache, at, piece, axis=axis)
    return cache
