"""From the name that a user gave to a mapped model: on the disk or the hub, GGUF or safetensors.

The importer and the hub's client are imported where they are used, since most runs need neither.
"""

import dataclasses
import fnmatch
import os
import tempfile
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

import pydantic

from strata_jax.base.errors import StrataError
from strata_jax.base.files import CACHE_VARIABLE
from strata_jax.base.notices import say
from strata_jax.base.writing import check_room
from strata_jax.weights import hub
from strata_jax.weights.checkpoint import is_checkpoint, open_checkpoint
from strata_jax.weights.gguf_header import read_header
from strata_jax.weights.hub import open_start
from strata_jax.weights.importer.cache import folder_import_path, import_path, kept_import
from strata_jax.weights.importer.tensors import Listing, import_header
from strata_jax.weights.model_file import (
    ModelFile,
    Shard,
    about,
    check_whole,
    hollow_shard,
    join_shards,
    open_gguf,
    shard_names,
)
from strata_jax.weights.names import (
    HUB,
    DiskName,
    HubName,
    Kind,
    Name,
    Wanted,
    certain_kind,
    choose,
    is_gguf,
    is_safetensors,
    list_ggufs,
    may_import,
    mtp_beside,
    parse_name,
)
from strata_jax.weights.outline import DiskNeed, Found, Outline, not_a_model, outline_gguf, reading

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


@dataclasses.dataclass(frozen=True)
class GgufOnDisk(Found):
    path: Path  # of any of its shards
    find_mtp: Callable[[], Name | None] = lambda: None

    def mtp_beside(self) -> Name | None:
        return self.find_mtp()

    def _open(self) -> ModelFile:
        return open_gguf(self.path)

    def _outline(self) -> Outline:
        outline = outline_gguf(self.path)
        for need in outline.disk:
            say(f"{self.path} lacks {need.size:,} bytes; it is taken to be downloading, and cannot run yet")
        return outline


@dataclasses.dataclass(frozen=True)
class _Checkpoint(Found):
    folder: Path

    def _open(self) -> ModelFile:
        return open_checkpoint(self.folder)

    def _outline(self) -> Outline:
        return Outline(self._open())


@dataclasses.dataclass(frozen=True)
class _Unimported(Found):
    folder: Path
    names: list[str]  # of its files
    target: Path

    def _open(self) -> ModelFile:
        from strata_jax.weights.importer.tensors import import_model

        import_model(self.folder, self.names, self.target)
        return open_gguf(self.target)

    def _outline(self) -> Outline:

        return outline_import(self.folder, self.names, self.target, lambda file: file.open("rb"))


def safetensors_in(folder: Path) -> Found:
    """Its import, if that has been made."""
    if os.path.isfile(target := folder_import_path(folder)):
        return GgufOnDisk(target)
    return _Unimported(folder, sorted(file_sizes(folder, folder.iterdir())), target)


def find_on_disk(name: DiskName, wanted: Wanted) -> Found:
    path = name.path
    if not path.exists():
        raise StrataError(f"there is no file {path}; a model is a path, or {HUB}org/repo")
    if path.is_dir():
        return _in_folder(name, wanted)
    if path.suffix == ".safetensors":
        _check_part_of_folder(path)
        return safetensors_in(path.parent)
    return GgufOnDisk(path, lambda: _mtp_near(path))


def file_sizes(folder: Path, paths: Iterable[Path]) -> dict[str, int]:
    """Of those that are files, by their paths within `folder`."""
    return {
        path.relative_to(folder).as_posix(): path.stat().st_size for path in paths if os.path.isfile(path)
    }


def _in_folder(name: DiskName, wanted: Wanted) -> Found:
    folder = name.path
    top = file_sizes(folder, folder.iterdir())
    if not name.tag:
        if is_checkpoint(folder):
            return _Checkpoint(folder)
        if wanted is Kind.MODEL and is_safetensors(top):
            return safetensors_in(folder)
    # Downloads keep each large size, and the MTP files, in a subfolder.
    sizes = top | _gguf_sizes(folder, "*/*")
    path = folder / (_obvious(name, top, sizes, wanted) or choose(name, sizes, wanted))
    return GgufOnDisk(path, lambda: _mtp_near(path))


def _obvious(name: DiskName, top: dict[str, int], sizes: dict[str, int], wanted: Wanted) -> str | None:
    """The one that fits at the top, whatever the subfolders hold; or a lone GGUF, which its header will judge."""
    files = [file for file in list_ggufs(top) if file.kind is wanted] or list_ggufs(sizes)
    return files[0].path if len(files) == 1 and not name.tag else None


