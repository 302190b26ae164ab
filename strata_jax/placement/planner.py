"""Fitting a model to devices, from its headers alone."""

import bisect
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import jax
import numpy as np

from strata_jax.base.config import Config
from strata_jax.base.errors import StrataError
from strata_jax.models.model import Model
from strata_jax.models.state import Capacity
from strata_jax.ops.experts import FETCH_ROWS
from strata_jax.ops.rows import WINDOW
from strata_jax.placement import shortlist
from strata_jax.placement.devices import HOST_GB_S
from strata_jax.placement.memory_plan import Plan, StagePlan, format_size
from strata_jax.placement.profile import counts_by_layer
from strata_jax.placement.sizes import LayerSizes, layer_sizes, nbytes, residual_width

_TOKENS_OF_A_SLOT = 256  # a short question and its answer
# What `slots: auto` may spend in a stage: a share of a card that cannot hold all its experts; or in RAM, a
# size, or a share of the weights if that is more.
_CARD_FOR_SLOTS = 0.03
_RAM_FOR_SLOTS = 512 << 20
_WEIGHTS_FOR_SLOTS = 0.05
IN_RAM = ("kv", "recurrent", "scratch", "buffers")  # of a stage on the CPU; the rest is mapped


class DoesNotFit(StrataError):
    """The message says what is short and then, after a semicolon, what to change."""

    @property
    def shortfall(self) -> str:
        return str(self).rpartition("; ")[0]


class Card(NamedTuple):
    """What one stage has: the least memory, and the least bandwidth in GB/s, among its devices."""

    memory: int | None
    bandwidth: float


def capacity_of(config: Config, stages: int, page: int, slots: int) -> Capacity:
    """Sequences share the pages of one context, and each further slot brings a few more.

    Rings have room for a window in every stage and one being committed, whether or not drafts are on.
    """
    further = math.ceil(min(config.context / 4, _TOKENS_OF_A_SLOT) / page)
    return Capacity(
        kv=config.kv,
        context=config.context,
        chunk=config.prefill_chunk,
        pending=WINDOW * (stages + 1),
        slots=slots,
        pages=math.ceil(config.context / page) + (slots - 1) * further,
        page=page,
    )


def make_plan(model: Model, config: Config, cards: Sequence[Card]) -> Plan:
    """`config` has a split for this model's depth, or `auto`."""
    planner = _Planner(model, config, cards)
    if config.slots != "auto":
        return planner.plan(config.slots, config.split)
    alone = planner.plan(1, config.split)

    def costs_too_much(slots: int) -> bool:
        try:
            return not all(map(_affords, alone.stages, planner.plan(slots, alone.split).stages))
        except DoesNotFit:
            return True

    counts = range(2, WINDOW * len(cards) + 1)  # up to a full window in every stage
    return planner.plan(1 + bisect.bisect(counts, False, key=costs_too_much), alone.split)


def _affords(alone: StagePlan, more: StagePlan) -> bool:
    """Whether further slots cost a request that runs alone next to nothing."""
    if alone.budget is None:
        weights = alone.bytes["dense"] + alone.bytes["experts"]
        return more.total - alone.total <= max(_RAM_FOR_SLOTS, _WEIGHTS_FOR_SLOTS * weights)
    if alone.resident_experts == alone.experts:
        return more.resident_experts == more.experts
    return alone.bytes["experts"] - more.bytes["experts"] <= _CARD_FOR_SLOTS * alone.budget


def _remedies(sizes: Mapping[str, int], slots: int) -> dict[str, int]:
    """The most bytes that lowering each setting could save."""
    return {
        "expert_cache": sizes.get("experts", 0),
        "context": sizes["kv"],
        "slots": sizes["recurrent"] - sizes["recurrent"] // slots,
        "prefill_chunk": sizes["scratch"] + sizes["buffers"],
    }


