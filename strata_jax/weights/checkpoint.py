"""A model as Orbax checkpoints of its packed tensors, laid out so that they can be mapped in place.

Tensors are cut into pieces, and each piece is saved as a part of its own. Opening maps a tensor's pieces side
by side; nothing is read until a stage takes its share, so any mesh can restore it.
"""

import collections
import contextlib
import ctypes
import errno
import logging
import math
import mmap
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal, Self

import jax
import numpy as np
import pydantic
from pydantic import Field, Strict

from pallas_kernels.quant.formats import FORMATS
from strata_jax.base import stored
from strata_jax.base.display import format_gb
from strata_jax.base.errors import StrataError
from strata_jax.base.files import Pathlike, reading, user_path
from strata_jax.base.notices import progress
from strata_jax.base.settings import such_that
from strata_jax.base.writing import free_bytes, staged
from strata_jax.kernels.quantized import QuantizedArray
from strata_jax.weights.gguf_header import MAX_AXES, MAX_HEADER_BYTES
from strata_jax.weights.model_file import MappedFile, ModelFile, check_unchanged

_FORMAT = stored.StoredFormat("checkpoint", version=1, max_bytes=MAX_HEADER_BYTES)
_MANIFEST = "model.json"
_PIECE = 1 << 28  # a whole number of pages on any system
_KEY = "piece0"  # the name of the array in a part that we write; a part that we read may have several
_MAP_FIXED = 0x10  # on Linux and macOS; the mmap module does not name it
_PLAIN_PATH = re.compile(r"(?!.*\.__lock)[\w/. -]*", re.ASCII)  # one that Orbax takes as it is
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.ENAMETOOLONG)

_Size = Annotated[stored.Count, Field(gt=0)]
_Piece = Annotated[tuple[stored.Count, Annotated[str, Field(pattern=r"^piece[0-9]{1,9}$")]], Strict(False)]


def _is_of_gguf(value: Any) -> bool:
    """Whether a GGUF's metadata could hold this value. Its readers expect no other kind."""
    items = value if isinstance(value, list) else [value]
    kinds = set(map(type, items))
    if kinds == {int}:
        return min(items) >= -(1 << 63) and max(items) < 1 << 64
    if kinds == {str}:
        return not re.search(r"[\ud800-\udfff]", "".join(items))
    return kinds in (set(), {bool}, {float})


class _StoredTensor(stored.StoredModel):
    type: Literal[*FORMATS]  # type: ignore[valid-type]
    shape: Annotated[list[_Size], Field(min_length=1, max_length=MAX_AXES)]
    pieces: stored.Items[_Piece]  # each a part, and an array of it

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * FORMATS[self.type].row_bytes(self.shape[-1])


class _CheckpointManifest(stored.StoredModel):
    metadata: dict[str, Annotated[Any, such_that(_is_of_gguf, "not a value that GGUF can hold")]]
    piece_bytes: Annotated[_Size, Field(multiple_of=mmap.PAGESIZE)]
    tensors: dict[str, _StoredTensor]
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


def _cut(file: ModelFile, piece_bytes: int) -> tuple[dict[str, Any], list[np.ndarray]]:
    """The manifest's entry for each tensor, and all the pieces in order."""
    entries = {}
    pieces: list[np.ndarray] = []
    for name, tensor in file.tensors.items():
        raw, first = tensor.data.reshape(-1).view(np.uint8), len(pieces)
        pieces += [raw[at : at + piece_bytes] for at in range(0, len(raw), piece_bytes)]
        places = [[part, _KEY] for part in range(first, len(pieces))]
        entries[name] = {"type": tensor.format.name, "shape": tensor.shape, "pieces": places}
    return entries, pieces


def write_checkpoint(file: ModelFile, path: Pathlike, piece_bytes: int = _PIECE) -> None:
    entries, pieces = _cut(file, piece_bytes)
    total = sum(tensor.nbytes for tensor in file.tensors.values())
    fields = {"metadata": file.metadata, "piece_bytes": piece_bytes, "tensors": entries}
    with staged(path) as folder, progress("converting", len(pieces)) as advance:
        if user_path(path).exists():
            raise StrataError(f"{path} exists already; remove it or choose another name")
        (folder / "parts").mkdir(parents=True)
        free = free_bytes(folder)
        if free is not None and free < total:
            raise StrataError(
                f"cannot write {path}: it takes {format_gb(total)}, and the disk has {format_gb(free)} free"
            )
        (folder / _MANIFEST).write_text(_FORMAT.dumps(fields | {"fingerprint": file.fingerprint()}))
        for part, piece in enumerate(pieces):
            _save_part(folder / "parts" / str(part), piece)
            check_unchanged(file.mapped)
            advance(1)


def _piece_file(part: Path, key: str) -> Path:
    """Where Orbax puts an array's bytes, without compression or OCDBT. It is all that we assume of its files."""
    return part / key / "0"


