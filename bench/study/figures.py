"""Everything that a report states, computed from the raw requests alone."""

import collections
import itertools
import statistics
from collections.abc import Iterable, Sequence

from bench.harness import Json
from bench.study.plan import MIN_REPETITIONS, Plan, Prompt

_PHASES = ("prefill_s", "decode_s", "total_s")
NONE = "none"  # the instruction set of a run with no native kernels
_RATES = ("prefill_tok_s", "decode_tok_s")


def first_difference(runs: Sequence[Sequence[int]]) -> int | None:
    """The first position at which the runs are not all the same, or at which one has ended."""
    return next((i for i, ids in enumerate(itertools.zip_longest(*runs)) if len(set(ids)) > 1), None)


def requests_of(starts: Sequence[Json], arm: str, *prompts: Prompt) -> list[Json]:
    names = set(map(str, prompts))
    return [r for start in starts if start["arm"] == arm for r in start["requests"] if r["prompt"] in names]


def outputs(requests: Sequence[Json]) -> list[list[int]]:
    return [request["token_ids"] for request in requests if "error" not in request]


def _counters(requests: Sequence[Json]) -> collections.Counter[str]:
    return sum((collections.Counter(r.get("counters", {})) for r in requests), collections.Counter())


def _spread(values: Sequence[float]) -> Json:
    return {"median": statistics.median(values), "least": min(values), "most": max(values)}


def _timings(requests: Sequence[Json], keys: Iterable[str]) -> Json:
    """The spread of each of these timings, or nothing if every request failed."""
    timings = [request["timings"] for request in requests if "error" not in request]
    return {key: _spread([own[key] for own in timings]) for key in keys} if timings else {}


def _objection(starts: Sequence[Json], arms: Sequence[str], prompt: Prompt) -> str | None:
    """Why the times of these arms cannot be compared, if they cannot."""
    for own in (prompt, prompt.warm_up):
        requests = [request for arm in arms for request in requests_of(starts, arm, own)]
        if (position := first_difference(outputs(requests))) is not None:
            return f"the {'warm-up' if own.is_warm_up else 'output'} differs from token {position}"
        if any("error" in request for request in requests):
            return f"a {'warm-up' if own.is_warm_up else 'request'} failed"
        if any(request["reused_tokens"] for request in requests):
            return "a prompt was reused"
    return None


def _compare(seconds: Json, baseline: Json) -> Json:
    """Judge a spread against the baseline's. Ranges that overlap or touch get no ratio, which would be noise."""
    if seconds["most"] < baseline["least"]:
        verdict = "faster"
    elif seconds["least"] > baseline["most"]:
        verdict = "slower"
    else:
        return {"verdict": "overlap", "speed_up": None}
    return {"verdict": verdict, "speed_up": baseline["median"] / seconds["median"]}


def _cell(plan: Plan, starts: Sequence[Json], arm: str, prompt: Prompt) -> Json:
    """The figures of one arm on one prompt."""
    requests = requests_of(starts, arm, prompt)
    counters = _counters(requests)
    times = _timings(requests, _PHASES)
    objection = _objection(starts, [plan.baseline, arm], prompt)
    against_baseline = None
    if arm != plan.baseline and not objection and plan.repetitions >= MIN_REPETITIONS:
        baseline = _timings(requests_of(starts, plan.baseline, prompt), _PHASES)
        against_baseline = {phase: _compare(times[phase], baseline[phase]) for phase in _PHASES}
    return {
        "arm": arm,
        "prompt": str(prompt),
        "failed": sum("error" in request for request in requests),
        "times": times,
        "rates": _timings(requests, _RATES),
        "counters": {key: counters[key] for key in ("drafted", "accepted", "guesses", "guesses_held")},
        "repetitions_differ_at": first_difference(outputs(requests)),
        "objection": objection,
        "against_baseline": against_baseline,
    }


def _not_run(given: Json, asked: Json, ran: Json, counters: collections.Counter[str]) -> list[str]:
    """The settings that were asked for and that, by the counters, never ran."""
    expected = "pipeline" in given or (ran["split"] and asked["draft"] != "none")
    guessing = asked["pipeline"] and asked["guess"] != "never" and expected
    idle = {
        "platform": asked["platform"] not in ("auto", ran["platform"]),
        "kernels": asked["kernels"] not in ("auto", ran["kernels"]),
        "draft": asked["draft"] != "none" and asked["spec"] > 1 and not counters["drafted"],
        "pipeline": guessing and not counters["guesses"],
        "guess": asked["guess"] == "wrong" and not counters["rollbacks"],
        "adapt": asked["adapt"] in ("sync", "async") and not counters["expert_swaps"],
    }
    return [f"{key}: {str(asked[key]).lower()}" for key, flagged in idle.items() if flagged]


def _arm(plan: Plan, starts: Sequence[Json], arm: str) -> Json:
    own = [start for start in starts if start["arm"] == arm]
    loaded = [start for start in own if "effective" in start]
    counters = _counters(requests_of(own, arm, *plan.measured))

    def distinct(part: str, key: str) -> list[str]:
        return list(dict.fromkeys(str(start[part][key]) for start in loaded))

    instruction_sets = {start["effective"].get("instruction_set") or NONE for start in loaded}
    flags = (_not_run(plan.arms[arm], start["requested"], start["effective"], counters) for start in loaded)
    return {
        "starts": len(own),
        "commit": distinct("build", "commit"),
        "jax": distinct("build", "jax"),
        **{key: distinct("effective", key) for key in ("platform", "kernels", "devices", "resident_hash")},
        "instruction_set": sorted(instruction_sets),
        "page_cache": _spread([start["page_cache"] for start in own]),
        "counters": dict(sorted(counters.items())),
        "not_run": sorted(set().union(*flags)),
        "notes": sorted({note for start in loaded for note in start["effective"]["notes"]}),
    }


def compute(plan: Plan, starts: Sequence[Json]) -> Json:
    equal = 0
    for prompt in plan.prompts:
        wanted = outputs(requests_of(starts, plan.baseline, prompt))[:1]
        equal += sum(ids in wanted for arm in plan.arms for ids in outputs(requests_of(starts, arm, prompt)))
    requests = [request for start in starts for request in start["requests"]]
    return {
        "requests": len(requests),
        "failed": sum("error" in request for request in requests),
        "equal_to_baseline": equal,
        "arms": {arm: _arm(plan, starts, arm) for arm in plan.arms},
        "cells": [_cell(plan, starts, arm, prompt) for prompt in plan.measured for arm in plan.arms],
    }


def compute_version_1(plan: Plan, starts: Sequence[Json]) -> Json:
    """The figures as version 1 stored them: with no rates, and with a speed-up whatever the ranges."""
    found = compute(plan, starts)
    baselines = {cell["prompt"]: cell["times"] for cell in found["cells"] if cell["arm"] == plan.baseline}
    for arm in found["arms"].values():
        del arm["instruction_set"]
    for cell in found["cells"]:
        del cell["rates"], cell["against_baseline"]
        cell["speed_up"] = None
        if not cell["objection"] and cell["arm"] != plan.baseline:
            baseline, own = baselines[cell["prompt"]], cell["times"]
            cell["speed_up"] = {phase: baseline[phase]["median"] / own[phase]["median"] for phase in own}
    return found
