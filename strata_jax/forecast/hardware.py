"""What a forecast is for: this machine's devices or absent cards, and the host beside them."""

from collections.abc import Sequence
from typing import NamedTuple

from strata_jax.base.config import Config, device_count
from strata_jax.base.errors import StrataError
from strata_jax.base.notes import Notes
from strata_jax.forecast.cards import CardKind, listed_card, parse_card
from strata_jax.models.model import Model
from strata_jax.placement import devices, pools
from strata_jax.placement.fit import budgets, fit_config
from strata_jax.placement.layout import survey
from strata_jax.placement.planner import Card

_SOME_CARD_GB_S = 360.0  # for cards that are known only by `device_memory`


class Host(NamedTuple):
    free_ram: int
    ram_bandwidth: float  # GB/s
    disk_bandwidth: float


class Gpu(NamedTuple):
    title: str
    budget: int  # what a plan may take of it
    bandwidth: float  # GB/s


class Hardware(NamedTuple):
    config: Config  # fitted to the model and to this
    cards: Sequence[Card]  # of each stage, as the planner sees them
    gpus: Sequence[Gpu]  # in stage order; none where the CPU runs it all
    is_present: bool

    def bandwidth(self, stage: int) -> float:
        """Of the stage's slowest GPU."""
        shards = self.config.expert_shards
        return min(gpu.bandwidth for gpu in self.gpus[stage * shards : (stage + 1) * shards])


def is_for_absent_cards(config: Config, *, named: bool) -> bool:
    """Cards that a user has `named` or sized count on any machine; a config's own, only on one with no GPU."""
    for name in config.cards or ():
        parse_card(name)  # a wrong name is refused before any header is fetched
    if config.device_memory != "auto":
        return True
    if not config.cards:
        return False
    return named or (config.platform != "cpu" and not devices.has_gpu(config))


def present(asked: Config, model: Model, notes: Notes) -> Hardware:
    """This machine, just as a load would find it."""
    config, stages, cards = survey(asked, model, notes)
    gpus = [
        _present_gpu(device, card.memory)
        for stage, card in zip(stages, cards, strict=True)
        for device in stage
        if device.platform != "cpu" and card.memory
    ]
    return Hardware(config, cards, gpus, is_present=True)


def _present_gpu(device: devices.Device, budget: int) -> Gpu:
    listed = listed_card(device.device_kind)
    return Gpu(device.device_kind, budget, listed.bandwidth if listed else devices.bandwidth(device))


def absent(asked: Config, model: Model, notes: Notes, bandwidths: Sequence[float] = ()) -> Hardware:
    """The config's `cards`. Its `device_memory`, and `bandwidths`, come before what the table says of them."""
    for note in model.notes:
        notes.mention(note)
    shards = asked.expert_shards
    count = device_count(asked, default=max(shards, len(asked.cards or ())))
    if count % shards:
        raise StrataError(f"expert_shards ({shards}) must divide the number of cards ({count})")
    kinds = _kinds(asked, count)
    if bandwidths:
        speeds = _one_each(bandwidths, count)
        kinds = [kind._replace(bandwidth=speed) for kind, speed in zip(kinds, speeds, strict=True)]
    elif devices.may_reorder(asked):
        kinds.sort(key=lambda kind: kind.bandwidth)
    config = fit_config(asked, model, count // shards, notes)
    gpus = [
        Gpu(kind.title, size or _idle_budget(kind), kind.bandwidth)
        for kind, size in zip(kinds, budgets(config), strict=False)  # a shallow model leaves cards over
    ]
    stages = [gpus[first : first + shards] for first in range(0, len(gpus), shards)]
    cards = [Card(min(gpu.budget for gpu in own), min(gpu.bandwidth for gpu in own)) for own in stages]
    return Hardware(config, cards, gpus, is_present=False)


def _idle_budget(kind: CardKind) -> int:
    if budget := pools.idle_budget(kind.memory):
        return budget
    raise StrataError(f"a card of {kind.memory:,} bytes is too small to plan for")


def _kinds(asked: Config, count: int) -> list[CardKind]:
    if not asked.cards:
        return [CardKind("card", 0, _SOME_CARD_GB_S)] * count
    named = [parse_card(name) for name in asked.cards]
    ids = asked.devices if isinstance(asked.devices, tuple) else range(count)
    if len(named) == 1:
        return named * count
    if max(ids) >= len(named):
        raise StrataError(f"cards names {len(named)} cards, but devices needs {max(ids) + 1}")
    return [named[i] for i in ids]


def _one_each(values: Sequence[float], count: int) -> Sequence[float]:
    if len(values) not in (1, count):
        raise StrataError(f"bandwidth has {len(values)} values for {count} devices")
    return [*values] * (count // len(values))
