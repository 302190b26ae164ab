"""From a config to a running loop, and the record of what that came to."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax

from strata_jax.base import machine
from strata_jax.base.errors import StrataError
from strata_jax.base.notices import Notices, progress
from strata_jax.base.stored import StoredModel
from strata_jax.config import Config
from strata_jax.distributed.peers import Peers
from strata_jax.drafting.policy import Drafting, DraftSource
from strata_jax.kernels import choice
from strata_jax.kernels.cache import arithmetic
from strata_jax.kernels.interface import Kernels
from strata_jax.kernels.rows import PAGE
from strata_jax.models.draft_vocabulary import Shortlist, common_count, on_host
from strata_jax.models.model import Model, needs_of
from strata_jax.models.params import Params, Weights, params_of, with_params
from strata_jax.models.reader import KeyReader
from strata_jax.planning.devices import Device, copies_work, reserve
from strata_jax.planning.plan import Plan, StagePlan
from strata_jax.planning.planner import Devices, Layout, read_weights
from strata_jax.residency import placement
from strata_jax.residency.expert_cache import Adaptation, ExpertCache
from strata_jax.residency.host_memory import HostMemory, is_exact, swapping_pools
from strata_jax.residency.slots import Slots
from strata_jax.runtime.follower import Follower
from strata_jax.runtime.loop import Leader, Loop
from strata_jax.runtime.mtp import MtpDrafter
from strata_jax.runtime.pipeline import Pipeline
from strata_jax.runtime.runner import Runner, prefill_widths
from strata_jax.runtime.stage import Stage
from strata_jax.runtime.state import HostCache
from strata_jax.scheduling.batch import Programs
from strata_jax.scheduling.memory import Memory, Pool
from strata_jax.scheduling.prefix_cache import CacheBudget
from strata_jax.scheduling.scheduler import Scheduler
from strata_jax.text.tokenizer import Tokenizer
from strata_jax.weights.model_file import ModelFile

# `docs/scheduling.md` says why each of these changes the bits.
_EFFECTIVE = ("kv", "prefill_chunk", "platform", "kernels", "instruction_set")
# `prefix_cache: auto` holds this many times the pool, within this share of the free RAM.
_CACHED_POOLS = 4
_RAM_FOR_PREFIXES = 1 / 8
_SPARE_CHECKPOINTS = 8  # beside two for each slot: for system prompts, and conversations that are at rest


class Fingerprint(StoredModel):
    """All that decides the bits of an engine's KV state. Saved state is reused only where these are equal."""

    main: dict[str, str]  # by the name that a user is told of
    drafts: dict[str, str]  # what only the MTP block's state depends on

    @classmethod
    def of(cls, file: ModelFile, model: Model, effective: Mapping[str, Any]) -> Self:
        main = {key: str(effective[key]) for key in _EFFECTIVE}
        main |= {"weights": file.weights_digest(), "model settings": model.settings_digest}
        main |= {f"weight {name}": digest for name, digest in model.changed.items()}
        main |= {"JAX version": jax.__version__, "strata-jax's kernels": arithmetic()}
        if not effective["exact_experts"]:
            main["resident experts"] = effective["resident_hash"]
        drafts = {"mtp_norm": effective["mtp_norm"]}
        if sidecar := model.sidecar:
            drafts |= {"weights": sidecar.weights_digest(), "model settings": KeyReader(sidecar).digest()}
        return cls(main=main, drafts=drafts)

    def differences(self, saved: "Fingerprint") -> list[str]:
        """Name what would make this engine's main layers give other state than the saved one."""
        return [name for name in self.main | saved.main if self.main.get(name) != saved.main.get(name)]


class Assembly(NamedTuple):
    loop: Loop
    effective: dict[str, Any]


def open_model(config: Config, params: Mapping[str, Any] | None) -> tuple[ModelFile, Model]:
    """Read the model that a config names. `params`, if given, take the place of the file's weights."""
    file, model = read_weights(config)
    return file, model if params is None else with_params(model, params)


