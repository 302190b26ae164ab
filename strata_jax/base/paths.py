"""The names of users' files, and of our cache folder."""

import os
from pathlib import Path

from strata_jax.base.errors import StrataError
from strata_jax.base.quoting import brief

CACHE_VARIABLE = "STRATA_JAX_CACHE"

Pathlike = str | os.PathLike[str]


def user_path(name: Pathlike) -> Path:
    """`name` with `~` expanded. It need not exist, but the system can be asked whether it does."""
    if not isinstance(name, str | os.PathLike) or not os.fspath(name):
        raise StrataError(f"{brief(name)} is not the name of a file")
    try:
        path = Path(os.path.expanduser(os.fsdecode(name)))
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        if path.parts and path.parts[0].startswith("~") and not os.path.lexists(path.parts[0]):
            raise StrataError(f"cannot use {name}: no home folder is known for {path.parts[0]}") from None
    except OSError as error:
        raise StrataError(f"cannot use {name}: {error.strerror}") from None
    except ValueError:  # a NUL, or half a surrogate pair
        raise StrataError(f"{brief(name)} is not the name of a file") from None
    return path


def cache_folder(name: str) -> Path:
    """Where one kind of cached file goes. It may not exist yet."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    try:
        return user_path(os.environ.get(CACHE_VARIABLE) or f"{home}/strata-jax") / name
    except StrataError as error:
        raise StrataError(f"{error}; set {CACHE_VARIABLE} to a folder for the cache") from None
