"""The one setting that would help most, found by planning again with each."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from strata_jax.base.config import Config
from strata_jax.forecast.outcome import Feasible, Outcome

WORTHWHILE = 0.02  # a smaller gain in the ceiling is not worth a change

_CONTEXTS = (131072, 32768, 8192, 4096, 2048, 1024, 512)
_CHUNKS = (512, 128, 32)  # 128 is too few for missed experts to be uploaded, which frees their slots

Value = int | str
Replan = Callable[[str, Value], Outcome]


class _Lever(NamedTuple):
    setting: str
    values: list[Value]  # the mildest first
    price: str = ""


class Advice(NamedTuple):
    setting: str
    value: Value
    price: str  # what is given up, if anything
    tok_s: float  # the ceiling then


def best_advice(config: Config, now: Outcome, replan: Replan) -> Advice | None:
    """Of the changes that make it fit, or that are worthwhile, the one with the highest ceiling."""
    least = (1 + WORTHWHILE) * now.ceiling.tok_s if isinstance(now, Feasible) else 0
    found = filter(None, (_mildest_that_fits(lever, replan) for lever in _levers(config, now)))
    return max((advice for advice in found if advice.tok_s >= least), key=lambda a: a.tok_s, default=None)


def _mildest_that_fits(lever: _Lever, replan: Replan) -> Advice | None:
    for value in lever.values:
        if isinstance(then := replan(lever.setting, value), Feasible):
            return Advice(lever.setting, value, lever.price, then.ceiling.tok_s)
    return None


def _levers(config: Config, now: Outcome) -> Iterator[_Lever]:
    """Those that cost nothing come first, and so win a tie."""
    if config.expert_cache != "auto":
        yield _Lever("expert_cache", ["auto"])
    if config.split not in ("auto", ()):
        yield _Lever("split", ["auto"])
    if (now.plan.slots if isinstance(now, Feasible) else config.slots) not in (1, "auto"):
        yield _Lever("slots", [1], "requests then run one at a time")
    if config.kv != "int8":
        yield _Lever("kv", ["int8"], "keys and values are then rounded more")
    chunks: list[Value] = [rows for rows in _CHUNKS if rows < config.prefill_chunk]
    yield _Lever("prefill_chunk", chunks, "long prompts are then read more slowly")
    contexts: list[Value] = [tokens for tokens in _CONTEXTS if tokens < config.context]
    yield _Lever("context", contexts, "a prompt and its answer must then fit in that")
