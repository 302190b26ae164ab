"""The outline of a GGUF on the disk, which may still be downloading."""

import os
from pathlib import Path

from strata_jax.base.errors import StrataError
from strata_jax.weights.found import DiskNeed, Outline
from strata_jax.weights.gguf_header import HeaderCutShort, read_header
from strata_jax.weights.model_file import join_shards, shard_paths
from strata_jax.weights.names import HUB
from strata_jax.weights.shard import Shard, about, hollow_shard, map_shard, open_plain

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
