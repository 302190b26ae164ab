"""The figures and the page of a record of version 1, which `verify` must still reproduce to the letter."""

from collections.abc import Sequence

from bench import measure
from bench.study import figures, findings, flags, report
from bench.study.plan import Plan
from bench.study.record import Json, Record


def compute(plan: Plan, starts: Sequence[Json]) -> Json:
    """It has no rates, and gives a speed-up whatever the ranges and the repetitions."""
    found = figures.compute(plan, starts)
    for arm in found["arms"].values():
        del arm["instruction_set"]
    for cell in found["cells"]:
        del cell["rates"], cell["against_baseline"]
        cell["speed_up"] = None
        if not cell["objection"] and cell["arm"] != plan.baseline:
            baseline = findings.baseline_of(found, cell)["times"]
            cell["speed_up"] = {
                phase: baseline[phase]["median"] / own["median"] for phase, own in cell["times"].items()
            }
    return found


def _verdict(cell: Json) -> str:
    if cell["objection"]:
        return f"observation only: {cell['objection']}"
    if not cell["speed_up"]:
        return "baseline"
    return " / ".join(f"{ratio:.2f}" for ratio in cell["speed_up"].values())


def _times(found: Json) -> str:
    header = ["Prompt", "Arm", "Prefill, s", "Decode, s", "Request, s", "Drafts accepted", "Guesses held"]
    rows = [
        [
            cell["prompt"],
            cell["arm"],
            *(report.spread(cell["times"].get(phase), ".2f") for phase in figures.PHASES),
            findings.drafts(cell),
            findings.guesses(cell),
            _verdict(cell),
        ]
        for cell in found["cells"]
    ]
    return measure.markdown([*header, "Speed-up: prefill / decode / request"], rows)


def page(record: Record, found: Json) -> str:
    plan = record.plan
    parts = [
        f"# {measure.escape(plan.title)}",
        measure.markdown(["Date", record.manifest["date"]], report.facts(record, found)),
        "## Times",
        f"The median and range of {plan.repetitions} repetition(s). A speed-up is the baseline's median "
        "over the arm's, and is given only where all their outputs are token-identical.",
        _times(found),
        "![Decode time of each arm](plot.png)",
        "## Arms",
        report.arms_table(found),
        "## Flags",
        report.flags_table(list(flags.of_the_run(plan, found))),
    ]
    return "\n\n".join(parts) + "\n"
