"""Named arrays in a folder, through Orbax. All that we assume about its files is here."""

import contextlib
import errno
import logging
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from strata_jax.base.errors import StrataError
from strata_jax.base.stored import damaged

# What Orbax 0.12 writes by default.
_OWN_NAME = re.compile(
    r"_METADATA|_CHECKPOINT_METADATA|commit_success\.txt"
    r"|ocdbt\.process_0|(ocdbt\.process_0/)?(manifest\.ocdbt|d|d/[0-9a-f]{32})"
)


def save(folder: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """None of them may be empty."""
    _save(folder, arrays)


def save_raw(folder: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Save arrays of bytes so that `raw_file` is each of them, as it lies in memory.

    That holds without compression and OCDBT, but Orbax does not promise it, so it is checked.
    """
    _save(folder, arrays, use_ocdbt=False, use_compression=False)
    for name, array in arrays.items():
        file = raw_file(folder, name)
        if not (file.is_file() and file.stat().st_size and np.array_equal(np.memmap(file, mode="r"), array)):
            raise StrataError(
                "this version of Orbax does not store arrays as plain bytes; install orbax-checkpoint 0.12"
            )


def raw_file(folder: Path, name: str) -> Path:
    return folder / name / "0"


def is_own_name(relative: str) -> bool:
    """Whether `save` could have written this file or folder."""
    return _OWN_NAME.fullmatch(relative) is not None


def restore(folder: Path) -> dict[str, np.ndarray]:
    with _checkpointer() as checkpointer:
        try:
            return {
                name: np.asarray(array) for name, array in checkpointer.restore(folder.absolute()).items()
            }
        except Exception as error:  # Orbax raises plain Exception, among others
            raise damaged(folder, f"{type(error).__name__} {error!s:.150}".partition("\n")[0]) from None


def _save(folder: Path, arrays: Mapping[str, np.ndarray], **options: bool) -> None:
    with _checkpointer(**options) as checkpointer:
        try:
            checkpointer.save(folder.absolute(), dict(arrays))
        except Exception as error:
            raise _disk_error(error) or error from None


def _disk_error(error: BaseException | None) -> OSError | None:
    """TensorStore reports these as ValueError, and Orbax wraps them again."""
    codes = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.ENAMETOOLONG
    return next((OSError(code, os.strerror(code)) for code in codes if os.strerror(code) in str(error)), None)


@contextlib.contextmanager
def _checkpointer(**options: bool) -> Iterator[Any]:
    with _unheard():
        from strata_jax.weights import orbax_handler  # Orbax takes a second to import

        yield orbax_handler.checkpointer(**options)


@contextlib.contextmanager
def _unheard() -> Iterator[None]:
    """Orbax logs through absl, which configures a root logger that has no handler. That is the host's to do."""

    def is_news(record: logging.LogRecord) -> bool:
        if record.exc_info and _disk_error(record.exc_info[1]):  # it is raised as well
            return False
        return "Skipping merge of OCDBT" not in str(record.msg)  # said even when none was asked for

    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    logging.getLogger("absl").addFilter(is_news)
    try:
        yield
    finally:
        logging.getLogger("absl").removeFilter(is_news)
        logging.root.removeHandler(handler)
