"""What a study found, in plain words. Every sentence follows from the figures."""

import collections
import math
from collections.abc import Iterable, Iterator, Sequence

from bench.study import figures, findings
from bench.study.plan import MIN_REPETITIONS, Plan
from bench.study.record import Json

_MILLION = 10**6  # beyond it, the odds would be a line of digits


def _listed(arms: Iterable[str]) -> str:
    *others, last = (f"`{arm}`" for arm in arms)
    return f"{', '.join(others)} and {last}" if others else last


def _on(cells: Sequence[Json], plan: Plan) -> str:
    if len(cells) == len(plan.measured):
        return "on every prompt" if len(cells) > 1 else "on the one prompt"
    return f"on {len(cells)} of {len(plan.measured)} prompts"


def _ratios(cells: Sequence[Json], phase: str) -> str:
    ratios = sorted(cell["against_baseline"][phase]["speed_up"] for cell in cells)
    least, most = f"{ratios[0]:.2f}", f"{ratios[-1]:.2f}"
    return least if least == most else f"{least} to {most}"


def _headline(plan: Plan, found: Json) -> str:
    """Of decoding alone; each arm's own line has the other phases."""
    sentences = []
    for verdict in findings.VERDICTS:
        arms_by_extent = collections.defaultdict(list)
        for arm in plan.rivals:
            if cells := findings.cells_judged(found, arm, "decode_s", verdict):
                arms_by_extent[_on(cells, plan)].append(arm)
        for extent, arms in arms_by_extent.items():
            sentences.append(f"{_listed(arms)} decoded {verdict} than `{plan.baseline}` {extent}.")
    return " ".join(sentences) or f"No difference from `{plan.baseline}` was measured in decode speed."


def _of_one_arm(plan: Plan, found: Json, arm: str) -> Iterator[str]:
    differences = [
        f"Its {noun} was {verdict} {_on(cells, plan)}, at {_ratios(cells, phase)} times the baseline's speed."
        for phase, noun in figures.PHASES.items()
        for verdict in findings.VERDICTS
        if (cells := findings.cells_judged(found, arm, phase, verdict))
    ]
    objected = [cell for cell in findings.cells_of(found, arm) if cell["objection"]]
    if objected:
        yield f"It cannot be compared {_on(objected, plan)}: {objected[0]['objection']}."
    if differences:
        yield from differences
    elif len(objected) < len(plan.measured):
        yield "No difference was measured on the rest." if objected else "No difference was measured."
    if findings.cells_with_other_drafts(found, arm):
        yield "Its draft counts differ from the baseline's, so it did other work."


def _chance(plan: Plan, found: Json) -> str:
    """Of all the orders of two arms' times, two put every time of one arm before every time of the other."""
    odds = math.comb(2 * plan.repetitions, plan.repetitions) // 2
    made = sum(len(cell["against_baseline"] or ()) for cell in found["cells"])
    how_often = f"about 1 comparison in {odds:,}" if odds < _MILLION else "under 1 comparison in a million"
    return (
        f"A difference counts as measured only where the ranges of the {plan.repetitions} repetitions do not "
        f"overlap. Chance alone parts the ranges of equal arms in {how_often}, and this report makes {made}. "
        "So trust a difference that recurs more than one that stands alone."
    )


def _why_nothing_is_compared(plan: Plan, found: Json) -> str | None:
    if not plan.rivals:
        return "the plan has only one arm"
    if plan.repetitions < MIN_REPETITIONS:
        needed = f"it takes {MIN_REPETITIONS} repetitions to tell one from noise"
        return f"{needed}, and the plan has {plan.repetitions}"
    if not any(cell["against_baseline"] for cell in found["cells"]):
        return "no arm's requests can be compared with the baseline's, for the reasons in the tables"
    return None


def _tokens(found: Json) -> str:
    equal, requests = found["equal_to_baseline"], found["requests"]
    if equal == requests:
        return f"All {requests} requests gave the baseline's tokens."
    return f"Only {equal} of {requests} requests gave the baseline's tokens, and {found['failed']} failed."


def paragraphs(plan: Plan, found: Json) -> list[str]:
    caveat = "" if findings.ran_on_gpu(found) else " This ran on the CPU, and says nothing of speed on a GPU."
    if reason := _why_nothing_is_compared(plan, found):
        return [f"**No difference in speed is claimed: {reason}.** {_tokens(found)}{caveat}"]
    return [
        f"**{_headline(plan, found)}** {_tokens(found)}{caveat}",
        "\n".join(f"- `{arm}`: {' '.join(_of_one_arm(plan, found, arm))}" for arm in plan.rivals),
        _chance(plan, found),
    ]