def _gguf_sizes(folder: Path, pattern: str) -> dict[str, int]:
    return file_sizes(folder, (path for path in folder.glob(pattern) if is_gguf(path.name)))


def _mtp_near(model: Path) -> DiskName | None:
    """Looks in the model's folder and in `MTP`; and one level up, from a folder such as `Q4_K_M`."""
    folders = [model.parent]
    if model.parent.name and f"-{model.parent.name}-" in model.name.replace(".gguf", "-"):
        folders.append(model.parent.parent)
    for folder in folders:
        sizes = file_sizes(folder, [model]) | _gguf_sizes(folder, "*") | _gguf_sizes(folder, "[Mm][Tt][Pp]/*")
        if mtp := mtp_beside(model.relative_to(folder).as_posix(), sizes):
            return DiskName(folder / mtp)
    return None


def _check_part_of_folder(file: Path) -> None:
    """A file of a model stands for its folder. Any other would silently name weights that are not its own."""
    from strata_jax.weights.importer.tensors import weight_files

    names = file_sizes(file.parent, file.parent.iterdir())
    if "config.json" not in names:
        raise StrataError(f"cannot import {file}: there is no config.json beside it")
    if file.name not in (files := weight_files(file.parent, names)):
        raise StrataError(f"cannot import {file}: the model of its folder is in {files[0]}")


def mtp_in_repository(name: HubName, model: str, sizes: Mapping[str, int]) -> HubName | None:
    mtp = mtp_beside(model, sizes)
    return name.root.inner(mtp) if mtp else None


def _to_download(commit: hub.Commit, paths: list[str]) -> tuple[DiskNeed, ...]:
    size = hub.bytes_to_fetch(commit, paths)
    return (DiskNeed("download", hub.cache_folder(), size),) if size else ()


@dataclasses.dataclass(frozen=True)
class GgufInHub(Found):
    commit: hub.Commit
    shards: list[str]

    def mtp_beside(self) -> HubName | None:
        return mtp_in_repository(self.commit.name, self.shards[0], self.commit.sizes)

    def _open(self) -> ModelFile:
        return open_gguf(hub.download(self.commit, self.shards) / self.shards[0])

    def _outline(self) -> Outline:
        file = join_shards([self._hollow(shard) for shard in self.shards])
        return Outline(file, _to_download(self.commit, self.shards))

    def _hollow(self, shard: str) -> Shard:
        path, size = Path(self.commit.name.repo, shard), self.commit.sizes[shard]
        with about(path), open_start(self.commit, shard) as stream:
            header = read_header(stream, size)
            check_whole(path, header, size)
            return hollow_shard(path, header)


@dataclasses.dataclass(frozen=True)
class SafetensorsInHub(Found):
    commit: hub.Commit

    def _open(self) -> ModelFile:
        from strata_jax.weights.importer.tensors import check_side_files, import_model

        target, names = import_path(self.commit.name), self.commit.sizes
        check_room(target.parent, 0, CACHE_VARIABLE)
        weights = check_side_files(self._side_files(), names)  # so that a refusal costs no large download
        import_model(hub.download(self.commit, weights), names, target)
        return open_gguf(target)

    def _outline(self) -> Outline:
        from strata_jax.weights.importer.tensors import weight_files

        commit, folder = self.commit, self._side_files()
        target = import_path(commit.name)
        file, disk = outline_import(folder, commit.sizes, target, lambda path: open_start(commit, path.name))
        return Outline(file, _to_download(commit, weight_files(folder, commit.sizes)) + disk)

    def _side_files(self) -> Path:
        """Downloads the config and the tokenizer. Returns their folder."""
        from strata_jax.weights.importer.tensors import SIDE_FILES

        paths = [path for pattern in SIDE_FILES for path in fnmatch.filter(self.commit.sizes, pattern)]
        return hub.download(self.commit, paths, quiet=True)


