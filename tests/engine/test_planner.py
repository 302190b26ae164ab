import dataclasses
import types

import jax
import psutil
import pytest

from strata_jax import Config, StrataError
from strata_jax.base.notices import Notices
from strata_jax.kernels.rows import PAGE
from strata_jax.models.registry import read_model
from strata_jax.planning import devices
from strata_jax.planning.footprint import nbytes
from strata_jax.planning.plan import check_ram
from strata_jax.planning.planner import StageResources, fit_config, make_plan
from strata_jax.weights.model_file import open_gguf
from tests.support import tiny
from tests.support.common import SMALL, runner_of, stages_of


@pytest.fixture
def deep(model):
    one = read_model(open_gguf(model("granitemoe")))
    return dataclasses.replace(one, blocks=one.blocks * 6)


def planned(model, cards, **keys):
    config = fit_config(Config(**SMALL | {"slots": 1} | keys), model, len(cards), Notices(True))
    return make_plan(model, config, cards)


def test_bytes_are_those_that_get_placed(load):
    engine = load("qwen4exp", kernels="xla", devices=2, expert_cache=12)
    drafter = runner_of(engine).mtp
    for stage, want in zip(stages_of(engine), engine.plan.stages, strict=True):
        assert nbytes(stage.state.arrays) == want.bytes["kv"] + want.bytes["recurrent"]
        assert nbytes(stage.part) == pytest.approx(want.bytes["dense"] + want.bytes["experts"], abs=200)
    assert nbytes((drafter._weights.tree[0], drafter.state.arrays)) == engine.plan.stages[-1].bytes["drafter"]


def test_auto_split_follows_speed_and_memory(deep):
    assert planned(deep, [StageResources(None, 100)] * 3).split in ([8, 16], [8, 17], [9, 17])
    assert planned(deep, [StageResources(None, 100), StageResources(None, 200)]).split[0] < 9
    small = planned(deep, [StageResources(None, 100)] * 2, split=[4]).stages[0].total
    assert planned(
        deep, [StageResources(small, 400), StageResources(None, 400)], expert_cache="all"
    ).split == [4]


@pytest.mark.parametrize("chunk", [16, 256])
def test_a_budget_is_filled_and_kept(deep, chunk):
    keys = {"prefill_chunk": chunk, "context": 256}
    whole = planned(deep, [StageResources(None, 100)], **keys).stages[0]
    budget = whole.total - whole.bytes["experts"] // 2
    expert = whole.bytes["experts"] // whole.experts
    stage = planned(deep, [StageResources(budget, 100)], **keys).stages[0]
    assert budget - expert < stage.total <= budget
    assert max(map(len, stage.resident)) - min(map(len, stage.resident)) <= 1
    # There is room for a layer's misses in a wide chunk, and otherwise for a round of swaps and a copy.
    room = (stage.bytes["scratch"] - whole.bytes["scratch"]) // expert
    assert room == max(stage.resident_experts // 16 + 1, (8 - min(map(len, stage.resident))) * (chunk == 256))


def test_auto_slots_take_spare_memory_or_a_small_share_of_the_experts(deep):
    alone, full = (planned(deep, [StageResources(None, 100)], slots=slots) for slots in (1, "auto"))
    assert full.slots == 8 and full.kv_tokens == alone.kv_tokens + 7 * PAGE
    each = (full.stages[0].total - alone.stages[0].total) // 7
    roomy = planned(deep, [StageResources(alone.stages[0].total + 3 * each, 100)], slots="auto")
    assert (roomy.slots, roomy.resident_experts) == (4, roomy.experts)
    tight = alone.stages[0].total - 100_000
    one, some = (planned(deep, [StageResources(tight, 100)], slots=slots) for slots in (1, "auto"))
    assert 1 < some.slots < 8
    assert 0 < one.stages[0].bytes["experts"] - some.stages[0].bytes["experts"] <= 0.03 * tight


def test_drafts_and_the_pipeline_do_not_move_the_resident_set(load):
    budget = load("qwen4exp", slots=1).plan.stages[0].total - 200_000
    engines = [
        load("qwen4exp", device_memory=budget, slots=2, **keys)
        for keys in ({}, {"draft": "none", "pipeline": False, "spec": 1})
    ]
    assert 0 < engines[0].effective.expert_cache < 32
    assert engines[0].effective.resident_hash == engines[1].effective.resident_hash


@pytest.mark.parametrize(
    ("keys", "over", "advice"),
    [
        ({"expert_cache": "all"}, 1, "lower expert_cache"),
        ({"expert_cache": 0, "context": 512}, 1, "lower context"),
        ({"expert_cache": 0, "prefill_chunk": 128}, 1, "lower prefill_chunk"),
        ({"expert_cache": 0}, 10**6, "add devices"),
    ],
)
def test_what_cannot_fit_names_the_setting(deep, keys, over, advice):
    needed = planned(deep, [StageResources(None, 100)], **keys).stages[0].total
    with pytest.raises(StrataError, match=f"stage 0 needs .*; {advice}"):
        planned(deep, [StageResources(needed - over, 100)], **keys)


@pytest.mark.parametrize(
    ("keys", "setting"),
    [
        ({"context": 1 << 20}, "context"),
        ({"context": 1 << 20, "devices": 2, "device_memory": "1TiB"}, "context"),
        ({"context": 1 << 14, "prefill_chunk": 1 << 14}, "prefill_chunk"),
        ({"slots": 256}, "slots"),
    ],
)
def test_state_that_is_larger_than_ram_names_the_setting(load, tmp_path, monkeypatch, keys, setting):
    path = tiny.build(tmp_path / "long.gguf", "qwen35moe", {"qwen35moe.context_length": 1 << 24})
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=8 << 20))
    with pytest.raises(StrataError, match=f"the CPU needs .* of RAM .* has 8.0 MiB free; lower {setting}$"):
        load(path, **keys)


def test_weights_may_be_larger_than_ram(deep):
    (stage,) = planned(deep, [StageResources(None, 100)]).stages
    room = stage.total - stage.bytes["dense"] - stage.bytes["experts"]
    check_ram([stage], 1, room)
    with pytest.raises(StrataError, match="of RAM"):
        check_ram([stage], 1, room - 1)


def test_the_faster_card_goes_last_unless_ids_are_given(monkeypatch):
    cards = [
        types.SimpleNamespace(id=i, platform="gpu", device_kind="unlisted", core_count=n, process_index=0)
        for i, n in enumerate([80, 20])
    ]
    monkeypatch.setattr(jax, "devices", lambda *_: cards)
    notes = Notices(False)

    def order(**keys):
        return [stage[0].id for stage in devices.choose_devices(Config(**keys), notes)]

    assert order() == [1, 0]
    assert order(devices="0,1") == [0, 1] and order(devices="[1]") == [1]
    assert not notes.lines
    assert order(devices=3) == [1, 0] and "there are 2" in notes.lines[0]
    with pytest.raises(StrataError, match="no GPU 2"):
        order(devices="0,2")
