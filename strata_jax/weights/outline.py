"""A model that has been found but not opened, and its outline: its headers, and the disk space that it needs."""

import abc
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from strata_jax.base.errors import StrataError
from strata_jax.weights.gguf_header import HeaderCutShort, read_header
from strata_jax.weights.model_file import (
    ModelFile,
    Shard,
    about,
    hollow_shard,
    join_shards,
    map_shard,
    open_plain,
    shard_paths,
)
from strata_jax.weights.names import HUB, Kind, Name

_KIND_OF_TYPE = {"adapter": Kind.ADAPTER, "imatrix": Kind.IMATRIX, "mmproj": Kind.PROJECTOR}


class DiskNeed(NamedTuple):
    """What is still to be written before a model can be opened."""

    purpose: Literal["download", "import"]
    folder: Path  # it may not exist yet
    size: int


class Outline(NamedTuple):
    file: ModelFile  # with hollow tensors, where the weights are not here
    disk: tuple[DiskNeed, ...] = ()


class Found(abc.ABC):
    def open(self) -> ModelFile:
        """Downloads and imports what is not here yet."""
        with reading("the model"):
            return _runnable(self._open())

    def outline(self) -> Outline:
        """From headers alone."""
        with reading("the model"):
            file, disk = self._outline()
        return Outline(_runnable(file), disk)

    def mtp_beside(self) -> Name | None:
        """An MTP file that seems to belong to it."""
        return None

    @abc.abstractmethod
    def _open(self) -> ModelFile: ...

    @abc.abstractmethod
    def _outline(self) -> Outline: ...


@contextlib.contextmanager
def reading(name: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StrataError(f"cannot read {error.filename or name}: {error.strerror}") from None


def not_a_model(name: Name | Path, kind: Kind) -> StrataError:
    return StrataError(f"{name} is {kind.value}, which cannot be run; name the model that it goes with")


def _runnable(file: ModelFile) -> ModelFile:
    if (kind := _kind_by_header(file)) is not Kind.MODEL:
        raise not_a_model(file.path, kind)
    return file


def _kind_by_header(file: ModelFile) -> Kind:
    if str(file.metadata.get("general.architecture")) == "clip":  # older projectors have no type
        return Kind.PROJECTOR
    if not file.tensors and "tokenizer.ggml.tokens" in file.metadata:
        return Kind.VOCABULARY
    return _KIND_OF_TYPE.get(str(file.metadata.get("general.type")), Kind.MODEL)


# What browsers and download tools add to a file's name until it is whole.
_ENDINGS = (".part", ".partial", ".crdownload", ".download", ".downloadInProgress", ".incomplete")
_ADVICE = f"wait for the download, or plan from the model's name in the hub, {HUB}org/repo"


def outline_gguf(path: Path) -> Outline:
    """Given any of its shards."""
    final = path.with_suffix("") if path.suffix in _ENDINGS else path
    finals = shard_paths(final)
    paths = [path if shard == final else _begun(shard) for shard in finals]
    shards, missing = zip(*map(outline_shard, paths), strict=True)
    disk = (DiskNeed("download", path.parent, sum(missing)),) if any(missing) else ()
    return Outline(join_shards(shards), disk)


def outline_shard(path: Path) -> tuple[Shard, int]:
    """And the count of bytes that the file lacks."""
    with about(path), open_plain(path) as file:
        size = os.fstat(file.fileno()).st_size
        try:
            header = read_header(file, size)
        except HeaderCutShort:
            raise StrataError(f"ends within its header, after {size:,} bytes; {_ADVICE}") from None
        if size < header.file_bytes:
            return hollow_shard(path, header), header.file_bytes - size
        return map_shard(path, file, header), 0


def _begun(shard: Path) -> Path:
    for ending in ("", *_ENDINGS):
        if os.path.exists(path := shard.with_name(shard.name + ending)):
            return path
    raise StrataError(f"the shard {shard} is missing, and only its own header lists its tensors; {_ADVICE}")
