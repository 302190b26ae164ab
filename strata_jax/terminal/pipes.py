"""Telling text that was piped to this command from a standard input that it only inherited.

A program that starts us often leaves a pipe open and never writes to it. Reading that would wait for ever.
"""

import contextlib
import os
import select
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

from strata_jax.base.notes import say

_PATIENCE_S = 2.0
_PROCESSES = Path("/proc")


def has_input_for_us(prompt_file: str | None) -> bool:
    """Whether a command that has a prompt already should read standard input too. It may wait a little."""
    try:
        descriptor = sys.stdin.fileno()
        status = os.fstat(descriptor)
    except (AttributeError, OSError, ValueError):  # it is closed
        return False
    if prompt_file and os.path.exists(prompt_file) and os.path.samestat(os.stat(prompt_file), status):
        return False  # it has been read, as /dev/stdin
    if stat.S_ISREG(status.st_mode):
        return _is_unread(descriptor, status.st_size)
    if stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode):
        return _is_written(descriptor)
    return False  # a terminal, or the device that nohup leaves, which cannot be read


def _is_unread(descriptor: int, size: int) -> bool:
    """In `while read ...; done < file`, the rest of the file is the loop's."""
    position = os.lseek(descriptor, 0, os.SEEK_CUR)
    if 0 < position < size:
        say("standard input is left alone, since another program is part of the way through that file")
    return position == 0


def _is_written(descriptor: int) -> bool:
    if _is_ready(descriptor, _PATIENCE_S):
        return True
    if _comes_from_a_pipeline(descriptor):
        say("waiting for the text on standard input")
        return True
    if _is_ready(descriptor, 0):  # its writer ended while we looked for it
        return True
    say(f"standard input is left alone, since it was silent for {_PATIENCE_S:g} s")
    return False


def _is_ready(descriptor: int, timeout: float) -> bool:
    """Whether it has bytes, or has ended."""
    return bool(select.select([descriptor], [], [], timeout)[0])


def _comes_from_a_pipeline(descriptor: int) -> bool:
    """Whether a command beside this one holds the other end, as in `slow | strata-jax`. Only Linux tells.

    If a program that started us holds it, that program is most likely waiting for us to end.
    """
    try:
        pipe = os.readlink(_PROCESSES / "self" / "fd" / str(descriptor))
        writers = {process.name for process in _PROCESSES.glob("[0-9]*") if _writes_to(process, pipe)}
    except OSError:
        return False
    return bool(writers) and writers.isdisjoint(_lineage())


def _writes_to(process: Path, pipe: str) -> bool:
    with contextlib.suppress(OSError):  # it is another user's, or has ended
        for link in (process / "fd").iterdir():
            with contextlib.suppress(OSError):  # it was closed meanwhile
                # A link's own mode says how its file was opened.
                if os.readlink(link) == pipe and link.lstat().st_mode & stat.S_IWUSR:
                    return True
    return False


def _lineage() -> Iterator[str]:
    """The ids of this process, its parent, and so on."""
    process = str(os.getpid())
    with contextlib.suppress(OSError):  # the first process has the parent 0, which has no folder
        while True:
            yield process
            after_name = (_PROCESSES / process / "stat").read_bytes().rpartition(b")")[2]
            process = after_name.split()[1].decode()
