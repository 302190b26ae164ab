"""Pages and slots, moved between a device and the host."""

import dataclasses
import functools
import statistics

import jax
import numpy as np
import pytest

from strata_jax.base.notices import Notices
from strata_jax.kernels.choice import native_kernels
from strata_jax.kernels.interface import Kernels
from strata_jax.kernels.rows import PAGE, WINDOW, Rows, Run
from strata_jax.models.registry import read_model
from strata_jax.models.state import GROWING, Capacity
from strata_jax.planning.footprint import layer_sizes, nbytes
from strata_jax.residency import placement
from strata_jax.residency.expert_cache import ExpertCache
from strata_jax.residency.slots import Slots
from strata_jax.runtime.stage import Stage, run_slice
from strata_jax.runtime.state import DeviceState
from strata_jax.weights.model_file import open_gguf

CAPACITY = Capacity(kv="int8", context=100, chunk=16, pending=16, slots=3, pages=5, page=PAGE)
NATIVE = native_kernels(1, 1)


@pytest.fixture(scope="module")
def read(model):
    return functools.cache(lambda name: read_model(open_gguf(model(name))))


def state_of(model, kernels=NATIVE, devices=1, capacity=CAPACITY):
    layers = {f"layer{i}": block for i, block in enumerate(model.blocks)}
    state = DeviceState(layers, jax.devices()[:devices], kernels)
    state.allocate(capacity)
    return state


def random_like(saved):
    rng = np.random.default_rng(0)
    return {key: rng.integers(1, 100, array.shape).astype(array.dtype) for key, array in saved.items()}


def ngrams_of(model, tokens, start):
    return model.ngrams and model.ngrams.table[model.ngrams.rows(tokens, start)]


