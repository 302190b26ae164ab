"""Settings that depend on the model: its depth, its context length, its experts and its MTP block."""

import dataclasses
from typing import Literal

from strata_jax.base.config import MAX_TOKENS, Config, device_count
from strata_jax.base.errors import StrataError
from strata_jax.base.notes import Notices
from strata_jax.models.model import Model


def _split(config: Config, depth: int, stages: int, notes: Notices) -> tuple[int, ...] | Literal["auto"]:
    if config.split == "auto":
        return "auto"
    if len(config.split) + 1 != stages:
        notes.differs(
            f"the split {list(config.split)} is not for {stages} stage(s), so it is chosen automatically"
        )
        return "auto"
    if not config.split_of:
        return tuple(config.split)
    scaled = [0]
    for i, layer in enumerate(config.split, 1):
        nearest = (2 * layer * depth + config.split_of) // (2 * config.split_of)  # a half rounds up
        earliest, latest = scaled[-1] + 1, depth - (stages - i)  # every stage keeps at least one layer
        scaled.append(min(max(nearest, earliest), latest))
    return tuple(scaled[1:])


def fit_config(config: Config, model: Model, stages: int, notes: Notices) -> Config:
    """The config for this model on at most `stages` stages."""
    depth = len(model.blocks)
    context = min(config.context, model.context)
    if config.split not in ("auto", ()) and not config.split_of and config.split[-1] >= depth:
        raise StrataError(
            f"split {list(config.split)} must lie within 1 to {depth - 1}, as the model has {depth} layers"
        )
    if stages > depth:
        notes.differs(f"the model has {depth} layers, so it runs in {depth} stages, not {stages}")
        stages = depth
    is_chosen = config.context not in (
        Config.context,
        MAX_TOKENS,
    )  # the default and the most are cut silently
    if context < config.context and is_chosen:
        notes.differs(f"context is {context}, the model's own limit, not {config.context}")
    count = stages * config.expert_shards
    memory = config.device_memory
    if isinstance(memory, tuple) and len(memory) < count:
        raise StrataError(f"device_memory has {len(memory)} sizes for {count} devices")
    return dataclasses.replace(
        config,
        devices=count,
        device_memory=memory[:count] if isinstance(memory, tuple) else memory,
        split=_split(config, depth, stages, notes),
        split_of=None,
        context=context,
        prefill_chunk=min(config.prefill_chunk, context),
    )


def budgets(config: Config) -> list[int | None]:
    """The memory that the config gives each device, or None for `auto`."""
    memory = config.device_memory
    if isinstance(memory, tuple):
        return list(memory)
    return [None if memory == "auto" else memory] * device_count(config)
