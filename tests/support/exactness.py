"""The promise as a property: ids, log-probabilities and committed state are those of serial decoding."""

import collections
import functools

import hypothesis
import hypothesis.strategies as st
import numpy as np

from strata_jax import Ablate, Steer
from strata_jax.api.generation import Generation, Past, results
from strata_jax.api.options import Options
from strata_jax.scheduling.request import Export, Request
from tests.support import tiny

SAMPLING = [
    {},
    {"temperature": 0.9, "top_k": 40, "top_p": 0.95, "seed": 7},
    {"temperature": 1.2, "min_p": 0.02, "seed": 2**40, "repetition_penalty": 1.3, "frequency_penalty": 0.4},
    {"repetition_penalty": 1.5, "presence_penalty": 0.7},
]


class Replay:
    """Drafts a known continuation. `right(position)` says whether that token is given correctly."""

    def __init__(self, truth, right=lambda position: True):
        self.truth, self.right = list(truth), right

    def propose(self, tokens, limit):
        positions = range(len(tokens), min(len(tokens) + limit, len(self.truth)))
        return [self.truth[p] if self.right(p) else (self.truth[p] + 1) % 256 for p in positions]


def run_and_export(engine, prompt, **options):
    """The result, and the state that this very run had committed by its end."""
    runtime, prompt = engine._runtime, list(prompt)
    generation = Generation(
        engine._text, runtime, prompt, Options(**options), streamed=False, past=Past((), None, 0)
    )
    (result,) = results(runtime, [generation])
    tokens, length = np.int32(prompt + result.token_ids), generation.length
    summary = runtime.run(
        Request(prompt=tokens, task=Export(length), decoded=(range(len(prompt) - 1, length),))
    )
    assert summary.reused == length  # or it was computed again
    return result, summary.arrays[0]


def run(engine, prompt, **options):
    with engine:
        result, state = run_and_export(engine, prompt, **options)
    return result, {key: array for key, array in state.items() if not key.startswith("mtp")}


def intervened(engine):
    """The log-probabilities of an answer, and two scores, with edits in the first layer and the last."""
    intervene = [Steer(0, [0.5, -1] * 32), Ablate(0, [0, 1, 2]), Steer(-1, [1] * 64), Ablate(-1, 4)]
    scores = engine.score([1, 2, 3], [[4], [5, 6]], intervene=intervene).tolist()
    return engine.generate([1, 2, 3], max_tokens=4, intervene=intervene).logprobs + scores


def said(result):
    return result.token_ids, result.logprobs


def assert_same(got, want):
    (result, state), (serial, serial_state) = got, want
    for name in ("token_ids", "logprobs", "text", "finish_reason"):
        assert getattr(result, name) == getattr(serial, name), name
    assert state.keys() == serial_state.keys()
    for key in state:
        np.testing.assert_array_equal(state[key], serial_state[key], key)


def explore(load, stages, examples):
    totals = collections.Counter()

    @functools.cache
    def serial(length, sampling):
        return run(
            load(draft="none"), tiny.PROMPT[:length], max_tokens=40, ignore_eos=True, **SAMPLING[sampling]
        )

    def check(count, spec, guess, accuracy, length, sampling, expert_ram="auto"):
        want, rng = serial(length, sampling), np.random.default_rng(spec)
        drafter = Replay([*tiny.PROMPT[:length], *want[0].token_ids], lambda _: rng.random() < accuracy)
        engine = load(
            devices=count,
            spec=spec,
            guess=guess,
            draft=drafter,
            expert_ram=expert_ram,
        )
        got = run(engine, tiny.PROMPT[:length], max_tokens=40, ignore_eos=True, **SAMPLING[sampling])
        assert_same(got, want)
        result, _ = got
        assert result.effective.kernels == "native"
        assert not any("XLA" in note for note in result.effective.notes)
        totals.update(result.counters)

    for count in stages:
        check(count, spec=8, guess="always", accuracy=1, length=21, sampling=0)
        check(count, spec=3, guess="always", accuracy=0.8, length=21, sampling=2, expert_ram=0)
    choices = (
        stages,
        range(1, 9),
        ["always", "auto", "wrong", "never"],
        [0.8, 1, 0],
        [21, 1],
        range(len(SAMPLING)),
        ["auto", 0],
    )

    @hypothesis.settings(max_examples=examples, suppress_health_check=list(hypothesis.HealthCheck))
    @hypothesis.given(st.tuples(*map(st.sampled_from, choices)))
    def check_drawn(drawn):
        check(*drawn)

    check_drawn()
    assert 0 < totals["accepted"] < totals["drafted"]
    assert 0 < totals["guesses_held"] < totals["guesses"] and totals["rollbacks"]
    assert bool(totals["disk_rereads"]) == bool(totals["expert_hits"])  # a dense model has neither
