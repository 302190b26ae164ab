"""A model as Orbax checkpoints of its packed tensors, laid out so that they can be mapped in place.

Orbax holds what it writes in memory, so tensors are cut into pieces and saved a part at a time. Opening maps
a tensor's pieces side by side; nothing is read until a stage takes its share, so any mesh can restore it.
"""

import collections
import ctypes
import math
import mmap
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal, Self

import numpy as np
import pydantic
from pydantic import Field, Strict

from pallas_kernels.quant.formats import FORMATS
from strata_jax.base import stored
from strata_jax.base.display import format_gb
from strata_jax.base.errors import StrataError
from strata_jax.base.files import Pathlike, user_path
from strata_jax.base.notices import progress
from strata_jax.base.settings import such_that
from strata_jax.base.writing import free_bytes, staged
from strata_jax.kernels.quantized import QuantizedArray
from strata_jax.weights import orbax_arrays
from strata_jax.weights.gguf_header import MAX_AXES, MAX_HEADER_BYTES
from strata_jax.weights.model_file import MappedFile, ModelFile, check_unchanged

_FORMAT = stored.StoredFormat("checkpoint", version=1, max_bytes=MAX_HEADER_BYTES)
_MANIFEST = "model.json"
_PIECE = 1 << 28  # a whole number of pages on any system
_PIECES_IN_A_PART = 2  # bounds the memory that Orbax holds
_MAP_FIXED = 0x10  # on Linux and macOS; the mmap module does not name it

_Size = Annotated[stored.Count, Field(gt=0)]
_Piece = Annotated[tuple[stored.Count, Annotated[str, Field(pattern=r"^piece[0-9]{1,9}$")]], Strict(False)]


def _is_of_gguf(value: Any) -> bool:
    """Whether GGUF could hold it. Those who read metadata expect nothing else."""
    items = value if isinstance(value, list) else [value]
    kinds = set(map(type, items))
    if kinds == {int}:
        return min(items) >= -(1 << 63) and max(items) < 1 << 64
    if kinds == {str}:
        return not re.search(r"[\ud800-\udfff]", "".join(items))
    return kinds in (set(), {bool}, {float})


class _Tensor(stored.StoredModel):
    type: Literal[*FORMATS]  # type: ignore[valid-type]
    shape: Annotated[list[_Size], Field(min_length=1, max_length=MAX_AXES)]
    pieces: stored.Items[_Piece]  # each a part, and an array of it

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * FORMATS[self.type].row_bytes(self.shape[-1])


