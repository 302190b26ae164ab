"""What one config would come to: its memory plan, the RAM that it needs, and the ceilings on its speed.

They are rooflines: the bytes of weights that are read, over the bandwidth of where they lie, and for a prompt also the
multiply-adds, over the rate of what computes them.
"""

import math
from typing import Any, Literal, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from strata_jax.config import Config
from strata_jax.kernels.experts import FETCH_ROWS
from strata_jax.kernels.quantized import is_matrix
from strata_jax.models.model import Model
from strata_jax.planning.footprint import expert_sizes, nbytes
from strata_jax.planning.hardware import Hardware, Host
from strata_jax.planning.plan import IN_RAM, DoesNotFit, Plan, check_ram
from strata_jax.planning.planner import make_plan
from strata_jax.planning.profile import counts_by_layer

_PROGRAM = 1 << 30  # bytes of RAM for Python, JAX and the compiled programs, roughly

Tier = Literal["cards", "ram", "disk"]  # where weights are read from

# Assumed for prompts, and generous.
_CORE_RATE = 200e9  # multiply-adds a second
_CARD_RATE_PER_BYTE = 150  # multiply-adds in the time that a card reads a byte
_BUS_GB_S = 12.0  # sixteen lanes of PCIe 3
PROMPT_TOKENS, ANSWER_TOKENS = 2000, 500  # of the request by which prefill is weighed against decode


def _weights(tree: Any) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree, is_leaf=is_matrix) if is_matrix(leaf))


class WeightUse(NamedTuple):
    """How much a token reads of a model's weights. It has L layers, with up to E experts each."""

    dense: Int[np.ndarray, " L"]  # bytes that every token reads; the last layer's include the head
    expert: Int[np.ndarray, "L E"]  # bytes; 0 where a layer has no such expert
    chance: Float[np.ndarray, "L E"]  # that a token reads the expert
    tables: int  # bytes, of which a token reads only a few rows
    tied: int  # those of them that are also the head
    # Multiply-adds for a token of a prompt, which does not reach the head.
    dense_work: Int[np.ndarray, " L"]
    expert_work: Int[np.ndarray, " L"]  # of one expert
    head: int  # bytes
    drafter_experts: int  # bytes

    @classmethod
    def of(cls, model: Model, config: Config) -> Self:
        """Measure a model, whose experts are taken to be chosen as in the profile, or else evenly."""
        counts = counts_by_layer(model, config.expert_profile)
        expert, chance = np.zeros(counts.shape, np.int64), np.zeros(counts.shape)
        dense_work, expert_work = np.array(list(map(_weights, model.blocks))), np.zeros(len(counts), np.int64)
        for layer in model.expert_layers:
            block = model.blocks[layer]
            count, size = expert_sizes(block)
            weights = counts[layer, :count] if counts[layer, :count].any() else np.ones(count)
            expert[layer, :count] = size
            chance[layer, :count] = block.ffn.used * weights / weights.sum()
            dense_work[layer] -= _weights(block.ffn.experts)
            expert_work[layer] = _weights(block.ffn.experts) // count
        dense = np.array([nbytes(block) for block in model.blocks]) - expert.sum(axis=1)
        dense[-1] += nbytes(model.head)
        tables = [model.tokens, model.mtp_tokens, model.ngrams.table if model.ngrams else None]
        return cls(
            dense,
            expert,
            chance,
            tables=sum(table.nbytes for table in tables if table is not None),
            tied=model.tokens.nbytes if model.is_tied else 0,
            dense_work=dense_work,
            expert_work=expert_work,
            head=nbytes(model.head),
            drafter_experts=math.prod(expert_sizes(model.mtp.block)) if model.mtp else 0,
        )

    def resident(self, plan: Plan) -> Bool[np.ndarray, "L E"]:
        """Which experts the plan puts on a device."""
        held = np.zeros(self.expert.shape, bool)
        for stage in plan.stages:
            for layer, experts in zip(stage.layers, stage.resident, strict=True):
                held[layer, list(experts)] = True
        return held


