"""From a config to a running pipeline, and the record of what that came to."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from strata_jax.base.config import Config, device_count
from strata_jax.base.errors import StrataError
from strata_jax.base.notes import Notes, progress
from strata_jax.cpu import machine
from strata_jax.decoding.mtp import MtpRunner
from strata_jax.decoding.pipeline import Pipeline, prefill_widths
from strata_jax.decoding.stage import Stage
from strata_jax.models.model import Model
from strata_jax.models.needs import needs_of
from strata_jax.models.registry import read_model
from strata_jax.ops import choice
from strata_jax.ops.kernels import Kernels
from strata_jax.ops.native import NativeKernels
from strata_jax.placement import devices as hardware
from strata_jax.placement import pools, unlike, weights
from strata_jax.placement.expert_cache import ExpertCache
from strata_jax.placement.fit import budgets, fit_config
from strata_jax.placement.host_weights import host_weights
from strata_jax.placement.memory_plan import Plan, StagePlan
from strata_jax.placement.planner import Card, capacity_of, make_plan
from strata_jax.placement.repacking import Repacker
from strata_jax.weights.locate import open_model
from strata_jax.weights.model_file import ModelFile

Devices = Sequence[hardware.Device]


class Layout(NamedTuple):
    config: Config  # fitted to the model
    devices: Sequence[Devices]  # of each stage
    plan: Plan


class Assembly(NamedTuple):
    pipeline: Pipeline
    effective: dict[str, Any]


def read_weights(config: Config) -> tuple[ModelFile, Model]:
    file = open_model(config.model)
    model = read_model(file, open_model(config.mtp) if config.mtp else None)
    if model.mtp:
        model = dataclasses.replace(model, mtp=model.mtp.replace(joint_norm=config.mtp_norm == "joint"))
    return file, model


def _cards(config: Config, stages: Sequence[Devices], notes: Notes) -> list[Card]:
    settled = iter(pools.settle([device for stage in stages for device in stage], budgets(config), notes))
    cards = []
    for stage in stages:
        sizes = [next(settled) for _ in stage]
        cards.append(Card(min(filter(None, sizes), default=None), min(map(hardware.bandwidth, stage))))
    return cards


def lay_out(asked: Config, model: Model, notes: Notes) -> Layout:
    """Where the model would go on this machine, as it is now."""
    devices = hardware.choose_devices(asked, notes)
    config = fit_config(asked, model, len(devices), notes)
    devices = devices[: device_count(config) // config.expert_shards]
    unlike.admit(devices, config.kernels, notes)
    return Layout(config, devices, make_plan(model, config, _cards(config, devices, notes)))


def _decoding(config: Config, model: Model, plan: Plan, notes: Notes) -> dict[str, Any]:
    """The keys about drafts, guesses and swaps, as they will run."""
    draft = config.to_dict()["draft"]
    if draft == "auto":
        draft = "mtp+suffix" if model.mtp else "suffix"
    elif draft == "mtp" and not model.mtp:
        notes.differs("the model has no MTP block, so nothing is drafted; give one as `mtp`")
        draft = "none"
    pipelined = config.pipeline and len(plan.stages) > 1
    if config.spec == 1 and not (pipelined and config.guess != "never"):
        draft = "none"  # one row leaves no room for a draft, though a guess can still start early
    guess = "when likely" if config.guess == "auto" else config.guess
    if not pipelined or draft == "none":
        if guess in ("always", "wrong"):
            notes.differs("nothing is guessed: that takes a drafter, and the pipeline on two or more stages")
        guess = "never"
    adapt = config.adapt
    if adapt != "off" and plan.resident_experts in (0, plan.experts):
        notes.differs(
            f"adaptation is off, since {'every' if plan.resident_experts else 'no'} expert is resident"
        )
        adapt = "off"
    return {
        "draft": draft,
        "spec": 1 if draft == "none" else config.spec,
        "pipeline": pipelined,
        "guess": guess,
        "adapt": adapt,
    }


def _copies_fail(stages: Sequence[Devices], notes: Notes) -> bool:
    local = [device for stage in stages for device in stage if device.process_index == jax.process_index()]
    for source, target in itertools.pairwise(local):
        if source != target and not hardware.copies_work(source, target):
            if len(stages[0]) > 1:
                raise StrataError(f"a copy from {source} to {target} is corrupted; set expert_shards to 1")
            notes.differs(
                f"a copy from {source} to {target} is corrupted, so stages hand over through the host"
            )
            return True
    return False


def _stage(
    model: Model,
    plan: StagePlan,
    devices: Devices,
    kernels: Kernels,
    native: NativeKernels | None,
    adapt: str,
    notes: Notes,
) -> Stage:
    host = None
    if native and plan.resident_experts < plan.experts:
        host = native, weights.choose_route(devices[0], native, notes)
    part = model.part(plan.layers)
    placed = weights.place_part(part, plan.resident, devices, kernels, host)
    stage = Stage(plan.layers, placed, list(devices), kernels, ExpertCache(part, placed, adapt))
    pools.reserve(stage, devices, plan.bytes["scratch"] + plan.bytes["buffers"])
    return stage


def assemble(layout: Layout, model: Model, notes: Notes) -> Assembly:
    config, devices, plan = layout
    decoding = _decoding(config, model, plan, notes)
    through_host = _copies_fail(devices, notes)

    pool = machine.usable_cores() if config.cpu_workers == "auto" else config.cpu_workers
    per_stage = pool if config.stage_workers == "auto" else min(pool, config.stage_workers)
    native, needs = choice.native_kernels(pool, per_stage), needs_of(model, config)
    stages: list[Stage | None] = []
    with progress("placing the weights", len(devices)) as advance:
        for stage_plan, own in zip(plan.stages, devices, strict=True):
            stages.append(None)
            if own[0].process_index == jax.process_index():
                kernels = choice.choose(config.kernels, own[0], native, needs, notes)
                stages[-1] = _stage(model, stage_plan, own, kernels, native, decoding["adapt"], notes)
            advance(1)

    mtp = None
    if model.mtp and (last := stages[-1]) and decoding["draft"] in ("mtp", "mtp+suffix"):
        mtp = MtpRunner(
            weights.place(model.mtp, [last.device], last.kernels), model.mtp_tokens or model.tokens, last
        )
    local = [(own, stage.kernels) for own, stage in zip(plan.stages, stages, strict=True) if stage]
    on_host = host_weights(model, local, config, drafts=mtp is not None)
    repacker = Repacker(native.instruction_set, on_host, config.repack) if native else None
    pipeline = Pipeline(
        model,
        stages,
        [own[0].process_index for own in devices],
        mtp,
        repacker,
        capacity_of(config, len(stages)),
        prefill_widths(config.prefill_chunk, devices[0][0].platform),
        overlap=config.pipeline,
        through_host=through_host,
    )
    pipeline.allocate(pipeline.capacity)
    if config.repack not in ("auto", 0) and not (repacker and repacker.copies.sizes.any()):
        notes.differs("nothing is repacked, since no native kernel multiplies quantized weights")
    if repacker:
        repacker.start(notes)
    effective = config.to_dict() | decoding
    effective |= {
        "platform": "cpu" if devices[0][0].platform == "cpu" else "gpu",
        "devices": [device.id for own in devices for device in own],
        "device_memory": [stage.budget for stage in plan.stages for _ in range(config.expert_shards)],
        "split": plan.split,
        "expert_cache": "all" if plan.resident_experts == plan.experts else plan.resident_experts,
        "cpu_workers": pool,
        "stage_workers": per_stage,
        "kernels": "+".join(dict.fromkeys(stage.kernels.name for stage in stages if stage)),
        "instruction_set": native.instruction_set if native else None,
        "resident_hash": plan.resident_hash,
        "notes": notes.lines,
    }
    return Assembly(pipeline, effective)