def placed_params(model: Model, stages: Sequence[Stage]) -> Params:
    """Show the weights that this process's stages were built from. The layers of other hosts stay in the file."""
    home, last = stages[0].sharding, stages[-1]
    own = {
        layer: placement.shown_block(model.blocks[layer], block, stage.sharding)
        for stage in stages
        for layer, block in zip(stage.layers, stage.part.blocks, strict=True)
    }
    layers = tuple(own.get(i) or placement.left_on_host(block, home) for i, block in enumerate(model.blocks))
    head = (
        placement.shown(model.head, last.part.head)
        if last.part.head
        else placement.left_on_host(model.head, home)
    )
    return params_of(model, Weights.of(model).replace(layers=layers, head=head))


def engine_params(pipeline: Pipeline) -> Params:
    return placed_params(pipeline.model, [stage for stage in pipeline.stages if stage])


def _decoding(config: Config, model: Model, plan: Plan, notes: Notices) -> tuple[list[str], dict[str, Any]]:
    """Return the names of the drafters, and the keys about drafts and guesses as they will run."""
    draft = config.to_dict()["draft"]
    drafters = [] if draft == "none" else [draft]
    if draft == "auto":
        drafters = ["mtp", "suffix"] if model.mtp else ["suffix"]
    elif draft == "mtp" and not model.mtp:
        notes.differs("the model has no MTP block, so nothing is drafted; give one as `mtp`")
        drafters = []
    pipelined = config.pipeline and len(plan.stages) > 1
    may_guess = pipelined and config.guess != "never"
    if config.spec == 1 and not may_guess:
        drafters = []  # one row leaves no room for a draft, though a guess can still start early
    guess = "when likely" if config.guess == "auto" else config.guess
    if not pipelined or not drafters:
        if guess in ("always", "wrong"):
            notes.differs("nothing is guessed: that takes a drafter, and the pipeline on two or more stages")
        guess = "never"
    return drafters, {
        "draft": "+".join(drafters) or "none",
        "draft_vocabulary": common_count(config, model) or "all",
        "spec": min(config.spec, 1 + plan.capacity.drafts) if drafters else 1,
        "pipeline": pipelined,
        "guess": guess,
    }


def _copies_fail(stages: Sequence[Devices], notes: Notices) -> bool:
    local = [device for stage in stages for device in stage if device.process_index == jax.process_index()]
    for source, target in itertools.pairwise(local):
        if source != target and not copies_work(source, target):
            if len(stages[0]) > 1:
                raise StrataError(f"a copy from {source} to {target} is corrupted; set expert_shards to 1")
            notes.differs(
                f"a copy from {source} to {target} is corrupted, so stages hand over through the host"
            )
            return True
    return False


def _expert_cache(
    config: Config,
    model: Model,
    plan: StagePlan,
    devices: Devices,
    kernels: Kernels,
    memory: HostMemory,
    notes: Notices,
) -> ExpertCache:
    stacks = placement.expert_stacks(model.part(plan.layers))
    counts, ram = memory.counts[[plan.layers[i] for i in stacks]], memory.ram
    if not (ram and (pools := swapping_pools(config, model, plan, kernels))):
        return ExpertCache(Slots(stacks, plan.resident, [], counts, devices, kernels), notes)
    slots = Slots(stacks, plan.resident, pools, counts, devices, kernels, ram.take)
    heat = ram.usage.hand_to(plan.layers, slots)
    return ExpertCache(slots, notes, Adaptation(heat, config.adapt != "sync", model.mapped))


