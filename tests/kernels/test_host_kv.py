"""KV on the host, run by the generated GPU code with the CPU as the card."""

import dataclasses
import functools
import math

import jax
import numpy as np
import pytest

from pallas_kernels import WIDE_WINDOW, block_cache
from pallas_kernels.directory import DIGIT
from strata_jax import StrataError
from strata_jax.base import cuda_driver
from strata_jax.kernels.checks import normal
from strata_jax.kernels.gpu.kernels import PallasKernels
from strata_jax.kernels.host_kv import HostKV, Pinned, least_resident
from strata_jax.kernels.host_kv_check import both_ways, host_kv_error, random_choice
from strata_jax.kernels.interface import Kernels
from strata_jax.kernels.reference.attention import KVCache
from strata_jax.kernels.rows import PAGE, WINDOW, Rows, Run
from strata_jax.kernels.specs import AttentionSpec, IndexerSpec
from strata_jax.models.registry import read_model
from strata_jax.models.state import Capacity
from strata_jax.runtime.state import DeviceState
from strata_jax.weights.model_file import open_gguf
from tests.support import generated
from tests.support.generated import NEW, OLD

pytestmark = pytest.mark.usefixtures("unoptimized")

SPEC, INDEXER = AttentionSpec(width=32), IndexerSpec(width=16, block=4, budget=5)  # the start-up check's
FRAMES, POOL = least_resident(INDEXER) // INDEXER.block, 7
CAPACITY = Capacity(kv="int8", context=192, chunk=16, pending=16, slots=1, pages=3, page=PAGE, resident=160)
run_both_ways = jax.jit(both_ways, static_argnums=(0, 1, 2))


def zeros(words):
    return np.zeros(words, np.int32)


