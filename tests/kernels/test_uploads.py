"""How weights reach a device whose kernels want them in planes."""

import jax
import numpy as np

from strata_jax import Config
from strata_jax.base.notices import Notices
from strata_jax.kernels import choice
from strata_jax.kernels.gpu.kernels import Planes
from strata_jax.kernels.quantized import is_matrix
from strata_jax.planning.footprint import nbytes
from strata_jax.planning.planner import read_weights
from strata_jax.residency import placement
from strata_jax.residency.expert_cache import ExpertCache

KERNELS = choice.pallas_kernels(None)


def place(model, resident):
    part = read_weights(Config(model=model("quantized")))[1].part(range(1))
    host = choice.native_kernels(1, 1), "direct"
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
        return placed if isinstance(x, tuple) else Upload(placed)

    monkeypatch.setattr(jax, "device_put", watched_put)
    _, placed = place(model, [1, 4])
    matrices = list(filter(is_matrix, jax.tree.leaves(placed, is_leaf=is_matrix)))
    assert len(events) > 2 * len(matrices) > 20 and events == ["begun", "arrived"] * (len(events) // 2)
    assert all(isinstance(weight, Planes) for weight in matrices)


def test_the_plan_counts_the_rows_that_fill_a_panel(model):
    part, placed = place(model, range(8))
    assert nbytes(part) == sum(leaf.nbytes for leaf in jax.tree.leaves(placed))


def test_a_swapped_expert_arrives_in_planes(model):
    part, placed = place(model, [1, 4])
    cache = ExpertCache(part, placed, "sync", Notices(True))
    cache.observe(np.tile([4, 6, 6], (1, 8, 1)))
    parts = []
    cache.adapt(placed, placed.blocks[0].to_ffn.norm.weight.sharding, parts.append)
    experts = parts[0].blocks[0].ffn.experts
    assert cache.swaps == 1 and experts.slots[6] == 0
    for got, host in zip(experts.resident, part.blocks[0].ffn.experts.resident, strict=True):
        np.testing.assert_array_equal(got.words, Planes.of(host[[6, 4]]).words)
