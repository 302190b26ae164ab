"""A record's figures as tables and as a plot."""

from typing import Any

from bench.harness import Json, Table, describe_hardware, escape, markdown
from bench.study.plan import MIN_REPETITIONS, Plan
from bench.study.record import Record

_FILES_SHOWN = 8  # a checkpoint has hundreds
_COLOURS = 10  # in Matplotlib's cycle
# What tokens and speeds depend on, beside the plan, the model and the hardware.
_SETUP = {
    "commit": "Commit",
    "jax": "JAX",
    "platform": "Platform",
    "kernels": "Kernels",
    "instruction_set": "Instruction set",
    "devices": "Devices",
    "resident_hash": "Resident set",
}
_COUNTERS = {"rollbacks": "Rollbacks", "expert_misses": "Misses", "expert_swaps": "Swaps"}


def conditions(record: Record, found: Json) -> dict[str, str]:
    """Where and how a study ran, and whether its arms agreed. `found` is what `figures.compute` returns."""
    files = [f"{file['name']} ({file['bytes']:,} bytes)" for file in record.manifest["files"]]
    setup = {
        label: ", ".join(sorted({value for arm in found["arms"].values() for value in arm[key]}))
        for key, label in _SETUP.items()
    }
    return {
        "Date": record.manifest["date"],
        "Model": record.plan.keys.get("model", "the default"),
        "Files": ", ".join(files[:_FILES_SHOWN]),
        "Draft head, SHA-256": ", ".join(record.draft_heads) or "none",
        "Machine": describe_hardware(record.manifest["hardware"]),
        **setup,
        "Repetitions": f"{record.plan.repetitions}, of up to {record.plan.max_tokens} tokens",
        "Failed requests": f"{found['failed']} of {found['requests']}, with the warm-ups",
        "Same tokens as the baseline": f"{found['equal_to_baseline']} of {found['requests']}",
    }


def _spread(values: Json | None, form: str) -> str:
    if not values:
        return "none"
    return f"{values['median']:{form}} ({values['least']:{form}}-{values['most']:{form}})"


def _verdict(plan: Plan, cell: Json, phase: str) -> str:
    if cell["objection"]:
        return f"observation only: {cell['objection']}"
    if cell["arm"] == plan.baseline:
        return "baseline"
    if plan.repetitions < MIN_REPETITIONS:
        return "too few repetitions to tell"
    compared = cell["against_baseline"][phase]
    if compared["verdict"] == "overlap":
        return "no difference measured"
    return f"**{compared['verdict']}**: {compared['speed_up']:.2f}"


def _speeds(plan: Plan, found: Json) -> Table:
    phases = ["Decode, tok/s", "Verdict", "Prefill, tok/s", "Verdict", "Request, s", "Verdict"]
    yield ["Prompt", "Arm", *phases, "Drafts accepted", "Guesses held"]
    for cell in found["cells"]:
        yield [
            cell["prompt"],
            cell["arm"],
            _spread(cell["rates"].get("decode_tok_s"), ".1f"),
            _verdict(plan, cell, "decode_s"),
            _spread(cell["rates"].get("prefill_tok_s"), ".1f"),
            _verdict(plan, cell, "prefill_s"),
            _spread(cell["times"].get("total_s"), ".2f"),
            _verdict(plan, cell, "total_s"),
            "{accepted} of {drafted}".format(**cell["counters"]),
            "{guesses_held} of {guesses}".format(**cell["counters"]),
        ]


def _arms(found: Json) -> Table:
    yield ["Arm", "Starts", *_SETUP.values(), "In page cache", *_COUNTERS.values(), "Never ran", "Notes"]
    for name, arm in found["arms"].items():
        setup = [", ".join(arm[key]) for key in _SETUP]
        counts = [arm["counters"].get(key, 0) for key in _COUNTERS]
        remarks = ", ".join(arm["not_run"]), "; ".join(arm["notes"])
        yield [name, arm["starts"], *setup, _spread(arm["page_cache"], ".0%"), *counts, *remarks]


def page(record: Record, found: Json) -> str:
    facts = [("Conditions", ""), *conditions(record, found).items()]
    tables: list[Table] = [facts, _speeds(record.plan, found), _arms(found)]
    parts = [f"# {escape(record.plan.title)}", *("\n".join(markdown(table)) for table in tables)]
    return "\n\n".join([*parts, "![Decode speed of each arm](plot.png)\n"])


def plot(found: Json) -> Any:
    from strata_jax.base import plots  # `verify` needs no Matplotlib

    cells = [cell for cell in found["cells"] if cell["rates"]]
    figure, axes = plots.new(1 + len(cells) / 4, "decode tok/s: median and range (hatched: observation only)")
    colours = {arm: f"C{i % _COLOURS}" for i, arm in enumerate(found["arms"])}
    for cell in cells:
        rate = cell["rates"]["decode_tok_s"]
        axes.barh(
            f"{cell['prompt']}  {cell['arm']}",
            rate["median"],
            xerr=[[rate["median"] - rate["least"]], [rate["most"] - rate["median"]]],
            color=colours[cell["arm"]],
            hatch="//" if cell["objection"] else None,
        )
    axes.invert_yaxis()
    return figure
