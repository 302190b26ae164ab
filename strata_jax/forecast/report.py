"""A forecast as text, and as JSON's values."""

import itertools
import textwrap
from typing import Any

from strata_jax.base.sizes import format_gb, format_size
from strata_jax.forecast.ceiling import Ceiling
from strata_jax.forecast.disk import Disk
from strata_jax.forecast.forecast import Forecast
from strata_jax.forecast.hardware import Hardware
from strata_jax.forecast.outcome import Feasible
from strata_jax.forecast.ram import Ram
from strata_jax.forecast.verdict import format_rate, verdict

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
