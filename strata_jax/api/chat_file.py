"""Saving a conversation's turns with the last one's state, and restoring them.

Any engine gets the messages. Only one with the same fingerprint gets the tokens and their state.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from strata_jax.api import chat_folder
from strata_jax.api.chat_manifest import ChatManifest, EarlierManifest, StoredEdit, StoredTurn
from strata_jax.api.history import Change, Delta, TurnHistory
from strata_jax.api.options import Options, plain_data
from strata_jax.api.runtime import Runtime
from strata_jax.api.turn import Snapshot, Turn
from strata_jax.base.errors import StrataError
from strata_jax.base.notes import say
from strata_jax.base.paths import Pathlike, user_path
from strata_jax.base.stored import checked, damaged
from strata_jax.models.state import DRAFTING, GROWING, Saved
from strata_jax.scheduling.request import Export, Request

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
    chat_folder.write_folder(path, fields, filled)


def read(path: Pathlike, runtime: Runtime) -> tuple[TurnHistory, Options]:
    file = user_path(path) / chat_folder.MANIFEST
    if not file.is_file():
        raise StrataError(f"{path} is not a saved conversation: it has no {file.name}")
    content = chat_folder.FORMAT.read_json(file)
    while True:
        try:
            return _restore(file, content, runtime)
        except StrataError:
            tried, content = content, chat_folder.FORMAT.read_json(file)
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
    if (length := _edit(manifest.turns[-1].tokens).length) > runtime.context:
        raise StrataError(
            f"{file.parent} has {length} tokens, but context is {runtime.context}; raise context"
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
        arrays = chat_folder.restore(file.with_name(manifest.state))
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
    due = runtime.loop.runner.pipeline.saved_shapes(since, length)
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
