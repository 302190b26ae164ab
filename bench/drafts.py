"""What drafts and the pipeline gain on two cores, and that they change no token."""

import functools
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

import strata_jax
from bench import measure, workloads
from bench.replay import Replay
from bench.sections import Table, run_sections
from strata_jax import Result


def _race(
    engines: dict[str, strata_jax.Engine], prompt: Any, tokens: int, repeats: int
) -> dict[str, list[Result]]:
    arms = {
        name: functools.partial(e.generate, prompt, max_tokens=tokens, ignore_eos=True)
        for name, e in engines.items()
    }
    runs = measure.alternate(arms, repeats)
    if len({tuple(result.token_ids) for results in runs.values() for result in results}) > 1:
        raise SystemExit("the outputs differ")
    return runs


def equality(model: str, repeats: int) -> Table:
    """Five prompts of 512 tokens, the last two sampled with penalties."""
    yield ["Prompt", "Arm", "Equal ids and log-probabilities", "Accepted", "Guesses held"]
    serial, replay = measure.load(model, draft="none"), Replay(accuracy=0.85)
    arms = {
        "3 stages, suffix": measure.load(model, devices=3, draft="suffix", guess="always"),
        "2 stages, 1 thread, replay, spec 8": measure.load(
            model, devices=2, cpu_workers=1, draft=replay, spec=8, guess="always"
        ),
    }
    for i, question in enumerate(workloads.QUESTIONS[:5]):
        options: dict[str, Any] = {"max_tokens": 512, "ignore_eos": True}
        if i > 2:
            options |= {"temperature": 0.8, "top_p": 0.95, "seed": i, "repetition_penalty": 1.1}
        want = serial.generate(question, **options)
        replay.follow(want)
        for name, engine in arms.items():
            got = engine.generate(question, **options)
            equal = got.token_ids == want.token_ids and got.logprobs == want.logprobs
            n = got.counters
            yield [i, name, equal, f"{n.accepted} of {n.drafted}", f"{n.guesses_held} of {n.guesses}"]


def suffix(model: str, repeats: int) -> Table:
    yield ["Workload", "draft", "Decode tok/s", "Ratio", "Accepted"]
    engines = {draft: measure.load(model, draft=draft) for draft in ("none", "auto", "suffix")}
    for name, prompt, tokens in [
        ("copy edit", workloads.COPY_EDIT, 400),
        ("prose", workloads.QUESTIONS[0], 256),
    ]:
        runs = _race(engines, prompt, tokens, repeats)
        for draft, results in runs.items():
            ratio = measure.median_rate(results) / measure.median_rate(runs["none"])
            n = results[-1].counters
            yield [
                name,
                draft,
                measure.spread([r.timings.decode_tok_s for r in results]),
                f"{ratio:.2f}",
                f"{n.accepted} of {n.drafted}",
            ]


def _two_stages(model: str, **keys: Any) -> dict[str, strata_jax.Engine]:
    return {
        "in turn": measure.load(model, devices=2, stage_workers=1, pipeline=False, **keys),
        "pipelined": measure.load(model, devices=2, stage_workers=1, **keys),
        "one stage": measure.load(model, cpu_workers=2, **keys | {"split": "auto"}),
    }


def _rates(runs: dict[str, list[Result]], phase: str) -> list[object]:
    in_turn, pipelined, single = (measure.median_rate(results, phase) for results in runs.values())
    return [f"{in_turn:.1f}", f"{pipelined:.1f}", f"{pipelined / in_turn:.2f}", f"{single:.1f}"]


_PIPELINE = ["Stages in turn, tok/s", "Pipelined", "Ratio", "One stage, two threads"]


def pipeline(model: str, repeats: int) -> Table:
    yield ["Replayed drafts that are right", *_PIPELINE]
    prompt, replay = workloads.QUESTIONS[0], Replay()
    serial = measure.load(model, draft="none").generate(prompt, max_tokens=192, ignore_eos=True)
    replay.follow(serial)
    engines = _two_stages(model, draft=replay)
    for accuracy in (1.0, 0.95, 0.85, 0.5, 0.0):
        replay.accuracy = accuracy
        tokens = 192 if accuracy > 0.6 else 64
        yield [f"{accuracy:.0%}", *_rates(_race(engines, prompt, tokens, repeats), "decode")]


def guess(model: str, repeats: int) -> Table:
    """On two stages of one core each, the gain of guessing over `guess: never`: the median over the rounds.

    The engines share the mapped weights, since their own copies would differ in speed by more than is at stake.
    """
    yield ["Replayed drafts that are right", "never, tok/s", "auto", "always", "Guesses of auto"]
    prompt, replay, tokens = "Write a story.", Replay(), 64
    keys = {"devices": 2, "stage_workers": 1, "draft": replay, "spec": 2, "repack": 0}
    engines = {mode: measure.load(model, guess=mode, **keys) for mode in ("never", "auto", "always")}
    serial = engines["never"].generate(prompt, max_tokens=tokens, ignore_eos=True)
    replay.follow(serial)
    for accuracy in (0.0, 0.3, 0.5, 0.7, 0.9, 1.0):
        replay.accuracy = accuracy
        runs = _race(engines, prompt, tokens, repeats)
        never, *others = (np.array([r.timings.decode_tok_s for r in results]) for results in runs.values())
        gains = (f"{np.median(rates / never) - 1:+z.0%}" for rates in others)
        share = statistics.mean(r.counters.guesses / r.counters.windows for r in runs["auto"])
        yield [f"{accuracy:.0%}", f"{np.median(never):.1f}", *gains, f"{share:.0%} of windows"]


