"""Fitting a model to devices, from its headers alone: the split, the slots, and which experts are resident."""

import bisect
import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from strata_jax.base import machine
from strata_jax.base.errors import StrataError
from strata_jax.base.notices import Notices, say
from strata_jax.config import MAX_TOKENS, Config, device_count
from strata_jax.kernels import choice
from strata_jax.kernels.interface import Needs
from strata_jax.kernels.rows import WINDOW
from strata_jax.models.model import Model, needs_of
from strata_jax.models.registry import read_model, takes_mtp
from strata_jax.models.state import Capacity
from strata_jax.planning import devices, kv_resident
from strata_jax.planning.devices import HOST_GB_S
from strata_jax.planning.footprint import Footprint
from strata_jax.planning.plan import DoesNotFit, Plan, StagePlan, check_pinned, check_ram, stage_refusal
from strata_jax.planning.profile import counts_by_layer
from strata_jax.weights.locate import find_model, open_mtp
from strata_jax.weights.model_file import ModelFile
from strata_jax.weights.outline import Found

_TOKENS_OF_A_SLOT = 256  # a short question and its answer
# What `slots: auto` may spend in a stage: a share of a card that cannot hold all its experts; or in RAM, a
# size, or a share of the weights if that is more.
_CARD_FOR_SLOTS = 0.03
_RAM_FOR_SLOTS = 512 << 20
_WEIGHTS_FOR_SLOTS = 0.05
_CONTEXT_FOR_HOST_KV = 2  # times the resident positions: with less, `auto` would gain too few experts
_NEVER = 1e30  # the time of a stage that does not fit

Devices = Sequence[devices.Device]


class StageResources(NamedTuple):
    """What one stage has: the least memory, and the least bandwidth in GB/s, among its devices."""

    memory: int | None
    bandwidth: float
    windows: tuple[int, ...] = (WINDOW,)  # the widths that its kernels offer


class Layout(NamedTuple):
    """Where a model goes on this machine."""

    config: Config  # fitted to the model
    devices: Sequence[Devices]  # of each stage
    plan: Plan


def read_weights(config: Config) -> tuple[ModelFile, Model]:
    """Open the config's model and MTP file, and return the first with the model that they make."""
    found = find_model(config.model)
    file = found.open()
    return file, model_of(config, found, file, open_mtp(config.mtp) if config.mtp else None)


def model_of(config: Config, found: Found, file: ModelFile, sidecar: ModelFile | None) -> Model:
    """Build the model of `file`, which `found` gave with or without weights, and point out an unused MTP file."""
    model = read_model(file, sidecar, obeys_yarn_truncate=config.yarn_truncate == "file")
    if model.mtp:
        return dataclasses.replace(model, mtp=model.mtp.replace(joint_norm=config.mtp_norm == "joint"))
    if config.draft in ("auto", "mtp") and takes_mtp(file) and (beside := found.mtp_beside()):
        say(f"the model has no MTP block, but one lies beside it; to draft with that, set mtp to {beside}")
    return model


def lay_out(asked: Config, model: Model, notes: Notices) -> Layout:
    """Plan where the model would go on this machine, as it is now."""
    config, stages, resources = survey(asked, model, notes)
    plan = make_plan(model, config, resources, machine.available_memory())
    if plan.host_kv_bytes:
        needs, cards = needs_of(model, config, plan.capacity), [own[0] for own in stages]
        if cause := choice.host_kv_failure(config.kernels, cards, needs):
            notes.differs(f"KV on the host failed its start-up check ({cause}), so kv_resident is all")
            config = dataclasses.replace(config, kv_resident="all")
            plan = make_plan(model, config, resources)
    if stages[0][0].platform == "cpu":
        here = jax.process_index()
        local = [
            stage for stage, own in zip(plan.stages, stages, strict=True) if own[0].process_index == here
        ]
        check_ram(local, plan.slots, machine.available_memory())
    return Layout(config, stages, plan)


