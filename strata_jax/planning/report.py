"""A forecast as text and as JSON values, both ending in a verdict."""

import itertools
import textwrap
from typing import Any

from strata_jax.base.display import format_gb, format_size
from strata_jax.planning.estimate import ANSWER_TOKENS, PROMPT_TOKENS, Ceiling, Estimate, Ram, Tier
from strata_jax.planning.forecast import WORTHWHILE, Disk, Forecast
from strata_jax.planning.hardware import Hardware

_WIDTH = 100
_LIMITS: dict[Tier, str] = {
    "cards": "the cards' memory bandwidth",
    "ram": "RAM's bandwidth",
    "disk": "the disk",
}
_PREFILL_LIMITS = {
    "cards": "the cards",
    "cpu": "the CPU",
    "bus": "the uploads of experts",
    "disk": "the disk",
}


def as_text(forecast: Forecast) -> str:
    parts = [_wrapped(_heading(forecast.hardware))]
    if isinstance(estimate := forecast.estimate, Estimate):
        disks = [_disk(disk) for disk in forecast.disks] or ["Disk: nothing to fetch"]
        parts += [
            str(estimate.plan),
            _wrapped(_ram(estimate.ram), *disks),
            _ceiling(forecast, estimate.ceiling),
            _wrapped(_prefill(forecast, estimate)),
        ]
    return "\n\n".join([*parts, _wrapped(*_verdict(forecast))])


def as_dict(forecast: Forecast) -> dict[str, Any]:
    """The forecast as JSON values, which include the memory plan's if the model fits."""
    hardware, host, advice = forecast.hardware, forecast.host, forecast.advice
    keys = {
        "runs": forecast.runs,
        "verdict": " ".join(_verdict(forecast)),
        "advice": advice._asdict() if advice else None,
        "cards": [gpu._asdict() for gpu in hardware.gpus],
        "cards_absent": not hardware.is_present,
        "disks": [disk._asdict() | {"folder": str(disk.folder)} for disk in forecast.disks],
    }
    if not isinstance(estimate := forecast.estimate, Estimate):
        return keys
    ceiling = {
        "tok_s": estimate.ceiling.tok_s,
        "limit": estimate.ceiling.limit,
        "reads": {tier: read._asdict() for tier, read in estimate.ceiling.reads.items()},
        "ram_bandwidth": host.ram_bandwidth,
        "disk_bandwidth": host.disk_bandwidth,
    }
    ram = estimate.ram._asdict() | {
        "needed": estimate.ram.needed,
        "experts_on_disk": estimate.ram.experts_on_disk,
    }
    return (
        estimate.plan.to_dict()
        | keys
        | {"ram": ram, "ceiling": ceiling, "prefill_ceiling": estimate.prefill._asdict()}
    )


def _wrapped(*lines: str) -> str:
    """Wrap each line, leaving flags and paths whole."""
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
    tiers = {
        "cards": ("the cards", " and ".join(speeds)),
        "ram": ("RAM", f"{forecast.host.ram_bandwidth:g}"),
        "disk": ("the disk", f"{forecast.host.disk_bandwidth:g}"),
    }
    chosen = "as in the profile" if forecast.hardware.config.expert_profile else "evenly"
    lines = [
        f"Ceiling on decoding: {_rate(ceiling.tok_s)} for one request, without drafts. A real run is slower.",
        f"This counts only the weights that a token reads, with any experts chosen {chosen}:",
    ]
    for tier, read in ceiling.reads.items():
        if read.bytes:
            name, speed = tiers[tier]
            lines.append(
                f"  {format_gb(read.bytes):>9} from {name:<9} {1000 * read.seconds:8.1f} ms at an assumed {speed} GB/s"
            )
    return "\n".join(lines)


def _prefill(forecast: Forecast, estimate: Estimate) -> str:
    rate, rows = _rate(estimate.prefill.tok_s), forecast.hardware.config.prefill_chunk
    return f"Ceiling on a long prompt: {rate} in chunks of {rows}, set by {_PREFILL_LIMITS[estimate.prefill.limit]}."


