"""A simulation, on the engine's own scheduler, of what the pipeline gains over stages that take turns.

A stage's time is its number of layers, and the last also runs the head and the drafter. Each draft is
right with one fixed chance. Nothing here is measured on a GPU.
"""

import random
from collections.abc import Sequence
from typing import Any

from bench import measure
from strata_jax.api import cli
from strata_jax.decoding.policy import LIKELY
from strata_jax.decoding.scheduler import Schedule

_RIGHT, _WRONG = 1, 0  # the model always chooses _RIGHT


def simulate(
    costs: Sequence[float],
    acceptance: float,
    *,
    spec: int,
    guess: str,
    draft_cost: float = 0,
    tokens: int = 20000,
) -> float:
    """Time for each token. A lost window runs on in a stage that has begun it, and is skipped by the others."""
    rng, now = random.Random(0), 0.0
    schedule = Schedule(1 if guess == "never" else len(costs), 0)
    free, runs = [0.0] * (len(costs) - 1), []  # when each front stage is free; each window's span in each

    def launch(first: list[int]) -> Schedule:
        nonlocal now
        window = first + [_RIGHT if rng.random() < acceptance else _WRONG for _ in range(spec - len(first))]
        now += draft_cost * (spec - len(first))
        spans, ready = [], now
        for stage, cost in enumerate(costs[:-1]):
            begin = max(ready, free[stage])
            free[stage] = ready = begin + cost
            spans.append((begin, ready))
        runs.append(spans)
        return schedule.launch(window)

    while schedule.committed < tokens:
        if not schedule.flight:
            schedule = launch([_RIGHT])
        while schedule.has_room and (
            guess == "always" or acceptance ** (spec * len(schedule.flight)) >= LIKELY
        ):
            schedule = launch([])
        now = max([now, *(end for _, end in runs.pop(0))]) + costs[-1]
        schedule, verdict = schedule.judge([_RIGHT] * spec)
        if verdict.lost:
            free = [
                max([now, *(spans[i][1] for spans in runs if spans[i][0] < now)]) for i in range(len(free))
            ]
            runs.clear()
    return now / schedule.committed


def _main(args: Any) -> None:
    costs = [*args.layers[:-1], args.layers[-1] + args.head]
    rows = []
    for acceptance in (0, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 1):
        serial, *others = (
            simulate(costs, acceptance, spec=args.spec, guess=guess, draft_cost=args.draft)
            for guess in ("never", "auto", "always")
        )
        rows.append([f"{acceptance:.0%}", *(f"{serial / time - 1:+.0%}" for time in others)])
    print(measure.markdown(["Drafts that are right (simulated)", "guess: auto", "guess: always"], rows))


def _parser() -> cli.Parser:
    parser = cli.Parser("bench.simulate", __doc__)
    parser.add_argument("--layers", type=float, nargs="+", default=[19, 18, 11], help="of each stage")
    parser.add_argument("--spec", type=int, default=2)
    # By bytes read in Qwen3.8-Flash-Next, the head is about five layers, and a draft is the head and a layer.
    parser.add_argument("--head", type=float, default=5, help="the head's time, in layers")
    parser.add_argument("--draft", type=float, default=6, help="one draft's time, in layers")
    return parser


if __name__ == "__main__":
    cli.run(_main, _parser())
