import itertools
import operator

import numpy as np
import pytest

from bench import simulate
from strata_jax.drafting.drafters import suffix_drafts
from strata_jax.drafting.policy import Costs, Drafting, DraftSource, Policy, Proposal, WindowKind
from strata_jax.drafting.speculation import Speculation

LENGTH = 6


def model(prefix):
    return (sum(prefix) + len(prefix) // 2) % 2


def count_right(tokens, truth):
    """Up to the first wrong one."""
    return sum(itertools.takewhile(bool, map(operator.eq, tokens, truth)))


@pytest.mark.parametrize("depth", [1, 2, 3, 4])
def test_every_reachable_state_is_on_the_serial_path(depth):
    """Over two tokens: every window of up to three rows, launched or not, and every verdict."""
    truth = [1]
    while len(truth) <= LENGTH:
        truth.append(model(truth))
    todo = [Speculation(depth, 0)]
    seen, outcomes = set(), set()
    while todo:
        if (state := todo.pop()) in seen:
            continue
        seen.add(state)
        assert len(state.windows) <= depth
        assert all(a.stop == b.start for a, b in itertools.pairwise(state.windows))
        most_rows = min(3, LENGTH - state.frontier) if state.has_room else 0
        for rows in range(1, most_rows + 1):
            windows = itertools.product([0, 1], repeat=rows)
            todo += [state.launch(w) for w in windows if state.windows or w[0] == truth[state.committed]]
        if not state.windows:
            continue
        first = state.windows[0]
        assert (first.start, first.tokens[0]) == (state.committed, truth[state.committed])  # it is confirmed
        choices = [model([*truth[: first.start], *first.tokens[: i + 1]]) for i in range(len(first.tokens))]
        right = count_right(first.tokens, truth[first.start :])
        for spoil in (False, True):
            after, verdict = state.judge(choices, spoil=spoil)
            assert list(verdict.tokens) == truth[state.committed + 1 : after.committed + 1] != []
            assert len(verdict.tokens) == right  # no right draft is wasted
            assert after.windows == (state.windows[1:] if verdict.held else ())
            assert verdict.held + verdict.lost == (len(state.windows) > 1)
            outcomes.add((bool(after.windows), bool(verdict.lost)))
            todo += [after, Speculation(depth, after.committed)]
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
    assert suffix_drafts(np.int32(tokens), 3).tokens == drafts


def policy_for(drafter, costs, **settings):
    return Policy(Drafting([DraftSource("only", drafter.cost)], selective=True, **settings), costs)


def window(policy, drafter, tokens, limit, others=0, so_far=None):
    """The drafts of one window and their chance, got as the scheduler gets them."""
    (source,) = policy.sources
    if not policy.begin(so_far):
        return [], 0
    if wanted := policy.drafts_wanted(source, limit, others):
        policy.consider(source.name, tokens, wanted, drafter.propose(tokens, wanted))
    return policy.choose(limit, others)


class Counting:
    """Drafts the numbers that come next, but wrongly from some lengths."""

    def __init__(self, wrong, cost=0.0):
        self.wrong, self.cost, self.calls = wrong, cost, 0

    def propose(self, tokens, limit):
        self.calls += 1
        length = len(tokens)
        return Proposal([length + i + (length in self.wrong) for i in range(limit)])


def drive(source, truth):
    """Each window's number of drafts, and whether a guess would follow it."""
    costs = Costs(2)
    for pace, seconds in [(WindowKind.PLAIN, 1), (WindowKind.FRESH, 1.2), (WindowKind.HELD, 0.6)] * 50:
        costs.observe_interval(1, seconds, pace)
    policy = policy_for(source, costs, guess="auto")
    length, log = 1, []
    while length < len(truth) - 10:
        drafts, chance = window(policy, source, truth[:length], 3)
        guess, _ = window(policy, source, np.append(truth[:length], drafts), 4, so_far=chance)
        log.append((len(drafts), bool(guess)))
        length += 1 + count_right(drafts, truth[length:].tolist())
        policy.observe(truth[:length])
        costs.interrupt()  # as beside another sequence, where no trial can be measured
    return log


def test_auto_drafts_and_guesses_only_while_it_pays():
    log = drive(Counting(range(100, 200)), np.arange(400))
    assert (log[20], log[110], log[-1]) == ((3, True), (0, False), (3, True))


def test_a_draft_must_be_likelier_where_its_row_delays_others():
    class Even:
        cost = 0.0

        def propose(self, tokens, limit):
            return Proposal([1] * limit, prior=0.5)

    policy = policy_for(Even, Costs(1))
    assert [len(window(policy, Even(), np.arange(3), 3, others)[0]) for others in (0, 4)] == [1, 0]


def test_a_costly_source_that_fails_is_only_probed():
    source = Counting(range(400), cost=0.1)
    drive(source, np.arange(330))
    assert 10 < source.calls < 40


class Unsure:
    """Always right, but gives a draft only once in `period` calls."""

    def __init__(self, period, cost):
        self.period, self.cost, self.limits = period, cost, []

    def propose(self, tokens, limit):
        self.limits.append(limit)
        return Proposal([] if len(self.limits) % self.period else [len(tokens)])


def test_a_costly_source_pays_for_the_drafts_that_it_withholds():
    seldom, often = Unsure(8, cost=0.15), Unsure(2, cost=0.1)
    windows = [len(drive(source, np.arange(400))) for source in (seldom, often)]
    assert len(seldom.limits) < windows[0] / 4 and len(often.limits) > windows[1]
    later_limits = set(seldom.limits[20:])
    assert later_limits and later_limits <= {1, 2}


def test_a_costly_source_is_not_silenced_by_a_bad_start():
    log = drive(Counting(range(3), cost=0.12), np.arange(100))
    assert log[11][0] == 3  # the first probe would come at 24


def test_a_costly_source_is_not_asked_for_drafts_that_would_be_cut():
    class Fair(Unsure):
        def propose(self, tokens, limit):
            self.limits.append(limit)
            return Proposal([1] * limit, prior=0.6)

    policy = policy_for(source := Fair(1, cost=0.1), Costs(1))
    assert [len(window(policy, source, np.arange(3), 3)[0]) for _ in range(2)] == [1, 1]
    assert source.limits[-1] == 1


def drafts_when_timed(costs, estimate, draft_s, windows):
    """One request's drafts in each window, where a single row takes 10 ms."""
    source, truth, length, counts = Counting((), cost=estimate), np.arange(5 * windows), 1, []
    policy = policy_for(source, costs)
    for _ in range(windows):
        calls = source.calls
        given, _ = window(policy, source, truth[:length], 3)
        if source.calls > calls:
            costs.observe_draft(policy.sources[0], draft_s)
        costs.observe_rows(1 + len(given), 0.010 * costs.window(1 + len(given)))
        length += 1 + len(given)
        policy.observe(truth[:length])
        counts.append(len(given))
    return counts


@pytest.mark.parametrize(("estimate", "draft_s", "drafts"), [(0.05, 0.009, 0), (0.5, 0.0002, 3)])
def test_the_cost_of_a_draft_follows_the_clock(estimate, draft_s, drafts):
    assert np.median(drafts_when_timed(Costs(1), estimate, draft_s, 60)[20:]) == drafts


def test_a_slow_spell_does_not_silence_a_source_for_later_requests():
    costs = Costs(1)
    assert drafts_when_timed(costs, 0.15, draft_s=1, windows=30)[-1] == 0
    later = [drafts_when_timed(costs, 0.15, draft_s=0.001, windows=50)[-1] for _ in range(10)]
    assert later[-1] == 3


def test_the_cost_of_a_row_follows_the_clock():
    costs = Costs(1)
    for _ in range(30):
        costs.observe_rows(1, 0.010)
        costs.observe_rows(4, 0.013)
    assert costs.per_row == pytest.approx(0.1, abs=0.01)


def test_a_row_costs_its_own_reads_until_a_window_has_most_experts():
    """The rows compute in a tenth of the time, so they would be nearly free but for the disk."""
    chance, costs = 0.02, Costs(1, expert_chance=0.02)
    for rows in [1, 4] * 30:
        disk_s = 0.090 * (1 - (1 - chance) ** rows) / chance
        costs.observe_rows(rows, 0.009 + 0.001 * rows + disk_s, disk_s)
    assert (costs.per_row, costs.disk_share) == pytest.approx((0.1, 0.9), abs=0.01)
    assert costs.window(2) - costs.window(1) == pytest.approx(0.89, abs=0.01)
    assert costs.window(64) - costs.window(63) == pytest.approx(0.26, abs=0.01)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("acceptance", [0, 0.6, 1])
def test_auto_guesses_as_well_as_the_better_control(shared, acceptance):
    """In a simulation, whose clock is not the machine's."""
    auto, always = simulate.gains(simulate.Machine([19, 18, 16], 6, shared), acceptance, spec=2, tokens=1500)
    assert auto > max(always, 0) - 0.05
    if acceptance > 0.5 and not shared:
        assert abs(always) > 0.05  # so that the choice matters