def find_in_hub(name: HubName, wanted: Wanted) -> Found:
    if is_gguf(name.path) and certain_kind(name.path) is Kind.PROJECTOR:
        raise not_a_model(name, Kind.PROJECTOR)
    # Only a file's own name is answered by the cache alone, which may lack a better match for a tag.
    for spelling in hub.spellings(name):
        snapshot = hub.snapshot(spelling)
        if snapshot and set(shard_names(name.path)) <= _held(snapshot).keys():
            return _gguf_in_snapshot(spelling, snapshot, wanted)
    try:
        cached, lack = _in_cache(name, wanted), None
    except StrataError as error:
        cached, lack = None, error
    try:
        # A rate limit can last minutes, which only a model that is not here yet is worth.
        commit = hub.list_commit(name, is_patient=cached is None)
    except StrataError as failure:
        if cached is None:
            raise StrataError(f"{failure}; {lack}") from None
        return _without_hub(cached, failure)
    if may_import(name, wanted) and is_safetensors(commit.sizes):
        return SafetensorsInHub(hub.where_most_is_cached(commit, list(commit.sizes)))
    shards = _shards(name, commit.sizes, wanted)
    if missing := [shard for shard in shards if shard not in commit.sizes]:
        raise StrataError(f"{name.root} has no file {missing[0]}")
    return GgufInHub(hub.where_most_is_cached(commit, shards), shards)


def _shards(name: HubName, sizes: Mapping[str, int], wanted: Wanted) -> list[str]:
    """The paths of the GGUF that the name means. They may not all be among `sizes`."""
    prefix = f"{name.path}/" if name.path else ""
    inside = {path.removeprefix(prefix): size for path, size in sizes.items() if path.startswith(prefix)}
    if name.path and not inside:
        return shard_names(name.path)
    return shard_names(prefix + choose(name, inside, wanted))


def _in_cache(name: HubName, wanted: Wanted) -> GgufOnDisk | Path:
    """The GGUF that the hub's cache has for the name, or its folder of safetensors. An error says what it lacks."""
    lacks = []
    for spelling in hub.spellings(name):
        if (snapshot := hub.snapshot(spelling)) is None:
            continue
        try:
            if not _stands_for_safetensors(spelling, snapshot, wanted):
                return _gguf_in_snapshot(spelling, snapshot, wanted)
            _check_importable(spelling, snapshot)
            return snapshot
        except StrataError as lack:
            lacks.append(lack)
    raise lacks[0] if lacks else StrataError("it is not in the hub's cache")


def _without_hub(cached: GgufOnDisk | Path, failure: StrataError) -> Found:
    if not hub.is_offline():
        say(f"{failure}; using {cached if isinstance(cached, Path) else cached.path}")
    # The cache may lack a file that it knows nothing of, so its import does not take the repository's name.
    return safetensors_in(cached) if isinstance(cached, Path) else cached


def _held(snapshot: Path) -> dict[str, int]:
    return file_sizes(snapshot, snapshot.rglob("*"))


def _stands_for_safetensors(name: HubName, snapshot: Path, wanted: Wanted) -> bool:
    held = _held(snapshot)
    return may_import(name, wanted) and (is_safetensors(held) or not any(map(is_gguf, held)))


def _gguf_in_snapshot(name: HubName, snapshot: Path, wanted: Wanted) -> GgufOnDisk:
    """It must have all its shards."""
    sizes = _held(snapshot)
    try:
        shards = _shards(name, sizes, wanted)
    except StrataError as lack:
        raise StrataError(f"in the hub's cache, {lack}") from None
    _require(shards, sizes)
    return GgufOnDisk(snapshot / shards[0], lambda: mtp_in_repository(name, shards[0], sizes))


def _check_importable(name: HubName, snapshot: Path) -> None:
    from strata_jax.weights.importer.tensors import SIDE_FILES, weight_files

    held = _held(snapshot)
    if "config.json" not in held:
        raise StrataError("the hub's cache has neither a GGUF file of it nor its config.json")
    _require(["tokenizer.json"], held)
    weight_files(snapshot, held)  # refuses if one is missing
    hub.check_snapshot(name, SIDE_FILES)


def _require(needed: list[str], held: Collection[str]) -> None:
    if missing := [path for path in needed if path not in held]:
        raise StrataError(f"the hub's cache lacks {missing[0]}")


def open_model(text: str) -> ModelFile:
    return find_model(text).open()


def open_mtp(text: str) -> ModelFile:
    return find_mtp(text).open()


def find_model(text: str) -> Found:
    return _find(text, Kind.MODEL)


def find_mtp(text: str) -> Found:
    return _find(text, Kind.MTP)


def _find(text: str, wanted: Wanted) -> Found:
    with reading(text):
        name = parse_name(text)
        if isinstance(name, DiskName):
            return find_on_disk(name, wanted)
        if may_import(name, wanted) and (kept := kept_import(name)):
            return GgufOnDisk(kept)

        return find_in_hub(name, wanted)
