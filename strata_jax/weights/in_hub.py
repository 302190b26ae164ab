"""A model that is in a commit of the hub: downloading it, or reading only its headers."""

import dataclasses
import fnmatch
from collections.abc import Mapping
from pathlib import Path

from strata_jax.base.paths import CACHE_VARIABLE
from strata_jax.weights import hub
from strata_jax.weights.choice import mtp_beside
from strata_jax.weights.found import DiskNeed, Found, Outline
from strata_jax.weights.gguf_header import read_header
from strata_jax.weights.hub_ranges import open_start
from strata_jax.weights.import_cache import import_path
from strata_jax.weights.model_file import ModelFile, join_shards, open_gguf
from strata_jax.weights.names import HubName
from strata_jax.weights.room import check_room
from strata_jax.weights.shard import Shard, about, check_whole, hollow_shard


def mtp_in_repository(name: HubName, model: str, sizes: Mapping[str, int]) -> HubName | None:
    mtp = mtp_beside(model, sizes)
    return name.root.inner(mtp) if mtp else None


def _to_download(commit: hub.Commit, paths: list[str]) -> tuple[DiskNeed, ...]:
    size = hub.bytes_to_fetch(commit, paths)
    return (DiskNeed("download", hub.cache_folder(), size),) if size else ()


@dataclasses.dataclass(frozen=True)
class GgufInHub(Found):
    commit: hub.Commit
    shards: list[str]

    def mtp_beside(self) -> HubName | None:
        return mtp_in_repository(self.commit.name, self.shards[0], self.commit.sizes)

    def _open(self) -> ModelFile:
        return open_gguf(hub.download(self.commit, self.shards) / self.shards[0])

    def _outline(self) -> Outline:
        file = join_shards([self._hollow(shard) for shard in self.shards])
        return Outline(file, _to_download(self.commit, self.shards))

    def _hollow(self, shard: str) -> Shard:
        path, size = Path(self.commit.name.repo, shard), self.commit.sizes[shard]
        with about(path), open_start(self.commit, shard) as stream:
            header = read_header(stream, size)
            check_whole(path, header, size)
            return hollow_shard(path, header)


@dataclasses.dataclass(frozen=True)
class SafetensorsInHub(Found):
    commit: hub.Commit

    def _open(self) -> ModelFile:
        from strata_jax.weights.safetensors_import import check_side_files, import_model

        target, names = import_path(self.commit.name), self.commit.sizes
        check_room(target.parent, 0, CACHE_VARIABLE)
        weights = check_side_files(self._side_files(), names)  # so that a refusal costs no large download
        import_model(hub.download(self.commit, weights), names, target)
        return open_gguf(target)

    def _outline(self) -> Outline:
        from strata_jax.weights.import_outline import outline_import
        from strata_jax.weights.tensor_import import weight_files

        commit, folder = self.commit, self._side_files()
        target = import_path(commit.name)
        file, disk = outline_import(folder, commit.sizes, target, lambda path: open_start(commit, path.name))
        return Outline(file, _to_download(commit, weight_files(folder, commit.sizes)) + disk)

    def _side_files(self) -> Path:
        """Downloads the config and the tokenizer. Returns their folder."""
        from strata_jax.weights.safetensors_import import SIDE_FILES

        paths = [path for pattern in SIDE_FILES for path in fnmatch.filter(self.commit.sizes, pattern)]
        return hub.download(self.commit, paths, quiet=True)
