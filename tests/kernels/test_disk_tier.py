"""Experts that come from a file in waves give the bits of those in place, and only the right ones are read."""

import contextlib
import mmap
import os
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from bench.cpu.llama_peer import drop_pages
from pallas_kernels.quant.formats import FORMATS
from strata_jax import StrataError
from strata_jax.kernels.checks import random_weights
from strata_jax.kernels.experts import Routing
from strata_jax.kernels.native import disk, paging
from strata_jax.kernels.reference.linear import GLU
from strata_jax.kernels.rows import Rows, Run
from strata_jax.weights.model_file import read_shard
from tests.support import tiny
from tests.support.common import failing_reads
from tests.support.expert_layer import NATIVE
from tests.support.served import wait_until

pytestmark = pytest.mark.sanitized

EXPERTS, USED, WIDTH, ROWS = 24, 2, 256, 32
PARTS = "gate", "up", "down"
product = jax.jit(NATIVE.experts)


class Layers:
    """Two layers in a file. The second's router gives a row the experts at its greatest columns."""

    def __init__(self, path):
        rng, format = np.random.default_rng(0), FORMATS["Q8_0"]
        names = [f"{part}{layer}" for layer in range(2) for part in PARTS]
        weights = {name: random_weights(rng, format, EXPERTS, WIDTH, WIDTH) for name in names}
        self.path, self.file = path, read_shard(tiny.write(path, {}, weights))
        self.mapped, self.in_ram = (
            [GLU(*(own[f"{part}{layer}"] for part in PARTS)) for layer in range(2)]
            for own in (self.file.tensors, weights)
        )
        routing = Routing(tiny.as_f32(np.eye(EXPERTS, WIDTH)), None, None, USED)
        layers = [disk.Layer(own, routing, i > 0, disk.slot_bytes(own)) for i, own in enumerate(self.mapped)]
        self.uses = np.zeros((2, EXPERTS), np.int64)
        self.tier = disk.DiskTier(layers, self.file.mapped, self.uses)
        self.expert_bytes = sum(matrix.nbytes for matrix in self.mapped[0]) // EXPERTS
        self.tier.steer(is_active=True, depth=0)

    def give_slots(self, count, ahead):
        self.tier.open_sources()
        self.tier.pools[0].resize(count, ahead)

    def check(self, layer, ids, x=None):
        """Returns what the tier has counted meanwhile."""
        before, rows = self.tier.counts, Rows.of([Run(0, len(ids), 0)], ROWS)
        x = np.random.default_rng(1).normal(size=(ROWS, WIDTH)).astype(np.float32) if x is None else x
        padded = np.resize(np.int32(ids), (ROWS, USED))
        got, want = (
            product(x, padded, NATIVE.in_place(own[layer]), rows) for own in (self.mapped, self.in_ram)
        )
        assert np.array_equal(got[: len(ids)], want[: len(ids)]) and np.any(want[: len(ids)])
        return disk.Counts(*np.subtract(self.tier.counts, before).tolist())

    def drop(self):
        with self.path.open("rb") as file:
            os.fsync(file.fileno())
        drop_pages([(str(self.path.resolve()), 0, self.path.stat().st_size)])
        if not self.is_absent(self.mapped[1].down):
            pytest.skip("this file system keeps its pages")

    def is_absent(self, weight):
        return paging.is_any_absent(np.array([weight.data.ctypes.data + weight.nbytes // 2]))


@pytest.fixture
def layers(tmp_path):
    with contextlib.closing((own := Layers(tmp_path / "layers.gguf")).tier):
        yield own


EVERY = np.arange(EXPERTS).reshape(-1, USED)


@pytest.mark.parametrize(("slots", "ahead"), [(1, 1), (5, 4), (5, 5), (2 * EXPERTS, 7)])
def test_any_number_of_slots_gives_the_same_bits(layers, slots, ahead):
    layers.give_slots(slots, ahead)
    layers.tier.steer(is_active=True, depth=USED)
    rng = np.random.default_rng(slots)
    for rows in rng.choice([1, 3, ROWS], 12):
        for layer in range(2):
            layers.check(layer, rng.integers(0, EXPERTS, (rows, USED)))
    counts = layers.tier.counts
    assert counts.misses and bool(counts.evictions) == bool(counts.rereads) == (slots < 2 * EXPERTS)


def test_just_the_chosen_experts_are_read_and_then_found(layers):
    layers.give_slots(8, 2)
    first, again = (layers.check(1, [[3, 9], [9, 23]]) for _ in range(2))
    assert (first.hits, first.misses, again.hits, again.misses, again.bytes) == (0, 3, 3, 0, 0)
    assert 3 * layers.expert_bytes <= first.bytes <= 3 * layers.tier.pools[0].slot_bytes
    assert layers.uses[1, [3, 9, 23]].tolist() == [2, 4, 2] and layers.uses.sum() == 8


def test_products_read_the_slots_and_not_the_mapping(layers):
    layers.give_slots(8, 2)
    layers.check(0, [[3, 9]])
    with layers.path.open("r+b") as file:
        file.write(bytes(layers.path.stat().st_size))
    assert not layers.mapped[0].up.data.any() and layers.check(0, [[3, 9]]).hits == 2


def test_a_pass_over_all_experts_leaves_those_of_most_worth(layers):
    layers.give_slots(8, 2)
    hot = [[20, 4], [11, 7]]
    layers.tier.rank(np.isin(np.arange(2 * EXPERTS), hot) * 0.5, of_a_use=0)
    layers.check(0, hot)
    for layer in range(2):
        assert layers.check(layer, EVERY).evictions
    assert layers.check(0, hot).misses == 0


def test_the_next_layers_experts_are_read_on_a_guess(layers):
    layers.give_slots(8, 4)
    layers.tier.steer(is_active=True, depth=USED)
    x = np.ones((ROWS, WIDTH), np.float32)
    x[0, [5, 17]] = 2
    layers.check(0, [[0, 1]], x)
    wait_until(lambda: layers.tier.counts.bytes >= 4 * layers.expert_bytes)
    half_right = layers.check(1, [[5, 6]], x)
    assert half_right.wasted_bytes == layers.expert_bytes <= half_right.bytes < 2 * layers.expert_bytes


def test_idle_time_fills_only_slots_that_are_empty_or_clearly_colder(layers):
    layers.give_slots(4, 2)
    layers.tier.rank(np.ones(2 * EXPERTS), of_a_use=0)
    layers.check(1, [[0, 1]])
    layers.tier.fill(np.arange(10, 20))
    (pool,) = layers.tier.pools
    wait_until(lambda: pool.nbytes == 4 * pool.slot_bytes)
    layers.check(0, [[10, 11]])
    assert layers.check(1, [[0, 1]]).hits == 2 and not layers.tier.counts.evictions
    layers.tier.rank(1 + 2.0 * (np.arange(2 * EXPERTS) == 5), of_a_use=0)
    layers.tier.fill(np.array([6, 5]))
    wait_until(lambda: layers.tier.counts.evictions == 1)
    assert layers.check(0, [[5, 5]]).bytes == 0


def test_slots_that_have_left_ram_are_not_counted(layers):
    layers.give_slots(4, 2)
    layers.check(0, EVERY[:2])
    (pool,) = layers.tier.pools
    pool._memory.madvise(mmap.MADV_DONTNEED, 0, pool.slot_bytes)  # as if swapped out
    assert pool.nbytes == 3 * pool.slot_bytes


def test_threads_share_slots_while_those_come_and_go(layers):
    layers.give_slots(3, 2)
    layers.tier.steer(is_active=True, depth=USED)

    def work(layer):
        rng = np.random.default_rng(layer)
        for _ in range(40):
            layers.check(layer % 2, rng.integers(0, EXPERTS, (rng.choice([1, ROWS]), USED)))
            expert = int(rng.integers(EXPERTS))
            taken = layers.tier.take(layers.mapped[layer % 2], expert)
            assert np.array_equal(taken.down.data, layers.in_ram[layer % 2].down.data[expert])

    with ThreadPoolExecutor(3) as threads:
        running, rng = [threads.submit(work, layer) for layer in range(3)], np.random.default_rng(9)
        while not all(each.done() for each in running):
            layers.give_slots(int(rng.choice([0, 1, 4, 30])), 3)
    for each in running:
        each.result()
    assert layers.tier.counts.rereads


def test_a_failed_read_names_the_file_and_is_tried_again(layers):
    layers.give_slots(4, 2)
    with failing_reads(layers.tier):
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="cannot read"):
            layers.check(0, EVERY)
        with pytest.raises(StrataError, match=f"^cannot read {layers.path}: Is a directory$"):
            layers.tier.take(layers.mapped[1], 3)
    layers.check(1, EVERY)
    assert layers.tier.counts.failures == 1  # no step depends on a swap


@pytest.mark.parametrize(("slots", "cause"), [(4, "it has been cut short"), (0, "Input/output error")])
def test_a_file_that_is_cut_short_is_an_error_and_no_signal(layers, slots, cause):
    layers.give_slots(slots, 2)
    os.truncate(layers.path, layers.path.stat().st_size // 2)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=cause):
        layers.check(1, [[20, 21]])


def test_mapped_experts_that_have_left_ram_are_read_exactly(layers):
    layers.drop()
    first, again = (layers.check(0, [[3, 9]]) for _ in range(2))
    assert (first.misses, again.hits) == (2, 2)
    assert 2 * layers.expert_bytes <= first.bytes <= 2 * layers.tier.pools[0].slot_bytes
    assert all(layers.is_absent(layers.mapped[0].up[expert]) for expert in (2, 4, 8, 10))


def test_rows_and_whole_weights_are_read_ahead_of_their_use(layers):
    layers.drop()
    table, other = layers.mapped[0].gate, layers.mapped[1].down
    rows = table.replace(data=table.data.reshape(EXPERTS * WIDTH, -1))
    paging.ask_for_rows(rows, np.array([[1000, 5000]]))
    wait_until(lambda: not layers.is_absent(rows[1000]) and not layers.is_absent(rows[5000]))
    assert layers.is_absent(rows[3000])
    with contextlib.closing(paging.Pager([other])):
        wait_until(lambda: not any(layers.is_absent(other[expert]) for expert in range(EXPERTS)))
