"""How weights reach a device whose kernels want them in planes."""

import jax
import numpy as np
import pytest

from pallas_kernels.quant.formats import FORMATS
from strata_jax import Config
from strata_jax.kernels import choice
from strata_jax.kernels.gpu.operands import Planes
from strata_jax.kernels.interface import Kernels
from strata_jax.kernels.quantized import is_matrix
from strata_jax.kernels.specs import SILU
from strata_jax.planning.footprint import nbytes
from strata_jax.planning.planner import read_weights
from strata_jax.residency import placement
from strata_jax.residency.policy import Swap
from strata_jax.residency.slots import Pool, Slots, pools_of
from tests.support import tiny
from tests.support.expert_bits import random_stack

KERNELS = choice.pallas_kernels(None)


def place(model, resident):
    part = read_weights(Config(model=model("quantized")))[1].part(range(1))
    host = placement.Offload(choice.native_kernels(1, 1), "direct")
    return part, placement.place_part(part, [resident], jax.devices()[:1], KERNELS, host)


def test_each_upload_arrives_before_the_next_begins(model, monkeypatch):
    put, events = jax.device_put, []

    class Upload:
        def __init__(self, array):
            self.array = array
            events.append("begun")

        def block_until_ready(self):
            events.append("arrived")
            return self.array

    def watched_put(x, where):
        placed = put(x, where)
        return (
            Upload(placed) if isinstance(x, np.ndarray) and x.shape != (8,) else placed
        )  # not a table of slots

    monkeypatch.setattr(jax, "device_put", watched_put)
    _, placed = place(model, [1, 4])
    matrices = list(filter(is_matrix, jax.tree.leaves(placed, is_leaf=is_matrix)))
    assert len(events) > 2 * len(matrices) > 20 and events == ["begun", "arrived"] * (len(events) // 2)
    assert all(isinstance(weight, Planes) for weight in matrices)


def test_the_plan_counts_the_rows_that_fill_a_panel(model):
    part, placed = place(model, range(8))
    assert nbytes(part) == sum(leaf.nbytes for leaf in jax.tree.leaves(placed))


@pytest.mark.parametrize("name", FORMATS)
def test_a_device_makes_the_planes_that_the_host_does(name):
    weight = tiny.random_blocks(name, 43, 3 * max(FORMATS[name].block_size, 32))
    np.testing.assert_array_equal(jax.jit(Planes.of)(weight).words, Planes.of(weight).words)


def stacks_of(*names):
    return {i: random_stack(np.random.default_rng(i), name, SILU, 64, 32) for i, name in enumerate(names)}


def test_a_swapped_expert_arrives_in_planes_in_another_layers_slot():
    stacks, counts = stacks_of("Q4_0", "Q4_0"), np.array([[0, 0, 0], [0, 0, 7]])
    slots = Slots(stacks, [[1], [0]], [Pool([0, 1], 2)], counts, jax.devices()[:1], KERNELS)
    assert slots.places.tolist() == [[-1, 1, -1], [-1, -1, 0]]  # the counted first, and then the planned
    slots.swap([Swap(evicted=(0, 1), admitted=(1, 1)), Swap(evicted=(1, 2), admitted=(1, 0))])
    (pool, first), (same, second) = map(slots.of_layer, stacks)
    assert slots.places.tolist() == [first.tolist(), second.tolist()] == [[-1, -1, -1], [0, 1, -1]]
    assert pool is same and slots.swaps == 2
    for got, host in zip(pool, stacks[1], strict=True):
        np.testing.assert_array_equal(got.words, Planes.of(host[:2]).words)


def test_like_layers_share_slots_as_far_as_a_kernel_can_index_them(monkeypatch):
    stacks, native = stacks_of("Q4_0", "Q8_0", "Q4_0", "Q4_0", "F16"), choice.native_kernels(1, 1)
    resident = [[0, 1, 2], [0], [], [0, 1], [0, 1, 2]]
    assert pools_of(stacks, resident, native) == [Pool([0, 2, 3], 5), Pool([1], 1)]
    assert pools_of(stacks, resident, Kernels()) == [Pool([1], 1), Pool([3], 2)]
    monkeypatch.setattr("strata_jax.residency.slots.MAX_ELEMENTS", 2 * 4 * stacks[0].gate.data[0].size)
    assert pools_of(stacks, resident, native) == [Pool([0, 2], 3), Pool([1], 1), Pool([3], 2)]
