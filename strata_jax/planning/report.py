"""A forecast as text, and as JSON's values."""

import itertools
import textwrap
from typing import Any

from strata_jax.base.display import format_gb, format_size
from strata_jax.planning.estimate import Ceiling, Feasible, Ram, Refusal, Source
from strata_jax.planning.forecast import WORTHWHILE, Disk, Forecast
from strata_jax.planning.hardware import Hardware

_LIMITS: dict[Source, str] = {
    "cards": "the cards' memory bandwidth",
    "ram": "RAM's bandwidth",
    "disk": "the disk",
}


def format_rate(tok_s: float) -> str:
    return f"{tok_s:,.0f} tok/s" if tok_s >= 100 else f"{tok_s:.3g} tok/s"


def verdict(forecast: Forecast) -> list[str]:
    """Whether it runs and how fast, and then what would help."""
    if isinstance(forecast.outcome, Refusal):
        return [f"It will not run: {forecast.outcome.shortfall}.", _remedy(forecast)]
    return [*_how_it_runs(forecast, forecast.outcome), _speed_up(forecast)]


def _how_it_runs(forecast: Forecast, feasible: Feasible) -> list[str]:
    lines = [
        f"It will not run until {format_gb(disk.short)} more is free on the disk of {disk.folder}."
        for disk in forecast.disks
        if disk.short
    ]
    start = "Then it" if lines else "It"
    runs = "will run" if forecast.hardware.is_present and not lines else "would run"
    slowly = " slowly" if feasible.ceiling.limit == "disk" else ""
    where, ceiling = _where(forecast, feasible), format_rate(feasible.ceiling.tok_s)
    if on_xla := dict.fromkeys(gpu.title for gpu in forecast.hardware.gpus if gpu.on_xla):
        lines.append(
            f"The {' and the '.join(on_xla)} would get only XLA's slow kernels, "
            f"so a run {where} would be far below the ceiling of {ceiling}."
        )
    else:
        lines.append(
            f"{start} {runs}{slowly} {where}, at no more than {ceiling} without drafts; "
            f"{_LIMITS[feasible.ceiling.limit]} limits it."
        )
    if feasible.ram.short and not (feasible.ram.dense or feasible.ram.experts):
        lines.append(f"RAM is about {format_size(feasible.ram.short)} short for the program itself.")
    elif forecast.tok_s_with_ram:
        lines.append(
            f"RAM is {format_size(feasible.ram.short)} short, so weights will be read from the disk again and again; "
            f"with that much more, the ceiling would be {format_rate(forecast.tok_s_with_ram)}."
        )
    elif feasible.ram.needed + feasible.ram.tables > feasible.ram.free:
        lines.append("The tables will stay partly on the disk, which costs little: a token reads a few rows.")
    return lines


def _where(forecast: Forecast, feasible: Feasible) -> str:
    if not forecast.hardware.gpus:
        return "on the CPU"
    cards = "the card" if len(forecast.hardware.gpus) == 1 else "the cards"
    if offloaded := feasible.plan.experts - feasible.plan.resident_experts:
        return (
            f"on {cards} and the CPU, which computes {offloaded:,} of the {feasible.plan.experts:,} experts"
        )
    return f"wholly on {cards}"


def _change(forecast: Forecast) -> str | None:
    if not (advice := forecast.advice):
        return None
    price = f"; {advice.price}" if advice.price else ""
    flag = "--" + advice.setting.replace("_", "-")
    return f"{flag} {advice.value}, for a ceiling of {format_rate(advice.tok_s)}{price}."


def _speed_up(forecast: Forecast) -> str:
    if change := _change(forecast):
        return f"The setting that would help most is {change}"
    return f"No setting that was tried raises the ceiling by {WORTHWHILE:.0%}."


def _remedy(forecast: Forecast) -> str:
    if change := _change(forecast):
        return f"It would fit with {change}"
    more = "more or larger cards" if forecast.hardware.gpus else "more RAM"
    return f"No one setting makes it fit; it needs several lowered, {more}, or a smaller file."


_WIDTH = 100


