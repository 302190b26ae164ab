"""A saved conversation: a manifest with the turns, and an Orbax checkpoint with the state."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax

from strata_jax.api.options import Options
from strata_jax.api.runtime import Runtime
from strata_jax.api.snapshots import Snapshot
from strata_jax.base.errors import StrataError
from strata_jax.base.files import Pathlike
from strata_jax.weights import folders

_KIND = folders.Kind("conversation", "conversation.json", 1)


class Turn(NamedTuple):
    """A conversation as it stood after one answer."""

    messages: tuple[dict[str, str], ...]
    tokens: tuple[int, ...] = ()
    snapshots: tuple[Snapshot, ...] = ()  # of prefixes of `tokens`, the longest last


def write(path: Pathlike, runtime: Runtime, turns: Sequence[Turn], options: Options) -> None:
    if jax.process_count() > 1:
        raise StrataError(
            "a conversation cannot be saved from several hosts, each of which has part of its state"
        )
    # Every parent belongs to this turn or an earlier one, so it is numbered before its children.
    snapshots = list(dict.fromkeys(snapshot for turn in turns for snapshot in turn.snapshots))
    number = {snapshot: i for i, snapshot in enumerate(snapshots)}
    manifest = {
        "model": runtime.fingerprint(),
        "kv": runtime.config.kv,
        "options": {key: value for key, value in vars(options).items() if key != "logits_processor"},
        "turns": [turn._replace(snapshots=[number[s] for s in turn.snapshots])._asdict() for turn in turns],  # type: ignore[arg-type]
        "snapshots": [
            {"parent": s.parent and number[s.parent], "since": s.since, "length": s.length} for s in snapshots
        ],
    }
    with folders.writing(path, _KIND, manifest, replace=True) as folder:
        arrays = {
            f"{i}_{key}": array
            for i, snapshot in enumerate(snapshots)
            for key, array in snapshot.saved.items()
        }
        manifest["arrays"] = folders.save_arrays(folder / "state", arrays)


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
        turns = [
            Turn(
                tuple(turn["messages"]), tuple(turn["tokens"]), tuple(snapshots[i] for i in turn["snapshots"])
            )
            for turn in manifest["turns"]
        ]
        return turns, Options().replace(**manifest["options"])
