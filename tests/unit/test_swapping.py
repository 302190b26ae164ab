"""Which swaps pay, how much of the bus they get, and the bound that the benchmark holds them to."""

import itertools

import numpy as np
import pytest

from bench.expert_cache import most_hits
from strata_jax.residency.budget import BUS_SHARE, BusBudget
from strata_jax.residency.heat import Heat
from strata_jax.residency.policy import Swap, best_swaps

EVERY = np.arange(16).reshape(2, 8)
HELD = EVERY % 8 < 2


def heat_after(rows, *experts):
    """Each layer chooses its pair of experts in every row."""
    heat = Heat(2, np.zeros((2, 8)))
    heat.observe(np.tile(np.array(experts)[:, None], (1, rows, 1)))
    return heat


def test_a_chunk_counts_as_its_rows_do_one_by_one():
    chosen = np.random.default_rng(0).integers(0, 8, (2, 50, 2))
    together, apart = Heat(2, EVERY), Heat(2, EVERY)
    together.observe(chosen)
    for row in range(50):
        apart.observe(chosen[:, row : row + 1])
    np.testing.assert_allclose(together.chances, apart.chances)
    np.testing.assert_allclose(together.chances.sum(axis=1), 2)


def test_totals_count_as_rows_do_and_a_view_counts_for_the_whole():
    whole = Heat(2, np.zeros((2, 8)))
    whole[1:].observe_uses(np.array([[0, 30, 0, 0, 0, 0, 30, 0]]))
    np.testing.assert_allclose(whole.chances, [[0.25] * 8, heat_after(30, (0, 5), (1, 6)).chances[1]])
    assert whole.has_observed and not whole[:1].has_observed


def test_layers_of_one_pool_take_each_others_slots():
    heat = Heat(2, np.array([[9, 9, 1, 1, 1, 1, 1, 1], [9, 9, 0, 0, 0, 0, 0, 0]]))
    held = np.array([[0, 1, 0, 0, 0, 0, 0, 0], [1, 1, 1, 0, 0, 0, 0, 0]], bool)
    assert best_swaps(heat, held, list(EVERY), 9) == []
    assert best_swaps(heat, held, [EVERY.ravel()], 9) == [Swap(evicted=(1, 2), admitted=(0, 0))]


def test_the_greatest_gain_comes_first_and_a_small_one_is_not_taken():
    heat = heat_after(30, (0, 5), (1, 6))
    heat.observe(np.array([[[0, 7]], [[1, 6]]]))
    assert best_swaps(heat, HELD, list(EVERY), 9) == [Swap((1, 0), (1, 6)), Swap((0, 1), (0, 5))]
    assert best_swaps(heat, HELD, list(EVERY), 1) == [Swap((1, 0), (1, 6))]
    heat = heat_after(100, (0, 1), (0, 1))
    heat.observe(np.array([[[0, 7]], [[1, 6]]]))
    assert best_swaps(heat, HELD, [EVERY.ravel()], 9) == []


def test_a_new_topic_displaces_an_old_one():
    heat = heat_after(1000, (0, 1), (0, 1))
    heat.observe(np.tile([2, 3], (2, 200, 1)))
    assert {swap.admitted for swap in best_swaps(heat, HELD, list(EVERY), 9)} == {
        (0, 2),
        (0, 3),
        (1, 2),
        (1, 3),
    }


def test_swaps_get_their_share_of_the_bus_and_quiet_spells_save_up_little():
    now = 0.0
    budget, spent = BusBudget(lambda: now), 0.0
    for _ in range(2):
        now += 1000
        began, spent = now, 0.0
        while now < began + 100:
            budget.spend(1000, 0.01)
            now, spent = now + max(0.01, budget.delay), spent + 0.01
        assert spent == pytest.approx(100 * BUS_SHARE, abs=1)


def test_an_upload_that_waited_for_the_card_is_charged_at_the_buss_rate():
    budget = BusBudget(lambda: 0.0)
    budget.spend(1000, 0.01)
    budget.spend(1000, 5)
    assert budget.delay == 0
    budget.spend(1_000_000, 50)
    assert budget.delay == pytest.approx(10 / BUS_SHARE, rel=0.1)


@pytest.mark.parametrize("swaps", [1, 3])
def test_the_bound_is_not_below_the_best_course_and_is_near_it(swaps):
    chosen = np.eye(3, dtype=bool)[[1, 1, 1, 2, 2, 0, 2, 1]]
    courses = np.array(
        list(itertools.product(range(3), repeat=len(chosen)))
    )  # of one slot, which starts with expert 0
    allowed = courses[(np.diff(courses, prepend=0) != 0).sum(axis=1) <= swaps]
    best = chosen[np.arange(len(chosen)), allowed].sum(axis=1).max()
    assert best <= most_hits(chosen[:, None], np.array([[True, False, False]]), swaps) + 1e-3 < best + 1