def _stage(
    layout: Layout,
    model: Model,
    plan: StagePlan,
    devices: Devices,
    kernels: Kernels,
    memory: HostMemory,
    notes: Notices,
) -> Stage:
    part, native, offload, mailbox = model.part(plan.layers), memory.native, None, None
    if native and plan.resident_experts < plan.experts:
        mailbox = placement.open_mailbox(part, layout.plan.capacity.window, devices, kernels, native, notes)
        offload = placement.Offload(native, placement.choose_route(devices[0], native, notes), mailbox)
    cache = _expert_cache(layout.config, model, plan, devices, kernels, memory, notes)
    placed = placement.place_part(part, plan.resident, devices, kernels, offload, cache.slots)
    stage = Stage(plan.layers, placed, list(devices), kernels, cache, mailbox)
    reserve(stage, devices, plan.bytes["scratch"] + plan.bytes["buffers"])
    return stage


def _placement(
    config: Config, model: Model, plan: Plan, stages: Sequence[Stage], notes: Notices
) -> dict[str, Any]:
    """Return the keys about where experts run, as this process's stages came to have them."""
    exact = all(is_exact(model, stage.layers, stage.kernels) for stage in stages)
    swaps = any(stage.cache.adaptation for stage in stages)
    if config.adapt in ("sync", "async") and plan.resident_experts in (0, plan.experts):
        notes.differs(
            f"adaptation is off, since {'every' if plan.resident_experts else 'no'} expert is resident"
        )
    elif swaps and not exact:
        notes.mention(
            "some experts run on XLA, which does not round as the CPU does, so swaps can change the tokens"
        )
    return {
        "adapt": ("sync" if config.adapt == "sync" else "async") if swaps else "off",
        "exact_experts": exact,
        "resident_hash": plan.resident_hash,
    }


def _shortlist(config: Config, model: Model, tokenizer: Tokenizer) -> Shortlist | None:
    count = common_count(config, model)
    return Shortlist(model, count, tokenizer.vocabulary.special_ids) if count else None


def cache_budget(config: Config, plan: Plan, *, can_cut_back: bool) -> CacheBudget:
    checkpoint = 0 if can_cut_back else plan.slot_bytes
    checkpoints = _SPARE_CHECKPOINTS + 2 * plan.slots
    total = config.prefix_cache
    if total == "auto":
        useful = _CACHED_POOLS * plan.capacity.pages * plan.page_bytes + checkpoints * checkpoint
        total = min(useful, int(_RAM_FOR_PREFIXES * machine.available_memory()))
    return CacheBudget(total, plan.page_bytes, checkpoint, checkpoints)


def programs_of(
    config: Config, plan: Plan, widths: Sequence[int], *, rounds_alike: bool, windows_alike: bool = True
) -> Programs:
    """Describe the stages to the scheduler. Native kernels round every row alike, however a prompt is cut.

    Other kernels take a delta net's rows in groups. A card whose check left a kernel to XLA has one width of window.
    """
    depth, windows = len(plan.stages) if config.pipeline else 1, plan.capacity.windows
    return Programs(
        depth,
        windows if windows_alike else windows[:1],
        tuple(sorted(widths)),
        grain=1 if rounds_alike else PAGE,
    )


def _host_caches(stages: Sequence[Stage | None], mtp: MtpDrafter | None, plan: Plan) -> dict[int, HostCache]:
    """Allocate each local stage's state. The MTP block's goes with the last stage's."""
    states = {index: [stage.state] for index, stage in enumerate(stages) if stage}
    if mtp:
        states[len(stages) - 1].append(mtp.state)
    return {index: HostCache(own, plan.capacity) for index, own in states.items()}


def _stages(
    layout: Layout, model: Model, kernels: Mapping[Device, Kernels], memory: HostMemory, notes: Notices
) -> list[Stage | None]:
    """Build this process's stages, whose first devices have `kernels`. The list has None for the others."""
    stages: list[Stage | None] = []
    with progress("placing the weights", len(layout.devices)) as advance:
        for plan, devices in zip(layout.plan.stages, layout.devices, strict=True):
            own = kernels.get(devices[0])
            stages.append(_stage(layout, model, plan, devices, own, memory, notes) if own else None)
            advance(1)
    return stages


