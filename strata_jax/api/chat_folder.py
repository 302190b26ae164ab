"""The folder of a saved conversation. A save replaces an earlier one in one step, and touches nothing else in it.

The manifest names the subfolder that holds its state, and each save makes a new one. So renaming the manifest
is the step. A subfolder has an inventory of what we wrote there, which is our only licence to remove it.
"""

import contextlib
import hashlib
import json
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from strata_jax.base import stored
from strata_jax.base.errors import StrataError
from strata_jax.base.paths import Pathlike
from strata_jax.base.writing import Workroom, publish, workroom
from strata_jax.weights import orbax_arrays

FORMAT = stored.StoredFormat("conversation", version=3, max_bytes=1 << 30)
MANIFEST = "conversation.json"
_FIRST_STATE = "state"  # version 1 has no other, and no inventory
_INVENTORY = "strata-jax-inventory.json"


class _Inventory(stored.StoredModel):
    folder: str  # so that a copy under another name is not ours
    entries: dict[str, str | None]  # each file's SHA-256, and None for a folder


def write_folder(path: Pathlike, fields: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    """The manifest gets the name of the arrays' subfolder as `state`."""
    state = f"state-{secrets.token_hex(8)}" if arrays else None
    manifest = FORMAT.dumps({**fields, "state": state})
    with workroom(path) as room:
        earlier = _earlier_version(path, room.target)
        (new := room.folder / "unfinished").mkdir()
        (new / MANIFEST).write_text(manifest)
        if state:
            orbax_arrays.save(new / state, arrays)
            (new / state / _INVENTORY).write_text(_inventory(new / state, _entries(new / state)))
        if earlier is None:
            publish(new, room.target)
            return
        if earlier == 1:
            _take_stock_of_first_state(room)
        for name in filter(None, [state, MANIFEST]):
            publish(new / name, room.target / name)
        for folder in room.target.glob("state*"):
            if folder.name != state and _is_all_ours(folder):
                with contextlib.suppress(OSError):  # the save is made, and the next will try again
                    folder.rename(room.folder / folder.name)


def restore(folder: Path) -> dict[str, np.ndarray]:
    """The arrays in a subfolder."""
    try:
        _verify(folder)
    except OSError as error:
        raise StrataError(f"cannot read {error.filename or folder}: {error.strerror}") from None
    return orbax_arrays.restore(folder)


def _verify(folder: Path) -> None:
    found = _entries(folder)
    for name, digest in _read_inventory(folder).entries.items():
        if digest and (name not in found or _digest(found[name]) != digest):
            raise stored.damaged(folder, f"{name} {'has changed' if name in found else 'is missing'}")


def _earlier_version(path: Pathlike, folder: Path) -> int | None:
    """Of the save that is there. Anything else that is there is refused."""
    if not folder.exists():
        return None
    if not (folder / MANIFEST).is_file():
        raise StrataError(f"{path} exists already; remove it or choose another name")
    try:
        version: int = FORMAT.read_json(folder / MANIFEST)["version"]
    except StrataError as error:
        raise StrataError(f"{path} exists already, and is left as it is: {error}") from None
    return version


def _entries(folder: Path) -> dict[str, Path]:
    found = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*")}
    return {name: path for name, path in found.items() if name != _INVENTORY}


def _digest(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _inventory(folder: Path, entries: Mapping[str, Path]) -> str:
    digests = {name: _digest(path) for name, path in sorted(entries.items())}
    return json.dumps({"folder": folder.name, "entries": digests}) + "\n"


def _read_inventory(folder: Path) -> _Inventory:
    return stored.checked(folder / _INVENTORY, _Inventory, stored.read_json(folder / _INVENTORY))


def _take_stock_of_first_state(room: Workroom) -> None:
    """Only while the old manifest is there is it known that `state` is ours."""
    folder = room.target / _FIRST_STATE
    own = {name: path for name, path in _entries(folder).items() if orbax_arrays.is_own_name(name)}
    if own and not folder.is_symlink():
        (room.folder / _INVENTORY).write_text(_inventory(folder, own))
        publish(room.folder / _INVENTORY, folder / _INVENTORY)


def _is_all_ours(folder: Path) -> bool:
    if folder.is_symlink() or not (folder / _INVENTORY).is_file():
        return False
    try:
        inventory = _read_inventory(folder)
    except StrataError:
        return False
    return inventory.folder == folder.name and _entries(folder).keys() <= inventory.entries.keys()
