import itertools

import numpy as np
import pytest

from strata_jax.decoding import drafters
from strata_jax.decoding.policy import Policy, WindowCost
from strata_jax.decoding.scheduler import Schedule

LENGTH = 6


def model(prefix):
    return (sum(prefix) + len(prefix) // 2) % 2


@pytest.mark.parametrize("depth", [1, 2, 3, 4])
def test_every_reachable_state_is_on_the_serial_path(depth):
    """Over two tokens: every window of up to three rows, launched or not, and every verdict."""
    truth = [1]
    while len(truth) <= LENGTH:
        truth.append(model(truth))
    seen, todo, outcomes = set(), [Schedule(depth, 0)], set()
    while todo:
        if (state := todo.pop()) in seen:
            continue
        seen.add(state)
        assert len(state.flight) <= depth
        assert all(a.stop == b.start for a, b in itertools.pairwise(state.flight))
        for rows in range(1, 1 + min(3, LENGTH - state.frontier) * state.has_room):
            windows = itertools.product([0, 1], repeat=rows)
            todo += [state.launch(w) for w in windows if state.flight or w[0] == truth[state.committed]]
        if not state.flight:
            continue
        first = state.flight[0]
        assert (first.start, first.tokens[0]) == (state.committed, truth[state.committed])  # it is confirmed
        choices = [model([*truth[: first.start], *first.tokens[: i + 1]]) for i in range(len(first.tokens))]
        for spoil in (False, True):
            after, verdict = state.judge(choices, spoil=spoil)
            assert list(verdict.tokens) == truth[state.committed + 1 : after.committed + 1] != []
            right = list(
                itertools.takewhile(
                    lambda pair: pair[0] == pair[1], zip(first.tokens, truth[first.start :], strict=False)
                )
            )
            assert len(verdict.tokens) == len(right)  # no right draft is wasted
            assert len(after.flight) + verdict.lost == len(state.flight) - 1
            outcomes.add((bool(after.flight), bool(verdict.lost)))
            todo += [after, after.abandon()]
    assert outcomes == ({(False, False)} if depth == 1 else {(False, False), (True, False), (False, True)})


@pytest.mark.parametrize(
    ("tokens", "drafts"),
    [
        ([1, 2, 3, 4, 5, 9, 2, 3, 7, 1, 2, 3], [4, 5, 9]),  # the longest repeat, not the latest
        ([2, 3, 4, 2, 3, 5, 6, 2, 3], [5, 6, 2]),  # the latest among equals
        ([7, 7, 7], [7, 7, 7]),
        ([1, 2, 1, 2], [1, 2, 1]),
        ([1, 2, 3, 2], []),
        ([1], []),
    ],
)
def test_suffix_lookup(tokens, drafts):
    assert drafters.SUFFIX.propose(np.int32(tokens), 0, 3).tokens == drafts


def drive(policy, truth):
    """Each window's number of drafts, and whether a guess would follow it."""
    length, log = 1, []
    while length < len(truth) - 10:
        drafts, chance = policy.drafts(truth[:length], 3)
        log.append(
            (
                len(drafts),
                bool(policy.guess_window(np.append(truth[:length], drafts), length - 1, 4, chance)[0]),
            )
        )
        length += 1 + len(
            list(itertools.takewhile(bool, np.equal(drafts, truth[length : length + len(drafts)])))
        )
        policy.observe(truth[:length])
    return log


def test_auto_drafts_and_guesses_only_while_it_pays():
    truth = np.arange(400)

    def propose(tokens, verified, limit):
        wrong = 100 <= len(tokens) < 200
        return drafters.Proposal([len(tokens) + i + wrong for i in range(limit)], "test")

    log = drive(Policy([drafters.Source(propose)], WindowCost(), selective=True, guess="auto"), truth)
    assert (log[20], log[110], log[-1]) == ((3, True), (0, False), (3, True))


def test_a_costly_source_that_fails_is_only_probed():
    calls = []

    def propose(tokens, verified, limit):
        calls.append(len(tokens))
        return drafters.Proposal([0] * limit, "test")

    drive(
        Policy([drafters.Source(propose, cost=0.1)], WindowCost(), selective=True, guess="auto"),
        np.arange(1, 331),
    )
    assert 10 < len(calls) < 40


def test_window_cost_follows_the_clock():
    cost = WindowCost()
    for _ in range(30):
        cost.observe(1, 0.010)
        cost.observe(4, 0.013)
    assert cost.per_row == pytest.approx(0.1, abs=0.01)
