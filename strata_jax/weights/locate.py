"""From the name that a user gave to a mapped model: a path or `hf://`, GGUF or safetensors.

The importer and the hub's client are imported where they are used, since most runs need neither.
"""

import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from strata_jax.base.errors import StrataError
from strata_jax.base.notes import say
from strata_jax.base.paths import CACHE_VARIABLE, cache_folder, user_path
from strata_jax.weights.checkpoint import is_checkpoint, open_checkpoint
from strata_jax.weights.model_file import ModelFile, open_gguf, shard_names
from strata_jax.weights.room import check_room

HUB = "hf://"
_IMPORT_VERSION = 2  # raise it when the importer's output changes
_LABEL_BYTES = 100  # of a folder's name in its import's, which must stay within a file name's 255
_HUB_WORD = re.compile(r"(?!.*(--|\.\.))\w([\w.-]{0,94}\w)?", re.ASCII)  # the hub's rule for an org or a repo


def open_model(name: str) -> ModelFile:
    try:
        path = _from_hub(name) if name.lower().startswith(HUB) else _from_disk(user_path(name))
    except OSError as error:
        raise StrataError(f"cannot read {error.filename or name}: {error.strerror}") from None
    return open_checkpoint(path) if path.is_dir() else open_gguf(path)


def _only_gguf(names: Iterable[str], where: str) -> str:
    models = sorted({shard_names(name)[0] for name in names if name.lower().endswith(".gguf")})
    if not models:
        raise StrataError(f"{where} has neither a GGUF file nor safetensors with a config.json")
    if len(models) > 1:
        raise StrataError(f"{where} has {len(models)} GGUF models; name one, such as {where}/{models[0]}")
    return models[0]


def _is_safetensors(names: Iterable[str]) -> bool:
    top = [name for name in names if "/" not in name]
    return "config.json" in top and any(name.endswith(".safetensors") for name in top)


def _import_path(label: str, version: int = _IMPORT_VERSION) -> Path:
    return cache_folder("imports") / f"{label}.v{version}.Q8_0.gguf"


def _from_disk(path: Path) -> Path:
    if not path.exists():
        raise StrataError(f"there is no file {path}; a model is a path, or {HUB}org/repo")
    if path.suffix == ".safetensors" and not path.is_dir():
        return _from_weights(path)
    if not path.is_dir() or is_checkpoint(path):
        return path
    names = _file_names(path)
    return _from_safetensors(path) if _is_safetensors(names) else path / _only_gguf(names, str(path))


def _file_names(folder: Path) -> list[str]:
    return sorted(file.name for file in folder.iterdir() if file.is_file())


def _from_weights(file: Path) -> Path:
    """A file of a model stands for its folder. Any other would silently name weights that are not its own."""
    from strata_jax.weights.tensor_import import weight_files

    names = _file_names(file.parent)
    if "config.json" not in names:
        raise StrataError(f"cannot import {file}: there is no config.json beside it")
    if file.name not in (files := weight_files(file.parent, names)):
        raise StrataError(f"cannot import {file}: the model of its folder is in {files[0]}")
    return _from_safetensors(file.parent)


def _from_safetensors(folder: Path) -> Path:
    """The import is named for the state of the folder, so any change there makes a new one."""
    stats = {name: (folder / name).stat() for name in _file_names(folder)}
    stamp = repr([folder.resolve(), [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]])
    label = os.fsencode(folder.resolve().name)[:_LABEL_BYTES].decode(errors="ignore")
    target = _import_path(f"{label}-{hashlib.sha256(stamp.encode()).hexdigest()[:12]}")
    if not os.path.isfile(target):
        from strata_jax.weights.safetensors_import import import_model

        import_model(folder, list(stats), target)
    return target