def assemble(layout: Layout, model: Model, tokenizer: Tokenizer, notes: Notices) -> Assembly:
    config, devices, plan = layout
    drafters, decoding = _decoding(config, model, plan, notes)
    needs = needs_of(model, config, plan.capacity)
    through_host = _copies_fail(devices, notes)
    workers = machine.usable_cores() if config.cpu_workers == "auto" else config.cpu_workers
    per_stage = workers if config.stage_workers == "auto" else min(workers, config.stage_workers)
    native = choice.native_kernels(workers, per_stage)
    widths = prefill_widths(config.prefill_chunk, devices[0][0].platform)
    processes = [own[0].process_index for own in devices]

    with contextlib.ExitStack() as on_failure:
        # First, so that the other hosts hear from this one however long it takes to load.
        peers = Peers() if jax.process_count() > 1 else None
        if peers:
            on_failure.callback(peers.close)
        firsts = [own[0] for own in devices]
        kernels = {
            device: choice.choose(config.kernels, device, native, needs, notes)
            for device in firsts
            if device.process_index == jax.process_index()
        }
        local = [
            (own, kernels[first]) for own, first in zip(plan.stages, firsts, strict=True) if first in kernels
        ]
        has_mtp = firsts[-1] in kernels and "mtp" in drafters
        shortlist = _shortlist(config, model, tokenizer) if has_mtp else None
        drafter = on_host(model, shortlist) if has_mtp else None
        memory = HostMemory(config, model, local, native, drafter, notes)
        on_failure.callback(memory.close)
        stages = _stages(layout, model, kernels, memory, notes)
        placed = _placement(config, model, plan, list(filter(None, stages)), notes)
        mtp = (
            MtpDrafter(model, shortlist, stages[-1], plan.capacity.windows[0], config.spec_min_p)
            if stages[-1] and has_mtp
            else None
        )
        host_caches = _host_caches(stages, mtp, plan)
        pipeline = Pipeline(model, stages, host_caches, processes, peers, memory, through_host=through_host)
        budget = cache_budget(config, plan, can_cut_back=model.can_cut_back)
        memory.start()
        on_failure.pop_all()

    effective = config.to_dict() | decoding | placed
    effective |= {
        "platform": "cpu" if devices[0][0].platform == "cpu" else "gpu",
        "devices": [device.id for own in devices for device in own],
        "device_memory": [stage.budget for stage in plan.stages for _ in range(config.expert_shards)],
        "split": plan.split,
        "expert_cache": "all" if plan.resident_experts == plan.experts else plan.resident_experts,
        "kv_resident": plan.kv_resident,
        "slots": plan.slots,
        "prefix_cache": budget.total,
        "cpu_workers": workers,
        "stage_workers": per_stage,
        "kernels": "+".join(dict.fromkeys(stage.kernels.name for stage in stages if stage)),
        "instruction_set": native.instruction_set if native else None,
        "changed_weights": list(model.changed),
        "notes": notes.lines,
    }
    if not stages[-1]:
        return Assembly(Follower(pipeline), effective)
    rounds_alike = all(stage and choice.rounds_alike(stage.kernels, needs) for stage in stages)
    windows_alike = all(choice.is_complete(stage.kernels, needs) for stage in filter(None, stages))
    programs = programs_of(config, plan, widths, rounds_alike=rounds_alike, windows_alike=windows_alike)
    if memory.ram:
        programs = programs._replace(expert_chance=memory.ram.usage.heat.even)
    guess = "never" if decoding["guess"] == "never" else config.guess
    sources = [DraftSource("suffix")] if "suffix" in drafters else []
    sources += [mtp.source] if mtp else []
    drafting = Drafting(sources, decoding["spec"], selective=config.draft == "auto", guess=guess)
    capacity = plan.capacity
    pool = Pool(capacity.slots, capacity.pages, capacity.page, capacity.context, headroom=programs.windows[0])
    scheduler = Scheduler(Memory(pool, budget), programs, drafting)
    return Assembly(Leader(Runner(pipeline, mtp, capacity, widths), scheduler), effective)
