"""Where imports of safetensors are kept, so that each is made once."""

import hashlib
import os
from pathlib import Path

from strata_jax.base.errors import StrataError
from strata_jax.base.files import cache_folder
from strata_jax.weights.names import MAIN, HubName

NAMED_TEMPLATES = "additional_chat_templates/*.jinja"  # all that an import reads from a subfolder

_VERSION = 3  # raise it when the importer's output changes
_LABEL_BYTES = 100  # of a folder's name in its import's, which must stay within a file name's 255


def folder_import_path(folder: Path) -> Path:
    """The import is named for the state of the folder, so any change there makes a new one."""
    files = sorted([*folder.iterdir(), *folder.glob(NAMED_TEMPLATES)])
    stats = {str(file.relative_to(folder)): file.stat() for file in files if file.is_file()}
    stamp = repr([folder.resolve(), [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]])
    label = os.fsencode(folder.resolve().name)[:_LABEL_BYTES].decode(errors="ignore")
    return _path(f"{label}-{_digest(stamp)}")


def import_path(name: HubName) -> Path:
    label = name.repo.lower().replace("/", "--")  # the hub ignores a name's letter case
    return _path(label if name.revision == MAIN else f"{label}@{_digest(name.revision)}")


def kept_import(name: HubName) -> Path | None:
    """Only this importer's counts: an earlier one left out, or got wrong, something that this one applies."""
    try:
        path = import_path(name)
    except StrataError:  # there is no cache, and a repository of GGUF files needs none
        return None
    return path if os.path.isfile(path) else None


def _path(label: str) -> Path:
    return cache_folder("imports") / f"{label}.v{_VERSION}.Q8_0.gguf"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