def _save_part(folder: Path, piece: np.ndarray) -> None:
    """Save one piece, and check that it lies in a plain file, which Orbax does not promise.

    Given several arrays, Orbax gives up at the first error while the others are still being written.
    """
    try:
        # On another thread, so that Ctrl-C waits for it. Interrupted, Orbax would leave its own threads writing.
        with ThreadPoolExecutor(1, "strata-orbax") as thread:
            thread.submit(_save_with_orbax, folder, piece).result()
    except Exception as error:
        for code in _DISK_ERRORS:  # TensorStore reports these as ValueError, and Orbax wraps them again
            if os.strerror(code) in str(error):
                raise OSError(code, os.strerror(code)) from None
        raise
    file = _piece_file(folder, _KEY)
    if not (file.is_file() and file.stat().st_size and np.array_equal(np.memmap(file, mode="r"), piece)):
        raise StrataError(
            "this version of Orbax does not store arrays as plain bytes; install orbax-checkpoint 0.12"
        )


def _save_with_orbax(folder: Path, piece: np.ndarray) -> None:
    with _absl_silenced(), _plainly_named(folder.absolute()) as path:
        import orbax.checkpoint as ocp  # it takes a second, and opening a checkpoint does without

        uncopied = np.ndarray, ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)
        unused = jax.Array, ocp.type_handlers.ArrayHandler()  # Orbax warns if there is none
        registry = ocp.type_handlers.create_type_handler_registry(uncopied, unused)
        raw = ocp.PyTreeCheckpointHandler(
            use_ocdbt=False, use_compression=False, type_handler_registry=registry
        )
        ocp.Checkpointer(raw).save(path, {_KEY: piece})


@contextlib.contextmanager
def _absl_silenced() -> Iterator[None]:
    """Orbax warns at every save without OCDBT, and logs each error that it also raises."""
    from absl.logging import get_absl_logger

    logger, handler = get_absl_logger(), logging.NullHandler()
    was_disabled, logger.disabled = logger.disabled, True
    logging.root.addHandler(handler)  # absl would configure a root logger that has none
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
        logger.disabled = was_disabled


@contextlib.contextmanager
def _plainly_named(folder: Path) -> Iterator[Path]:
    """Reach the folder through a link if Orbax would take its path for a glob or a URL, as `Projects [2025]`."""
    if _PLAIN_PATH.fullmatch(str(folder)):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="strata-jax-") as temporary:
        (link := Path(temporary, "parent")).symlink_to(folder.parent)
        yield link / folder.name


def _map_at(address: int, length: int, file: BinaryIO) -> None:
    """Map the file at this address, which the mmap module cannot choose."""
    system_mmap = ctypes.CDLL(None, use_errno=True).mmap
    system_mmap.restype = ctypes.c_void_p
    where = ctypes.c_void_p(address), ctypes.c_size_t(length)
    flags, offset = mmap.MAP_SHARED | _MAP_FIXED, ctypes.c_int64(0)
    if system_mmap(*where, mmap.PROT_READ, flags, file.fileno(), offset) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), file.name)


def _map(files: Sequence[Path], size: int, piece_bytes: int) -> tuple[np.ndarray, list[MappedFile]]:
    """Map the files side by side, as one read-only array."""
    lengths = [min(piece_bytes, size - at) for at in range(0, size, piece_bytes)]
    for file, length in zip(files, lengths, strict=True):
        if (actual := file.stat().st_size) != length:
            raise stored.damaged(file, f"it has {actual:,} bytes, where {_MANIFEST} calls for {length:,}")
    # Read-only anonymous pages cost nothing. Closing this mapping also unmaps the files laid over it.
    whole = np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ), np.uint8)
    mapped = []
    for i, (file, length) in enumerate(zip(files, lengths, strict=True)):
        with file.open("rb") as opened:
            address = whole.ctypes.data + i * piece_bytes
            mapped.append(MappedFile(file, opened.fileno(), address, hold=False))
            _map_at(address, length, opened)
    return whole, mapped


def open_checkpoint(folder: Path) -> ModelFile:
    manifest = _FORMAT.read(folder / _MANIFEST, _CheckpointManifest)
    tensors: dict[str, QuantizedArray] = {}
    mapped: list[MappedFile] = []
    for name, entry in manifest.tensors.items():
        files = [_piece_file(folder / "parts" / str(part), key) for part, key in entry.pieces]
        with reading(folder):
            raw, pieces = _map(files, entry.nbytes, manifest.piece_bytes)
        format = FORMATS[entry.type]
        tensors[name] = QuantizedArray(raw.view(format.word).reshape(*entry.shape[:-1], -1), format)
        mapped += pieces
    file = ModelFile(folder, manifest.metadata, tensors, tuple(mapped))
    if manifest.fingerprint not in (None, file.fingerprint()):
        raise stored.damaged(folder, f"its tensors are not those that {_MANIFEST} was written for")
    return file
