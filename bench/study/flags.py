"""What a reader must know about an arm before trusting its figures."""

from collections.abc import Iterator
from typing import NamedTuple

from bench.study import figures, findings
from bench.study.plan import Plan
from bench.study.record import Json


class Flag(NamedTuple):
    arm: str
    text: str


def of_the_run(plan: Plan, found: Json) -> Iterator[Flag]:
    """Where what ran is not what was planned."""
    baseline = found["arms"][plan.baseline]
    for name, arm in found["arms"].items():
        for feature in arm["not_run"]:
            yield Flag(name, f"`{feature}` was asked for, but never ran")
        for note in arm["notes"]:
            yield Flag(name, note)
        if arm["resident_hash"] and arm["resident_hash"] != baseline["resident_hash"]:
            yield Flag(name, "its resident experts are not the baseline's")
        if arm["starts"] > plan.repetitions:
            yield Flag(name, f"its {plan.repetitions} repetitions took {arm['starts']} starts")
    for cell in found["cells"]:
        if (position := cell["repetitions_differ_at"]) is not None:
            yield Flag(cell["arm"], f"the repetitions of {cell['prompt']} differ from token {position}")
        if cell["failed"]:
            yield Flag(cell["arm"], f"{cell['failed']} request(s) for {cell['prompt']} failed")


def of_the_comparison(plan: Plan, found: Json) -> Iterator[Flag]:
    """Where an arm lost to the baseline, or did other work than it."""
    for arm in plan.arms:
        for phase, noun in figures.PHASES.items():
            if slower := findings.cells_judged(found, arm, phase, "slower"):
                prompts = ", ".join(cell["prompt"] for cell in slower)
                yield Flag(arm, f"its {noun} was slower than the baseline's on {prompts}")
        if cells := findings.cells_with_other_drafts(found, arm):
            counts = "; ".join(
                f"{cell['prompt']}, {findings.drafts(cell)} accepted against "
                f"{findings.drafts(findings.baseline_of(found, cell))}"
                for cell in cells
            )
            yield Flag(arm, f"its draft counts differ from the baseline's: {counts}")
