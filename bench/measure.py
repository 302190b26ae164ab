"""Loading an engine for a measurement, timing arms in turns, and summing up their figures."""

import functools
import statistics
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

import strata_jax
from strata_jax import Engine, Result
from strata_jax.planning.footprint import active_bytes, nbytes
from strata_jax.planning.planner import read_weights

T = TypeVar("T")
Name = TypeVar("Name")


def settle(engine: Engine) -> Engine:
    """Let `repack` finish its copies, so that it does not run beside a measurement."""
    engine._runtime.finish_repacking()
    return engine


def forget_experts(engine: Engine) -> None:
    """Empty the slots that hold the CPU's experts, if it has any."""
    if ram := engine._runtime._loop.pipeline.memory.ram:
        ram.forget()


def load(model: str, **keys: Any) -> Engine:
    """Load with no prefix cache by default, or a repeat would skip its prefill."""
    keys.setdefault("prefix_cache", 0)
    return settle(strata_jax.load(model, **keys))


def bytes_per_token(engine: Engine) -> int:
    """The bytes of weights that decoding one token reads."""
    _, model = read_weights(engine.config)
    return sum(map(active_bytes, model.blocks)) + nbytes(model.head)


def random_ids(engine: Engine, count: int) -> list[int]:
    return list(np.random.default_rng(0).integers(100, len(engine.tokenizer) - 100, count).tolist())


class Replay:
    """Stands in for a trained drafter. It drafts a known run, wrongly wherever `right(position)` is false."""

    def __init__(self, truth: Iterable[int] = (), right: Callable[[int], bool] = lambda _: True) -> None:
        self.truth, self.right = list(truth), right
        self.most = sys.maxsize  # drafts at a time

    def follow(self, result: Result) -> None:
        """Draft this answer from now on. A prompt is never drafted, so only its length matters."""
        self.truth = [0] * result.prompt_tokens + result.token_ids

    def propose(self, tokens: Sequence[int], limit: int) -> list[int]:
        positions = range(len(tokens), min(len(tokens) + min(limit, self.most), len(self.truth)))
        return [self.truth[p] if self.right(p) else (self.truth[p] + 1) % 256 for p in positions]


def right_at(share: float) -> Callable[[int], bool]:
    """A `Replay.right` that holds at this share of the positions, the same ones in every run."""
    return lambda position: zlib.crc32(b"%d" % position) / 2**32 < share


def seconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def alternate(
    arms: Mapping[Name, Callable[[], T]], repeats: int, *, warm_up: bool = True
) -> dict[Name, list[T]]:
    """After a warm-up, run the arms in turn, in reverse order every other time: machines drift."""
    results: dict[Name, list[T]] = {name: [] for name in arms}
    for repeat in range(repeats + warm_up):
        order = reversed(list(arms)) if repeat % 2 else arms
        for name in order:
            results[name].append(arms[name]())
    return {name: runs[warm_up:] for name, runs in results.items()}


def race(
    engines: Mapping[Name, Engine], prompt: Any, repeats: int, **options: Any
) -> dict[Name, list[Result]]:
    """Let the engines answer one prompt in turns."""
    arms = {name: functools.partial(engine.generate, prompt, **options) for name, engine in engines.items()}
    return alternate(arms, repeats)


def rates(results: Iterable[Result], phase: str = "decode") -> list[float]:
    return [result.timings[f"{phase}_tok_s"] for result in results]


def totals(results: Sequence[Result], *counters: str) -> list[int]:
    """Each counter's sum over the results."""
    return [sum(result.counters[counter] for result in results) for counter in counters]


def window_ms(results: Iterable[Result]) -> float:
    """The median time of a decode window."""
    return 1e3 * statistics.median(result.timings.decode_s / result.counters.windows for result in results)


def spread(values: Sequence[float], digits: int = 1) -> str:
    """The median of the values, with their range in brackets."""
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def against(values: Sequence[float], baseline: Sequence[float]) -> list[str]:
    """Two cells: the spread of the values, and the ratio of their median to the baseline's."""
    return [spread(values), f"{statistics.median(values) / statistics.median(baseline):.2f}"]