class Twins:
    """One layer's KV, both on the card and on the host with the least cache."""

    def __init__(self, kernels=OLD, kv="int8", spec=SPEC, indexer=INDEXER, heads=2, page=PAGE, pool=POOL):
        block = indexer.block
        card = KVCache.zeros(spec, least_resident(indexer) // block, heads, block, kv)
        hosted = HostKV.behind(card, pool, page)
        self.pinned, self.rng = Pinned(hosted, zeros), np.random.default_rng(0)
        self.caches = KVCache.zeros(spec, pool, heads, page, kv), self.pinned.addressed(hosted)
        self.kernels, self.spec, self.indexer, self.heads = kernels, spec, indexer, heads

    def step(self, rows, chosen=None):
        """Writes new keys and values, and asserts that both ways attend to the same bits."""
        qkv = [normal(self.rng, rows.width, n * self.heads, self.spec.width) for n in (2, 1, 1)]
        chosen = random_choice(self.rng, self.indexer, rows) if chosen is None else chosen
        results, self.caches = jax.block_until_ready(
            run_both_ways(self.kernels, self.spec, self.indexer.block, self.caches, qkv, chosen, rows)
        )
        want, got = (np.asarray(x)[: rows.on_host.count] for x in results)
        assert np.isfinite(want).all() and got.tobytes() == want.tobytes()


def test_the_start_up_check_passes_and_notices_a_stale_copy(monkeypatch):
    generated.ran.clear()
    assert host_kv_error(OLD, SPEC, "int8", zeros) == 0
    assert {"write_through", "read_host", "claim_frames", "fetch_blocks"} <= set(generated.ran)
    copy = PallasKernels.copy_to_host

    def past_the_cache(self, kv, page, places):
        unlisted = kv.replace(directory=kv.directory._replace(frame=0 * kv.directory.frame))
        return kv.replace(card=copy(self, unlisted, page, places).card)

    monkeypatch.setattr(PallasKernels, "copy_to_host", past_the_cache)
    assert host_kv_error(OLD, SPEC, "int8", zeros) == math.inf


@pytest.mark.parametrize(
    ("keys", "window"),
    [
        ({"kernels": NEW, "kv": "f16"}, WIDE_WINDOW),
        # No size is a power of two, and a row's blocks take several steps to claim.
        (
            {
                "spec": AttentionSpec(width=48),
                "indexer": IndexerSpec(width=16, block=3, budget=9),
                "heads": 3,
                "page": 48,
            },
            WINDOW,
        ),
    ],
    ids=["wide", "odd"],
)
def test_random_writes_rollbacks_and_reused_pages_change_no_bit(monkeypatch, keys, window):
    monkeypatch.setattr(block_cache, "_STEP", 4 if window == WINDOW else block_cache._STEP)
    twins, rng, page = Twins(**keys, pool=8), np.random.default_rng(1), keys.get("page", PAGE)
    for _ in range(2):  # other sequences take the pages
        pages = rng.permutation(8).reshape(2, 4)
        pages[1, 0] = pages[0, 0]  # a shared prefix
        for slot in (0, 1):
            twins.step(Rows.of([Run(slot * page, 2 * page, 0, slot)], 2 * page, prefill=True, pages=pages))
        for _ in range(5):
            lengths = rng.integers(1, window // 2 + 1, 2)
            runs = [Run(int(rng.integers(page, 4 * page - n + 1)), n, 0, i) for i, n in enumerate(lengths)]
            twins.step(Rows.of(runs, window, pages=pages))
    fetched, evicted, refetched = twins.pinned.counts()
    assert fetched - evicted == len(twins.caches[1].directory.block) and evicted >= refetched > 0


def test_the_real_budget_is_claimed_by_several_warps():
    """With the other tests' budgets, and the start-up check's, one warp holds all of a step."""
    indexer, pages = IndexerSpec(width=16, block=1, budget=512), np.arange(128)[None]
    twins = Twins(spec=AttentionSpec(width=16), kv="f16", indexer=indexer, heads=1, pool=pages.size)
    host = twins.pinned._memory[:2]
    for words in host:
        words.view(np.float16)[:] = normal(twins.rng, 2 * len(words))
    plain, hosted = twins.caches
    pools = [words.view(np.float16).reshape(plain.keys.items.shape).copy() for words in host]
    twins.caches = jax.tree.unflatten(jax.tree.structure(plain), pools), hosted
    for _ in range(3):
        twins.step(Rows.of([Run(pages.size * PAGE - WINDOW, WINDOW, 0)], pages=pages))
    assert twins.pinned.counts().refetched


def see(twins, *blocks):
    """Runs a window whose one row has no unfinished block. Returns the counts that it adds."""
    pages, chosen = np.arange(10).reshape(2, 5), np.full((WINDOW, INDEXER.budget), -1, np.int32)
    chosen[0], before = blocks, twins.pinned.counts()
    twins.step(Rows.of([Run(5 * PAGE - 1, 1, 0)], pages=pages), chosen)
    return tuple(np.subtract(twins.pinned.counts(), before))


def test_a_block_in_use_stays_while_the_others_are_evicted_in_turn():
    twins = Twins()
    assert see(twins, 0, 1, 2, 3, 4) == (5, 0, 0) and see(twins, 0, 1, 2, 3, 4) == (0, 0, 0)
    each = [see(twins, 0, *range(first, first + 4)) for first in range(5, 77, 4)]
    assert np.sum(each, axis=0).tolist() == [72, 77 - FRAMES, 0]
    assert see(twins, 0, 73, 74, 75, 76) == (0, 0, 0) and see(twins, 0, 1, 2, 75, 76) == (2, 2, 2)


def test_a_block_that_was_used_since_the_hand_passed_gets_a_second_chance():
    twins = Twins()
    for first in range(0, 50, 5):  # the last takes two frames, and the hand leaves the rest idle
        see(twins, *range(first, first + 5))
    assert see(twins, 2, 3, 4, 5, 6) == (0, 0, 0) and see(twins, 50, 51, 52, 53, 54) == (5, 5, 0)
    assert see(twins, 2, 3, 4, 5, 6) == (0, 0, 0) and see(twins, 7, 8, 9, 10, 11) == (5, 5, 5)


def test_a_count_does_not_wrap_round():
    twins = Twins()
    twins.pinned._counts[0][:, 0] = (1 << DIGIT) - 2, 7
    assert see(twins, 0, 1, 2, 3, 4) == (5, 0, 0) and twins.pinned._counts[0][:, 0].tolist() == [3, 8]


@pytest.fixture(scope="module")
def layer(model):
    return read_model(open_gguf(model("qwen4exp"))).blocks[1].mixer


def state_of(layer, kernels, resident):
    state = DeviceState({"layer1": layer}, jax.devices()[:1], kernels)
    state.allocate(dataclasses.replace(CAPACITY, resident=resident))
    return state


def test_pages_are_saved_in_one_form_and_a_loaded_page_replaces_its_cached_blocks(layer, monkeypatch):
    monkeypatch.setattr(cuda_driver, "pinned_zeros", lambda _, words: zeros(words))
    plain, hosted = state_of(layer, Kernels(), None), state_of(layer, OLD, 160)
    assert hosted.saved_shapes(0, 70, PAGE) == plain.saved_shapes(0, 70, PAGE)
    frames = hosted.arrays.tree.of(0).kv.directory.frame
    hosted.arrays = hosted.arrays.replacing([frames], [frames.at[PAGE // 4 + 2].set(8)])  # as if fetched
    rng = np.random.default_rng(0)
    page = {key: rng.integers(1, 100, x.shape).astype(x.dtype) for key, x in plain.read_page(0).items()}
    hosted.write_page(1, page)
    np.testing.assert_equal(hosted.read_page(1), page)
    np.testing.assert_equal(hosted.read_page(2), plain.read_page(2))
    frame = hosted.arrays.tree.of(0).kv.card.keys.items[7]
    np.testing.assert_array_equal(frame.swapaxes(0, 1), page["layer1_0_cache0_by_position"][8:12])


@pytest.mark.parametrize("only_write", [False, True])
def test_rows_that_only_write_fetch_nothing(layer, only_write):
    state = jax.eval_shape(functools.partial(layer.new_state, CAPACITY))
    rows = Rows.of([], pages=np.zeros((1, 3), np.int32)).replace(only_write=only_write)
    follow = jax.jit(lambda x, state: layer(x, state, rows, OLD)[1])
    kept = follow.lower(np.zeros((WINDOW, 64), np.float32), state).as_text(debug_info=True)
    assert "jit(write)" in kept and ("jit(attend_window)" in kept) != only_write


def test_memory_that_cannot_be_pinned_is_one_line(layer, monkeypatch):
    def refuse(*_):
        raise cuda_driver.DriverError("error 2")

    monkeypatch.setattr(cuda_driver, "pinned_zeros", refuse)
    with pytest.raises(StrataError, match=r"could not be pinned for KV \(error 2\); lower context"):
        state_of(layer, OLD, 160)