def as_text(forecast: Forecast) -> str:
    parts = [_wrapped(_heading(forecast.hardware))]
    if isinstance(feasible := forecast.outcome, Feasible):
        disks = [_disk(disk) for disk in forecast.disks] or ["Disk: nothing to fetch"]
        parts += [
            str(feasible.plan),
            _wrapped(_ram(feasible.ram), *disks),
            _ceiling(forecast, feasible.ceiling),
        ]
    return "\n\n".join([*parts, _wrapped(*verdict(forecast))])


def as_dict(forecast: Forecast) -> dict[str, Any]:
    """With the plan's own keys, if there is a plan."""
    hardware, host, advice = forecast.hardware, forecast.host, forecast.advice
    keys = {
        "runs": forecast.runs,
        "verdict": " ".join(verdict(forecast)),
        "advice": advice._asdict() if advice else None,
        "cards": [gpu._asdict() for gpu in hardware.gpus],
        "cards_absent": not hardware.is_present,
        "disks": [disk._asdict() | {"folder": str(disk.folder)} for disk in forecast.disks],
    }
    if not isinstance(feasible := forecast.outcome, Feasible):
        return keys
    ceiling = {
        "tok_s": feasible.ceiling.tok_s,
        "limit": feasible.ceiling.limit,
        "reads": {source: read._asdict() for source, read in feasible.ceiling.reads.items()},
        "ram_bandwidth": host.ram_bandwidth,
        "disk_bandwidth": host.disk_bandwidth,
    }
    ram = feasible.ram._asdict() | {"needed": feasible.ram.needed}
    return feasible.plan.to_dict() | keys | {"ram": ram, "ceiling": ceiling}


def _wrapped(*lines: str) -> str:
    """Flags and paths stay whole."""
    wrapper = textwrap.TextWrapper(
        _WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(map(wrapper.fill, lines))


def _heading(hardware: Hardware) -> str:
    if not hardware.gpus:
        return "A plan for this machine's CPU. To plan for cards, name them, as in --cards p4,p4,p4."
    cards = ", ".join(
        f"{len(list(alike))} x {gpu.title} ({format_size(gpu.budget)} usable)"
        for gpu, alike in itertools.groupby(hardware.gpus)
    )
    if hardware.is_present:
        return f"A plan for this machine's cards: {cards}."
    return f"A plan for cards as described, not for this machine's devices: {cards}."


def _ram(ram: Ram) -> str:
    sizes = {"experts": ram.experts, "dense weights": ram.dense, "state": ram.state, "program": ram.program}
    items = ", ".join(f"{kind} {format_size(size)}" for kind, size in sizes.items() if size)
    tables = f", and {format_size(ram.tables)} for tables if there is room" if ram.tables else ""
    return f"RAM: {format_size(ram.needed)} needed ({items}){tables}; {format_size(ram.free)} free"


def _disk(disk: Disk) -> str:
    sizes = {"download": disk.to_download, "import": disk.to_import}
    items = " and ".join(f"{format_gb(size)} to {purpose}" for purpose, size in sizes.items() if size)
    free = "an unknown amount" if disk.free is None else format_gb(disk.free)
    return f"Disk: {items}; {free} free at {disk.folder}"


def _ceiling(forecast: Forecast, ceiling: Ceiling) -> str:
    speeds = dict.fromkeys(f"{gpu.bandwidth:g}" for gpu in forecast.hardware.gpus)
    sources = {
        "cards": ("the cards", " and ".join(speeds)),
        "ram": ("RAM", f"{forecast.host.ram_bandwidth:g}"),
        "disk": ("the disk", f"{forecast.host.disk_bandwidth:g}"),
    }
    chosen = "as in the profile" if forecast.hardware.config.expert_profile else "evenly"
    lines = [
        f"Ceiling on decoding: {format_rate(ceiling.tok_s)} for one request, without drafts. A real run is slower.",
        f"This counts only the weights that a token reads, with any experts chosen {chosen}:",
    ]
    for source, read in ceiling.reads.items():
        if read.bytes:
            name, speed = sources[source]
            lines.append(
                f"  {format_gb(read.bytes):>9} from {name:<9} {1000 * read.seconds:8.1f} ms at an assumed {speed} GB/s"
            )
    return "\n".join(lines)
