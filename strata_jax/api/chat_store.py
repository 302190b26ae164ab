"""Saving a conversation's turns with the last one's state, and restoring them.

Any engine gets the messages. Only one with the same fingerprint gets the tokens and their state.
"""

import contextlib
import hashlib
import itertools
import json
import secrets
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, Self

import jax
import numpy as np
import pydantic
from pydantic import Field, Strict

from strata_jax.api.history import Change, Delta, Snapshot, Turn, TurnHistory
from strata_jax.api.options import Options, plain_data
from strata_jax.api.runtime import Runtime
from strata_jax.base import stored
from strata_jax.base.errors import StrataError
from strata_jax.base.files import Pathlike, user_path
from strata_jax.base.notices import say
from strata_jax.base.stored import Count, Item, Items, StoredModel, checked, damaged
from strata_jax.base.writing import Workroom, publish, workroom
from strata_jax.models.state import DRAFTING, GROWING, Saved
from strata_jax.runtime.build import Fingerprint
from strata_jax.scheduling.request import Export, Request
from strata_jax.weights import orbax_arrays

_Span = Annotated[tuple[Count, Count], Strict(False)]
_Shape = Annotated[list[Annotated[Count, Field(le=1 << 19)]], Field(max_length=4)]
_Empty = Annotated[tuple[_Shape, Literal["int8", "float16", "float32"]], Strict(False)]


def _whole_message(message: dict[str, Any]) -> dict[str, Any]:
    if not all(isinstance(message.get(key), str) for key in ("role", "content")):
        raise ValueError("a message lacks its role or its content")
    return message


_Message = Annotated[dict[str, Any], pydantic.AfterValidator(_whole_message)]


class StoredEdit(StoredModel, Generic[Item]):
    """The first `kept` items are those of the turn before."""

    kept: Count
    added: Items[Item]


class StoredTurn(StoredModel):
    messages: StoredEdit[_Message]
    tokens: StoredEdit[Count]
    decoded: StoredEdit[_Span]
    snapshots: Items[Count]


class StoredArrays(StoredModel):
    filled: Count
    empty: dict[str, _Empty]  # Orbax refuses empty arrays, so their shapes and types are listed

    @pydantic.model_validator(mode="after")
    def _are_empty(self) -> Self:
        if any(0 not in shape for shape, _ in self.empty.values()):
            raise ValueError("an array that is listed as empty is not")
        return self


class ChatManifest(StoredModel):
    fingerprint: Fingerprint
    options: dict[str, Any]
    turns: Annotated[Items[StoredTurn], Field(min_length=1)]
    snapshots: Items[Count]  # their lengths; each goes on from the one before
    arrays: StoredArrays
    state: Annotated[str, Field(pattern=r"^state-[0-9a-f]{16}$")] | None

    @pydantic.model_validator(mode="after")
    def _fits_together(self) -> Self:
        if any(a >= b for a, b in itertools.pairwise([0, *self.snapshots])):
            raise ValueError("a snapshot is no longer than the one before it")
        if any(i >= len(self.snapshots) for turn in self.turns for i in turn.snapshots):
            raise ValueError("a turn has a snapshot that is not listed")
        messages = tokens = 0
        spans: list[tuple[int, int]] = []
        for number, turn in enumerate(self.turns):
            if turn.messages.kept > messages or turn.tokens.kept > tokens or turn.decoded.kept > len(spans):
                raise ValueError(f"turn {number} keeps more than the turn before it has")
            messages = turn.messages.kept + len(turn.messages.added)
            tokens = turn.tokens.kept + len(turn.tokens.added)
            spans[turn.decoded.kept :] = turn.decoded.added
            edges = [*itertools.chain(*spans[max(0, turn.decoded.kept - 1) :]), tokens]
            if edges != sorted(edges):
                raise ValueError(f"the decoded spans of turn {number} are out of order, or pass its tokens")
        return self


class EarlierTurn(StoredModel):
    messages: Items[_Message]


class EarlierManifest(StoredModel):
    """What is read of versions 1 and 2. They do not say how their state was computed, so it is never used."""

    options: dict[str, Any]
    turns: Annotated[Items[EarlierTurn], Field(min_length=1)]


