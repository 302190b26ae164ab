"""The header of one GGUF file. The `gguf` package's reader refuses types that real files use."""

import dataclasses
import math
import mmap
import stat
import struct
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from pallas_kernels.formats import FORMATS_BY_ID
from strata_jax.base.errors import StrataError, one_line
from strata_jax.base.notes import say
from strata_jax.ops.quantized import QuantizedArray
from strata_jax.weights.mapped import MappedFile

MAX_ENTRIES = 1 << 20  # tensors or keys
MAX_ITEMS = 1 << 22  # of all lists together; the largest vocabularies take a third of it
MAX_HEADER_BYTES = 1 << 28
MAX_AXES = 4
_MAGIC = b"GGUF"

# GGUF's numbers for the kinds of value, and the `struct` code of each scalar.
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


@dataclasses.dataclass(frozen=True)
class Shard:
    metadata: dict[str, Any]
    tensors: dict[str, QuantizedArray]  # views of the mapping; nothing has been read
    mapped: MappedFile


class _Entry(NamedTuple):
    shape: tuple[int, ...]
    type_id: int
    offset: int  # from the aligned end of the header


class _Cursor:
    """Reads fields in order, and checks every count against the bytes left before it allocates."""

    def __init__(self, data: mmap.mmap) -> None:
        self.data = data
        self.at = 0
        self._items = 0

    def skip(self, size: int) -> int:
        """Returns where the skipped bytes begin."""
        if size > len(self.data) - self.at:
            raise StrataError("is cut short in its header; download it again")
        if size > MAX_HEADER_BYTES - self.at:
            raise StrataError(
                f"is damaged: its header is larger than the limit of {MAX_HEADER_BYTES >> 20} MiB"
            )
        self.at += size
        return self.at - size

    def scalar(self, code: str) -> Any:
        return struct.unpack_from(f"<{code}", self.data, self.skip(struct.calcsize(code)))[0]

    def count(self, what: str, limit: int, code: str = "Q") -> int:
        count: int = self.scalar(code)
        if count > limit:
            raise StrataError(f"is damaged: its header claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def string(self) -> str:
        (size,) = _LENGTH.unpack_from(self.data, self.skip(_LENGTH.size))
        if size > MAX_HEADER_BYTES:
            raise StrataError(f"is damaged: its header claims a string of {size:,} bytes")
        return self.data[self.skip(size) : self.at].decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind in _SCALARS:
            return self.scalar(_SCALARS[kind])
        if kind == _ARRAY:
            kind = self.scalar("I")  # of the items
            count = self.count("items in a list", MAX_ITEMS)
            self._items += count
            if self._items > MAX_ITEMS:
                raise StrataError(f"is damaged: its lists have more than the limit of {MAX_ITEMS:,} items")
            if kind == _STRING:
                return [self.string() for _ in range(count)]
            if kind in _SCALARS:
                dtype = np.dtype(f"<{_SCALARS[kind]}")
                return np.frombuffer(self.data, dtype, count, self.skip(count * dtype.itemsize)).tolist()
        raise StrataError(f"is damaged: its header has a value of the unsupported kind {kind}")


def _not_gguf(start: bytes) -> str:
    if not start:
        return "is empty; download it again"
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the model; run `git lfs pull`"
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        return "is an HTML page, not a model; download the raw file"
    return f"is not a GGUF file: it starts with {start[:8]!r}"


def _type_name(type_id: int) -> str:
    return next((kind.name for kind in gguf.GGMLQuantizationType if kind == type_id), str(type_id))


def _view(data: np.ndarray, name: str, entry: _Entry, header_end: int) -> QuantizedArray:
    shape, start = entry.shape, header_end + entry.offset
    format = FORMATS_BY_ID.get(entry.type_id)
    if format is None:
        raise StrataError(f"stores {name} in the unsupported type {_type_name(entry.type_id)}")
    if not shape or 0 in shape or shape[-1] % format.block_size or start % format.word.itemsize:
        raise StrataError(
            f"is damaged: {name} cannot be a {format.name} tensor of shape {shape} at byte {start}"
        )
    end = start + math.prod(shape[:-1]) * format.row_bytes(shape[-1])
    if end > len(data):
        raise StrataError(f"is cut short: {name} ends at byte {end:,} of {len(data):,}; download it again")
    return QuantizedArray(data[start:end].view(format.word).reshape(*shape[:-1], -1), format)


def _read_metadata(cursor: _Cursor, count: int) -> dict[str, Any]:
    metadata: dict[str, Any] = {}
    for _ in range(count):
        if (key := cursor.string()) in metadata:
            raise StrataError(f"is damaged: it has two keys named {key!r:.80}")
        metadata[key] = cursor.value(cursor.scalar("I"))
    return metadata


def _read_entries(cursor: _Cursor, count: int) -> dict[str, _Entry]:
    entries: dict[str, _Entry] = {}
    for _ in range(count):
        if (name := cursor.string()) in entries:
            raise StrataError(f"is damaged: it has two tensors named {name!r:.80}")
        shape = tuple(cursor.scalar("Q") for _ in range(cursor.count("axes", MAX_AXES, "I")))[::-1]
        entries[name] = _Entry(shape, type_id=cursor.scalar("I"), offset=cursor.scalar("Q"))
    return entries


def _padded(size: int, alignment: int) -> int:
    return size + -size % alignment


def _check_tiling(
    entries: dict[str, _Entry], tensors: dict[str, QuantizedArray], alignment: int, data_bytes: int
) -> int:
    """Tensors follow each other with only padding between, so a wrong offset, type or shape shows as a seam.

    Returns the count of bytes after the last.
    """
    due, before = 0, "the header"
    for name, entry in sorted(entries.items(), key=lambda item: item[1].offset):
        if entry.offset != due:
            how = "overlaps" if entry.offset < due else "leaves a gap after"
            raise StrataError(
                f"is damaged: {name} {how} {before} (its offset is {entry.offset:,}, not {due:,})"
            )
        due, before = due + _padded(tensors[name].nbytes, alignment), name
    if entries and data_bytes > due:
        # Bytes after the last tensor do no harm, unless they are the rest of it.
        last = entries[before]
        for format in FORMATS_BY_ID.values():
            size = math.prod(last.shape) // format.block_size * format.row_bytes(format.block_size)
            if data_bytes - last.offset in (size, _padded(size, alignment)):
                said = tensors[before].format.name
                raise StrataError(f"is damaged: {before} is marked {said}, but has the size of {format.name}")
        return data_bytes - due
    return 0


def _parse(path: Path, data: mmap.mmap, mapped: MappedFile) -> Shard:
    cursor = _Cursor(data)
    cursor.skip(len(_MAGIC))
    if (version := cursor.scalar("I")) not in (2, 3):
        raise StrataError(f"has GGUF version {version}; only little-endian versions 2 and 3 are read")
    tensor_count = cursor.count("tensors", MAX_ENTRIES)
    metadata = _read_metadata(cursor, cursor.count("keys", MAX_ENTRIES))
    entries = _read_entries(cursor, tensor_count)
    alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1:
        raise StrataError(f"is damaged: general.alignment is {alignment!r:.40}")
    header_end = _padded(cursor.at, alignment)
    whole = np.frombuffer(data, np.uint8)
    tensors = {name: _view(whole, name, entry, header_end) for name, entry in entries.items()}
    if surplus := _check_tiling(entries, tensors, alignment, len(data) - header_end):
        # A signature may follow the tensors, but bytes that a resumed download put among them look the same.
        say(one_line(f"{path} has {surplus:,} bytes more than its header accounts for; check its SHA-256"))
    return Shard(metadata, tensors, mapped)


def read_shard(path: Path) -> Shard:
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
            raise StrataError("is not a plain file, so it cannot be mapped")
        with path.open("rb") as file:
            if not (start := file.read(64)).startswith(_MAGIC):
                raise StrataError(_not_gguf(start))
            mapped = MappedFile(path, file.fileno(), hold=True)
            return _parse(path, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), mapped)
    except OSError as error:
        raise StrataError(f"cannot read {path}: {error.strerror}") from None
    except StrataError as error:
        raise StrataError(f"{path} {error}") from None
