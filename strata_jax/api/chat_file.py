"""Saving a conversation's turns with the last one's state, and restoring them for an engine that they fit."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from strata_jax.api import chat_folder
from strata_jax.api.chat_manifest import Manifest, StoredSnapshot, StoredTurn
from strata_jax.api.options import Options, plain_data
from strata_jax.api.runtime import Runtime
from strata_jax.api.turn import Snapshot, Turn
from strata_jax.base.errors import StrataError
from strata_jax.base.paths import Pathlike, user_path
from strata_jax.base.stored import damaged
from strata_jax.models.state import DRAFTING, GROWING, Saved, recent
from strata_jax.scheduling.request import Export, Request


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
        since = parent.length if parent else 0
        if summary.length > since:
            if parent:
                before = {key: len(array) for key, array in parent.whole.items() if key.endswith(GROWING)}
                saved = {key: array[before.get(key, 0) :] for key, array in saved.items()}
            snapshots.append(Snapshot(parent, since, summary.length, saved))
    return snapshots


def write(path: Pathlike, runtime: Runtime, turns: Sequence[Turn], options: Options) -> None:
    if jax.process_count() > 1:
        raise StrataError(
            "a conversation cannot be saved from several hosts, each of which has part of its state"
        )
    model, snapshots = runtime.fingerprint(), _export(runtime, turns[-1])

    def described(turn: Turn) -> dict[str, Any]:
        is_on_the_way = turn.tokens and turn.tokens == turns[-1].tokens[: len(turn.tokens)]
        usable = [i for i, s in enumerate(snapshots) if runtime.can_cut_back or s.length <= len(turn.tokens)]
        return {
            "messages": turn.messages,
            "tokens": turn.tokens,
            "decoded": [[span.start, span.stop] for span in turn.decoded],
            "snapshots": usable if is_on_the_way else [],
        }

    arrays = {f"{i}_{key}": array for i, s in enumerate(snapshots) for key, array in s.saved.items()}
    filled = {name: array for name, array in arrays.items() if array.size}
    empty = {name: [array.shape, array.dtype.name] for name, array in arrays.items() if not array.size}
    fields = {
        "model": model,
        "kv": runtime.config.kv,
        "options": plain_data(options),
        "turns": list(map(described, turns)),
        "snapshots": [
            {"parent": i - 1 if s.parent else None, "since": s.since, "length": s.length}
            for i, s in enumerate(snapshots)
        ],
        "arrays": {"filled": len(filled), "empty": empty},
    }
    chat_folder.write(path, fields, filled)


def read(path: Pathlike, runtime: Runtime) -> tuple[list[Turn], Options]:
    file = user_path(path) / chat_folder.MANIFEST
    if not file.is_file():
        raise StrataError(f"{path} is not a saved conversation: it has no {file.name}")
    manifest = chat_folder.FORMAT.read(file, Manifest)
    while True:
        try:
            return _restore(file, manifest, runtime)
        except StrataError:
            tried, manifest = manifest, chat_folder.FORMAT.read(file, Manifest)
            if manifest.state == tried.state:  # or else a save has just taken that state away
                raise


def _restore(file: Path, manifest: Manifest, runtime: Runtime) -> tuple[list[Turn], Options]:
    if manifest.model != runtime.fingerprint():
        raise StrataError(
            f"{file.parent} is a conversation with another model, or another quantization of it"
        )
    if manifest.kv != runtime.config.kv:
        raise StrataError(f"{file.parent} was saved with kv: {manifest.kv}; load the engine with that")
    if (length := len(manifest.turns[-1].tokens)) > runtime.context:
        raise StrataError(
            f"{file.parent} has {length} tokens, but context is {runtime.context}; raise context"
        )
    arrays = _arrays(file, manifest)
    try:
        snapshots: list[Snapshot] = []
        for i, entry in enumerate(manifest.snapshots):
            parent = None if entry.parent is None else snapshots[entry.parent]
            saved = _fitted(arrays.get(str(i), {}), entry, runtime)
            snapshots.append(Snapshot(parent, entry.since, entry.length, saved))
        turns = [_turn(turn, snapshots, runtime) for turn in manifest.turns]
        return turns, Options().replace(**manifest.options)
    except StrataError as error:
        raise damaged(file, str(error)) from None


def _arrays(file: Path, manifest: Manifest) -> dict[str, Saved]:
    """By the number of their snapshot."""
    listed, arrays = manifest.arrays, {}
    if listed.filled and manifest.state:
        arrays = chat_folder.restore(file.with_name(manifest.state), manifest.version)
    if len(arrays) != listed.filled:
        raise damaged(file, f"it lists {listed.filled} arrays, but its state has {len(arrays)}")
    empty = {name: np.zeros(shape, dtype) for name, (shape, dtype) in listed.empty.items()}
    grouped: dict[str, Saved] = {}
    for name, array in (empty | arrays).items():
        number, _, key = name.partition("_")
        grouped.setdefault(number, {})[key] = array
    return grouped


def _fitted(saved: Mapping[str, np.ndarray], entry: StoredSnapshot, runtime: Runtime) -> Saved:
    """The arrays that this engine needs. MTP's only serve drafts, so it can do without them."""
    due = runtime.loop.runner.pipeline.saved_shapes(entry.since, entry.length)
    # The first release also saved the recent rows from before position zero.
    saved = {key: recent(key, array, entry.length) for key, array in saved.items() if array.ndim}
    wrong = [
        key
        for key, like in due.items()
        if key not in saved or (saved[key].shape, saved[key].dtype) != (like.shape, like.dtype)
    ]
    if main := [key for key in wrong if not key.startswith(DRAFTING)]:
        raise StrataError(f"{main[0]} is not the state of positions {entry.since} to {entry.length}")
    return {key: saved[key] for key in due if not (wrong and key.startswith(DRAFTING))}


def _turn(stored: StoredTurn, snapshots: Sequence[Snapshot], runtime: Runtime) -> Turn:
    tokens, own = tuple(stored.tokens), [snapshots[i] for i in stored.snapshots]
    if (last := max(tokens, default=0)) >= runtime.vocabulary:
        raise StrataError(f"it has the token {last}, and the model has only {runtime.vocabulary}")
    if not runtime.can_cut_back and any(snapshot.length > len(tokens) for snapshot in own):
        raise StrataError("a turn has fewer tokens than its state stands for")
    used = tuple((snapshot, min(snapshot.length, len(tokens))) for snapshot in own)
    decoded = tuple(range(*span) for span in stored.decoded)
    marks = [length for _, length in used[-2:]] or [span.stop for span in decoded[-1:]]
    return Turn(tuple(stored.messages), tokens, decoded, tuple(marks), used)
