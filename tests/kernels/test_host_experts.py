"""The GPU's hand-over of missed experts, run on the CPU against `fake_driver.cc`."""

import contextlib
import ctypes
import itertools
import re
import subprocess

import jax
import numpy as np
import pytest

from pallas_kernels.quant.formats import FORMATS
from strata_jax.base.notices import Notices
from strata_jax.kernels.experts import FETCH_ROWS, HostExperts
from strata_jax.kernels.native import library
from strata_jax.kernels.quantized import QuantizedArray
from strata_jax.kernels.reference.linear import GLU
from strata_jax.kernels.rows import WINDOW, Rows, Run
from strata_jax.residency import placement
from tests.support import tiny
from tests.support.common import ROOT, stages_of
from tests.support.exactness import assert_same, run
from tests.support.expert_layer import CHUNK, EXPERTS, HELD, NATIVE, USED, WIDTH, Layer

CARDS = itertools.count()


class FakeDriver:
    """Its attributes are the C variables."""

    def __init__(self, path):
        vars(self)["library"] = ctypes.CDLL(path)
        self.library.take_trace.restype = ctypes.c_char_p

    def __getattr__(self, name):
        return ctypes.c_int.in_dll(self.library, name).value

    def __setattr__(self, name, value):
        ctypes.c_int.in_dll(self.library, name).value = value

    def trace(self):
        return self.library.take_trace().decode()

    def is_at_rest(self):
        return self.contexts == self.library.stray_steps() == 0


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    path = str(tmp_path_factory.mktemp("driver") / "libfake.so")
    subprocess.run(
        ["c++", "-std=c++20", "-shared", "-fPIC", "-o", path, ROOT / "tests/support/fake_driver.cc"],
        check=True,
    )
    assert library.open_driver(path) and not library.open_driver(path + ".missing")
    return FakeDriver(path)


@pytest.fixture
def driver(opened):
    """On a card that no other test has used."""
    opened.card, opened.fail_in, opened.spoiled_stream, opened.pinned_bytes = next(CARDS), 0, 0, 0
    opened.trace()
    yield opened
    assert opened.is_at_rest()


def test_a_window_waits_once_after_the_devices_kernels_are_queued(driver):
    layer = Layer()
    layer.check(WINDOW, WINDOW, among=range(HELD, EXPERTS))  # so that its buffers are there
    driver.trace()
    for count in (1, 8, 3):
        misses, computed, uploaded = layer.check(WINDOW, count)
        assert (computed, uploaded) == (misses, 0)
        assert re.fullmatch("down down record kernels spin (up )+kernels ", driver.trace())


@pytest.mark.parametrize(("among", "copies"), [(range(HELD), ""), (range(HELD, EXPERTS), "pin up ")])
def test_only_missed_slots_go_back_and_neighbours_go_together(driver, among, copies):
    Layer().check(WINDOW, 5, among)
    assert driver.trace().endswith(f"spin {copies}kernels ")


def test_a_narrow_chunk_has_no_room_for_uploads(driver):
    misses, computed, uploaded = Layer().check(FETCH_ROWS - 1, 200)
    assert (computed, uploaded) == (misses, 0) and "up2" not in driver.trace()


def test_the_cpu_computes_the_experts_that_have_no_room(driver):
    misses, computed, uploaded = Layer(room=2).check(CHUNK, CHUNK)
    assert uploaded == 2 and misses / 2 < computed < 3 / 5 * misses  # the busiest two of five went up


def test_misses_go_where_they_were_measured_to_cost_least(driver):
    layer = Layer(is_exact=True)
    driver.upload_microseconds = 2000
    slow = [layer.check(CHUNK, CHUNK)[2] for _ in range(2)]
    driver.upload_microseconds = 0
    assert slow[0] > 0 == slow[1]
    assert any(layer.check(CHUNK, CHUNK)[2] for _ in range(50))  # the bus is tried again


@pytest.mark.parametrize("count", [20, CHUNK])
def test_a_wide_chunk_uploads_the_experts_that_it_wants_beside_the_devices_kernels(driver, count):
    layer = Layer()
    assert layer.check(CHUNK, count)[1:] == (0, EXPERTS - HELD)
    driver.trace()
    assert layer.check(CHUNK, count, among=[0, 4, 7])[1:] == (0, 2)
    pieces = "(sleep2 up2 record2 ){15,}"  # of each of three stacks, more than there are buffers
    assert re.fullmatch(f"down down record kernels spin {pieces}sleep2 up kernels ", driver.trace())


