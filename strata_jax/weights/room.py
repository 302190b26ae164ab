"""Whether a cache can take a download or an import, asked before the long work."""

import shutil
import tempfile
from pathlib import Path

from strata_jax.base.errors import StrataError
from strata_jax.base.paths import Pathlike, user_path
from strata_jax.base.sizes import format_gb


def no_room(folder: Pathlike, cause: object, variable: str) -> StrataError:
    return StrataError(f"cannot write to {folder}: {cause}; set {variable} to a writable folder with room")


def free_bytes(folder: Path) -> int | None:
    """None on those network file systems that report no sizes."""
    disk = shutil.disk_usage(folder)
    return disk.free if disk.total else None


def check_room(folder: str | Path, size: int, variable: str) -> None:
    """Makes the folder. `variable` is the environment variable that would move it."""
    try:
        path = user_path(folder)
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
        free = free_bytes(path)
    except OSError as error:
        raise no_room(folder, error.strerror, variable) from None
    except StrataError as error:
        raise no_room(folder, error, variable) from None
    if free is not None and free < size:
        raise no_room(folder, f"{format_gb(size)} are needed, and {format_gb(free)} are free", variable)
