"""Versioned folders of Orbax arrays, which appear whole or not at all."""

import contextlib
import errno
import json
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from strata_jax.base.errors import StrataError
from strata_jax.base.files import staged
from strata_jax.base.paths import Pathlike


class Kind(NamedTuple):
    name: str
    manifest: str
    version: int


@contextlib.contextmanager
def writing(path: Pathlike, kind: Kind, manifest: dict[str, Any], *, replace: bool = False) -> Iterator[Path]:
    """A folder to fill. The manifest is written last, so an interrupted folder is never taken for finished."""
    target = Path(path).expanduser()
    if target.exists() and not (replace and (target / kind.manifest).exists()):
        raise StrataError(f"{path} exists already; remove it or choose another name")
    with staged(target) as folder:
        folder.mkdir()
        yield folder
        header = {"format": f"strata-jax {kind.name}", "version": kind.version}
        (folder / kind.manifest).write_text(json.dumps(header | manifest), encoding="utf-8")


@contextlib.contextmanager
def reading(folder: Path, kind: Kind) -> Iterator[dict[str, Any]]:
    """The manifest. Whatever goes wrong in the block is reported as damage to the folder."""
    if not (folder / kind.manifest).is_file():
        raise StrataError(f"{folder} is not a saved {kind.name}: it has no {kind.manifest}")
    try:
        manifest = json.loads((folder / kind.manifest).read_bytes())
        if manifest["version"] != kind.version:
            raise StrataError(
                f"{folder} is a {kind.name} of version {manifest['version']}; upgrade strata-jax to read it"
            )
        yield manifest
    except StrataError:
        raise
    except Exception as error:  # Orbax raises plain Exception, among others
        raise StrataError(
            f"the {kind.name} {folder} is damaged: {type(error).__name__} {error!s:.150}".partition("\n")[0]
        ) from None


def _checkpointer(**options: bool) -> Any:
    import orbax.checkpoint as ocp  # it takes a second to import

    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options))


def _is_news(record: logging.LogRecord) -> bool:
    """Orbax warns that there is no OCDBT database to merge, even when it was told to write none."""
    return "Skipping merge of OCDBT" not in str(record.msg)


def save_arrays(path: Path, arrays: Mapping[str, np.ndarray], **options: bool) -> dict[str, Any]:
    """Returns what `restore_arrays` needs: Orbax refuses empty arrays, so their shapes are listed instead."""
    if filled := {name: array for name, array in arrays.items() if array.size}:
        logging.getLogger("absl").addFilter(_is_news)
        try:
            _checkpointer(**options).save(path.absolute(), filled)
        except Exception as error:  # TensorStore reports a full disk as a ValueError
            for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                if os.strerror(code) in str(error):
                    raise OSError(code, os.strerror(code)) from None
            raise
        finally:
            logging.getLogger("absl").removeFilter(_is_news)
    empty = {name: [array.shape, array.dtype.name] for name, array in arrays.items() if not array.size}
    return {"filled": len(filled), "empty": empty}


def restore_arrays(path: Path, listed: Mapping[str, Any]) -> dict[str, np.ndarray]:
    filled = _checkpointer().restore(path.absolute()) if listed["filled"] else {}
    return dict(filled) | {name: np.zeros(shape, dtype) for name, (shape, dtype) in listed["empty"].items()}
