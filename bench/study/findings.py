"""Questions that the parts of a report ask of `found`, which is what `figures.compute` returns."""

from typing import Literal

from bench.study.record import Json

Verdict = Literal["faster", "slower"]
VERDICTS: tuple[Verdict, ...] = ("faster", "slower")


def ran_on_gpu(found: Json) -> bool:
    return any("gpu" in arm["platform"] for arm in found["arms"].values())


def cells_of(found: Json, arm: str) -> list[Json]:
    return [cell for cell in found["cells"] if cell["arm"] == arm]


def baseline_of(found: Json, cell: Json) -> Json:
    """The baseline's cell is the first of each prompt."""
    return next(other for other in found["cells"] if other["prompt"] == cell["prompt"])


def cells_judged(found: Json, arm: str, phase: str, verdict: Verdict) -> list[Json]:
    compared = (cell for cell in cells_of(found, arm) if cell["against_baseline"])
    return [cell for cell in compared if cell["against_baseline"][phase]["verdict"] == verdict]


def cells_with_other_drafts(found: Json, arm: str) -> list[Json]:
    """A failed request has no counts, so a sum that lacks it says nothing."""

    def differs(cell: Json) -> bool:
        baseline = baseline_of(found, cell)
        return not cell["failed"] and not baseline["failed"] and drafts(cell) != drafts(baseline)

    return list(filter(differs, cells_of(found, arm)))


def drafts(cell: Json) -> str:
    return "{accepted} of {drafted}".format(**cell["counters"])


def guesses(cell: Json) -> str:
    return "{guesses_held} of {guesses}".format(**cell["counters"])