def test_pinned_memory_is_reused_and_does_not_grow_with_the_experts(driver):
    rng, format = np.random.default_rng(0), FORMATS["F16"]
    gate = QuantizedArray(
        rng.integers(0, 1 << 16, (EXPERTS, 2500, 1000), np.uint16).view(format.word), format
    )
    stack = GLU(gate, gate[:, :1], gate[:, :3])
    host = HostExperts.of(stack, NATIVE, "driver", is_exact=False)
    x, every = np.zeros((1, 1000), np.float32), np.arange(EXPERTS, dtype=np.int32)[None]
    sizes, y = {"experts": EXPERTS, "room": EXPERTS}, np.zeros((1, EXPERTS, 1000), np.float32)
    fetch = jax.jit(lambda host: host.compute_or_fetch(x, every, lambda _: y, every, **sizes)[1])
    for _ in range(2):
        driver.trace()
        for got, weight in zip(fetch(host), stack, strict=True):
            assert np.array_equal(got.data, weight.data)
    assert "pin" not in driver.trace().split() and driver.pinned_bytes < 17 << 20 < gate.nbytes / 2


def test_stacks_that_xla_moved_are_written_after_all_queued_kernels(driver):
    layer, wanted = Layer(), np.array([2, 5], np.int32)
    host, x, y = layer.experts.host, np.zeros((1, WIDTH), np.float32), np.zeros((1, 2, WIDTH), np.float32)
    _, ticket, *stacks = jax.block_until_ready(
        jax.jit(lambda ids: host._start(ids, x, ids, room=2))(wanted[None])
    )
    driver.trace()
    _, *copies, _ = jax.jit(lambda *args: host._finish(*args, experts=EXPERTS))(
        ticket, y, *stacks
    )  # not donated, so copied
    for got, weight in zip(copies, layer.stack, strict=True):
        np.testing.assert_array_equal(got, weight.data[wanted])
    assert driver.trace().startswith("record spin ")


def test_stages_that_share_a_stream_do_not_share_staging(driver):
    layers, missed = [Layer(seed) for seed in range(2)], np.array([[7, -1, 4]], np.int32)
    xs = np.random.default_rng(0).standard_normal((2, 1, WIDTH), np.float32)
    y = np.zeros((1, USED, WIDTH), np.float32)
    layers[0].check(WINDOW, 1)  # so that there is staging to be borrowed again
    start, finish = jax.jit(HostExperts._start), jax.jit(HostExperts._finish)
    tickets = [start(layer.experts.host, missed, x, missed)[1] for layer, x in zip(layers, xs, strict=True)]
    for layer, x, ticket in zip(layers, xs, tickets, strict=True):
        want = NATIVE.experts(x, missed, layer.stack, Rows.of([Run(0, 1, 0)], 1))
        np.testing.assert_array_equal(finish(layer.experts.host, ticket, y)[0], want)


@pytest.mark.parametrize("route", ["driver", "callback"])
def test_one_program_serves_any_stack(driver, compiles, route):
    first, second = Layer(1, route), Layer(2, route)
    first.check(WINDOW, 4)
    compiles.clear()
    assert second.check(WINDOW, 4)[1] and first.check(WINDOW, 4)[1] and not compiles


@pytest.mark.parametrize(("width", "least"), [(WINDOW, 12), (CHUNK, 80)])
def test_any_failing_call_is_an_error_that_leaves_nothing_behind(driver, width, least):
    layer = Layer()
    for call in itertools.count(1):
        driver.card, driver.fail_in = next(CARDS), call
        try:
            layer.check(width, width, among=range(HELD, EXPERTS))  # the same calls in every round
        except (jax.errors.JaxRuntimeError, ValueError) as error:  # JAX raises either
            assert "the CUDA driver failed with error 700" in str(error) and driver.is_at_rest()
            layer.check(width, width)
        else:
            break
    assert driver.fail_in == 1 and call > least  # the last round had no call left to fail


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({}, None),
        ({"fail_in": 5}, "error 700"),
        ({"spoiled_stream": 1}, "error"),
        ({"spoiled_stream": 2}, "error inf"),
    ],
)
def test_the_start_up_check_covers_computed_and_uploaded_experts(driver, fault, cause):
    for name, value in fault.items():
        setattr(driver, name, value)
    notes = Notices(False)
    assert placement.checked_route(jax.devices()[0], NATIVE, notes) == ("callback" if cause else "driver")
    if cause:
        assert cause in notes.lines[0]
    else:
        assert not notes.lines


@pytest.mark.parametrize("route", ["driver", "callback"])
def test_two_stages_on_one_card_change_no_bit(load, driver, monkeypatch, route):
    monkeypatch.setattr(placement, "choose_route", lambda *_: route)
    prompt, options = tiny.PROMPT[:21].tolist(), {"max_tokens": 12, "ignore_eos": True}
    got = run(load("qwen3moe", devices=2, expert_cache=6), prompt, **options)
    assert_same(got, run(load("qwen3moe"), prompt, **options))
    trace = driver.trace()
    assert ("up " in trace) == (route == "driver") and "sleep" not in trace


def test_a_stage_that_is_not_native_takes_a_core_from_the_pool(load, monkeypatch):
    stage, taken = stages_of(load("qwen3moe", kernels="xla"))[0], []
    monkeypatch.setattr(library, "taking_a_core", lambda: contextlib.nullcontext(taken.append(True)))
    with stage.running():
        assert taken
