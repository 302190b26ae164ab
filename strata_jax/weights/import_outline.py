"""The outline of the GGUF that an import of safetensors would make."""

import dataclasses
import tempfile
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

import pydantic

from strata_jax.base.errors import StrataError
from strata_jax.weights.found import DiskNeed, Outline
from strata_jax.weights.safetensors_import import import_header
from strata_jax.weights.shard import about
from strata_jax.weights.tensor_import import Listing
from strata_jax.weights.unfinished import outline_gguf

Opener = Callable[[Path], AbstractContextManager[BinaryIO]]

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_LENGTH_BYTES = 8


class _Entry(pydantic.BaseModel):
    """The entry `__metadata__` has neither field."""

    dtype: str = ""
    shape: tuple[int, ...] = ()


_HEADER = pydantic.TypeAdapter(dict[str, _Entry | None])


def outline_import(folder: Path, names: Collection[str], target: Path, opener: Opener) -> Outline:
    """`folder` has the config and the tokenizer. Of each weight file, `opener` need give only the start."""

    def listed(file: Path) -> Listing:
        with about(file.name), opener(file) as stream:
            return _listing(stream)

    with tempfile.TemporaryDirectory() as scratch:
        import_header(folder, names, header := Path(scratch, target.name), listed)
        file, unwritten = outline_gguf(header)
        size = header.stat().st_size + sum(need.size for need in unwritten)
    return Outline(dataclasses.replace(file, path=folder), (DiskNeed("import", target.parent, size),))


def _listing(stream: BinaryIO) -> Listing:
    """The `safetensors` package opens only a whole file, and the hub's client would fetch one if ranges fail."""
    size = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
    if size > MAX_HEADER_BYTES:
        raise StrataError(f"is damaged: it claims a header of {size:,} bytes")
    try:
        entries = _HEADER.validate_json(stream.read(size))
    except pydantic.ValidationError:
        raise StrataError("has a header that is damaged or cut short") from None
    entries.pop("__metadata__", None)
    return [(name, entry.dtype, entry.shape) for name, entry in entries.items() if entry]
