"""A model's metadata and tensors, gathered from all its shards."""

import dataclasses
import hashlib
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from strata_jax.base.errors import StrataError
from strata_jax.ops.quantized import QuantizedArray
from strata_jax.weights.mapped import MappedFile, check_unchanged
from strata_jax.weights.shard import Shard, read_shard

_SHARD = re.compile(r"(?P<stem>.*-)(?P<number>\d{5})(?P<ending>-of-(?P<count>\d{5})\.gguf)", re.IGNORECASE)
_SAMPLE_BYTES = 256
_SAMPLE_ROWS = 8


@dataclasses.dataclass(frozen=True)
class ModelFile:
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, QuantizedArray]
    mapped: tuple[MappedFile, ...] = ()
    has_weights: bool = True  # if not, only the tensors' shapes and types are the model's

    def fingerprint(self) -> str:
        """Every tensor's name, type, shape and first bytes. Checkpoints store it, so it must never change."""
        check_unchanged(self.mapped)
        digest = hashlib.sha256()
        for name, tensor in sorted(self.tensors.items()):
            digest.update(json.dumps([name, tensor.format.name, tensor.shape]).encode())
            digest.update(tensor.data[(0,) * (tensor.data.ndim - 1)].tobytes()[:_SAMPLE_BYTES])
        return digest.hexdigest()[:16]

    def weights_digest(self) -> str:
        """Tells weights apart without reading them all: each vector whole, and rows from all over each other tensor."""
        digest = hashlib.sha256(self.fingerprint().encode())
        for _, tensor in sorted(self.tensors.items()):
            words = np.atleast_2d(tensor.data)
            rows = np.linspace(0, math.prod(words.shape[:-1]) - 1, _SAMPLE_ROWS, dtype=np.int64)
            digest.update(words[np.unravel_index(np.unique(rows), words.shape[:-1])].tobytes())
        return digest.hexdigest()[:16]


def shard_names(name: str) -> list[str]:
    """The names of all the shards that go with one, first to last."""
    match = _SHARD.fullmatch(name)
    if not match or not 1 <= int(match["number"]) <= int(match["count"]):
        return [name]
    return [f"{match['stem']}{number:05}{match['ending']}" for number in range(1, int(match["count"]) + 1)]


def shard_paths(path: Path) -> list[Path]:
    return [path.with_name(name) for name in shard_names(path.name)]


def open_gguf(path: Path) -> ModelFile:
    """Map a GGUF model, given any of its shards."""
    paths = shard_paths(path)
    if path.exists() and (missing := next((shard for shard in paths if not shard.exists()), None)):
        raise StrataError(f"the shard {missing} is missing; all {len(paths)} must be in one folder")
    return join_shards([read_shard(shard) for shard in paths])


def join_shards(shards: Sequence[Shard]) -> ModelFile:
    """All the shards of one model, first to last."""
    first = shards[0]
    tensors: dict[str, QuantizedArray] = {}
    for number, shard in enumerate(shards):
        said_number = shard.metadata.get("split.no", 0)
        said_count = shard.metadata.get("split.count") or 1
        if said_number != number or said_count != len(shards):
            raise StrataError(
                f"{shard.path} has split.no {said_number} and split.count {said_count}, "
                "which its name does not match; shards are named like model-00001-of-00002.gguf"
            )
        if twice := tensors.keys() & shard.tensors.keys():
            raise StrataError(f"{shard.path} repeats the tensor {min(twice)} of an earlier shard")
        tensors |= shard.tensors
    if (total := first.metadata.get("split.tensors.count", len(tensors))) != len(tensors):
        raise StrataError(
            f"the shards of {first.path} have {len(tensors)} tensors, not {total}; are they of one model?"
        )
    mapped = tuple(shard.mapped for shard in shards if shard.mapped)
    return ModelFile(first.path, first.metadata, tensors, mapped, has_weights=len(mapped) == len(shards))