def _from_hub(name: str) -> Path:
    parts = name[len(HUB) :].strip("/").split("/")
    is_repo = len(parts) >= 2 and all(map(_HUB_WORD.fullmatch, parts[:2]))
    repo, file = "/".join(parts[:2]), "/".join(parts[2:])
    if not is_repo or {"", ".", ".."} & set(parts) or not file.isprintable() or file.endswith(".safetensors"):
        raise StrataError(f"{name!r:.200} is not of the form {HUB}org/repo or {HUB}org/repo/file.gguf")
    if not file and (kept := _kept_import(repo, _IMPORT_VERSION)):
        return kept

    from strata_jax.weights import hub

    if file and (cached := hub.cached(repo, shard_names(file))):
        return cached
    try:
        sizes = hub.list_files(repo)
    except StrataError as failure:
        return _without_hub(repo, file, failure)
    if not file and _is_safetensors(sizes):
        return _download_and_import(repo, sizes)
    names = shard_names(file or _only_gguf(sizes, name))
    if missing := [shard for shard in names if shard not in sizes]:
        raise StrataError(f"{HUB}{repo} has no file {missing[0]}")
    return hub.download(repo, {shard: sizes[shard] for shard in names}) / names[0]


def _kept_import(repo: str, version: int) -> Path | None:
    try:
        path = _import_path(repo.replace("/", "--"), version)
    except StrataError:  # there is no cache, and a repository of GGUF files needs none
        return None
    return path if os.path.isfile(path) else None


def _download_and_import(repo: str, sizes: dict[str, int]) -> Path:
    """The small files come first, so that a refusal costs no large download."""
    from strata_jax.weights import hub
    from strata_jax.weights.safetensors_import import SIDE_FILES, check_side_files, import_model

    target = _import_path(repo.replace("/", "--"))
    check_room(target.parent, 0, CACHE_VARIABLE)
    side = {name: sizes[name] for name in SIDE_FILES if name in sizes}
    weights = {name: sizes[name] for name in check_side_files(hub.download(repo, side, quiet=True), sizes)}
    import_model(hub.download(repo, side | weights), sizes, target)
    return target


def _without_hub(repo: str, file: str, failure: StrataError) -> Path:
    """What the hub's cache holds; or else an earlier release's import, which is better than no model."""
    from strata_jax.weights import hub

    try:
        path = _in_hub_cache(repo, file)
    except StrataError as lack:
        older = (_kept_import(repo, version) for version in range(_IMPORT_VERSION - 1, 0, -1))
        if file or (kept := next(filter(None, older), None)) is None:
            raise StrataError(f"{failure}; {lack}") from None
        say(f"{failure}; {lack}; using an earlier release's import, which had fewer checks: {kept}")
        return kept
    if not hub.is_offline():
        say(f"{failure}; using {path}")
    # The cache may lack a file that it knows nothing of, so its import does not take the repository's name.
    return _from_safetensors(path) if path.is_dir() else path


def _in_hub_cache(repo: str, file: str) -> Path:
    """A GGUF file with all its shards, or a folder with all that an import needs."""
    from strata_jax.weights import hub

    if (folder := hub.snapshot(repo)) is None:
        raise StrataError("it is not in the hub's cache")
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    if file or (any(name.lower().endswith(".gguf") for name in names) and not _is_safetensors(names)):
        shards = shard_names(file or _only_gguf(names, f"{HUB}{repo}"))
        _require(shards, names)
        return folder / shards[0]

    from strata_jax.weights.safetensors_import import SIDE_FILES
    from strata_jax.weights.tensor_import import weight_files

    if "config.json" not in names:
        raise StrataError("the hub's cache has neither a GGUF file of it nor its config.json")
    _require(["tokenizer.json"], names)
    weight_files(folder, names)  # refuses if one is missing
    hub.check_snapshot(repo, SIDE_FILES)
    return folder


def _require(needed: list[str], cached: list[str]) -> None:
    if missing := [name for name in needed if name not in cached]:
        raise StrataError(f"the hub's cache lacks {missing[0]}")
