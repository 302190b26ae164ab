"""A saved conversation: a manifest with the turns, and an Orbax checkpoint with the last one's state."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from strata_jax.api.options import Options
from strata_jax.api.runtime import Runtime
from strata_jax.api.turn import Snapshot, Turn
from strata_jax.base.errors import StrataError
from strata_jax.base.paths import Pathlike
from strata_jax.models.state import GROWING
from strata_jax.scheduling.request import Export, Request
from strata_jax.weights import folders

_KIND = folders.Kind("conversation", "conversation.json", 1)


def _export(runtime: Runtime, turn: Turn) -> list[Snapshot]:
    """The state at each of the turn's marks. Each is the parent of the next."""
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

    def described(turn: Turn) -> dict[str, Any]:
        is_on_the_way = turn.tokens and turn.tokens == turns[-1].tokens[: len(turn.tokens)]
        usable = [i for i, s in enumerate(snapshots) if runtime.can_cut_back or s.length <= len(turn.tokens)]
        return {
            "messages": turn.messages,
            "tokens": turn.tokens,
            "decoded": [[span.start, span.stop] for span in turn.decoded],
            "snapshots": usable if is_on_the_way else [],
        }

    manifest: dict[str, Any] = {
        "model": runtime.fingerprint(),
        "kv": runtime.config.kv,
        "options": {key: value for key, value in vars(options).items() if key != "logits_processor"},
    }
    with folders.writing(path, _KIND, manifest, replace=True) as folder:
        snapshots = _export(runtime, turns[-1])
        manifest["turns"] = list(map(described, turns))
        manifest["snapshots"] = [
            {"parent": i - 1 if s.parent else None, "since": s.since, "length": s.length}
            for i, s in enumerate(snapshots)
        ]
        arrays = {f"{i}_{key}": array for i, s in enumerate(snapshots) for key, array in s.saved.items()}
        manifest["arrays"] = folders.save_arrays(folder / "state", arrays)


def _turn(described: Mapping[str, Any], snapshots: Sequence[Snapshot]) -> Turn:
    tokens = tuple(described["tokens"])
    own = tuple((snapshots[i], min(snapshots[i].length, len(tokens))) for i in described["snapshots"])
    decoded = tuple(range(*span) for span in described.get("decoded", []))  # the first release wrote none
    marks = [length for _, length in own[-2:]] or [span.stop for span in decoded[-1:]]
    return Turn(tuple(described["messages"]), tokens, decoded, tuple(marks), own)


def read(path: Pathlike, runtime: Runtime) -> tuple[list[Turn], Options]:
    folder = Path(path).expanduser()
    with folders.reading(folder, _KIND) as manifest:
        if manifest["model"] != runtime.fingerprint():
            raise StrataError(f"{path} is a conversation with another model, or another quantization of it")
        if manifest["kv"] != runtime.config.kv:
            raise StrataError(f"{path} was saved with kv: {manifest['kv']}; load the engine with that")
        if (length := len(manifest["turns"][-1]["tokens"])) > runtime.context:
            raise StrataError(f"{path} has {length} tokens, but context is {runtime.context}; raise context")
        arrays = folders.restore_arrays(folder / "state", manifest["arrays"])
        snapshots: list[Snapshot] = []
        for i, entry in enumerate(manifest["snapshots"]):
            saved = {key.partition("_")[2]: array for key, array in arrays.items() if key.startswith(f"{i}_")}
            parent = None if entry["parent"] is None else snapshots[entry["parent"]]
            snapshots.append(Snapshot(parent, entry["since"], entry["length"], saved))
        return [_turn(turn, snapshots) for turn in manifest["turns"]], Options().replace(
            **manifest["options"]
        )
