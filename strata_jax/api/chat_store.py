"""Saving a conversation's turns with the last one's state, and restoring them.

A save is one safetensors file: the state is its tensors, and a JSON manifest in its metadata has the rest. Any engine
gets the messages. Only one with the same fingerprint gets the tokens and their state.

Versions 1 to 3 were folders, of which the messages and options are read. No rename puts a file in a folder's place, so
a save over such a folder goes inside it.
"""

import collections
import contextlib
import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Generic, Self

import jax
import numpy as np
import pydantic
import safetensors.numpy
from pydantic import Field, Strict

from strata_jax.api.history import Change, Delta, Turn, TurnHistory, new_origin, shortened
from strata_jax.api.options import Options, plain_data
from strata_jax.api.prompts import TextSide
from strata_jax.api.runtime import Runtime
from strata_jax.base.errors import StrataError
from strata_jax.base.files import Pathlike, reading, user_path
from strata_jax.base.notices import say
from strata_jax.base.stored import Count, Item, Items, StoredFormat, StoredModel, checked, damaged
from strata_jax.base.writing import keep_mode, publish, staging
from strata_jax.models.state import DRAFTING, GROWING, Saved
from strata_jax.runtime.build import Fingerprint
from strata_jax.scheduling.request import Export, Origin, Request

# A safetensors header holds 100 MB, and escapes may double the manifest there.
_FORMAT = StoredFormat("conversation", version=4, max_bytes=40 << 20)
_FOLDER_FORMAT = _FORMAT._replace(max_bytes=1 << 30)
_FOLDER_MANIFEST = "conversation.json"
_IN_FOLDER = "strata-jax-conversation.safetensors"

_Span = Annotated[tuple[Count, Count], Strict(False)]


def _whole_message(message: dict[str, Any]) -> dict[str, Any]:
    if not all(isinstance(message.get(key), str) for key in ("role", "content")):
        raise ValueError("a message lacks its role or its content")
    return message


_Message = Annotated[dict[str, Any], pydantic.AfterValidator(_whole_message)]


class _StoredDelta(StoredModel, Generic[Item]):
    """A list, given as the first `kept` items of the turn before, and those that follow them."""

    kept: Count
    added: Items[Item]

    def delta(self) -> Delta:
        return Delta(self.kept, self.added)


class _StoredTurn(StoredModel):
    messages: _StoredDelta[_Message]
    tokens: _StoredDelta[Count]
    decoded: _StoredDelta[_Span]
    snapshots: Items[Count]


class _ChatManifest(StoredModel):
    fingerprint: Fingerprint
    options: dict[str, Any]
    turns: Annotated[Items[_StoredTurn], Field(min_length=1)]
    snapshots: Items[Count]  # their lengths; each goes on from the one before
    checksum: str  # of the arrays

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

    def history(self) -> TurnHistory:
        """The turns with their messages alone."""
        return TurnHistory.of_changes([Change(turn.messages.delta()) for turn in self.turns])


class _FolderTurn(StoredModel):
    messages: Items[_Message]


class _FolderManifest(StoredModel):
    """What is read of versions 1 and 2, in which each turn lists all its messages."""

    options: dict[str, Any]
    turns: Annotated[Items[_FolderTurn], Field(min_length=1)]

    def history(self) -> TurnHistory:
        return TurnHistory.of(Turn(tuple(turn.messages)) for turn in self.turns)


def _checksum(arrays: Saved) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(name.encode())
        digest.update(array.data)
    return digest.hexdigest()


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[tuple[dict[str, Any], safetensors.safe_open]]:
    """Open a save, and give its manifest's JSON and its arrays. They stay those of one save if another replaces it."""
    try:
        # Python opens it first, for the cause: safetensors reports any failure as a missing file.
        with reading(file), file.open("rb"), safetensors.safe_open(file, "np") as tensors:
            if "manifest" not in (metadata := tensors.metadata() or {}):
                raise StrataError(f"{file} is not a conversation that strata-jax wrote")
            yield _FORMAT.parse(file, metadata["manifest"]), tensors
    except safetensors.SafetensorError as error:
        raise StrataError(f"{file} is damaged, or is not a conversation: {error}") from None


