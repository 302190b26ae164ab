"""Reading users' text files, writing files whole or not at all, and the cache folder."""

import codecs
import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from strata_jax.base.errors import StrataError

MAX_TEXT_BYTES = 64 << 20

Pathlike = str | os.PathLike[str]


def cache_folder(name: str) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("STRATA_JAX_CACHE") or home / "strata-jax") / name


def decode_text(data: bytes, source: str) -> str:
    """UTF-8, or UTF-16 with a byte-order mark; the mark is dropped and line ends become `\\n`."""
    if len(data) > MAX_TEXT_BYTES:
        raise StrataError(f"{source} is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB")
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise StrataError(f"{source} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None
    if "\0" in text:
        raise StrataError(f"{source} is not UTF-8 text (it has NUL bytes); save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Pathlike) -> str:
    try:
        with Path(path).expanduser().open("rb") as file:
            return decode_text(file.read(MAX_TEXT_BYTES + 1), str(path))
    except OSError as error:
        raise StrataError(f"cannot read {path}: {error.strerror}") from None


@contextlib.contextmanager
def staged(path: Pathlike) -> Iterator[Path]:
    """A temporary name for a file or folder, which becomes `path` if the block ends well."""
    target = Path(path).expanduser().absolute()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=f".{target.name}.", suffix=".partial", dir=target.parent))
        try:
            yield folder / "unfinished"
            _replace(folder / "unfinished", target, folder / "previous")
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    except OSError as error:
        raise StrataError(f"cannot write {path}: {error.strerror or error}") from None


def _replace(new: Path, target: Path, aside: Path) -> None:
    if not (new.is_dir() and target.is_dir()):
        new.replace(target)
        return
    target.rename(aside)  # a folder cannot be renamed over another
    try:
        new.rename(target)
    except BaseException:
        aside.rename(target)
        raise


def write_text(path: Pathlike, text: str) -> None:
    with staged(path) as partial:
        partial.write_text(text, encoding="utf-8")
