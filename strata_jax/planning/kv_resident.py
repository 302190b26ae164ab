"""The rules of `kv_resident`: where sparse layers can keep their KV on the host, and how much stays on the card."""

import dataclasses

from strata_jax.base.notices import Notices
from strata_jax.config import Config
from strata_jax.kernels import choice
from strata_jax.kernels.host_kv import least_resident
from strata_jax.kernels.interface import Needs
from strata_jax.kernels.rows import WINDOW
from strata_jax.kernels.specs import IndexerSpec

_ROOM = 2  # `auto` holds this many times what its rows choose, so that blocks outlast a window


def _indexers(needs: Needs) -> list[IndexerSpec]:
    return [spec for spec in needs.specs if isinstance(spec, IndexerSpec)]


def _least(needs: Needs) -> int:
    return max(map(least_resident, _indexers(needs)))


def counts_to_try(config: Config, needs: Needs) -> tuple[int, int] | None:
    """Return the count that `auto` prefers, with room for every running sequence's blocks, and the least that works."""
    if not (indexers := _indexers(needs)):
        return None
    rows = WINDOW if config.slots == "auto" else max(WINDOW, config.slots)
    return _ROOM * rows * max(spec.budget * spec.block for spec in indexers), _least(needs)


def _obstacle(config: Config, needs: Needs, *, on_our_kernels: bool) -> str | None:
    if not _indexers(needs):
        return "the model has no sparse attention"
    if config.expert_shards > 1:
        return "a stage has several devices"
    if not (on_our_kernels and choice.has_gpu_attention(needs)):
        return "KV on the host needs our GPU kernels for attention, and a single process"
    return None


def fitted(config: Config, needs: Needs, notes: Notices, *, on_our_kernels: bool) -> Config:
    """Return the config with a `kv_resident` that can work. Where the pool must be on the device, that is `all`."""
    asked = config.kv_resident
    if asked == "all" or (asked != "auto" and asked >= config.context):
        return dataclasses.replace(config, kv_resident="all")
    if obstacle := _obstacle(config, needs, on_our_kernels=on_our_kernels):
        if asked != "auto":
            notes.differs(f"kv_resident is all, not {asked}, since {obstacle}")
        return dataclasses.replace(config, kv_resident="all")
    least = _least(needs)
    if asked == "auto" or asked >= least:
        return config
    config = dataclasses.replace(config, kv_resident=least if least < config.context else "all")
    notes.differs(f"kv_resident is {config.kv_resident}, not {asked}, since a window can read that much")
    return config