def _export(runtime: Runtime, turn: Turn) -> tuple[list[int], Saved]:
    """Export the state at the turn's marks. Returns the snapshots' lengths, and their arrays as the file names them.

    Each snapshot has only the keys and values that the one before lacks. After a turn with interventions, the state
    is computed again without them.
    """
    lengths: list[int] = []
    arrays: Saved = {}
    stored: dict[str, int] = {}  # rows so far, of each array that grows
    for mark in turn.marks:
        origin = turn.cut(mark, can_cut_back=runtime.can_cut_back).origin
        prompt = np.array(turn.tokens, np.int32)
        summary = runtime.run(Request(prompt=prompt, task=Export(mark), decoded=turn.decoded, origin=origin))
        if summary.length > max(lengths, default=0):
            for key, array in summary.arrays[0].items():
                if key.endswith(GROWING):
                    array, stored[key] = array[stored.get(key, 0) :], len(array)
                # safetensors takes no notice of strides.
                arrays[f"{len(lengths)}_{key}"] = np.asarray(array, order="C")
            lengths.append(summary.length)
    return lengths, arrays


def _described(history: TurnHistory, lengths: Sequence[int], runtime: Runtime) -> list[dict[str, Any]]:
    """The manifest's turns.

    The snapshots are of the last turn, so they serve an earlier one only if all its tokens are still there.
    """
    described, surviving = [], len(history.last.tokens)
    for change in reversed(history.changes):
        length = change.tokens.length
        usable = [i for i, end in enumerate(lengths) if runtime.can_cut_back or end <= length]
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


def _check_replaceable(path: Pathlike, target: Path) -> None:
    """Refuse whatever exists there, unless it is a save of a version that we know."""
    inside = [target / _IN_FOLDER, target / _FOLDER_MANIFEST]
    found = [file for file in (target, *inside) if file.is_file()]
    if target.exists() and not found:
        raise StrataError(f"{path} exists already; remove it or choose another name")
    try:
        for file in found:
            if file == target / _FOLDER_MANIFEST:
                _FOLDER_FORMAT.read_json(file)
            else:
                with _opened(file):
                    pass
    except StrataError as error:
        raise StrataError(f"{path} exists already, and is left as it is: {error}") from None


def write(path: Pathlike, runtime: Runtime, history: TurnHistory, options: Options) -> None:
    if jax.process_count() > 1:
        raise StrataError(
            "a conversation cannot be saved from several hosts, each of which has part of its state"
        )
    fingerprint, (lengths, arrays) = runtime.fingerprint(), _export(runtime, history.last)
    manifest = {
        "fingerprint": fingerprint.model_dump(),
        "options": plain_data(options),
        "turns": _described(history, lengths, runtime),
        "snapshots": lengths,
        "checksum": _checksum(arrays),
    }
    content = safetensors.numpy.save(arrays, {"manifest": _FORMAT.dumps(manifest)})
    with staging(path) as area:
        _check_replaceable(path, area.target)
        (new := area.folder / "unfinished").write_bytes(content)
        replaced = area.target / _FOLDER_MANIFEST
        keep_mode(replaced, new)
        publish(new, area.target / _IN_FOLDER if area.target.is_dir() else area.target)
        if replaced.is_file():
            replaced.unlink()
            say(f"{path} was saved by an earlier release; any subfolder named state* there is no longer used")


def read(path: Pathlike, text: TextSide, runtime: Runtime) -> tuple[TurnHistory, Options]:
    runtime.check_open()
    given = user_path(path)
    file = given / _IN_FOLDER if given.is_dir() else given
    if not file.is_file() and (given / _FOLDER_MANIFEST).is_file():
        try:
            return _read_folder(given / _FOLDER_MANIFEST)
        except StrataError:
            if not file.is_file():  # or else a save has just replaced it
                raise
    if not file.is_file():
        raise StrataError(f"{path} is not a saved conversation")
    return _read_file(file, text, runtime)


