"""Repacked copies change no bit, and stay within their budget."""

import contextlib
import ctypes
import gc
import itertools
import threading
import time

import numpy as np
import psutil
import pytest

import strata_jax
from strata_jax import ExpertProfile, StrataError
from strata_jax.base import machine
from strata_jax.kernels.native import library
from strata_jax.kernels.native.repacked import Copies
from strata_jax.residency import repacking
from tests.support import tiny
from tests.support.common import SMALL, runner_of
from tests.support.exactness import SAMPLING, assert_same, run
from tests.support.served import wait_until

PROMPT, OPTIONS = tiny.PROMPT[:21], {"max_tokens": 24, "ignore_eos": True}
PLENTY = 1 << 30
EXPERTS = 2 * 8  # in the model's two layers; they are the last units


def repacker(engine):
    return runner_of(engine).pipeline.memory.repacker


def held_experts(engine):
    return repacker(engine).copies.held[-EXPERTS:]


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(repacking, "_PERIOD_S", 0.01)
    monkeypatch.setattr(repacking, "_BUSY_SHARE", 1)


@pytest.fixture
def sizes(load):
    """Of the copies of all the dense weights, and of the largest expert."""
    each = repacker(load("quantized", repack=0)).copies.sizes
    return int(each[:-EXPERTS].sum()), int(each[-EXPERTS:].max())


@pytest.fixture
def free(monkeypatch):
    """Sets the memory that the machine has available."""
    return lambda size: monkeypatch.setattr(machine, "available_memory", lambda: size)


@pytest.mark.parametrize(
    "keys", [{}, {"devices": 2, "expert_cache": 5, "adapt": "off"}], ids=["in place", "host experts"]
)
def test_none_some_and_all_give_the_same_bits(load, sizes, keys):
    dense, expert = sizes
    options = OPTIONS | SAMPLING[1]
    none, some, everything = (
        run(load("quantized", repack=size, **keys), PROMPT, **options)
        for size in (0, dense + 3 * expert, PLENTY)
    )
    assert_same(some, none)
    assert_same(everything, none)
    ran = [result for result, _ in (none, some, everything)]
    assert 0 == ran[0].effective.repack < dense < ran[1].effective.repack <= dense + 3 * expert
    assert ran[1].effective.repack < ran[2].effective.repack
    assert ran[0].counters.products_repacked == 0 < ran[0].counters.products_in_place
    assert 0 < ran[1].counters.products_repacked < ran[2].counters.products_repacked
    assert ran[2].counters.products_in_place == 0 < ran[1].counters.products_in_place


@pytest.mark.sanitized
def test_matrices_may_change_form_during_an_answer(load):
    want, _ = run(load("quantized", repack=0), PROMPT, **OPTIONS)
    engine = load("quantized", repack=0)
    copies, done = repacker(engine).copies, threading.Event()
    engine.generate(PROMPT, max_tokens=1)

    def churn():
        rng = np.random.default_rng(0)
        while not done.is_set():
            unit = int(rng.choice(np.flatnonzero(copies.sizes)))
            if not copies.held[unit]:
                copies.make([unit])
            if rng.random() < 0.5:
                copies.drop(unit)

    (thread := threading.Thread(target=churn)).start()
    try:
        results = engine.generate_batch([PROMPT, PROMPT], **OPTIONS)
    finally:
        done.set()
        thread.join()
    assert all(result.logprobs == want.logprobs for result in results)
    assert results[0].counters.products_repacked and results[0].counters.products_in_place


def test_dense_weights_come_first_and_then_a_profiles_experts(load, sizes, tmp_path):
    dense, expert = sizes
    only_dense = load("quantized", repack=dense)
    assert only_dense.effective.repack == dense and not held_experts(only_dense).any()
    counts = np.zeros((2, 8), int)
    counts[0, 6] = counts[1, 3] = 9
    ExpertProfile(counts).save(tmp_path / "profile.json")
    engine = load("quantized", repack=dense + 2 * expert, expert_profile=tmp_path / "profile.json")
    assert np.flatnonzero(held_experts(engine)).tolist() == [6, 11]


