"""Finding a model by the name of a file or a folder."""

import dataclasses
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from strata_jax.base.errors import StrataError
from strata_jax.base.notes import say
from strata_jax.weights.checkpoint import is_checkpoint, open_checkpoint
from strata_jax.weights.choice import Wanted, choose, is_safetensors, mtp_beside
from strata_jax.weights.found import Found, Outline
from strata_jax.weights.gguf_names import Kind, is_gguf, list_ggufs
from strata_jax.weights.import_cache import folder_import_path
from strata_jax.weights.model_file import ModelFile, open_gguf
from strata_jax.weights.names import HUB, DiskName, Name
from strata_jax.weights.unfinished import outline_gguf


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
        from strata_jax.weights.safetensors_import import import_model

        import_model(self.folder, self.names, self.target)
        return open_gguf(self.target)

    def _outline(self) -> Outline:
        from strata_jax.weights.import_outline import outline_import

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
    from strata_jax.weights.tensor_import import weight_files

    names = file_sizes(file.parent, file.parent.iterdir())
    if "config.json" not in names:
        raise StrataError(f"cannot import {file}: there is no config.json beside it")
    if file.name not in (files := weight_files(file.parent, names)):
        raise StrataError(f"cannot import {file}: the model of its folder is in {files[0]}")