def _verdict(forecast: Forecast) -> list[str]:
    """Sentences that say whether it runs and how fast, and then what would help."""
    if isinstance(forecast.estimate, Estimate):
        return [*_how_it_runs(forecast, forecast.estimate), _advice(forecast)]
    return [f"It will not run: {forecast.estimate.shortfall}.", _advice(forecast)]


def _how_it_runs(forecast: Forecast, estimate: Estimate) -> list[str]:
    lines = [
        f"It will not run until {format_gb(disk.short)} more is free on the disk of {disk.folder}."
        for disk in forecast.disks
        if disk.short
    ]
    start = "Then it" if lines else "It"
    runs = "will run" if forecast.hardware.is_present and not lines else "would run"
    slowly = " slowly" if estimate.ceiling.limit == "disk" else ""
    where, ceiling = _where(forecast, estimate), _rate(estimate.ceiling.tok_s)
    if on_xla := dict.fromkeys(gpu.title for gpu in forecast.hardware.gpus if gpu.on_xla):
        lines.append(
            f"The {' and the '.join(on_xla)} would get only XLA's slow kernels, "
            f"so a run {where} would be far below the ceiling of {ceiling}."
        )
    else:
        lines.append(
            f"{start} {runs}{slowly} {where}, at no more than {ceiling} without drafts; "
            f"{_LIMITS[estimate.ceiling.limit]} limits it."
        )
    if estimate.ram.short and not (estimate.ram.dense or estimate.ram.experts):
        lines.append(f"RAM is about {format_size(estimate.ram.short)} short for the program itself.")
    elif forecast.tok_s_with_ram:
        lines.append(
            f"RAM is {format_size(estimate.ram.short)} short, so {_on_disk(estimate.ram)}; "
            f"with that much more, the ceiling would be {_rate(forecast.tok_s_with_ram)}."
        )
    elif estimate.ram.is_capped:
        lines.append(f"With this expert_ram, {_on_disk(estimate.ram)}.")
    elif estimate.ram.needed + estimate.ram.tables > estimate.ram.free:
        lines.append("The tables will stay partly on the disk, which costs little: a token reads a few rows.")
    return lines


def _on_disk(ram: Ram) -> str:
    if ram.for_weights < ram.dense:
        return "even dense weights will be read from the disk again and again"
    share = ram.experts_on_disk / ram.experts
    return f"the coldest {share:.0%} of the CPU's experts will be read from the disk as needed"


def _where(forecast: Forecast, estimate: Estimate) -> str:
    if not forecast.hardware.gpus:
        return "on the CPU"
    cards = "the card" if len(forecast.hardware.gpus) == 1 else "the cards"
    if offloaded := estimate.plan.experts - estimate.plan.resident_experts:
        return (
            f"on {cards} and the CPU, which computes {offloaded:,} of the {estimate.plan.experts:,} experts"
        )
    return f"wholly on {cards}"


def _advice(forecast: Forecast) -> str:
    fits = isinstance(forecast.estimate, Estimate)
    if advice := forecast.advice:
        start = "The setting that would help most is" if fits else "It would fit with"
        flag = "--" + advice.setting.replace("_", "-")
        price = f"; {advice.price}" if advice.price else ""
        return (
            f"{start} {flag} {advice.value}, "
            f"for ceilings of {_rate(advice.tok_s)} on decoding and {_rate(advice.prefill_tok_s)} on a prompt{price}."
        )
    if fits:
        return (
            f"No setting that was tried speeds up a prompt of {PROMPT_TOKENS:,} tokens "
            f"with an answer of {ANSWER_TOKENS} by {WORTHWHILE:.0%}."
        )
    more = "more or larger cards" if forecast.hardware.gpus else "more RAM"
    return f"No one setting makes it fit; it needs several lowered, {more}, or a smaller file."


def _rate(tok_s: float) -> str:
    return f"{tok_s:,.0f} tok/s" if tok_s >= 100 else f"{tok_s:.3g} tok/s"