def _itemized(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{kind} {format_size(size)}" for kind, size in sizes.items() if size)


def check_ram(stages: Sequence[StagePlan], slots: int, available: int) -> None:
    """For stages on this host's CPU. Their weights are mapped, and may exceed RAM; their state may not.

    The system would grant too much, and end the process once it was used.
    """
    sizes = {kind: sum(stage.bytes[kind] for stage in stages) for kind in IN_RAM}
    if (total := sum(sizes.values())) > available:
        remedies = _remedies(sizes, slots)
        raise DoesNotFit(
            f"the CPU needs {format_size(total)} of RAM ({_itemized(sizes)}) but has {format_size(available)} "
            f"free; lower {max(remedies, key=remedies.__getitem__)}"
        )


class _Planner:
    def __init__(self, model: Model, config: Config, cards: Sequence[Card]) -> None:
        self.model, self.config, self.cards = model, config, cards
        self.capacity = self.least = capacity_of(config, len(cards), model.page, slots=1)
        rows, width = config.prefill_chunk, residual_width(model)
        self.layers = [layer_sizes(block, self.least, rows, width) for block in model.blocks]
        self.head = nbytes(model.head)
        self.handover = 4 * max(rows, WINDOW) * width
        # Reserved even with drafts off, or turning them on would move the resident experts.
        self.drafter = LayerSizes(*[0] * len(LayerSizes._fields))
        self.context_rows = 0  # bytes of one sequence's part of the shortlist
        if mtp := model.mtp:
            if count := shortlist.common_count(config, model):
                common, context = shortlist.shapes(model, count)
                mtp, self.context_rows = mtp.replace(output=common), nbytes(context)
            own = layer_sizes(mtp.block, self.least, rows, width)
            state = nbytes(jax.eval_shape(functools.partial(mtp.new_state, self.least)))
            self.drafter = own._replace(dense=nbytes(mtp), recurrent=state - own.kv)
        self.counts = counts_by_layer(model, config.expert_profile)

    def _page_bytes(self, layers: Sequence[LayerSizes]) -> int:
        return sum(layer.kv for layer in layers) // self.least.pages

    def _state_bytes(self, layers: Sequence[LayerSizes]) -> dict[str, int]:
        return {
            "kv": self.capacity.pages * self._page_bytes(layers),
            "recurrent": self.capacity.slots * sum(layer.recurrent for layer in layers),
        }

    def _fixed(self, span: range) -> dict[str, int]:
        """A stage's bytes before any expert is placed."""
        layers, last = self.layers[span.start : span.stop], span.stop == len(self.layers)
        logits = 4 * self.model.tokens.shape[0] * (2 * WINDOW + 8)  # two windows, and the sampler's rows
        return {
            "dense": sum(layer.dense for layer in layers) + last * self.head,
            **self._state_bytes(layers),
            "scratch": max(last * self.drafter.scratch, *(layer.scratch for layer in layers)),
            "buffers": (len(self.cards) + 2) * self.handover + last * logits,
            "drafter": last * self._drafter_bytes(),
        }

    def _drafter_bytes(self) -> int:
        state = sum(self._state_bytes([self.drafter]).values())
        return self.drafter.dense + state + (self.capacity.slots + 1) * self.context_rows  # and a blank one

    def _fetch_bytes(self, span: range, held: Sequence[int]) -> int:
        """Scratch slots for the layer whose missed experts take the most room."""
        if self.config.prefill_chunk < FETCH_ROWS:
            return 0
        return max(
            (self.layers[i].experts - n) * self.layers[i].expert for i, n in zip(span, held, strict=True)
        )

    def _resident_bytes(self, span: range, held: Sequence[int]) -> int:
        shards = self.config.expert_shards
        return sum(-(-n // shards) * self.layers[i].expert for i, n in zip(span, held, strict=True))

    def _seconds(self, span: range, card: Card) -> float:
        """A rough time for one token in a stage, in units of 1e-9."""
        layers, fixed = self.layers[span.start : span.stop], self._fixed(span)
        experts = sum(layer.experts * layer.expert for layer in layers)
        room, share = (card.memory or math.inf) - sum(fixed.values()), 1.0
        if room * self.config.expert_shards < experts or room < 0:
            room -= self._fetch_bytes(span, [0] * len(span))
            if room < 0 or self.config.expert_cache == "all":
                return 1e30 * (1 - min(room, 0) / 1e9)  # so that the refusal is about the nearest miss
            share = room * self.config.expert_shards / experts
        routed = sum(layer.used * layer.expert for layer in layers)
        # Windows run the head and prefill chunks do not, and one split serves both.
        dense = (fixed["dense"] + sum(layer.dense for layer in layers)) / 2
        return (dense + share * routed) / card.bandwidth + (1 - share) * routed / HOST_GB_S

    def _best_split(self) -> tuple[int, ...]:
        """Least squares: it evens out the stages for the pipeline, and also favours a short total."""
        depth, stages = len(self.layers), len(self.cards)

        @functools.cache
        def best(stage: int, start: int) -> tuple[float, tuple[int, ...]]:
            if stage == stages - 1:
                return self._seconds(range(start, depth), self.cards[stage]) ** 2, ()
            options = []
            for stop in range(start + 1, depth - (stages - stage) + 2):
                cost, rest = best(stage + 1, stop)
                options.append(
                    (cost + self._seconds(range(start, stop), self.cards[stage]) ** 2, (stop, *rest))
                )
            return min(options)

        return best(0, 0)[1]

    def _ranked(self, span: range) -> np.ndarray:
        """(layer, expert) pairs, the most wanted first. Ties go round the layers, so each gets its share."""
        expert, layer = np.indices((self.counts.shape[1], len(span))).reshape(2, -1)
        pairs = np.stack([layer + span.start, expert], axis=1)
        pairs = pairs[expert < np.array([self.layers[i].experts for i in span])[layer]]
        return pairs[np.argsort(-self.counts[pairs[:, 0], pairs[:, 1]], kind="stable")]

    def _stage(self, index: int, span: range, quota: int | None) -> StagePlan:
        ranked, fixed, budget = self._ranked(span), self._fixed(span), self.cards[index].memory

        def sized(count: int) -> dict[str, int]:
            held = np.bincount(ranked[:count, 0] - span.start, minlength=len(span)).tolist()
            return fixed | {
                "scratch": fixed["scratch"] + self._fetch_bytes(span, held),
                "experts": self._resident_bytes(span, held),
            }

        def fits(count: int) -> bool:
            return budget is None or sum(sized(count).values()) <= budget

        count = len(ranked) if quota is None else quota
        if self.config.expert_cache == "auto" and not fits(count):
            count, too_many = 0, count
            while too_many - count > 1:
                middle = (count + too_many) // 2
                count, too_many = (middle, too_many) if fits(middle) else (count, middle)
        if not fits(count):
            raise self._refusal(index, sized(count))
        resident = tuple(tuple(sorted(ranked[:count][ranked[:count, 0] == i, 1].tolist())) for i in span)
        return StagePlan(
            layers=span, budget=budget, bytes=sized(count), resident=resident, experts=len(ranked)
        )

    def _refusal(self, index: int, sizes: dict[str, int]) -> DoesNotFit:
        budget = self.cards[index].memory or 0
        over = sum(sizes.values()) - budget
        remedies = _remedies(sizes, self.capacity.slots)
        setting = max(
            remedies, key=lambda name: (name == "expert_cache" and remedies[name] >= over, remedies[name])
        )
        advice = (
            f"lower {setting}"
            if sum(remedies.values()) > over
            else "add devices, change split or raise device_memory"
        )
        return DoesNotFit(
            f"stage {index} needs {format_size(budget + over)} ({_itemized(sizes)}) "
            f"but has {format_size(budget)}; {advice}"
        )

    def plan(self, slots: int, split: Sequence[int] | Literal["auto"]) -> Plan:
        self.capacity = capacity_of(self.config, len(self.cards), self.model.page, slots)
        split = self._best_split() if split == "auto" else split
        spans = list(itertools.starmap(range, itertools.pairwise([0, *split, len(self.layers)])))
        quotas: list[int | None] = [None] * len(spans)
        if isinstance(self.config.expert_cache, int):
            layers = self._ranked(range(len(self.layers)))[: self.config.expert_cache, 0]
            quotas = [int(((layers >= span.start) & (layers < span.stop)).sum()) for span in spans]
        stages = (
            self._stage(i, span, quota) for i, (span, quota) in enumerate(zip(spans, quotas, strict=True))
        )
        every = [*self.layers, self.drafter]
        return Plan(
            tuple(stages), self.capacity, self._page_bytes(every), sum(layer.recurrent for layer in every)
        )
