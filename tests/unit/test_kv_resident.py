"""Planning `kv_resident`, from headers alone."""

import dataclasses
import types

import pytest

from bench.synthetic import files, flash_next, stand_ins
from strata_jax import Config, StrataError
from strata_jax.base import machine
from strata_jax.base.notices import Notices
from strata_jax.kernels import choice
from strata_jax.planning import hardware, planner
from strata_jax.planning.plan import DoesNotFit
from tests.support import tiny

LONG, MIB = 262_144, 1 << 20
P4X3 = Config.read("p4x3.yaml")


@pytest.fixture(scope="module")
def flash():
    return flash_next.hollow_model(mtp=True)


@pytest.fixture(scope="module")
def small():
    return files.unwritten(tiny.SHAPES["qwen4exp"])


def planned(model, config, notes=None, **keys):
    found = hardware.absent(config.replace(**keys), model, notes or Notices(True))
    return planner.make_plan(model, found.config, found.resources)


def test_flash_next_keeps_most_of_its_experts_at_its_longest_context(flash):
    short, long = (planned(flash, P4X3, context=context) for context in (8192, LONG))
    whole = planned(flash, P4X3, context=LONG, kv_resident="all")
    assert (short.kv_resident, short.host_kv_bytes, long.kv_resident) == ("all", 0, 32_768)
    assert whole.resident_experts < 0.5 * short.resident_experts
    assert long.resident_experts >= 0.85 * short.resident_experts
    # Twelve layers and the MTP block each have 1,152 bytes for a position, and their counters.
    assert long.host_kv_bytes == long.to_dict()["host_kv_bytes"] == 13 * (1152 * long.kv_tokens + 32)
    assert long.page_bytes == whole.page_bytes and long.to_dict()["kv_resident"] == 32_768
    assert "kv in RAM" in repr(long) and "keeps 32768" in repr(long) and "RAM" not in repr(short)


def test_auto_lets_a_context_fit_one_small_card():
    model, config = files.unwritten(stand_ins.QWEN4), Config(cards="p4", context=LONG)
    with pytest.raises(DoesNotFit, match="lower context"):
        planned(model, config, kv_resident="all")
    plan = planned(model, config, slots=1, expert_cache=0)
    assert plan.kv_resident == 32_768 and planned(model, config).resident_experts > 2000
    tight = planned(model, config, slots=1, expert_cache=0, device_memory=plan.stages[0].total - 1)
    assert tight.kv_resident == 16_416


def test_a_refusal_blames_the_context_for_a_staged_layer():
    config = Config(devices=3, device_memory="2GiB", context=1 << 20, prefill_chunk=8)
    with pytest.raises(DoesNotFit, match="; lower context"):
        planned(files.unwritten(stand_ins.QWEN4), config)


@pytest.mark.parametrize(
    "keys",
    [{"context": 49_152}, {"context": LONG, "cards": "a100"}, {"context": LONG, "expert_cache": 48}],
    ids=["a short context", "every expert fits", "the count of experts is set"],
)
def test_auto_is_all_where_there_is_little_to_gain(flash, keys):
    assert planned(flash, P4X3, slots=1, **keys).kv_resident == "all"


def test_a_staged_layer_takes_turns_with_uploaded_experts(flash):
    def scratch(context, chunk):
        plan = planned(flash, P4X3, context=context, prefill_chunk=chunk, kv_resident=20_000, slots=1)
        return plan.stages[0].bytes["scratch"]

    staged = 1152 * LONG // 2
    assert (
        scratch(LONG, 128) - scratch(LONG // 2, 128) >= staged > scratch(LONG, 512) - scratch(LONG // 2, 512)
    )


@pytest.mark.parametrize(
    ("keys", "count", "notice"),
    [
        ({"kv_resident": 200}, 200, ""),
        ({"kv_resident": 512}, "all", ""),
        ({"kv_resident": 7}, 160, "is 160, not 7, since a window can read that much"),
        ({"kv_resident": 7, "context": 160}, "all", "is all, not 7, since a window"),
        ({"kv_resident": 200, "kernels": "xla"}, "all", "is all, not 200, since .* our GPU kernels"),
        ({"kv_resident": 200, "devices": 2, "expert_shards": 2}, "all", "since a stage has several devices"),
        ({"kernels": "xla", "expert_cache": 4}, "all", ""),
    ],
)
def test_a_count_that_cannot_work_is_changed_with_a_notice(small, keys, count, notice):
    config, notes = Config(cards="p4", context=512).replace(**keys), Notices(False)
    assert planned(small, config, notes).kv_resident == count and len(notes.lines) == bool(notice)
    if notice:
        with pytest.raises(StrataError, match=notice):
            planned(small, config)


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        (tiny.SHAPES["qwen35moe"], "no sparse attention"),
        (dataclasses.replace(tiny.SHAPES["qwen4exp"], index=24), "our GPU kernels"),
    ],
)
def test_a_model_that_cannot_use_it_is_told_so(shape, cause):
    with pytest.raises(StrataError, match=cause):
        planned(files.unwritten(shape), Config(cards="p4", context=512, kv_resident=200))


def test_the_cpu_keeps_all(small):
    notes = Notices(False)
    plan = planner.lay_out(Config(platform="cpu", context=512, kv_resident=200), small, notes).plan
    assert plan.kv_resident == "all" and "kv_resident is all, not 200" in notes.lines[0]


@pytest.fixture
def lay_out(flash, monkeypatch):
    """Lays Flash-Next out on three mock cards, whose start-up check fails with `cause`, if there is one."""

    def lay_out(notes, cause=None, ram=1 << 40, **keys):
        found = hardware.absent(P4X3.replace(context=LONG, slots=1, **keys), flash, notes)
        stages = [[types.SimpleNamespace(platform="gpu")]] * 3
        monkeypatch.setattr(planner, "survey", lambda *_: (found.config, stages, found.resources))
        monkeypatch.setattr(choice, "host_kv_failure", lambda *_: cause)
        monkeypatch.setattr(machine, "available_memory", lambda: ram)
        return planner.lay_out(found.config, flash, notes).plan

    return lay_out


def test_a_failed_check_gives_the_plan_for_all_with_a_notice(lay_out, flash):
    notes = Notices(False)
    assert lay_out(notes).kv_resident == 32_768 and not notes.lines
    whole = planned(flash, P4X3, context=LONG, slots=1, kv_resident="all")
    assert lay_out(notes, "a fault").to_dict() == whole.to_dict()
    assert notes.lines == ["KV on the host failed its start-up check (a fault), so kv_resident is all"]


def test_auto_is_all_where_the_ram_is_short(lay_out):
    assert lay_out(Notices(True), ram=1024 * MIB).kv_resident == "all"


@pytest.mark.parametrize(
    "keys", [{"kv_resident": 32_768}, {"device_memory": "6GiB"}], ids=["asked", "needed"]
)
def test_pinned_ram_that_is_not_there_is_refused(lay_out, keys):
    with pytest.raises(
        DoesNotFit, match=r"needs 3.66 GiB of pinned RAM but has 1.00 GiB free; lower context"
    ):
        lay_out(Notices(True), ram=1024 * MIB, **keys)
