"""A model's metadata and tensors, mapped from all the shards of its GGUF."""

import contextlib
import dataclasses
import functools
import hashlib
import io
import json
import math
import mmap
import os
import re
import stat
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pallas_kernels.quant.formats import FORMATS_BY_ID
from strata_jax.base.errors import StrataError
from strata_jax.base.files import reading
from strata_jax.base.notices import say
from strata_jax.kernels.quantized import QuantizedArray
from strata_jax.weights.gguf_header import Header, TensorInfo, padded, read_header


class MappedFile:
    """Detects writes to a memory-mapped file. Removing it, or renaming another over it, does no harm."""

    def __init__(self, path: Path, descriptor: int, address: int, *, hold: bool) -> None:
        """With `hold`, follow the file when it is moved. A checkpoint has too many files to keep them open."""
        self.path, self._then = path, os.fstat(descriptor)
        self.addresses = range(address, address + self._then.st_size)  # at which it is mapped
        self._handle: Path | int = path.resolve()
        if hold:
            self._handle = os.dup(descriptor)
            weakref.finalize(self, os.close, self._handle)

    @property
    def identity(self) -> tuple[int, ...]:
        """A value that is equal for two mappings of one file, unless it was written between them."""
        return self._then.st_dev, self._then.st_ino, self._then.st_size, self._then.st_mtime_ns

    @property
    def tells_absent_pages(self) -> bool:
        """To any but a file's owner or one who may write it, Linux says that all its pages are in RAM."""
        return os.geteuid() in (0, self._then.st_uid) or os.access(self.path, os.W_OK)

    def open(self) -> int:
        """Return a new descriptor of the file that is mapped, for the caller to close."""
        with reading(self.path):
            descriptor = (
                os.dup(self._handle) if isinstance(self._handle, int) else os.open(self._handle, os.O_RDONLY)
            )
        if not os.path.samestat(os.fstat(descriptor), self._then):
            os.close(descriptor)
            raise StrataError(f"{self.path} was replaced while it was being loaded; load it again")
        return descriptor

    def check(self) -> None:
        try:
            now, then = os.stat(self._handle), self._then
        except OSError:
            return
        if os.path.samestat(now, then) and (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
            how = "cut short" if now.st_size < then.st_size else "overwritten"
            raise StrataError(
                f"{self.path} has been {how} since it was loaded; load it again, "
                "and replace a model in use only by renaming another over it"
            )


def check_unchanged(files: Iterable[MappedFile]) -> None:
    for file in files:
        file.check()


# With no file to hold a header against, these bound what it may claim.
MAX_HOLLOW_ROW_BYTES = 1 << 22
MAX_HOLLOW_FILE_BYTES = 1 << 46
_FILLER = 0x3C  # a small positive number in every float type; some tensors are divisors
_SAMPLE_BYTES = 256
_SAMPLE_ROWS = 8


@dataclasses.dataclass(frozen=True)
class ModelFile:
    """A model, or one shard of it. Its tensors are views of the file, so nothing has been read."""

    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, QuantizedArray]
    mapped: tuple[MappedFile, ...] = ()
    has_weights: bool = True  # if not, only the tensors' shapes and types are the model's

    def fingerprint(self) -> str:
        """Hash every tensor's name, type, shape and first bytes. Checkpoints store it, so it must never change."""
        check_unchanged(self.mapped)
        digest = hashlib.sha256()
        for name, tensor in sorted(self.tensors.items()):
            digest.update(json.dumps([name, tensor.format.name, tensor.shape]).encode())
            digest.update(tensor.data[(0,) * (tensor.data.ndim - 1)].tobytes()[:_SAMPLE_BYTES])
        return digest.hexdigest()[:16]

    def weights_digest(self) -> str:
        """Tell weights apart without reading them all: hash each vector whole, and some rows of each matrix."""
        digest = hashlib.sha256(self.fingerprint().encode())
        for _, tensor in sorted(self.tensors.items()):
            words = np.atleast_2d(tensor.data)
            rows = np.linspace(0, math.prod(words.shape[:-1]) - 1, _SAMPLE_ROWS, dtype=np.int64)
            digest.update(words[np.unravel_index(np.unique(rows), words.shape[:-1])].tobytes())
        return digest.hexdigest()[:16]


@contextlib.contextmanager
def about(name: object) -> Iterator[None]:
    """Begin the message of any error within with this file's name."""
    with reading(name):
        try:
            yield
        except StrataError as error:
            raise type(error)(f"{name} {error}") from None


