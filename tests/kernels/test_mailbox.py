"""A window's misses, posted by the generated GPU code to the real host thread, with the CPU as the card."""

import contextlib
import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from pallas_kernels import WIDE_WINDOW, mixture
from pallas_kernels.work import GROUP, LiveRows
from strata_jax.kernels.checks import normal
from strata_jax.kernels.experts import Experts, HostExperts
from strata_jax.kernels.hand_over_checks import mailbox_error
from strata_jax.kernels.mailbox import Mailbox, door_to
from strata_jax.kernels.native import library
from strata_jax.kernels.rows import WINDOW, Rows, Run
from strata_jax.kernels.specs import SILU
from tests.support import generated
from tests.support.expert_bits import EXPERTS, USED, random_stack
from tests.support.generated import OLD
from tests.support.native_sets import SETS

pytestmark = pytest.mark.usefixtures("unoptimized")

POSTED, ANSWERED = 1, 2
NATIVE, WIDTH = SETS[-1], 160
STACK = random_stack(np.random.default_rng(0), "Q8_0", SILU, WIDTH, 32)
run = jax.jit(lambda layer, *args: layer(*args, OLD))


@pytest.fixture
def memory():
    return np.zeros(OLD.mailbox_words(WIDE_WINDOW, USED, WIDTH), np.int32)


def layer_with(held, memory, polls=-1):
    table = np.full(EXPERTS, -1, np.int32)
    table[held] = range(len(held))
    host = HostExperts.of(STACK, NATIVE, "driver").replace(mailbox=door_to(memory, polls))
    return Experts(OLD.arrange(STACK.take(held)) if held else None, table, host)


def window(width, count, among=range(-1, EXPERTS)):
    rng, ids = np.random.default_rng(count), np.full((width, USED), -1, np.int32)
    ids[:count] = rng.choice(among, (count, USED))
    return normal(rng, width, WIDTH), ids, normal(rng, width, USED), Rows.of([Run(0, count, 0)], width)


def assert_as_if_resident(layer, args):
    count = args[-1].on_host.count
    got, want = (np.asarray(run(each, *args))[:count] for each in (layer, Experts(OLD.arrange(STACK))))
    assert np.isfinite(want).all() and got.tobytes() == want.tobytes()


@pytest.mark.parametrize(("width", "held"), [(WINDOW, []), (WINDOW, [2, 0]), (WIDE_WINDOW, [2, 0])])
def test_the_cpu_computes_the_misses_and_no_bit_changes(memory, width, held):
    layer = layer_with(held, memory)
    with contextlib.closing(Mailbox(memory, NATIVE)):
        for count, among in [(width, range(-1, EXPERTS)), (3, [1])]:
            args, before = window(width, count, among), library.host_work()[0]
            assert_as_if_resident(layer, args)
            assert library.host_work()[0] - before == np.isin(args[1], [-1, *held], invert=True).sum() > 0


def test_a_layer_with_no_miss_needs_no_host(memory):
    assert_as_if_resident(layer_with([2, 0], memory), window(WINDOW, 8, among=[0, 2]))
    assert not memory.any() and generated.ran[-4:] == ["dispatch", "glu_q8_0_q8_0", "matvec_q8_0", "combine"]


def until(condition):
    deadline = time.monotonic() + 120
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def test_the_card_waits_for_a_late_answer(memory):
    def open_late():
        assert until(lambda: memory[0] == POSTED)
        time.sleep(1)  # for the next kernels to compile and begin
        return Mailbox(memory, NATIVE)

    with ThreadPoolExecutor() as threads:
        opened = threads.submit(open_late)
        assert_as_if_resident(layer_with([2, 0], memory), window(WINDOW, 8))
    opened.result().close()


def test_a_wait_that_has_a_bound_ends_in_nan_for_the_rows_with_a_miss(memory):
    args = window(WINDOW, 8)
    out = np.asarray(run(layer_with([2, 0], memory, polls=5), *args))
    assert np.isnan(out).all(axis=1).tolist() == (args[1] == 1).any(axis=1).tolist() and np.isnan(out).any()


def test_the_watchman_answers_while_the_stages_thread_is_held_up_in_the_driver(memory):
    def query(_):
        run(layer_with([], memory, polls=0), *window(WINDOW, 2, among=[1])).block_until_ready()
        return 0 if until(lambda: memory[0] == ANSWERED) else 1

    with contextlib.closing(Mailbox(memory, NATIVE)) as mailbox:
        assert mailbox.attend(ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(query), ctypes.c_void_p()) == 0


def test_a_request_that_the_host_cannot_serve_ends_in_nan(memory):
    layer = layer_with([], memory)
    layer = layer.replace(host=layer.host.replace(first=np.int32(2**30)))
    with contextlib.closing(Mailbox(memory, NATIVE)):
        assert np.isnan(np.asarray(run(layer, *window(WINDOW, 2, among=[1])))[:2]).all()


def test_the_stages_thread_attends_until_the_stream_has_a_result(memory):
    statuses = [600, 600, 700]  # not ready, and then a fault
    query = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(lambda _: statuses.pop(0))
    with contextlib.closing(Mailbox(memory, NATIVE)) as mailbox:
        assert mailbox.attend(query, ctypes.c_void_p()) == 700 and not statuses


def test_the_start_up_check():
    assert mailbox_error(OLD, NATIVE, lambda words: Mailbox(np.zeros(words, np.int32), NATIVE)) < 5e-6


@pytest.mark.parametrize(("width", "count"), [(WINDOW, 1), (WINDOW, 8), (WIDE_WINDOW, 50)])
def test_a_window_reads_each_expert_once_for_each_eight_rows_that_chose_it(width, count):
    x, ids, _, _ = window(width, count)
    table, live = np.int32([5, -1, 2]), LiveRows(np.int32([count]), width)
    slots = jax.device_get(
        mixture.dispatch(x, ids, table, live, None, groups=(), tuning=OLD.tuning).slots.sorted
    )
    groups = zip(*(field[: slots.count[0]] for field in (slots.ids, slots.starts, slots.sizes)), strict=True)
    wanted = ((table[expert], np.flatnonzero(ids == expert).tolist()) for expert in (2, 0))
    assert sorted((place, slots.order[start:][:size].tolist()) for place, start, size in groups) == [
        (place, own[first : first + GROUP]) for place, own in wanted for first in range(0, len(own), GROUP)
    ]