# The folder of a saved conversation. A save replaces an earlier one in one step, and touches nothing else in it.
#
# The manifest names the subfolder that holds its state, and each save makes a new one. So renaming the manifest
# is the step. A subfolder has an inventory of what we wrote there, which is our only licence to remove it.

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


_FIRST_WITH_FINGERPRINT = 3  # of the format's versions


def _export(runtime: Runtime, turn: Turn) -> list[Snapshot]:
    """The state at each of the turn's marks. Each is the parent of the next.

    It is that of the model as it is: after a turn with interventions, it is computed again without them.
    """
    snapshots: list[Snapshot] = []
    for mark in turn.marks:
        origin = turn.cut(mark, can_cut_back=runtime.can_cut_back).origin
        prompt = np.array(turn.tokens, np.int32)
        summary = runtime.run(Request(prompt=prompt, task=Export(mark), decoded=turn.decoded, origin=origin))
        (saved,), parent = summary.arrays, snapshots[-1] if snapshots else None
        if summary.length > (parent.length if parent else 0):
            if parent:
                before = {key: len(array) for key, array in parent.whole.items() if key.endswith(GROWING)}
                saved = {key: array[before.get(key, 0) :] for key, array in saved.items()}
            snapshots.append(Snapshot(parent, summary.length, saved))
    return snapshots


def _described(history: TurnHistory, snapshots: Sequence[Snapshot], runtime: Runtime) -> list[dict[str, Any]]:
    """The snapshots are of the last turn, so they serve an earlier one only if all its tokens are still there."""
    described, surviving = [], len(history.last.tokens)
    for change in reversed(history.changes):
        length = change.tokens.length
        usable = [i for i, s in enumerate(snapshots) if runtime.can_cut_back or s.length <= length]
        spans = [[span.start, span.stop] for span in change.decoded.added]
        described.append(
            {
                "messages": change.messages._asdict(),
                "tokens": change.tokens._asdict(),
                "decoded": change.decoded._replace(added=spans)._asdict(),
                "snapshots": usable if 0 < length <= surviving else [],
            }
        )
        surviving = min(surviving, change.tokens.kept)
    return described[::-1]


def write(path: Pathlike, runtime: Runtime, history: TurnHistory, options: Options) -> None:
    if jax.process_count() > 1:
        raise StrataError(
            "a conversation cannot be saved from several hosts, each of which has part of its state"
        )
    fingerprint, snapshots = runtime.fingerprint(), _export(runtime, history.last)
    arrays = {f"{i}_{key}": array for i, s in enumerate(snapshots) for key, array in s.saved.items()}
    filled = {name: array for name, array in arrays.items() if array.size}
    empty = {name: [array.shape, array.dtype.name] for name, array in arrays.items() if not array.size}
    fields = {
        "fingerprint": fingerprint.model_dump(),
        "options": plain_data(options),
        "turns": _described(history, snapshots, runtime),
        "snapshots": [snapshot.length for snapshot in snapshots],
        "arrays": {"filled": len(filled), "empty": empty},
    }
    write_folder(path, fields, filled)


def read(path: Pathlike, runtime: Runtime) -> tuple[TurnHistory, Options]:
    file = user_path(path) / MANIFEST
    if not file.is_file():
        raise StrataError(f"{path} is not a saved conversation: it has no {file.name}")
    content = FORMAT.read_json(file)
    while True:
        try:
            return _restore(file, content, runtime)
        except StrataError:
            tried, content = content, FORMAT.read_json(file)
            if str(content.get("state")) == str(tried.get("state")):  # or else a save has just taken it away
                raise


