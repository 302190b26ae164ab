"""A forecast in a few plain sentences."""

from strata_jax.base.sizes import format_gb, format_size
from strata_jax.forecast.advice import WORTHWHILE
from strata_jax.forecast.ceiling import Source
from strata_jax.forecast.forecast import Forecast
from strata_jax.forecast.outcome import Feasible, Refusal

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
