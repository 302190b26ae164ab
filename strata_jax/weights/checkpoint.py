"""A model as Orbax checkpoints of its packed tensors, laid out so that they can be mapped in place.

Uncompressed and without OCDBT, the chunk file of an array is its raw bytes. Orbax holds what it writes in
memory, so tensors are cut into pieces and saved a part at a time. Opening maps a tensor's pieces side by
side; nothing is read until a stage takes its share, so any mesh can restore it.
"""

import ctypes
import math
import mmap
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pallas_kernels.formats import FORMATS
from strata_jax.base.errors import StrataError
from strata_jax.base.notes import progress
from strata_jax.base.paths import Pathlike
from strata_jax.ops.quantized import QuantizedArray
from strata_jax.weights import folders
from strata_jax.weights.model_file import ModelFile

_KIND = folders.Kind("checkpoint", manifest="model.json", version=1)
_PIECE = 1 << 28  # a whole number of pages on any system
_PIECES_IN_A_PART = 2  # bounds the memory that Orbax holds
_MAP_FIXED = 0x10  # on Linux and macOS; the mmap module does not name it


def is_checkpoint(path: Path) -> bool:
    return (path / _KIND.manifest).is_file() and (path / "parts").is_dir()


def write_checkpoint(file: ModelFile, path: Pathlike, piece_bytes: int = _PIECE) -> None:
    total = sum(tensor.nbytes for tensor in file.tensors.values())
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

    manifest = {"metadata": file.metadata, "piece_bytes": piece_bytes, "tensors": entries}
    with folders.writing(path, _KIND, manifest) as folder, progress("converting", len(parts)) as advance:
        if (free := shutil.disk_usage(folder).free) < total:
            raise StrataError(
                f"cannot write {path}: it takes {total / 1e9:.1f} GB, and the disk has {free / 1e9:.1f} GB free"
            )
        for number, part in enumerate(parts):
            folders.save_arrays(folder / "parts" / str(number), part, use_ocdbt=False, use_compression=False)
            advance(1)


def _map(files: Sequence[Path], size: int, piece_bytes: int) -> np.ndarray:
    """The files as one read-only array. TensorStore leaves out a chunk that is all zeros."""
    # Read-only anonymous pages cost nothing. Closing this mapping also unmaps the files laid over it.
    whole = np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ), np.uint8)
    map_over = ctypes.CDLL(None, use_errno=True).mmap
    map_over.restype = ctypes.c_void_p
    map_over.argtypes = (
        ctypes.c_void_p,
        ctypes.c_size_t,
        ctypes.c_int,
        ctypes.c_int,
        ctypes.c_int,
        ctypes.c_int64,
    )
    for at, file in zip(range(0, size, piece_bytes), files, strict=True):
        length, address = min(piece_bytes, size - at), whole.ctypes.data + at
        with file.open("rb") as opened:
            if file.stat().st_size != length:
                raise ValueError(f"{file} has {file.stat().st_size} bytes, not {length}")
            flags = mmap.MAP_SHARED | _MAP_FIXED
            if map_over(address, length, mmap.PROT_READ, flags, opened.fileno(), 0) != address:
                raise OSError(ctypes.get_errno(), f"cannot map {file}")
    return whole


def open_checkpoint(folder: Path) -> ModelFile:
    with folders.reading(folder, _KIND) as manifest:
        tensors = {}
        for name, entry in manifest["tensors"].items():
            format = FORMATS[entry["type"]]
            *lead, width = entry["shape"]
            files = [
                folder / "parts" / str(int(part)) / Path(key).name / "0" for part, key in entry["pieces"]
            ]
            raw = _map(files, math.prod(lead) * format.row_bytes(width), manifest["piece_bytes"])
            tensors[name] = QuantizedArray(raw.view(format.word).reshape(*lead, -1), format)
        return ModelFile(folder, manifest["metadata"], tensors)