class Ram(NamedTuple):
    """The bytes of RAM that a run takes. The experts that it cannot hold are read from the disk."""

    program: int
    state: int  # of stages on the CPU, or the KV that cards keep in pinned RAM
    dense: int  # only where the CPU runs the stages
    experts: int
    tables: int
    free: int
    expert_ram: int | None  # the most that the config gives the experts

    @classmethod
    def of(cls, use: WeightUse, plan: Plan, hardware: Hardware, free: int) -> Self:
        config = hardware.config
        is_heeded = bool(hardware.gpus) or config.kernels in ("auto", "native")
        most = config.expert_ram if is_heeded and isinstance(config.expert_ram, int) else None
        if hardware.gpus:
            offloaded = int(use.expert[~use.resident(plan)].sum())
            return cls(
                _PROGRAM,
                plan.host_kv_bytes,
                dense=0,
                experts=offloaded,
                tables=use.tables,
                free=free,
                expert_ram=most,
            )
        return cls(
            _PROGRAM,
            state=sum(stage.bytes[kind] for stage in plan.stages for kind in IN_RAM),
            dense=int(use.dense.sum()) + plan.stages[-1].bytes["drafter"] - use.drafter_experts,
            experts=int(use.expert.sum()) + use.drafter_experts,
            tables=use.tables - use.tied,
            free=free,
            expert_ram=most,
        )

    @property
    def needed(self) -> int:
        """The RAM with which no weight is read from the disk twice. The tables can stay there at little cost."""
        return self.program + self.state + self.dense + self.experts

    @property
    def short(self) -> int:
        return max(0, self.needed - self.free)

    @property
    def for_weights(self) -> int:
        """What the dense weights and the experts get together."""
        experts = self.experts if self.expert_ram is None else min(self.experts, self.expert_ram)
        return max(0, min(self.free - self.program - self.state, self.dense + experts))

    @property
    def is_capped(self) -> bool:
        """Whether `expert_ram`, and not the machine, is what keeps experts on the disk."""
        return self.expert_ram is not None and self.expert_ram < self.experts - self.short

    @property
    def experts_on_disk(self) -> int:
        return min(self.experts, self.dense + self.experts - self.for_weights)


class Traffic(NamedTuple):
    """What one token reads from one tier."""

    bytes: float
    seconds: float


class Ceiling(NamedTuple):
    """The highest speed of decoding that the bandwidths allow."""

    tok_s: float
    reads: dict[Tier, Traffic]

    @property
    def limit(self) -> Tier:
        """The tier that takes the most time."""
        return max(self.reads, key=lambda tier: self.reads[tier].seconds)


class PrefillCeiling(NamedTuple):
    """The highest speed of reading a long prompt, for which stages and disk work at once."""

    tok_s: float
    limit: Literal["cards", "cpu", "bus", "disk"]


class Estimate(NamedTuple):
    plan: Plan
    ram: Ram
    ceiling: Ceiling
    prefill: PrefillCeiling

    @property
    def request_s(self) -> float:
        return PROMPT_TOKENS / self.prefill.tok_s + ANSWER_TOKENS / self.ceiling.tok_s


def estimate(model: Model, use: WeightUse, hardware: Hardware, host: Host) -> Estimate | DoesNotFit:
    """Plan the hardware's config, and find its ceilings. A refusal is returned, not raised."""
    try:
        plan = make_plan(model, hardware.config, hardware.resources, host.free_ram)
        if not hardware.gpus:
            check_ram(plan.stages, plan.slots, host.free_ram)
    except DoesNotFit as refusal:
        return refusal
    ram = Ram.of(use, plan, hardware, host.free_ram)
    return Estimate(
        plan, ram, ceiling(use, plan, hardware, host, ram), _prefill_ceiling(use, plan, hardware, host, ram)
    )


def ceiling(use: WeightUse, plan: Plan, hardware: Hardware, host: Host, ram: Ram) -> Ceiling:
    if not hardware.gpus:
        every = np.ones(use.expert.shape, bool)
        reads = _host_reads(use, int(use.dense.sum()), every, host, ram)
        return Ceiling(1 / sum(read.seconds for read in reads.values()), reads)
    resident = use.resident(plan)
    reads = _host_reads(use, 0, ~resident, host, ram)
    dense, experts = _card_reads(use, plan, hardware, resident)
    # A token passes the stages in turn. Only a layer's own experts overlap with those that the CPU computes.
    seconds = dense.seconds + max(experts.seconds, sum(read.seconds for read in reads.values()))
    cards = Traffic(dense.bytes + experts.bytes, dense.seconds + experts.seconds)
    return Ceiling(1 / seconds, {"cards": cards, **reads})