def open_plain(path: Path) -> io.BufferedReader:
    if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
        raise StrataError("is not a plain file, so it cannot be mapped")
    return path.open("rb")


def read_shard(path: Path) -> ModelFile:
    with about(path), open_plain(path) as file:
        return map_shard(path, file, read_header(file, os.fstat(file.fileno()).st_size))


def map_shard(path: Path, file: io.BufferedReader, header: Header) -> ModelFile:
    data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    mapped = MappedFile(path, file.fileno(), data.ctypes.data, hold=True)
    check_whole(path, header, len(data))
    tensors = {name: _view(data, header, entry) for name, entry in header.entries.items()}
    return ModelFile(path, header.metadata, tensors, (mapped,))


def hollow_shard(path: Path, header: Header) -> ModelFile:
    """Make hollow tensors: placeholders of the header's shapes and types, which take no memory."""
    if header.file_bytes > MAX_HOLLOW_FILE_BYTES:
        raise StrataError(
            f"is damaged: its tensors are larger than the limit of {MAX_HOLLOW_FILE_BYTES >> 40} TiB"
        )
    _check_tiling(header)
    tensors = {name: _hollow(name, entry) for name, entry in header.entries.items()}
    return ModelFile(path, header.metadata, tensors, has_weights=False)


def check_whole(path: Path, header: Header, size: int) -> None:
    """Check that a file of `size` bytes has just what its header lists."""
    for name, entry in header.entries.items():
        if (end := header.end_of(entry)) > size:
            raise StrataError(f"is cut short: {name} ends at byte {end:,} of {size:,}; download it again")
    _check_tiling(header)
    if header.entries and (surplus := size - padded(header.file_bytes, header.alignment)) > 0:
        _check_last_type(header, size)
        # A signature may follow the tensors, but bytes that a resumed download put among them look the same.
        say(f"{path} has {surplus:,} bytes more than its header accounts for; check its SHA-256")


def _check_tiling(header: Header) -> None:
    """Check that only padding lies between tensors. A wrong offset, type or shape shows as a seam."""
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
    """Refuse bytes after the last tensor if they are the rest of it. Any others do no harm."""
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


_SHARD = re.compile(r"(?P<stem>.*-)(?P<number>\d{5})(?P<ending>-of-(?P<count>\d{5})\.gguf)", re.IGNORECASE)


def shard_names(name: str) -> list[str]:
    """Return the names of all the shards that go with one, first to last."""
    match = _SHARD.fullmatch(name)
    if not match or not 1 <= int(match["number"]) <= int(match["count"]):
        return [name]
    return [f"{match['stem']}{number:05}{match['ending']}" for number in range(1, int(match["count"]) + 1)]


def shard_paths(path: Path) -> list[Path]:
    return [path.with_name(name) for name in shard_names(path.name)]


def open_gguf(path: Path) -> ModelFile:
    """Map a GGUF model, given any of its shards."""
    paths = shard_paths(path)
    if path.exists() and (missing := next((shard for shard in paths if not shard.exists()), None)):
        raise StrataError(f"the shard {missing} is missing; all {len(paths)} must be in one folder")
    return join_shards([read_shard(shard) for shard in paths])


def join_shards(shards: Sequence[ModelFile]) -> ModelFile:
    """Join all the shards of one model, given first to last."""
    first = shards[0]
    tensors: dict[str, QuantizedArray] = {}
    for number, shard in enumerate(shards):
        said_number = shard.metadata.get("split.no", 0)
        said_count = shard.metadata.get("split.count") or 1
        if said_number != number or said_count != len(shards):
            raise StrataError(
                f"{shard.path} has split.no {said_number} and split.count {said_count}, "
                "which its name does not match; shards are named like model-00001-of-00002.gguf"
            )
        if twice := tensors.keys() & shard.tensors.keys():
            raise StrataError(f"{shard.path} repeats the tensor {min(twice)} of an earlier shard")
        tensors |= shard.tensors
    if (total := first.metadata.get("split.tensors.count", len(tensors))) != len(tensors):
        raise StrataError(
            f"the shards of {first.path} have {len(tensors)} tensors, not {total}; are they of one model?"
        )
    mapped = tuple(file for shard in shards for file in shard.mapped)
    return ModelFile(first.path, first.metadata, tensors, mapped, all(shard.has_weights for shard in shards))