def prefill(model: str, repeats: int) -> Table:
    """The stages fill and drain in one chunk's time, and the automatic split leaves room for the head."""
    yield ["4,096 prompt tokens", *_PIPELINE]
    with strata_jax.load(model) as engine:
        prompt = measure.random_ids(4096, len(engine.tokenizer))
        layers = engine.plan.stages[-1].layers.stop
    for name, keys in [
        ("defaults", {}),
        ("even split, chunks of 256", {"split": layers // 2, "prefill_chunk": 256}),
    ]:
        runs = _race(_two_stages(model, draft="none", **keys), prompt, tokens=2, repeats=repeats)
        yield [name, *_rates(runs, "prefill")]


def window(model: str, repeats: int) -> Table:
    yield ["Rows in a window, after 512 tokens", "ms", "In single steps"]
    replay, specs = Replay(), (1, 2, 4, 8)
    engines = {str(spec): measure.load(model, draft=replay, spec=spec) for spec in specs}
    prompt = workloads.prompt_ids(engines["1"]._runtime.template, "prose", 512)
    replay.tokens = prompt + engines["1"].generate(prompt, max_tokens=96, ignore_eos=True).token_ids
    runs = _race(engines, prompt, 96, repeats).values()
    times = [statistics.median(r.timings.decode_s / r.counters.windows for r in results) for results in runs]
    for spec, time in zip(specs, times, strict=True):
        yield [spec, f"{1e3 * time:.1f}", f"{time / times[0]:.2f}"]


_HEAD_TOKENS = 128  # of each answer; fewer if it ends, since what follows an end token is no fair test


def _answers(engine: strata_jax.Engine, workload: str) -> list[Result]:
    return [engine.generate(prompt, max_tokens=_HEAD_TOKENS) for prompt in workloads.UNSEEN[workload]]


def _ids(results: Sequence[Result]) -> list[list[int]]:
    return [result.token_ids for result in results]


def _decode_s(results: Sequence[Result]) -> float:
    return sum(result.timings.decode_s for result in results)


def _accepted(results: Sequence[Result]) -> str:
    accepted, drafted = (sum(result.counters[key] for result in results) for key in ("accepted", "drafted"))
    return f"{accepted / drafted:.1%} ({accepted} of {drafted})" if drafted else "none"


def acceptance(model: str, repeats: int, mtp: str) -> Table:
    """Every window has one draft, however unsure the head is. Nothing is timed, so nothing is repeated."""
    keys = {"mtp": mtp, "draft": "mtp", "spec": 2, "spec_min_p": 0, "repack": 0, "strict": True}
    serial = measure.load(model, draft="none", repack=0)
    engines = [measure.load(model, draft_vocabulary=count, **keys) for count in ("auto", "all")]
    columns = [f"First drafts accepted, draft_vocabulary {e.effective['draft_vocabulary']}" for e in engines]
    yield ["Workload", *columns, "Tokens equal serial's"]
    for workload in workloads.UNSEEN:
        want = _ids(_answers(serial, workload))
        runs = [_answers(engine, workload) for engine in engines]
        yield [workload, *map(_accepted, runs), all(_ids(results) == want for results in runs)]


def gain(model: str, repeats: int, mtp: str) -> Table:
    """The arms take turns on each prompt. A ratio is of one round's decoding times, summed over the prompts.

    The engines share the mapped weights, since their own copies would differ in speed by more than is at stake.
    """
    arms: dict[str, dict[str, Any]] = {
        "plain": {"draft": "none"},
        "auto": {"mtp": mtp},
        "auto, no head": {},
    }
    engines = {name: measure.load(model, repack=0, **keys) for name, keys in arms.items()}

    def race_on(prompt: str) -> dict[str, list[Result]]:
        calls = {
            name: functools.partial(engine.generate, prompt, max_tokens=_HEAD_TOKENS)
            for name, engine in engines.items()
        }
        return measure.alternate(calls, repeats)

    yield ["Workload", "draft", "Decode tok/s", "Ratio to plain", "Accepted", "Tokens equal serial's"]
    for workload, prompts in workloads.UNSEEN.items():
        races = list(map(race_on, prompts))
        rounds = {name: [[race[name][i] for race in races] for i in range(repeats)] for name in arms}
        seconds = {name: np.array(list(map(_decode_s, rounds[name]))) for name in arms}
        want = _ids(rounds["plain"][0])
        for name in arms:
            yield [
                workload,
                name,
                measure.spread((sum(map(len, want)) / seconds[name]).tolist()),
                measure.spread((seconds["plain"] / seconds[name]).tolist(), 2),
                _accepted(rounds[name][-1]),
                all(_ids(results) == want for results in rounds[name]),
            ]


if __name__ == "__main__":
    run_sections(
        "bench.drafts", __doc__, [equality, suffix, pipeline, guess, prefill, window], [acceptance, gain]
    )
