"""Noticing that a mapped file has changed: reading it would give other weights, or end the process."""

import os
import weakref
from collections.abc import Iterable
from pathlib import Path

from strata_jax.base.errors import StrataError


class MappedFile:
    """What a file was like when it was mapped. One that is renamed over it, or removed, leaves the mapping alone."""

    def __init__(self, path: Path, descriptor: int, *, hold: bool) -> None:
        """With `hold` it is followed when it is moved. A checkpoint has too many files to keep them open."""
        self._path, self._then = path, os.fstat(descriptor)
        self._handle: Path | int = path.resolve()
        if hold:
            self._handle = os.dup(descriptor)
            weakref.finalize(self, os.close, self._handle)

    def check(self) -> None:
        try:
            now, then = os.stat(self._handle), self._then
        except OSError:
            return
        if os.path.samestat(now, then) and (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
            how = "cut short" if now.st_size < then.st_size else "overwritten"
            raise StrataError(
                f"{self._path} has been {how} since it was loaded; load it again, "
                "and replace a model in use only by renaming another over it"
            )


def check_unchanged(files: Iterable[MappedFile]) -> None:
    for file in files:
        file.check()
