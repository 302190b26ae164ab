"""Named arrays in a folder, through Orbax. All that we assume about its files is here."""

import asyncio
import contextlib
import errno
import logging
import os
import re
import tempfile
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
import orbax.checkpoint as ocp

from strata_jax.base.errors import StrataError
from strata_jax.base.stored import damaged

# Orbax's handler of NumPy arrays, made to fail once.
#
# At the first error, Orbax closes its event loop under the other arrays' reads or writes. Each of them then
# prints a traceback, and may write into a folder that has been removed. Here all of them end first.

T = TypeVar("T")


async def _all(tasks: Iterable[Awaitable[T]]) -> list[T]:
    futures = list(map(asyncio.ensure_future, tasks))
    await asyncio.gather(*futures, return_exceptions=True)
    return [future.result() for future in futures]


class _Handler(ocp.type_handlers.NumpyHandler):
    async def serialize(
        self, values: Sequence[np.ndarray], infos: Sequence[Any], args: Any = None
    ) -> list[Any]:
        serialize = super().serialize

        async def write(i: int) -> None:
            for commit in await serialize([values[i]], [infos[i]], args and [args[i]]):
                await asyncio.to_thread(commit.result)

        await _all(map(write, range(len(values))))
        return []

    async def deserialize(self, infos: Sequence[Any], args: Any = None) -> list[np.ndarray]:
        deserialize = super().deserialize
        read = await _all(deserialize([info], args and [args[i]]) for i, info in enumerate(infos))
        return [array for (array,) in read]


def checkpointer(**options: Any) -> ocp.Checkpointer:
    unused = jax.Array, ocp.type_handlers.ArrayHandler()  # Orbax warns if there is none
    registry = ocp.type_handlers.create_type_handler_registry((np.ndarray, _Handler()), unused)
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(type_handler_registry=registry, **options))


Result = TypeVar("Result")

_PLAIN_PATH = re.compile(r"(?!.*\.__lock)[\w/. -]*", re.ASCII)
# What Orbax 0.12 writes by default.
_OWN_NAME = re.compile(
    r"_METADATA|_CHECKPOINT_METADATA|commit_success\.txt"
    r"|ocdbt\.process_0|(ocdbt\.process_0/)?(manifest\.ocdbt|d|d/[0-9a-f]{32})"
)


def save(folder: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """None of them may be empty."""
    _save(folder, arrays)
    # Orbax only warns if it cannot find what it has just written.
    if not (folder / "manifest.ocdbt").is_file():
        raise OSError("Orbax left the arrays without their index")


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
    try:
        restored = _through_orbax(folder, lambda checkpointer, path: checkpointer.restore(path))
        return {name: np.asarray(array) for name, array in restored.items()}
    except Exception as error:  # Orbax raises plain Exception, among others
        raise damaged(folder, f"{type(error).__name__} {error!s:.150}".partition("\n")[0]) from None


def _save(folder: Path, arrays: Mapping[str, np.ndarray], **options: bool) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        _through_orbax(folder, lambda checkpointer, path: checkpointer.save(path, dict(arrays)), **options)
    except Exception as error:
        raise _disk_error(error) or error from None


def _disk_error(error: BaseException | None) -> OSError | None:
    """TensorStore reports these as ValueError, and Orbax wraps them again."""
    codes = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.ENAMETOOLONG
    return next((OSError(code, os.strerror(code)) for code in codes if os.strerror(code) in str(error)), None)


def _through_orbax(folder: Path, work: Callable[[Any, Path], Result], **options: bool) -> Result:
    """On another thread, so that Ctrl-C waits for it. Interrupted, Orbax would leave its own threads writing."""

    def run() -> Result:
        with _unheard(), _plainly_named(folder.absolute()) as path:
            return work(checkpointer(**options), path)

    with ThreadPoolExecutor(1, "strata-orbax") as thread:
        return thread.submit(run).result()


@contextlib.contextmanager
def _plainly_named(folder: Path) -> Iterator[Path]:
    """Orbax takes a path for a glob and for a URL, and would lose the arrays under `Projects [2025]`."""
    if _PLAIN_PATH.fullmatch(str(folder)):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="strata-jax-") as temporary:
        (link := Path(temporary, "parent")).symlink_to(folder.parent)
        yield link / folder.name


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
