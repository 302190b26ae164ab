"""Finding a model in a repository of the hub or, when that is out of reach, in the hub's cache."""

from collections.abc import Collection, Mapping
from pathlib import Path

from strata_jax.base.errors import StrataError
from strata_jax.base.notes import say
from strata_jax.weights import hub
from strata_jax.weights.choice import Wanted, choose, is_safetensors, may_import
from strata_jax.weights.found import Found, not_a_model
from strata_jax.weights.from_disk import GgufOnDisk, file_sizes, safetensors_in
from strata_jax.weights.gguf_names import Kind, certain_kind, is_gguf
from strata_jax.weights.in_hub import GgufInHub, SafetensorsInHub, mtp_in_repository
from strata_jax.weights.model_file import shard_names
from strata_jax.weights.names import HubName


def find_in_hub(name: HubName, wanted: Wanted) -> Found:
    if is_gguf(name.path) and certain_kind(name.path) is Kind.PROJECTOR:
        raise not_a_model(name, Kind.PROJECTOR)
    # Only a file's own name is answered by the cache alone, which may lack a better match for a tag.
    for spelling in hub.spellings(name):
        snapshot = hub.snapshot(spelling)
        if snapshot and set(shard_names(name.path)) <= _held(snapshot).keys():
            return _gguf_in_snapshot(spelling, snapshot, wanted)
    try:
        cached, lack = _in_cache(name, wanted), None
    except StrataError as error:
        cached, lack = None, error
    try:
        # A rate limit can last minutes, which only a model that is not here yet is worth.
        commit = hub.list_commit(name, is_patient=cached is None)
    except StrataError as failure:
        if cached is None:
            raise StrataError(f"{failure}; {lack}") from None
        return _without_hub(cached, failure)
    if may_import(name, wanted) and is_safetensors(commit.sizes):
        return SafetensorsInHub(hub.where_most_is_cached(commit, list(commit.sizes)))
    shards = _shards(name, commit.sizes, wanted)
    if missing := [shard for shard in shards if shard not in commit.sizes]:
        raise StrataError(f"{name.root} has no file {missing[0]}")
    return GgufInHub(hub.where_most_is_cached(commit, shards), shards)


def _shards(name: HubName, sizes: Mapping[str, int], wanted: Wanted) -> list[str]:
    """The paths of the GGUF that the name means. They may not all be among `sizes`."""
    prefix = f"{name.path}/" if name.path else ""
    inside = {path.removeprefix(prefix): size for path, size in sizes.items() if path.startswith(prefix)}
    if name.path and not inside:
        return shard_names(name.path)
    return shard_names(prefix + choose(name, inside, wanted))


def _in_cache(name: HubName, wanted: Wanted) -> GgufOnDisk | Path:
    """The GGUF that the hub's cache has for the name, or its folder of safetensors. An error says what it lacks."""
    lacks = []
    for spelling in hub.spellings(name):
        if (snapshot := hub.snapshot(spelling)) is None:
            continue
        try:
            if not _stands_for_safetensors(spelling, snapshot, wanted):
                return _gguf_in_snapshot(spelling, snapshot, wanted)
            _check_importable(spelling, snapshot)
            return snapshot
        except StrataError as lack:
            lacks.append(lack)
    raise lacks[0] if lacks else StrataError("it is not in the hub's cache")


def _without_hub(cached: GgufOnDisk | Path, failure: StrataError) -> Found:
    if not hub.is_offline():
        say(f"{failure}; using {cached if isinstance(cached, Path) else cached.path}")
    # The cache may lack a file that it knows nothing of, so its import does not take the repository's name.
    return safetensors_in(cached) if isinstance(cached, Path) else cached


def _held(snapshot: Path) -> dict[str, int]:
    return file_sizes(snapshot, snapshot.rglob("*"))


def _stands_for_safetensors(name: HubName, snapshot: Path, wanted: Wanted) -> bool:
    held = _held(snapshot)
    return may_import(name, wanted) and (is_safetensors(held) or not any(map(is_gguf, held)))


def _gguf_in_snapshot(name: HubName, snapshot: Path, wanted: Wanted) -> GgufOnDisk:
    """It must have all its shards."""
    sizes = _held(snapshot)
    try:
        shards = _shards(name, sizes, wanted)
    except StrataError as lack:
        raise StrataError(f"in the hub's cache, {lack}") from None
    _require(shards, sizes)
    return GgufOnDisk(snapshot / shards[0], lambda: mtp_in_repository(name, shards[0], sizes))


def _check_importable(name: HubName, snapshot: Path) -> None:
    from strata_jax.weights.safetensors_import import SIDE_FILES
    from strata_jax.weights.tensor_import import weight_files

    held = _held(snapshot)
    if "config.json" not in held:
        raise StrataError("the hub's cache has neither a GGUF file of it nor its config.json")
    _require(["tokenizer.json"], held)
    weight_files(snapshot, held)  # refuses if one is missing
    hub.check_snapshot(name, SIDE_FILES)


def _require(needed: list[str], held: Collection[str]) -> None:
    if missing := [path for path in needed if path not in held]:
        raise StrataError(f"the hub's cache lacks {missing[0]}")