def _restore(file: Path, content: dict[str, Any], runtime: Runtime) -> tuple[TurnHistory, Options]:
    fingerprint = runtime.fingerprint()
    if content["version"] < _FIRST_WITH_FINGERPRINT:
        earlier = checked(file, EarlierManifest, content)
        options = _options(file, earlier.options)
        say(f"{file.parent} was saved by an earlier release, so its state is computed again")
        return TurnHistory.of(Turn(tuple(turn.messages)) for turn in earlier.turns), options
    manifest = checked(file, ChatManifest, content)
    options = _options(file, manifest.options)
    if differences := fingerprint.differences(manifest.fingerprint):
        say(
            f"{file.parent} differs from this engine in {', '.join(differences)}, so its state is computed again"
        )
        return TurnHistory.of_changes([Change(_edit(turn.messages)) for turn in manifest.turns]), options
    if (length := _edit(manifest.turns[-1].tokens).length) > runtime.text.context:
        raise StrataError(
            f"{file.parent} has {length} tokens, but context is {runtime.text.context}; raise context"
        )
    arrays = _arrays(file, manifest, with_drafts=fingerprint.drafts == manifest.fingerprint.drafts)
    try:
        snapshots = _snapshots(manifest.snapshots, arrays, runtime)
        return TurnHistory.of_changes(list(_changes(manifest.turns, snapshots, runtime))), options
    except StrataError as error:
        raise damaged(file, str(error)) from None


def _options(file: Path, stored: Mapping[str, Any]) -> Options:
    try:
        return Options().replace(**stored)
    except StrataError as error:
        raise damaged(file, str(error)) from None


def _edit(stored: StoredEdit[Any]) -> Delta:
    return Delta(stored.kept, stored.added)


def _arrays(file: Path, manifest: ChatManifest, *, with_drafts: bool) -> dict[str, Saved]:
    """By the number of their snapshot."""
    listed, arrays = manifest.arrays, {}
    if listed.filled and manifest.state:
        arrays = restore(file.with_name(manifest.state))
    if len(arrays) != listed.filled:
        raise damaged(file, f"it lists {listed.filled} arrays, but its state has {len(arrays)}")
    empty = {name: np.zeros(shape, dtype) for name, (shape, dtype) in listed.empty.items()}
    grouped: dict[str, Saved] = {}
    for name, array in (empty | arrays).items():
        number, _, key = name.partition("_")
        if with_drafts or not key.startswith(DRAFTING):
            grouped.setdefault(number, {})[key] = array
    return grouped


def _snapshots(lengths: Sequence[int], arrays: Mapping[str, Saved], runtime: Runtime) -> list[Snapshot]:
    snapshots: list[Snapshot] = []
    for i, (since, length) in enumerate(itertools.pairwise([0, *lengths])):
        saved = _fitted(arrays.get(str(i), {}), since, length, runtime)
        snapshots.append(Snapshot(snapshots[-1] if snapshots else None, length, saved))
    return snapshots


def _fitted(saved: Saved, since: int, length: int, runtime: Runtime) -> Saved:
    """The arrays that this engine needs. MTP's only serve drafts, so it can do without them."""
    due = runtime.state_shapes(since, length)
    wrong = [
        key
        for key, like in due.items()
        if key not in saved or (saved[key].shape, saved[key].dtype) != (like.shape, like.dtype)
    ]
    if main := [key for key in wrong if not key.startswith(DRAFTING)]:
        raise StrataError(f"{main[0]} is not the state of positions {since} to {length}")
    return {key: saved[key] for key in due if not (wrong and key.startswith(DRAFTING))}


def _changes(
    turns: Sequence[StoredTurn], snapshots: Sequence[Snapshot], runtime: Runtime
) -> Iterator[Change]:
    spans: list[range] = []
    for turn in turns:
        tokens, own = _edit(turn.tokens), [snapshots[i] for i in turn.snapshots]
        if (last := max(tokens.added, default=0)) >= runtime.vocabulary:
            raise StrataError(f"it has the token {last}, and the model has only {runtime.vocabulary}")
        if not runtime.can_cut_back and any(snapshot.length > tokens.length for snapshot in own):
            raise StrataError("a turn has fewer tokens than its state stands for")
        used = tuple((snapshot, min(snapshot.length, tokens.length)) for snapshot in own)
        decoded = Delta(turn.decoded.kept, [range(*span) for span in turn.decoded.added])
        decoded.apply(spans)
        marks = [length for _, length in used[-2:]] or [span.stop for span in spans[-1:]]
        yield Change(_edit(turn.messages), tokens, decoded, tuple(marks), used)
