"""Writing a file or a folder whole or not at all, whenever the writer dies and whoever else is writing.

A writer holds a lock file for its target, works in a hidden folder beside it, and renames the result into
place. The system frees a dead writer's lock, which tells the next writer that its folder is a leftover.
"""

import contextlib
import errno
import fcntl
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from strata_jax.base.display import format_gb
from strata_jax.base.errors import StrataError
from strata_jax.base.files import Pathlike, user_path
from strata_jax.base.notices import say

_TEMPORARY = re.compile(r"(?P<stem>\.strata-jax-[0-9a-f]{16})(\.lock|-\w+\.partial)")
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)  # some network file systems


class Staging(NamedTuple):
    folder: Path  # on the target's file system; it is removed with all that is left in it
    target: Path  # with links followed, so that a link stays a link


def write_text(path: Pathlike, text: str) -> None:
    with staged(path) as partial:
        partial.write_text(text, encoding="utf-8")


@contextlib.contextmanager
def staged(path: Pathlike) -> Iterator[Path]:
    """Yield a temporary name for a file or folder, which becomes `path` if the block ends well.

    A file is replaced, but never a folder that holds anything. The block may read `path`, and nobody will have
    written it in between.
    """
    with staging(path) as area:
        yield area.folder / "unfinished"
        publish(area.folder / "unfinished", area.target)


@contextlib.contextmanager
def staging(path: Pathlike) -> Iterator[Staging]:
    """Lock `path`, and yield a folder to work in. An OSError in the block is reported as a failure to write it."""
    given = user_path(path)
    if given.exists() and not (given.is_file() or given.is_dir()):
        raise StrataError(f"cannot write {path}: it is a device or a pipe, not a file")
    try:
        target = given.resolve()
        # A hash, since the target's name may already be as long as a name can be.
        stem = f".strata-jax-{hashlib.sha256(os.fsencode(target.name.lower())).hexdigest()[:16]}"
        target.parent.mkdir(parents=True, exist_ok=True)
        clear_leftovers(target.parent)
        with _locked(target.parent / f"{stem}.lock", waiting_for=path):
            folder = tempfile.mkdtemp(prefix=f"{stem}-", suffix=".partial", dir=target.parent)
            try:
                yield Staging(Path(folder), target)
            finally:
                shutil.rmtree(folder, ignore_errors=True)
    except OSError as error:
        raise StrataError(f"cannot write {path}: {error.strerror or error}") from None


def publish(new: Path, target: Path) -> None:
    """Rename, with the bytes on the disk first, so that a power cut too leaves the old or the new."""
    for path in [*new.rglob("*"), new]:
        _sync(path)
    keep_mode(target, new)
    new.replace(target)
    _sync(target.parent)


def keep_mode(old: Path, new: Path) -> None:
    """Give a new file the permissions of the one that it replaces, if there is one."""
    if old.is_file() and new.is_file():
        with contextlib.suppress(OSError):  # not every file system has modes
            shutil.copymode(old, new)


def _sync(path: Path) -> None:
    # A folder may be writable and not readable, and not every file system can sync one.
    tolerated = [OSError] if path.is_dir() else []
    with contextlib.suppress(*tolerated):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def is_temporary(name: str) -> bool:
    return _TEMPORARY.fullmatch(name) is not None


def clear_leftovers(folder: Path) -> None:
    """Remove what dead writers left in the folder. What cannot be removed costs only space."""
    matches = [_TEMPORARY.fullmatch(path.name) for path in folder.glob(".strata-jax-*")]
    for stem in {match["stem"] for match in matches if match}:
        with contextlib.suppress(OSError), _locked(folder / f"{stem}.lock", waiting_for=None):
            for leftover in folder.glob(f"{stem}-*.partial"):
                shutil.rmtree(leftover)


@contextlib.contextmanager
def _locked(path: Path, *, waiting_for: Pathlike | None) -> Iterator[None]:
    """Hold a lock file, which exists only meanwhile. With nothing to wait for, a busy lock is an OSError."""
    while True:
        with open(path, "ab", opener=_open_lock) as file:
            _acquire(file, waiting_for)
            if not _is_at(file, path):  # the holder before us has removed it
                continue
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    path.unlink()
                    fcntl.flock(file, fcntl.LOCK_UN)  # a forked child may have it open too
            return


def _open_lock(name: str, flags: int) -> int:
    """Open a lock file for writing, as NFS needs. Another user's may only be read, which is enough on a local disk."""
    try:
        return os.open(name, flags | os.O_NOFOLLOW, 0o666)
    except PermissionError:
        return os.open(name, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)


def _acquire(file: IO[bytes], waiting_for: Pathlike | None) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if waiting_for is None or error.errno not in (errno.EWOULDBLOCK, *_NO_LOCKS):
            raise
        if error.errno == errno.EWOULDBLOCK:
            say(f"waiting for another writer of {waiting_for}")
            fcntl.flock(file, fcntl.LOCK_EX)


def _is_at(file: IO[bytes], path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def no_room(folder: Pathlike, cause: object, variable: str) -> StrataError:
    return StrataError(f"cannot write to {folder}: {cause}; set {variable} to a writable folder with room")


def free_bytes(folder: Path) -> int | None:
    """Return a disk's free bytes, or None on those network file systems that report no sizes."""
    disk = shutil.disk_usage(folder)
    return disk.free if disk.total else None


def check_room(folder: str | Path, size: int, variable: str) -> None:
    """Make the folder, and raise unless it can take `size` bytes. The environment's `variable` would move it."""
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
