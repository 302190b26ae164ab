"""One GGUF file's tensors: views of its mapping or, where the weights are not here, hollow stand-ins."""

import contextlib
import dataclasses
import functools
import io
import math
import mmap
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pallas_kernels.formats import FORMATS_BY_ID
from strata_jax.base.errors import StrataError
from strata_jax.base.notes import say
from strata_jax.ops.quantized import QuantizedArray
from strata_jax.weights.gguf_header import Header, TensorInfo, padded, read_header
from strata_jax.weights.mapped import MappedFile

# With no file to hold a header against, these bound what it may claim.
MAX_HOLLOW_ROW_BYTES = 1 << 22
MAX_HOLLOW_FILE_BYTES = 1 << 46
_FILLER = 0x3C  # a small positive number in every float type; some tensors are divisors


@dataclasses.dataclass(frozen=True)
class Shard:
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, QuantizedArray]  # nothing has been read
    mapped: MappedFile | None  # None: the tensors are hollow


@contextlib.contextmanager
def about(name: object) -> Iterator[None]:
    """Gives the errors of one file their subject."""
    try:
        yield
    except OSError as error:
        raise StrataError(f"cannot read {name}: {error.strerror}") from None
    except StrataError as error:
        raise type(error)(f"{name} {error}") from None


def open_plain(path: Path) -> io.BufferedReader:
    if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
        raise StrataError("is not a plain file, so it cannot be mapped")
    return path.open("rb")


def read_shard(path: Path) -> Shard:
    with about(path), open_plain(path) as file:
        return map_shard(path, file, read_header(file, os.fstat(file.fileno()).st_size))


def map_shard(path: Path, file: io.BufferedReader, header: Header) -> Shard:
    mapped = MappedFile(path, file.fileno(), hold=True)
    data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    check_whole(path, header, len(data))
    tensors = {name: _view(data, header, entry) for name, entry in header.entries.items()}
    return Shard(path, header.metadata, tensors, mapped)


def hollow_shard(path: Path, header: Header) -> Shard:
    """Tensors of the right shapes and types, which take no memory."""
    if header.file_bytes > MAX_HOLLOW_FILE_BYTES:
        raise StrataError(
            f"is damaged: its tensors are larger than the limit of {MAX_HOLLOW_FILE_BYTES >> 40} TiB"
        )
    _check_tiling(header)
    tensors = {name: _hollow(name, entry) for name, entry in header.entries.items()}
    return Shard(path, header.metadata, tensors, mapped=None)


def check_whole(path: Path, header: Header, size: int) -> None:
    """That a file of `size` bytes has just what its header lists."""
    for name, entry in header.entries.items():
        if (end := header.end_of(entry)) > size:
            raise StrataError(f"is cut short: {name} ends at byte {end:,} of {size:,}; download it again")
    _check_tiling(header)
    if header.entries and (surplus := size - padded(header.file_bytes, header.alignment)) > 0:
        _check_last_type(header, size)
        # A signature may follow the tensors, but bytes that a resumed download put among them look the same.
        say(f"{path} has {surplus:,} bytes more than its header accounts for; check its SHA-256")


def _check_tiling(header: Header) -> None:
    """Tensors follow each other with only padding between, so a wrong offset, type or shape shows as a seam."""
    due, before = 0, "the header"
    for name, entry in sorted(header.entries.items(), key=lambda item: item[1].offset):
        if (start := header.nbytes + entry.offset) % entry.format.word.itemsize:
            raise StrataError(f"is damaged: {name} cannot be a {entry.format.name} tensor at byte {start}")
        if entry.offset != due:
            how = "overlaps" if entry.offset < due else "leaves a gap after"
            raise StrataError(
                f"is damaged: {name} {how} {before} (its offset is {entry.offset:,}, not {due:,})"
            )
        due, before = due + padded(entry.nbytes, header.alignment), name


def _check_last_type(header: Header, size: int) -> None:
    """Bytes after the last tensor do no harm, unless they are the rest of it."""
    name, last = max(header.entries.items(), key=lambda item: item[1].offset)
    room = size - header.nbytes - last.offset
    for format in FORMATS_BY_ID.values():
        taken = math.prod(last.shape) // format.block_size * format.block_bytes
        if room in (taken, padded(taken, header.alignment)):
            raise StrataError(
                f"is damaged: {name} is marked {last.format.name}, but has the size of {format.name}"
            )


def _view(data: np.ndarray, header: Header, entry: TensorInfo) -> QuantizedArray:
    words = data[header.nbytes + entry.offset : header.end_of(entry)].view(entry.format.word)
    return QuantizedArray(words.reshape(*entry.shape[:-1], -1), entry.format)


@functools.cache
def _longest_row() -> np.ndarray:
    return np.full(MAX_HOLLOW_ROW_BYTES, _FILLER, np.uint8)


def _hollow(name: str, entry: TensorInfo) -> QuantizedArray:
    if (size := entry.format.row_bytes(entry.shape[-1])) > MAX_HOLLOW_ROW_BYTES:
        raise StrataError(
            f"is damaged: a row of {name} is larger than the limit of {MAX_HOLLOW_ROW_BYTES >> 20} MiB"
        )
    row = _longest_row()[:size].view(entry.format.word)
    return QuantizedArray(np.broadcast_to(row, (*entry.shape[:-1], len(row))), entry.format)