def _prefill_ceiling(use: WeightUse, plan: Plan, hardware: Hardware, host: Host, ram: Ram) -> PrefillCeiling:
    """A chunk reads each expert that any of its rows chooses, once."""
    config = hardware.config
    rows, cores = config.prefill_chunk, host.cores if config.cpu_workers == "auto" else config.cpu_workers
    chunk = use._replace(chance=1 - (1 - np.minimum(use.chance, 1)) ** rows)
    dense_bytes = use.dense - use.head * (np.arange(len(use.dense)) == len(use.dense) - 1)
    on_card = use.resident(plan) & bool(hardware.gpus)

    def work(where: Bool[np.ndarray, "L E"]) -> Float[np.ndarray, " L"]:
        return rows * use.expert_work * (use.chance * where).sum(axis=1)

    reads = _host_reads(chunk, 0 if hardware.gpus else int(dense_bytes.sum()), ~on_card, host, ram)
    cpu_work = work(~on_card).sum() + (0 if hardware.gpus else rows * use.dense_work.sum())
    seconds: dict[Any, float] = {"disk": reads["disk"].seconds}
    cpu_s = max(cpu_work / (cores * _CORE_RATE), reads["ram"].seconds)
    if hardware.gpus and rows >= FETCH_ROWS and cpu_s:
        # The misses are divided so that both sides end together.
        bus_s = (reads["ram"].bytes + reads["disk"].bytes) / (len(plan.stages) * _BUS_GB_S * 1e9)
        seconds["bus" if bus_s < cpu_s else "cpu"] = cpu_s * bus_s / (cpu_s + bus_s)
    else:
        seconds["cpu"] = cpu_s
    if hardware.gpus:
        sizes = dense_bytes + (use.expert * chunk.chance * on_card).sum(axis=1) / config.expert_shards
        sums = rows * use.dense_work + work(on_card) / config.expert_shards
        each = np.maximum(sizes, sums / _CARD_RATE_PER_BYTE)
        times = [
            each[stage.layers].sum() / (hardware.bandwidth(i) * 1e9) for i, stage in enumerate(plan.stages)
        ]
        seconds["cards"] = max(times) if config.pipeline else sum(times)
    limit = max(seconds, key=seconds.__getitem__)
    return PrefillCeiling(float(rows / seconds[limit]), limit)


def _card_reads(
    use: WeightUse, plan: Plan, hardware: Hardware, resident: Bool[np.ndarray, "L E"]
) -> tuple[Traffic, Traffic]:
    """The reads of dense weights, which each card of a stage makes, and of resident experts, which they share."""
    speeds = np.array([hardware.bandwidth(i) for i, stage in enumerate(plan.stages) for _ in stage.layers])
    experts = (use.expert * use.chance * resident).sum(axis=1)
    return _traffic(use.dense, speeds), _traffic(experts, hardware.config.expert_shards * speeds)


def _host_reads(
    use: WeightUse, dense: int, on_host: Bool[np.ndarray, "L E"], host: Host, ram: Ram
) -> dict[Tier, Traffic]:
    """The CPU's reads, if RAM keeps what is read most often: the dense weights, then the likeliest experts."""
    sizes = np.concatenate([[dense], use.expert[on_host]])
    chances = np.concatenate([[1.0], use.chance[on_host]])
    order = np.argsort(-chances, kind="stable")
    sizes, chances = sizes[order], chances[order]
    # The other dense weights keep their RAM, though they are not read.
    room = ram.for_weights - (ram.dense - dense)
    paged = np.clip(sizes.cumsum() - room, 0, sizes)
    return {
        "ram": _traffic((sizes - paged) * chances, host.ram_bandwidth),
        "disk": _traffic(paged * chances, host.disk_bandwidth),
    }


def _traffic(sizes: np.ndarray, gb_s: np.ndarray | float) -> Traffic:
    return Traffic(float(sizes.sum()), float((sizes / (gb_s * 1e9)).sum()))
