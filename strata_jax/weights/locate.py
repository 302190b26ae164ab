"""From the name that a user gave to a mapped model: a path or `hf://`, GGUF or safetensors."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from strata_jax.base.errors import StrataError
from strata_jax.base.paths import cache_folder
from strata_jax.weights.checkpoint import is_checkpoint, open_checkpoint
from strata_jax.weights.model_file import ModelFile, open_gguf, shard_names

HUB = "hf://"
_IMPORT_VERSION = 1  # raise it when the importer's output changes


def open_model(name: str) -> ModelFile:
    path = _from_hub(name) if name.lower().startswith(HUB) else _from_disk(Path(name).expanduser())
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


def _import_path(label: str) -> Path:
    return cache_folder("imports") / f"{label}.v{_IMPORT_VERSION}.Q8_0.gguf"


def _import(folder: Path, target: Path) -> Path:
    from strata_jax.weights.safetensors_import import import_model  # most runs never need it

    import_model(folder, target)
    return target


def _from_disk(path: Path) -> Path:
    if not path.exists():
        raise StrataError(f"there is no file {path}; a model is a path, or {HUB}org/repo")
    if path.suffix == ".safetensors":
        path = path.parent
    if not path.is_dir() or is_checkpoint(path):
        return path
    files = {file.name: file.stat() for file in sorted(path.iterdir()) if file.is_file()}
    if not _is_safetensors(files):
        return path / _only_gguf(files, str(path))
    stamp = repr([path.resolve(), [(name, stat.st_size, stat.st_mtime_ns) for name, stat in files.items()]])
    target = _import_path(f"{path.resolve().name}-{hashlib.sha256(stamp.encode()).hexdigest()[:12]}")
    return target if target.exists() else _import(path, target)


def _from_hub(name: str) -> Path:
    parts = name[len(HUB) :].strip("/").split("/")
    if len(parts) < 2 or any(part in ("", ".", "..") for part in parts):
        raise StrataError(f"{name!r} is not of the form {HUB}org/repo or {HUB}org/repo/file.gguf")
    repo, file = "/".join(parts[:2]), "/".join(parts[2:])
    target = _import_path(repo.replace("/", "--"))
    if not file and target.exists():
        return target

    from strata_jax.weights import hub  # importing the hub's client takes time

    if file and (cached := hub.cached(repo, shard_names(file))):
        return cached
    sizes = hub.list_files(repo)
    if not file and _is_safetensors(sizes):
        from strata_jax.weights.safetensors_import import check_config, is_needed

        check_config(hub.download(repo, {"config.json": 0}, quiet=True))  # refuse before the large download
        needed = {path: size for path, size in sizes.items() if is_needed(path)}
        return _import(hub.download(repo, needed), target)
    names = shard_names(file or _only_gguf(sizes, name))
    if missing := [shard for shard in names if shard not in sizes]:
        raise StrataError(f"{HUB}{repo} has no file {missing[0]}")
    return hub.download(repo, {shard: sizes[shard] for shard in names}) / names[0]
