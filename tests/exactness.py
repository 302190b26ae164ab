"""The promise as a property: ids, log-probabilities and committed state are those of serial decoding."""

import collections
import functools

import hypothesis
import hypothesis.strategies as st
import numpy as np

from tests import tiny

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


def run(engine, prompt, **options):
    """The result, and the state that serial decoding would have committed by its end."""
    result = engine.generate(prompt, **options)
    ended_by_token = result.finish_reason == "stop" and not options.get("stop")
    state = engine._runtime.pipeline.save(0, len(prompt) + len(result.token_ids) + ended_by_token - 1)
    engine.close()
    return result, {key: array for key, array in state.items() if not key.startswith("mtp")}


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

    def check(count, spec, guess, accuracy, length, sampling):
        want, rng = serial(length, sampling), np.random.default_rng(spec)
        drafter = Replay([*tiny.PROMPT[:length], *want[0].token_ids], lambda _: rng.random() < accuracy)
        engine = load(devices=count, spec=spec, guess=guess, draft=drafter)
        got = run(engine, tiny.PROMPT[:length], max_tokens=40, ignore_eos=True, **SAMPLING[sampling])
        assert_same(got, want)
        totals.update(got[0].counters)

    for count in stages:
        check(count, 8, "always", 1, 21, 0)
        check(count, 3, "always", 0.8, 21, 2)
    choices = (
        stages,
        range(1, 9),
        ["always", "auto", "wrong", "never"],
        [0.8, 1, 0],
        [21, 1],
        range(len(SAMPLING)),
    )
    given = hypothesis.given(st.tuples(*map(st.sampled_from, choices)))
    hypothesis.settings(max_examples=examples, suppress_health_check=list(hypothesis.HealthCheck))(
        given(lambda drawn: check(*drawn))
    )()
    assert 0 < totals["accepted"] < totals["drafted"]
    assert 0 < totals["guesses_held"] < totals["guesses"] and totals["rollbacks"]