@pytest.mark.parametrize("name", ["qwen4exp", "qwen35moe"])
def test_a_sequence_goes_on_in_other_pages_and_another_slot(read, unoptimized, name):
    model, devices = read(name), jax.devices()[:1]
    part = model.part(range(len(model.blocks)))
    placed = placement.place(part, devices, NATIVE)
    cache = ExpertCache(Slots({}, [], [], np.zeros((0, 0)), devices, NATIVE), Notices(True))
    stage = Stage(range(len(model.blocks)), placed, devices, NATIVE, cache)
    state, tokens = stage.state, np.random.default_rng(0).integers(0, 256, 10 * WINDOW)

    def window(start, slot, own):
        pages = np.zeros((CAPACITY.slots, 2), np.int32)
        pages[slot] = own
        so_far = tokens[: start + WINDOW]
        ngrams = ngrams_of(model, so_far, start)
        rows = Rows.of([Run(start, WINDOW, start, slot)], pages=pages)
        return np.asarray(stage.run(model.tokens[so_far[start:]], ngrams, rows, ()).logits)

    state.allocate(CAPACITY)
    want = [window(start, 1, [3, 1]) for start in range(0, 72, WINDOW)][-1]
    length = 69  # within the last window, whose steps are still in the delta net's log
    slot, pages = state.read_slot(1, length), [state.read_page(page) for page in (3, 1)]
    after = window(length, 1, [3, 1])
    np.testing.assert_array_equal(after[:3], want[5:])

    state.arrays = jax.tree.map(
        lambda x: jax.device_put(np.full(x.shape, np.nan if x.dtype.kind == "f" else 7, x.dtype), x.sharding),
        state.arrays,
    )
    state.write_slot(2, slot, length)
    state.write_page(2, pages[0])
    state.write_page(
        4, {key: array[: (length - PAGE) * len(array) // PAGE] for key, array in pages[1].items()}
    )
    assert np.isfinite(after).all()
    np.testing.assert_array_equal(window(length, 2, [2, 4]), after)


@pytest.mark.parametrize(("kernels", "devices"), [(NATIVE, 1), (Kernels(), 2)], ids=["native", "xla-mesh"])
def test_moves_are_in_place_touch_nothing_else_and_compile_once(
    read, unoptimized, compiles, kernels, devices
):
    def addresses():
        return [leaf.addressable_data(0).unsafe_buffer_pointer() for leaf in jax.tree.leaves(state.arrays)]

    state = state_of(read("qwen4exp"), kernels, devices)
    before = addresses()
    page, slot = random_like(state.read_page(0)), random_like(state.read_slot(0, 20))
    assert page and all(key.endswith(GROWING) for key in page)
    assert {key.rpartition("_")[2] for key in slot} == {"rows", "memory"}
    state.write_page(1, page | slot)
    state.write_slot(1, page | slot, 20)

    compiles.clear()
    state.write_page(3, {key: array[:2] for key, array in page.items()})
    short = {key: array[-1:] if key.endswith("rows") else array for key, array in slot.items()}
    state.write_slot(2, short, 1)
    np.testing.assert_equal(state.read_slot(2, 1), short)
    np.testing.assert_equal(state.read_slot(1, 20), slot)
    np.testing.assert_equal(got := state.read_page(1), page)
    assert all(array.flags.owndata for array in got.values())
    for key, array in state.read_page(3).items():
        assert (array[:2] == page[key][:2]).all() and not array[2:].any()
    untouched = [state.read_slot(0, 20), *map(state.read_page, (0, 2, 4))]
    assert not any(array.any() for array in jax.tree.leaves(untouched))
    assert not any(array.any() for array in state.read_slot(1, 0).values())
    assert not compiles and addresses() == before


def test_no_move_needs_room_for_the_pool_or_the_other_slots(read, unoptimized):
    state = state_of(read("qwen4exp"), capacity=dataclasses.replace(CAPACITY, slots=256, pages=256))
    zero, page, slot = np.int32(0), state._page, state._slot
    operands = [(zero,), (zero, page), (zero, zero), (zero, slot, zero)]
    for program, each in zip(state._programs, operands, strict=True):
        needed = program.lower(state.arrays, *each).compile().memory_analysis().temp_size_in_bytes
        assert needed <= 2 * nbytes([page, slot])


@pytest.mark.parametrize(("name", "count"), [("qwen4exp", 4), ("qwen35moe", 2)])
def test_like_layers_share_their_arrays_and_no_program_copies_those(read, unoptimized, name, count):
    model, capacity = read(name), dataclasses.replace(CAPACITY, slots=256, pages=256)
    states = state_of(model, capacity=capacity).arrays.tree
    assert (len(states.states), len(state_of(model, Kernels()).arrays.tree.states)) == (count, 4)
    part, pages = model.part(range(len(model.blocks))), np.zeros((capacity.slots, 2), np.int32)
    sizes = [leaf.nbytes for leaf in jax.tree.leaves(states) if leaf.ndim > 2]
    for width in (WINDOW, capacity.chunk):
        tokens, rows = np.arange(width), Rows.of([], width, prefill=width > WINDOW, pages=pages)
        operands = part, states, model.tokens[tokens], ngrams_of(model, tokens, 0), rows
        compiled = jax.jit(functools.partial(run_slice, NATIVE), donate_argnums=1).lower(*operands).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < statistics.median(sizes) / 4


def test_what_is_absent_runs_no_program(read, compiles):
    plain, hybrid = state_of(read("llama")), state_of(read("qwen4exp"))
    compiles.clear()
    assert plain.read_slot(0, 5) == {}
    for state in (plain, hybrid):
        state.write_slot(0, {"mtp_1_rows": np.zeros((1, 4))}, 5)
        state.write_page(0, {f"layer10_0_cache0{GROWING}": np.zeros((1, 4))})
    assert not compiles and plain.is_intact
    jax.tree.leaves(plain.arrays)[-1].delete()
    assert not plain.is_intact


def test_what_a_model_says_of_its_state(read):
    hybrid = read("qwen4exp")
    assert read("llama").can_cut_back and not hybrid.can_cut_back and not read("qwen35").can_cut_back
    sparse = next(block for block in hybrid.blocks if block.mixer.page_unit > 1)
    assert not dataclasses.replace(hybrid, blocks=(sparse.replace(ple=None),)).can_cut_back
    indexer = sparse.mixer.indexer
    odd = sparse.replace(
        mixer=sparse.mixer.replace(indexer=indexer.replace(spec=dataclasses.replace(indexer.spec, block=6)))
    )
    assert (hybrid.page, dataclasses.replace(hybrid, mtp=hybrid.mtp.replace(block=odd)).page) == (64, 192)

    one, more = (layer_sizes(sparse, dataclasses.replace(CAPACITY, pages=n, slots=n * n)) for n in (1, 2))
    assert (more.kv, more.recurrent) == (2 * one.kv, 4 * one.recurrent) and one.kv and one.recurrent
