"""The two orders in which a matrix's bytes can lie, and how a decoder reads each.

In a GGUF, blocks follow each other and are only aligned to 16 bits. In planes, a row is the whole words of
all its blocks and then their loose bytes, and the rows of a panel are interleaved word by word. A thread then
loads the same word of four rows at once, and a warp loads whole cache lines.
"""

import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int32, Integer

from pallas_kernels.quant.decoders import RUN, BlockReader, Group, Index
from pallas_kernels.quant.formats import Format

_SLAB = 1024  # rows
_FEW_SLABS = 4  # not worth threads

Load = Callable[[Index], Array]  # an item of a row


class Codebook(NamedTuple):
    """The two ways to look up a codebook, which a block's reader is given."""

    grid: Callable[[Array], Array]
    levels: Callable[[Array, Index], Array]


def panel_rows(format: Format) -> int:
    """Return a panel's height. Threads that share a row read near words of floats, and distant ones of blocks."""
    return 4 if format.is_float else 32


def planes_shape(format: Format, height: int, width: int) -> tuple[int, int, int]:
    panel = panel_rows(format)
    return -(-height // panel), -(-format.row_bytes(width) // 4), panel


def _arrange_panels(
    format: Format, rows: Integer[np.ndarray, "N W"], out: Int32[np.ndarray, "panels words P"]
) -> None:
    panels, words, panel = out.shape
    if format.is_float:  # a whole row is one piece
        parts = [rows.view(np.uint8).reshape(len(rows), 1, -1)]
    else:
        blocks = rows.view(np.uint8).reshape(len(rows), -1, format.block_bytes)
        parts = [blocks[..., format.body], blocks[..., format.loose]]
    ordered = np.zeros((panels * panel, 4 * words), np.uint8)
    at = 0
    for part in parts:
        if size := part[0].size:
            item = f"V{part.shape[-1]}"  # NumPy copies whole items faster than short rows of bytes
            ordered[: len(rows), at : at + size].view(item)[...] = part.view(item)[..., 0]
            at += size
    out[...] = ordered.view(np.int32).reshape(panels, panel, words).swapaxes(1, 2)


def to_planes(
    format: Format, rows: Integer[np.ndarray, "... N W"]
) -> Int32[np.ndarray, "... panels words P"]:
    """Reorder GGUF rows into planes, on all cores, in slabs that stay in their caches."""
    *lead, height, items = rows.shape
    width = items * rows.itemsize // format.block_bytes * format.block_size
    planes = np.empty((*lead, *planes_shape(format, height, width)), np.int32)
    panel = panel_rows(format)

    def arrange(slab: tuple[tuple[int, ...], int]) -> None:
        matrix, first = slab
        out = planes[matrix][first // panel :][: _SLAB // panel]
        _arrange_panels(format, rows[matrix][first : first + _SLAB], out)

    slabs = list(itertools.product(np.ndindex(*lead), range(0, height, _SLAB)))
    with ThreadPoolExecutor() as threads:  # which starts none until it is given work
        each = threads.map if len(slabs) > _FEW_SLABS else map
        list(each(arrange, slabs))
    return planes


def to_planes_on_device(
    format: Format, rows: Integer[Array, "... N W"]
) -> Int32[Array, "... panels words P"]:
    """Do what `to_planes` does in XLA, which spares the host a swapped expert's copy."""
    *lead, height, items = rows.shape
    ordered = rows.view(jnp.uint8)
    if not format.is_float and format.block_bytes % 4:
        blocks = ordered.reshape(*lead, height, -1, format.block_bytes)
        parts = (blocks[..., part].reshape(*lead, height, -1) for part in (format.body, format.loose))
        ordered = jnp.concatenate(list(parts), axis=-1)
    panel = panel_rows(format)
    padding = [(0, 0)] * len(lead) + [(0, -height % panel), (0, -items * rows.itemsize % 4)]
    words = jnp.pad(ordered, padding).view(jnp.int32)
    return words.reshape(*lead, -1, panel, words.shape[-1]).swapaxes(-1, -2)


def from_planes(format: Format, planes: Any, height: int, width: int) -> Integer[Array, "... N W"]:
    *lead, _, words, _ = planes.shape
    rows = jnp.swapaxes(planes, -1, -2).reshape(*lead, -1, words)[..., :height, :].view(jnp.uint8)
    rows, blocks = rows[..., : format.row_bytes(width)], width // format.block_size
    if not format.is_float and format.block_bytes % 4:
        body, loose = (
            part.reshape(*lead, height, blocks, -1)
            for part in jnp.split(rows, [blocks * (format.block_bytes // 4 * 4)], axis=-1)
        )
        rows = jnp.concatenate([body, loose] if format.loose.start else [loose, body], axis=-1)
    return rows.reshape(*lead, height, -1).view(format.word)


def _split(format: Format, run: Index) -> tuple[Index, Index]:
    """The block that has a row's `run`, and the run's place in it."""
    runs = format.block_size // RUN
    return run >> (runs.bit_length() - 1), run & (runs - 1)


def gguf_word(format: Format, load: Load, first: Index) -> Array:
    """32 bits, from the items of `format.word` that start at `first`."""
    size = format.word.itemsize
    low, *rest = (load(first + i).astype(jnp.int32) for i in range(4 // size))
    for i, item in enumerate(rest, 1):
        low |= item << (8 * size * i)
    return low


def gguf_group(format: Format, load: Load, codebook: Codebook, run: Index, half: Index) -> Group:
    """A group of a row's `run`, with `load` giving items of `format.word`."""
    size = format.word.itemsize
    block, run = _split(format, run)
    start = block * (format.block_bytes // size)
    reader = BlockReader(
        lambda i: gguf_word(format, load, start + (format.body.start // size + 4 // size * i)),
        lambda: load(start + format.loose.start // size).astype(jnp.int32),
        *codebook,
    )
    return format.decode(reader, run, half)


def planes_group(
    format: Format, load: Load, codebook: Codebook, run: Index, half: Index, *, width: int
) -> Group:
    """A group of a row's `run`, with `load` giving words."""
    words, loose = divmod(format.block_bytes, 4)
    block, run = _split(format, run)
    at = width // format.block_size * words * 4 + block * loose
    start = block * words
    reader = BlockReader(lambda i: load(start + i), lambda: load(at >> 2) >> (8 * (at & 3)), *codebook)
    return format.decode(reader, run, half)
