"""Reading users' text files, and writing files whole or not at all."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import webencodings

from strata_jax.base.errors import StrataError
from strata_jax.base.paths import Pathlike, user_path

MAX_TEXT_BYTES = 64 << 20


def text_from(data: bytes, source: str) -> str:
    """UTF-8, or what a byte-order mark says. Line ends become `\\n`."""
    if len(data) > MAX_TEXT_BYTES:
        raise StrataError(f"{source} is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB")
    try:
        text: str = webencodings.decode(data, "utf-8", errors="strict")[0]
    except UnicodeDecodeError as error:
        raise StrataError(f"{source} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Pathlike) -> str:
    try:
        with user_path(path).open("rb") as file:
            return text_from(file.read(MAX_TEXT_BYTES + 1), str(path))
    except OSError as error:
        raise StrataError(f"cannot read {path}: {error.strerror}") from None


@contextlib.contextmanager
def staged(path: Pathlike) -> Iterator[Path]:
    """A temporary name for a file or folder, which becomes `path` if the block ends well."""
    target = user_path(path).absolute()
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
