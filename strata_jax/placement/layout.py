"""From a config to a model on the host, its devices, and its plan."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax

from strata_jax.base.config import Config, device_count
from strata_jax.base.notes import Notices, say
from strata_jax.cpu import machine
from strata_jax.models.model import Model
from strata_jax.models.registry import read_model, takes_mtp
from strata_jax.placement import devices as hardware
from strata_jax.placement import pools, unlike
from strata_jax.placement.fit import budgets, fit_config
from strata_jax.placement.memory_plan import Plan
from strata_jax.placement.planner import StageResources, make_plan
from strata_jax.placement.refusals import check_ram
from strata_jax.weights.found import Found
from strata_jax.weights.locate import find_model, open_mtp
from strata_jax.weights.model_file import ModelFile

Devices = Sequence[hardware.Device]


class Layout(NamedTuple):
    config: Config  # fitted to the model
    devices: Sequence[Devices]  # of each stage
    plan: Plan


def read_weights(config: Config) -> tuple[ModelFile, Model]:
    found = find_model(config.model)
    file = found.open()
    return file, model_of(config, found, file, open_mtp(config.mtp) if config.mtp else None)


def model_of(config: Config, found: Found, file: ModelFile, sidecar: ModelFile | None) -> Model:
    """`file` is what `found` gave, with weights or without."""
    model = read_model(file, sidecar, obeys_yarn_truncate=config.yarn_truncate == "file")
    if model.mtp:
        return dataclasses.replace(model, mtp=model.mtp.replace(joint_norm=config.mtp_norm == "joint"))
    if config.draft in ("auto", "mtp") and takes_mtp(file) and (beside := found.mtp_beside()):
        say(f"the model has no MTP block, but one lies beside it; to draft with that, set mtp to {beside}")
    return model


def _cards(config: Config, stages: Sequence[Devices], notes: Notices) -> list[StageResources]:
    settled = iter(pools.settle([device for stage in stages for device in stage], budgets(config), notes))
    cards = []
    for stage in stages:
        sizes = [next(settled) for _ in stage]
        cards.append(
            StageResources(min(filter(None, sizes), default=None), min(map(hardware.bandwidth, stage)))
        )
    return cards


def survey(
    asked: Config, model: Model, notes: Notices
) -> tuple[Config, Sequence[Devices], list[StageResources]]:
    """The config as fitted to the model and this machine, and each stage's devices and what they have free."""
    for note in model.notes:
        notes.mention(note)
    devices = hardware.choose_devices(asked, notes)
    config = fit_config(asked, model, len(devices), notes)
    devices = devices[: device_count(config) // config.expert_shards]
    unlike.admit(devices)
    return config, devices, _cards(config, devices, notes)


def lay_out(asked: Config, model: Model, notes: Notices) -> Layout:
    """Where the model would go on this machine, as it is now."""
    config, devices, cards = survey(asked, model, notes)
    plan = make_plan(model, config, cards)
    if devices[0][0].platform == "cpu":
        here = jax.process_index()
        local = [
            stage for stage, own in zip(plan.stages, devices, strict=True) if own[0].process_index == here
        ]
        check_ram(local, plan.slots, machine.available_memory())
    return Layout(config, devices, plan)