class _Manifest(stored.StoredModel):
    metadata: dict[str, Annotated[Any, such_that(_is_of_gguf, "not a value that GGUF can hold")]]
    piece_bytes: Annotated[_Size, Field(multiple_of=mmap.PAGESIZE)]
    tensors: dict[str, _Tensor]
    fingerprint: str | None = None  # the first release wrote none

    @pydantic.model_validator(mode="after")
    def _fits_together(self) -> Self:
        uses = collections.Counter(piece for tensor in self.tensors.values() for piece in tensor.pieces)
        for name, tensor in self.tensors.items():
            if tensor.shape[-1] % FORMATS[tensor.type].block_size:
                raise ValueError(f"{name} cannot be a {tensor.type} tensor of shape {tensor.shape}")
            if len(tensor.pieces) != -(-tensor.nbytes // self.piece_bytes):
                raise ValueError(f"{name} has {len(tensor.pieces)} pieces for {tensor.nbytes:,} bytes")
            if any(uses[piece] > 1 for piece in tensor.pieces):
                raise ValueError(f"{name} shares a piece with another tensor")
        return self


def is_checkpoint(path: Path) -> bool:
    return (path / _MANIFEST).is_file() and (path / "parts").is_dir()


def _cut(file: ModelFile, piece_bytes: int) -> tuple[dict[str, Any], list[dict[str, np.ndarray]]]:
    """The manifest's entry for each tensor, and the arrays of each part."""
    entries = {}
    parts: list[dict[str, np.ndarray]] = [{}]
    for name, tensor in file.tensors.items():
        raw = tensor.data.reshape(-1).view(np.uint8)
        pieces = []
        for at in range(0, len(raw), piece_bytes):
            piece = raw[at : at + piece_bytes]
            if sum(map(len, parts[-1].values())) + len(piece) > _PIECES_IN_A_PART * piece_bytes:
                parts.append({})
            key = f"piece{len(parts[-1])}"
            parts[-1][key] = piece
            pieces.append([len(parts) - 1, key])
        entries[name] = {"type": tensor.format.name, "shape": tensor.shape, "pieces": pieces}
    return entries, parts


def write_checkpoint(file: ModelFile, path: Pathlike, piece_bytes: int = _PIECE) -> None:
    entries, parts = _cut(file, piece_bytes)
    total = sum(tensor.nbytes for tensor in file.tensors.values())
    fields = {"metadata": file.metadata, "piece_bytes": piece_bytes, "tensors": entries}
    with staged(path) as folder, progress("converting", len(parts)) as advance:
        if user_path(path).exists():
            raise StrataError(f"{path} exists already; remove it or choose another name")
        folder.mkdir()
        free = free_bytes(folder)
        if free is not None and free < total:
            raise StrataError(
                f"cannot write {path}: it takes {format_gb(total)}, and the disk has {format_gb(free)} free"
            )
        (folder / _MANIFEST).write_text(_FORMAT.dumps(fields | {"fingerprint": file.fingerprint()}))
        for number, part in enumerate(parts):
            orbax_arrays.save_raw(folder / "parts" / str(number), part)
            check_unchanged(file.mapped)
            advance(1)


def _map_at(address: int, length: int, file: BinaryIO) -> None:
    """The mmap module cannot choose an address."""
    system_mmap = ctypes.CDLL(None, use_errno=True).mmap
    system_mmap.restype = ctypes.c_void_p
    where = ctypes.c_void_p(address), ctypes.c_size_t(length)
    flags, offset = mmap.MAP_SHARED | _MAP_FIXED, ctypes.c_int64(0)
    if system_mmap(*where, mmap.PROT_READ, flags, file.fileno(), offset) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), file.name)


def _map(files: Sequence[Path], size: int, piece_bytes: int) -> tuple[np.ndarray, list[MappedFile]]:
    """The files as one read-only array."""
    lengths = [min(piece_bytes, size - at) for at in range(0, size, piece_bytes)]
    for file, length in zip(files, lengths, strict=True):
        if (actual := file.stat().st_size) != length:
            raise stored.damaged(file, f"it has {actual:,} bytes, where {_MANIFEST} calls for {length:,}")
    # Read-only anonymous pages cost nothing. Closing this mapping also unmaps the files laid over it.
    whole = np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ), np.uint8)
    mapped = []
    for i, (file, length) in enumerate(zip(files, lengths, strict=True)):
        with file.open("rb") as opened:
            mapped.append(MappedFile(file, opened.fileno(), hold=False))
            _map_at(whole.ctypes.data + i * piece_bytes, length, opened)
    return whole, mapped


def open_checkpoint(folder: Path) -> ModelFile:
    manifest = _FORMAT.read(folder / _MANIFEST, _Manifest)
    tensors: dict[str, QuantizedArray] = {}
    mapped: list[MappedFile] = []
    for name, entry in manifest.tensors.items():
        files = [orbax_arrays.raw_file(folder / "parts" / str(part), key) for part, key in entry.pieces]
        try:
            raw, pieces = _map(files, entry.nbytes, manifest.piece_bytes)
        except OSError as error:
            raise StrataError(f"cannot read {error.filename or folder}: {error.strerror}") from None
        format = FORMATS[entry.type]
        tensors[name] = QuantizedArray(raw.view(format.word).reshape(*entry.shape[:-1], -1), format)
        mapped += pieces
    file = ModelFile(folder, manifest.metadata, tensors, tuple(mapped))
    if manifest.fingerprint not in (None, file.fingerprint()):
        raise stored.damaged(folder, f"its tensors are not those that {_MANIFEST} was written for")
    return file
