"""A model that has been found but not opened, and its outline: its headers, and the disk space that it needs."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

from strata_jax.base.errors import StrataError
from strata_jax.base.files import reading
from strata_jax.weights.gguf_header import read_header
from strata_jax.weights.model_file import (
    ModelFile,
    about,
    hollow_shard,
    join_shards,
    map_shard,
    open_plain,
    shard_paths,
)
from strata_jax.weights.names import HUB, GgufKind, Name

_KIND_OF_TYPE = {"adapter": GgufKind.ADAPTER, "imatrix": GgufKind.IMATRIX, "mmproj": GgufKind.PROJECTOR}


class DiskNeed(NamedTuple):
    """Bytes that are still to be written before a model can be opened."""

    purpose: Literal["download", "import"]
    folder: Path  # it may not exist yet
    size: int


class Outline(NamedTuple):
    """A model as its headers describe it, which is enough to plan for it."""

    file: ModelFile  # its tensors are placeholders, where the weights are not here
    disk: tuple[DiskNeed, ...] = ()


@dataclasses.dataclass(frozen=True)
class Found:
    """A model whose place is known, and of which nothing large has been read or fetched."""

    _open: Callable[[], ModelFile]
    _outline: Callable[[], Outline]
    mtp_beside: Callable[[], Name | None] = lambda: None  # names an MTP file that seems to belong to it

    def open(self) -> ModelFile:
        """Map the model, after downloading and importing what is not here yet."""
        with reading("the model"):
            return _runnable(self._open())

    def outline(self) -> Outline:
        """Describe the model from its headers alone."""
        with reading("the model"):
            file, disk = self._outline()
        return Outline(_runnable(file), disk)


def outline_gguf(path: Path) -> Outline:
    """Outline a GGUF on the disk, given any of its shards. Each needs only its header to be whole."""
    shards, missing = [], 0
    for shard in shard_paths(path):
        if not shard.exists():
            raise StrataError(
                f"the shard {shard} is missing, and only its own header lists its tensors; "
                f"wait for the download, or plan from the model's name in the hub, {HUB}org/repo"
            )
        with about(shard), open_plain(shard) as file:
            size = os.fstat(file.fileno()).st_size
            header = read_header(file, size)
            lacking = max(0, header.file_bytes - size)
            shards.append(hollow_shard(shard, header) if lacking else map_shard(shard, file, header))
        missing += lacking
    return Outline(join_shards(shards), (DiskNeed("download", path.parent, missing),) if missing else ())


def not_a_model(name: Name | Path, kind: GgufKind) -> StrataError:
    return StrataError(f"{name} is {kind.value}, which cannot be run; name the model that it goes with")


def _runnable(file: ModelFile) -> ModelFile:
    """Return the file, unless its header shows that it is only a model's companion."""
    if str(file.metadata.get("general.architecture")) == "clip":  # older projectors have no type
        raise not_a_model(file.path, GgufKind.PROJECTOR)
    if not file.tensors and "tokenizer.ggml.tokens" in file.metadata:
        raise not_a_model(file.path, GgufKind.VOCABULARY)
    if kind := _KIND_OF_TYPE.get(str(file.metadata.get("general.type"))):
        raise not_a_model(file.path, kind)
    return file