def _read_folder(file: Path) -> tuple[TurnHistory, Options]:
    content = _FOLDER_FORMAT.read_json(file)
    manifest: _ChatManifest | _FolderManifest
    if content["version"] < 3:
        manifest = checked(file, _FolderManifest, content)
    else:
        manifest = checked(file, _ChatManifest, content | {"checksum": ""})
    options = _options(file, manifest.options)
    say(f"{file.parent} was saved by an earlier release, so its state is computed again")
    return manifest.history(), options


def _read_file(file: Path, text: TextSide, runtime: Runtime) -> tuple[TurnHistory, Options]:
    fingerprint = runtime.fingerprint()
    with _opened(file) as (content, tensors):
        manifest = checked(file, _ChatManifest, content)
        options = _options(file, manifest.options)
        if differences := ", ".join(fingerprint.differences(manifest.fingerprint)):
            say(f"{file} differs from this engine in {differences}, so its state is computed again")
            return manifest.history(), options
        if (length := manifest.turns[-1].tokens.delta().length) > text.context:
            raise StrataError(f"{file} has {length} tokens, but context is {text.context}; raise context")
        try:
            arrays = {name: tensors.get_tensor(name) for name in tensors.keys()}  # noqa: SIM118
        except (AttributeError, TypeError, ValueError) as error:  # a type or a shape that NumPy lacks
            raise damaged(file, f"an array cannot be read ({error})") from None
    if _checksum(arrays) != manifest.checksum:
        raise damaged(file, "its state has changed")
    with_drafts = fingerprint.drafts == manifest.fingerprint.drafts
    try:
        snapshots = _snapshots(manifest.snapshots, arrays, runtime, with_drafts=with_drafts)
        changes = list(_changes(manifest.turns, snapshots, text, runtime))
    except StrataError as error:
        raise damaged(file, str(error)) from None
    return TurnHistory.of_changes(changes), options


def _options(file: Path, stored: Mapping[str, Any]) -> Options:
    try:
        return Options().replace(**stored)
    except StrataError as error:
        raise damaged(file, str(error)) from None


def _snapshots(lengths: Sequence[int], arrays: Saved, runtime: Runtime, *, with_drafts: bool) -> list[Origin]:
    """Take from the arrays those that this engine needs. MTP's only serve drafts, so it can do without them."""
    pieces: dict[str, list[np.ndarray]] = collections.defaultdict(list)  # by key, one from each snapshot
    for number, (since, length) in enumerate(itertools.pairwise([0, *lengths])):
        for key, like in runtime.state_shapes(since, length).items():
            array = arrays.get(f"{number}_{key}")
            if array is not None and (array.shape, array.dtype) == (like.shape, like.dtype):
                pieces[key].append(array)
            elif key.startswith(DRAFTING):
                with_drafts = False
            else:
                raise StrataError(f"{key} is not the state of positions {since} to {length}")
    for key, own in pieces.items():
        if key.endswith(GROWING):  # each snapshot gets a view of the keys and values up to its length
            whole = np.concatenate(own)
            own[:] = [whole[:rows] for rows in itertools.accumulate(map(len, own))]
    kept = [key for key in pieces if with_drafts or not key.startswith(DRAFTING)]
    return [new_origin(length, {key: pieces[key][i] for key in kept}) for i, length in enumerate(lengths)]


def _changes(
    turns: Sequence[_StoredTurn], snapshots: Sequence[Origin], text: TextSide, runtime: Runtime
) -> Iterator[Change]:
    spans: list[range] = []
    for turn in turns:
        tokens, own = turn.tokens.delta(), [snapshots[i] for i in turn.snapshots]
        if (last := max(tokens.added, default=0)) >= text.vocabulary:
            raise StrataError(f"it has the token {last}, and the model has only {text.vocabulary}")
        if not runtime.can_cut_back and any(snapshot.length > tokens.length for snapshot in own):
            raise StrataError("a turn has fewer tokens than its state stands for")
        used = tuple(shortened(snapshot, tokens.length) for snapshot in own)
        decoded = Delta(turn.decoded.kept, [range(*span) for span in turn.decoded.added])
        decoded.apply(spans)
        marks = [snapshot.length for snapshot in used[-2:]] or [span.stop for span in spans[-1:]]
        yield Change(turn.messages.delta(), tokens, decoded, tuple(marks), used)