def survey(
    asked: Config, model: Model, notes: Notices
) -> tuple[Config, Sequence[Devices], list[StageResources]]:
    """The config as fitted to the model and this machine, and each stage's devices and what they have free."""
    for note in model.notes:
        notes.mention(note)
    stages = devices.choose_devices(asked, notes)
    config = fit_config(asked, model, len(stages), notes)
    stages = stages[: device_count(config) // config.expert_shards]
    devices.check_mixed_gpus(stages)
    on_our_kernels = choice.all_get_gpu_kernels(config.kernels, [own[0] for own in stages])
    needs = needs_of_one_slot(model, config, len(stages))
    config = kv_resident.fitted(config, needs, notes, on_our_kernels=on_our_kernels)
    return config, stages, _resources(config, needs, stages, notes)


def needs_of_one_slot(model: Model, config: Config, stages: int) -> Needs:
    return needs_of(model, config, capacity_of(config, stages, model.page, slots=1))


def _resources(
    config: Config, needs: Needs, stages: Sequence[Devices], notes: Notices
) -> list[StageResources]:
    sizes = iter(
        devices.budget_devices([device for stage in stages for device in stage], budgets(config), notes)
    )
    windows, resources = choice.windows_for(config.kernels, [own[0] for own in stages], needs), []
    for stage in stages:
        memory = min(filter(None, itertools.islice(sizes, len(stage))), default=None)
        resources.append(StageResources(memory, min(map(devices.bandwidth, stage)), windows))
    return resources


def fit_config(config: Config, model: Model, stages: int, notes: Notices) -> Config:
    """Fit the config to this model's depth and context, on at most `stages` stages."""
    depth = len(model.blocks)
    context = min(config.context, model.context)
    if config.split not in ("auto", ()) and not config.split_of and config.split[-1] >= depth:
        raise StrataError(
            f"split {list(config.split)} must lie within 1 to {depth - 1}, as the model has {depth} layers"
        )
    if stages > depth:
        notes.differs(f"the model has {depth} layers, so it runs in {depth} stages, not {stages}")
        stages = depth
    is_chosen = config.context not in (Config.context, MAX_TOKENS)  # these two are cut in silence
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


def _split(config: Config, depth: int, stages: int, notes: Notices) -> tuple[int, ...] | Literal["auto"]:
    """The config's split, scaled to this depth if it was written for another."""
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


def budgets(config: Config) -> list[int | None]:
    """The memory that the config gives each device, or None for `auto`."""
    memory = config.device_memory
    if isinstance(memory, tuple):
        return list(memory)
    return [None if memory == "auto" else memory] * device_count(config)


def capacity_of(
    config: Config, stages: int, page: int, slots: int, windows: tuple[int, ...] = (WINDOW,)
) -> Capacity:
    """Size the state. Sequences share the pages of one context, and each further slot brings a few more.

    Rings have room for a sequence's rows in every stage and those being committed, whether or not drafts are on.
    Of the `windows`, it has those up to the first with a row for every slot.
    """
    further = math.ceil(min(config.context / 4, _TOKENS_OF_A_SLOT) / page)
    return Capacity(
        kv=config.kv,
        context=config.context,
        chunk=config.prefill_chunk,
        windows=windows[: bisect.bisect_left(windows, slots) + 1],
        drafts=WINDOW - 1,
        pending=WINDOW * (stages + 1),
        slots=slots,
        pages=math.ceil(config.context / page) + (slots - 1) * further,
        page=page,
        resident=config.kv_resident if isinstance(config.kv_resident, int) else None,
    )


def make_plan(
    model: Model, config: Config, resources: Sequence[StageResources], free_ram: int | None = None
) -> Plan:
    """Plan a config that `fit_config` and `kv_resident.fitted` gave, choosing whatever is still `auto`.

    KV on the host must fit in `free_ram`, if that is given.
    """

    def planned(own: Config) -> Plan:
        plan = _with_best_slots(model, own, resources)
        if free_ram is not None:
            check_pinned(plan, free_ram)
        return plan

    is_auto = config.kv_resident == "auto"
    counts = is_auto and kv_resident.counts_to_try(config, needs_of_one_slot(model, config, len(resources)))
    if not counts:
        return planned(config)
    usual, least = counts

    def keeping(count: int) -> Plan:
        return planned(dataclasses.replace(config, kv_resident=count if count < config.context else "all"))

    try:
        whole = keeping(config.context)
    except DoesNotFit:
        with contextlib.suppress(DoesNotFit):
            return keeping(usual)
        return keeping(least)
    if whole.resident_experts < whole.experts and config.context >= _CONTEXT_FOR_HOST_KV * usual:
        with contextlib.suppress(DoesNotFit):
            return max(whole, keeping(usual), key=lambda plan: plan.resident_experts)
    return whole


def _with_best_slots(model: Model, config: Config, resources: Sequence[StageResources]) -> Plan:
    planner = _Planner(model, config, resources)
    if config.slots != "auto":
        return planner.plan(config.slots, config.split)
    alone = planner.plan(1, config.split)

    def costs_too_much(slots: int) -> bool:
        try:
            return not all(map(_affords, alone.stages, planner.plan(slots, alone.split).stages))
        except DoesNotFit:
            return True

    windows = resources[0].windows
    # Up to enough to give every stage a window.
    counts = range(2, max(windows[-1], windows[0] * len(resources)) + 1)
    return planner.plan(1 + bisect.bisect(counts, False, key=costs_too_much), alone.split)


def _affords(alone: StagePlan, more: StagePlan) -> bool:
    """Whether further slots cost a request that runs alone next to nothing."""
    if alone.budget is None:
        weights = alone.bytes["dense"] + alone.bytes["experts"]
        return more.total - alone.total <= max(_RAM_FOR_SLOTS, _WEIGHTS_FOR_SLOTS * weights)
    if alone.resident_experts == alone.experts:
        return more.resident_experts == more.experts
    return alone.bytes["experts"] - more.bytes["experts"] <= _CARD_FOR_SLOTS * alone.budget


def _best_split(depth: int, stages: int, time_of: Callable[[int, range], float]) -> tuple[int, ...]:
    """The split with the least sum of squared times, which evens out the stages and favours a short total."""

    @functools.cache
    def best(stage: int, start: int) -> tuple[float, tuple[int, ...]]:
        later = stages - 1 - stage
        if not later:
            return time_of(stage, range(start, depth)) ** 2, ()
        options = []
        for stop in range(start + 1, depth - later + 1):  # every stage keeps at least one layer
            cost, rest = best(stage + 1, stop)
            options.append((cost + time_of(stage, range(start, stop)) ** 2, (stop, *rest)))
        return min(options)

    return best(0, 0)[1]


class _Planner:
    """Makes plans for one model and config, with any number of slots and any split."""

    def __init__(self, model: Model, config: Config, resources: Sequence[StageResources]) -> None:
        self._config, self._resources, self._depth = config, resources, len(model.blocks)
        self._capacity_for = functools.partial(
            capacity_of, config, len(resources), model.page, windows=resources[0].windows
        )
        one_slot = dataclasses.replace(self._capacity_for(slots=1), resident=None)
        self._footprint = Footprint(model, config, len(resources), one_slot)
        self._counts = counts_by_layer(model, config.expert_profile)

    def plan(self, slots: int, split: Sequence[int] | Literal["auto"]) -> Plan:
        capacity = self._capacity_for(slots=slots)
        if split == "auto":
            split = _best_split(
                self._depth, len(self._resources), functools.partial(self._nanoseconds, capacity)
            )
        spans = itertools.starmap(range, itertools.pairwise([0, *split, self._depth]))
        stages = tuple(self._stage(capacity, index, span) for index, span in enumerate(spans))
        return Plan(stages, capacity, self._footprint.page_bytes, self._footprint.slot_bytes)

    def _nanoseconds(self, capacity: Capacity, stage: int, span: range) -> float:
        """A rough time for one token in a stage."""
        card, shards = self._resources[stage], self._config.expert_shards
        layers, fixed = self._footprint.layers_of(span), self._footprint.fixed(span, capacity)
        experts = sum(layer.experts * layer.expert for layer in layers)
        room = (card.memory or math.inf) - sum(fixed.values())
        resident_share = 1.0
        if room * shards < experts:
            room -= self._footprint.transit_bytes(span, capacity, held=[0] * len(span))
            if room < 0 or self._config.expert_cache == "all":
                missing_gb = max(-room, 0) / 1e9
                return _NEVER * (1 + missing_gb)  # so that the refusal is about the nearest miss
            resident_share = room * shards / experts
        routed = sum(layer.used * layer.expert for layer in layers)
        # Windows run the head and prefill chunks do not, and one split serves both.
        dense = (fixed["dense"] + sum(layer.dense for layer in layers)) / 2
        return (dense + resident_share * routed) / card.bandwidth + (1 - resident_share) * routed / HOST_GB_S

    def _ranked(self, span: range) -> tuple[Int[np.ndarray, " n"], Int[np.ndarray, " n"]]:
        """The layer and number of each expert, the most used first. Ties go round the layers, to be fair."""
        experts, places = np.indices((self._counts.shape[1], len(span))).reshape(2, -1)
        exists = experts < np.array([layer.experts for layer in self._footprint.layers_of(span)])[places]
        layers, experts = span.start + places[exists], experts[exists]
        order = np.argsort(-self._counts[layers, experts], kind="stable")
        return layers[order], experts[order]

    def _quota(self, span: range, count: int) -> int:
        """How many of the model's `count` most wanted experts are in these layers."""
        layers, _ = self._ranked(range(self._depth))
        return int(np.isin(layers[:count], span).sum())

    def _stage(self, capacity: Capacity, index: int, span: range) -> StagePlan:
        (layers, experts), budget = self._ranked(span), self._resources[index].memory

        def sized(count: int) -> dict[str, int]:
            held = np.bincount(layers[:count] - span.start, minlength=len(span)).tolist()
            return self._footprint.with_experts(span, capacity, held)

        def fits(count: int) -> bool:
            return budget is None or sum(sized(count).values()) <= budget

        asked = self._config.expert_cache
        count = self._quota(span, asked) if isinstance(asked, int) else len(experts)
        if asked == "auto" and not fits(count):
            count = _most_that_fit(count, fits)
        if budget is not None and not fits(count):
            staged = self._footprint.staged_bytes(span, capacity)
            raise stage_refusal(index, sized(count), budget, capacity.slots, staged)
        resident = tuple(tuple(sorted(experts[:count][layers[:count] == layer].tolist())) for layer in span)
        return StagePlan(
            layers=span,
            budget=budget,
            bytes=sized(count),
            resident=resident,
            experts=len(experts),
            host_kv_bytes=self._footprint.host_kv_bytes(span, capacity),
        )


def _most_that_fit(too_many: int, fits: Callable[[int], bool]) -> int:
    """A count of experts that fits while one more does not, or 0, found by bisection.

    It may not be the largest, since one more expert can take less room by freeing a scratch slot.
    """
    count = 0
    while too_many - count > 1:
        middle = (count + too_many) // 2
        if fits(middle):
            count = middle
        else:
            too_many = middle
    return count