def test_copies_follow_the_experts_that_are_used(load, sizes):
    dense, expert = sizes
    engine = load("quantized", repack=dense + 3 * expert)
    first = np.flatnonzero(held_experts(engine))
    token = next(t for t in range(256) if not np.isin(engine.routing([t]).experts[0], first).any())
    for _ in range(30):
        engine.generate([token], max_tokens=1)
    uses = repacker(engine).copies.uses()[-EXPERTS:]
    wait_until(lambda: held_experts(engine).sum() >= 3 and (uses[held_experts(engine)] >= 30).all())
    assert (uses[first] < 30).all()


def test_experts_in_a_devices_slots_get_no_copy(load):
    engine = load("quantized", repack=PLENTY, expert_cache=6)
    assert held_experts(engine).tolist() == 2 * (3 * [False] + 5 * [True])


def test_auto_takes_only_memory_that_the_model_does_not_need(load, model, free):
    everything = load("quantized", repack=PLENTY).effective.repack
    free(repacking._RESERVE + model("quantized").stat().st_size // 2)
    engine = load("quantized")
    repacker(engine).repack_now()
    assert engine.effective.repack == 0
    free(4 * PLENTY)
    engine.generate(PROMPT, max_tokens=1)
    wait_until(lambda: engine.effective.repack == everything)
    free(0)  # another program has taken it
    repacker(engine).repack_now()
    assert engine.effective.repack == 0


def test_auto_looks_at_the_memory_again_as_it_copies(load, free, monkeypatch):
    monkeypatch.setattr(repacking, "_ROUND_BYTES", 1)
    free(repacking._RESERVE)
    own, seen = repacker(load("quantized")), []

    def shrinking():
        seen.append(int(own.copies.held.sum()))
        return 4 * PLENTY if max(seen) < 3 else 0

    monkeypatch.setattr(machine, "available_memory", shrinking)
    own.repack_now()
    assert max(seen) == 3 and not own.copies.held.any()


def test_auto_copies_from_the_load_on(load, free, monkeypatch):
    monkeypatch.setattr(repacking, "_PERIOD_S", 1000)
    free(4 * PLENTY)
    copies = repacker(load("quantized", cpu_workers=2)).copies
    wait_until(lambda: copies.held[copies.sizes > 0].all())


def test_a_lone_core_is_kept_for_the_first_request(load, free):
    free(4 * PLENTY)
    engine = load("quantized", cpu_workers=1)
    engine._runtime._loop.warm_up_beside(lambda: None)
    time.sleep(0.2)
    assert engine.effective.repack == 0
    engine.generate(PROMPT, max_tokens=1)
    wait_until(lambda: engine.effective.repack > 0)


def test_a_short_answer_has_the_cores_to_itself(load, free, monkeypatch):
    free(repacking._RESERVE)
    engine, held = load("quantized"), []
    own = repacker(engine)

    def watch(_, logits):
        own._busy_since = time.monotonic() + 1000  # however slow this test is, the answer has only just begun
        free(4 * PLENTY)
        time.sleep(0.2)
        held.append(engine.effective.repack)
        return logits

    engine.generate(PROMPT, max_tokens=1, logits_processor=watch)
    assert held == [0]
    wait_until(lambda: own.copies.held[own.copies.sizes > 0].all())


def test_beside_requests_only_used_weights_are_copied_and_each_step_earns_a_rest(load, free, monkeypatch):
    monkeypatch.setattr(repacking, "_BUSY_SHARE", 0.01)
    engine = load("quantized", repack=0, cpu_workers=2)
    engine.generate(PROMPT[:1], max_tokens=1)
    own, rests = repacker(engine), []
    wait_until(lambda: not own._is_busy)
    own._asked = PLENTY
    own.pause()
    own._busy_since = -1000
    monkeypatch.setattr(own, "_give_way", rests.append)
    monkeypatch.setattr(time, "thread_time", itertools.count().__next__)
    own._copy(own._rounds())
    used = (own.copies.uses() > 0) & (own.copies.sizes > 0)
    assert own.copies.held.tolist() == used.tolist() and not held_experts(engine).all()
    assert len(rests) >= used.sum() and set(rests) == {
        50
    }  # one second of two cores' time is a hundredth of that


@pytest.fixture
def three_copies():
    """Each takes eight steps."""
    weights = [[tiny.random_blocks("Q8_0", 2048, 4096)] for _ in range(3)]
    with contextlib.closing(Copies(library.available()[-1], weights)) as copies:
        yield copies


def test_a_round_stops_at_once_and_goes_on_where_it_was(three_copies):
    copying = three_copies.plan([0, 1, 2])
    copying.advance(2, 2, stop=ctypes.c_bool(True))
    copying.advance(2, 2, most=7)
    assert not three_copies.held.any()
    copying.shorten(10)
    copying.advance(2, 2)
    assert copying.is_done and three_copies.held.tolist() == [True, True, False]


def test_a_dropped_copy_gives_its_memory_back_beside_those_that_stay(three_copies):
    three_copies.make([0, 1, 2])
    before = psutil.Process().memory_info().rss
    three_copies.drop(1)
    assert before - psutil.Process().memory_info().rss > 0.9 * three_copies.sizes[1]


def test_a_size_that_cannot_be_met_is_reported(load, sizes, free):
    dense, _ = sizes
    assert "nothing is repacked" in load("llama", repack=PLENTY).effective.notes[0]
    working = repacker(load("quantized", repack=0))._working_bytes  # which the state has yet to take
    assert working > dense
    free(repacking._RESERVE + working + dense)
    effective = load("quantized", repack=PLENTY).effective
    assert effective.repack == dense and "repack is cut" in effective.notes[0]
    with pytest.raises(StrataError, match="repack is cut"):
        load("quantized", repack=PLENTY, strict=True)


def test_an_engine_that_is_dropped_ends_its_thread(model):
    before = set(threading.enumerate())
    engine = strata_jax.load(model("quantized"), **SMALL)
    (thread,) = (t for t in set(threading.enumerate()) - before if t.name == "strata-repack")
    del engine
    gc.collect()
    thread.join(30)
    assert not thread.is_alive()


def test_a_unit_that_does_not_fit_is_passed_over():
    scores, sizes = np.array([5, 4, 3, 2, -1, 9.0]), np.array([4, 7, 5, 1, 1, 0])
    assert repacking.best_that_fit(scores, sizes, 11).tolist() == [0, 1]
    assert repacking.best_that_fit(scores, sizes, 10).tolist() == [0, 2, 3]
    assert repacking.best_that_fit(scores, sizes, -3).tolist() == []


def test_a_prompt_skips_the_last_layers_experts_unless_its_output_is_read(load):
    """The products' counts show it. Those experts leave nothing in the cache, so no later token needs them."""
    engine = load("quantized", repack=0, prefix_cache=0, draft="none")
    copies, layer = repacker(engine).copies, EXPERTS // 2

    def experts_used(call):
        before = copies.uses()[-EXPERTS:]
        result = call()
        return result, np.count_nonzero((copies.uses()[-EXPERTS:] - before).reshape(2, layer), axis=1)

    logits, (_, all_rows) = experts_used(lambda: np.asarray(engine.logits(PROMPT)))
    result, (first, last) = experts_used(lambda: engine.generate(PROMPT, max_tokens=1))
    of_one_row = engine.routing(PROMPT).experts.shape[-1]
    assert last == of_one_row < min(first, all_rows)
    assert result.token_ids == [logits[-1].argmax()]
