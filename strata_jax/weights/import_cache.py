"""Where imports of safetensors are kept, so that each is made once."""

import hashlib
import os
from pathlib import Path

from strata_jax.base.errors import StrataError
from strata_jax.base.paths import cache_folder
from strata_jax.weights.names import MAIN, HubName

_VERSION = 2  # raise it when the importer's output changes
_LABEL_BYTES = 100  # of a folder's name in its import's, which must stay within a file name's 255


def folder_import_path(folder: Path) -> Path:
    """The import is named for the state of the folder, so any change there makes a new one."""
    stats = {file.name: file.stat() for file in sorted(folder.iterdir()) if file.is_file()}
    stamp = repr([folder.resolve(), [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]])
    label = os.fsencode(folder.resolve().name)[:_LABEL_BYTES].decode(errors="ignore")
    return _path(f"{label}-{_digest(stamp)}", _VERSION)


def import_path(name: HubName, version: int = _VERSION) -> Path:
    label = name.repo.replace("/", "--")
    return _path(label if name.revision == MAIN else f"{label}@{_digest(name.revision)}", version)


def kept_import(name: HubName, version: int = _VERSION) -> Path | None:
    try:
        path = import_path(name, version)
    except StrataError:  # there is no cache, and a repository of GGUF files needs none
        return None
    return path if os.path.isfile(path) else None


def earlier_import(name: HubName) -> Path | None:
    """The newest that an earlier release made."""
    earlier = (kept_import(name, version) for version in range(_VERSION - 1, 0, -1))
    return next(filter(None, earlier), None)


def _path(label: str, version: int) -> Path:
    return cache_folder("imports") / f"{label}.v{version}.Q8_0.gguf"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
