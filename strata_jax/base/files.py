"""Users' paths and text files, and our cache folder."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import webencodings

from strata_jax.base.errors import StrataError, brief

CACHE_VARIABLE = "STRATA_JAX_CACHE"
MAX_TEXT_BYTES = 64 << 20
_READ_BYTES = 1 << 20  # `read` sets aside as much as it is asked for

Pathlike = str | os.PathLike[str]


def user_path(name: Pathlike) -> Path:
    """Return `name` with `~` expanded. It need not exist, but the system can be asked whether it does."""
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
    """Return the folder for one kind of cached file. It may not exist yet."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    try:
        return user_path(os.environ.get(CACHE_VARIABLE) or f"{home}/strata-jax") / name
    except StrataError as error:
        raise StrataError(f"{error}; set {CACHE_VARIABLE} to a folder for the cache") from None


def text_from(data: bytes, source: str, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Decode UTF-8, or what a byte-order mark says. Line ends become `\\n`."""
    if len(data) > max_bytes:
        raise StrataError(f"{source} is larger than the limit of {max_bytes >> 20} MiB")
    try:
        text: str = webencodings.decode(data, "utf-8", errors="strict")[0]
    except UnicodeDecodeError as error:
        raise StrataError(f"{source} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


@contextlib.contextmanager
def reading(name: object) -> Iterator[None]:
    """Turn an OSError into one line about its file, or else about `name`."""
    try:
        yield
    except OSError as error:
        raise StrataError(f"cannot read {error.filename or name}: {error.strerror or error}") from None


def read_text(path: Pathlike, max_bytes: int = MAX_TEXT_BYTES) -> str:
    data = bytearray()
    with reading(path), user_path(path).open("rb") as file:  # it may be a pipe, which has no size
        while len(data) <= max_bytes and (more := file.read(_READ_BYTES)):
            data += more
    return text_from(bytes(data), str(path), max_bytes)
