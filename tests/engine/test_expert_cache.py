import itertools
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from strata_jax import ExpertProfile, StrataError
from strata_jax.kernels.native import library
from strata_jax.kernels.rows import Rows
from strata_jax.runtime.stage import program
from tests.support import tiny
from tests.support.common import SMALL, runner_of, stages_of
from tests.support.exactness import assert_same, run, said
from tests.support.pipelining import OPTIONS, PROMPT, pipelined


@pytest.fixture(autouse=True)
def no_clock_decides(monkeypatch):
    """The first token waits for all of a prompt's swaps, and the bus is never short."""
    monkeypatch.setattr("strata_jax.residency.expert_cache.BUS_SHARE", 1e4)
    monkeypatch.setattr("strata_jax.residency.budget.BUS_SHARE", 1e4)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("quantized", {"expert_cache": 0}),
        ("quantized", {"expert_cache": 8, "adapt": "sync"}),
        ("quantized", {"expert_cache": 8}),
        ("quantized", {"expert_cache": 8, "adapt": "off"}),
        ("granitemoe", {"devices": 4, "expert_shards": 2}),
        ("gpt-oss", {"devices": 4, "expert_shards": 2, "expert_cache": 7, "adapt": "sync"}),  # with biases
    ],
)
def test_placement_changes_no_bit(load, compiles, name, keys):
    want = run(load(name, draft="none"), PROMPT, **OPTIONS)
    engine = pipelined(load, name, want, **keys)
    engine.generate([1], max_tokens=1)
    compiles.clear()
    got = run(engine, PROMPT, **OPTIONS)
    assert_same(got, want)
    counters, cache = got[0].counters, keys.get("expert_cache", "all")
    assert (counters.expert_hits > 0, counters.expert_misses > 0) == (cache != 0, cache != "all")
    assert (counters.expert_swaps > 0) == (
        cache not in (0, "all") and keys.get("adapt") != "off"
    ) and not compiles
    assert counters.accepted and counters.guesses_held and counters.rollbacks


@pytest.mark.parametrize(("adapt", "step"), [("sync", "_write"), ("async", "_move_in")])
def test_a_swap_that_fails_is_left_out_and_later_ones_are_made(load, monkeypatch, adapt, step):
    want = load("quantized", draft="none").generate(PROMPT, **OPTIONS)
    engine = load("quantized", expert_cache=8, adapt=adapt, draft="none")
    slots, calls = stages_of(engine)[0].cache.slots, itertools.count()
    original = getattr(slots, step)

    def fail_once(*args):
        if next(calls) == 1:
            raise MemoryError
        return original(*args)

    monkeypatch.setattr(slots, step, fail_once)
    results = [engine.generate(PROMPT, **OPTIONS) for _ in range(2)]
    assert all(said(got) == said(want) for got in results)
    assert next(calls) > 2 and "swaps of experts failed" in engine.effective.notes[0]


def test_a_wide_chunk_uploads_some_missed_experts_and_computes_the_others(load):
    """The experts' biases go with them. A prompt's end runs in the same program."""
    keys = {"context": 300, "prefill_chunk": 256}
    prompt, engine = np.resize(tiny.PROMPT, 290), load("gpt-oss", expert_cache=5, adapt="off", **keys)
    before = library.host_work()
    got = engine.logits(prompt)
    assert np.subtract(library.host_work(), before).all()
    np.testing.assert_array_equal(got, load("gpt-oss", **keys).logits(prompt))


def hit_rate(result):
    return result.counters.expert_hits / (result.counters.expert_hits + result.counters.expert_misses)


def test_swaps_are_on_by_default_and_move_slots_between_layers(load, tmp_path):
    """The profile gives all the slots to the first layer."""
    ExpertProfile(np.pad(np.ones((1, 8), int), [(0, 3), (0, 0)])).save(tmp_path / "first.json")
    engine = load("granitemoe", expert_cache=8, expert_profile=tmp_path / "first.json")
    assert (engine.effective.adapt, engine.effective.exact_experts) == ("async", True)
    slots = stages_of(engine)[0].cache.slots
    assert (slots.places >= 0).sum(axis=1).tolist() == [8, 0, 0, 0]
    got = engine.generate([7] * 60, **OPTIONS)
    assert said(got) == said(load("granitemoe").generate([7] * 60, **OPTIONS)) and got.counters.expert_swaps
    engine.close()
    assert (slots.places[0] >= 0).sum() < 6 and sorted(slots.places[slots.places >= 0]) == list(range(8))


@pytest.mark.parametrize("adapt", ["sync", "async"])
def test_the_prompts_experts_are_resident_for_the_first_token(load, monkeypatch, adapt):
    engine = load("granitemoe", expert_cache=12, adapt=adapt, draft="none")
    cache, misses = stages_of(engine)[0].cache, []
    observe = cache.observe
    monkeypatch.setattr(cache, "observe", lambda *args: misses.append(observe(*args)) or misses[-1])
    engine.generate([7] * 17, max_tokens=1)
    of_prompt, of_token = misses[-2:]
    assert len(of_prompt) == 16 and of_prompt[-1] >= 4 and of_token.tolist() == [0]


def test_what_was_hot_is_resident_at_the_next_start(load, remembered_folder, tmp_path):
    def first_answer(**keys):
        with load("granitemoe", expert_cache=12, draft="none", **keys) as engine:
            return engine.generate([7], max_tokens=1), engine.generate([7] * 60, max_tokens=1)

    (cold, _), (warm, _) = first_answer(), first_answer(devices=2)
    assert said(warm) == said(cold) and hit_rate(cold) < 0.6 and hit_rate(warm) == 1
    assert hit_rate(first_answer(adapt="off")[0]) == hit_rate(cold)
    ExpertProfile(np.zeros((4, 8), int)).save(tmp_path / "given.json")
    assert hit_rate(first_answer(expert_profile=tmp_path / "given.json")[0]) == hit_rate(cold)

    (file,) = remembered_folder().glob("*.json")
    assert ExpertProfile.read(file).counts.any(axis=1).all()
    file.write_text("{")
    damaged, _ = first_answer()
    assert hit_rate(damaged) == hit_rate(cold) and "starts afresh" in damaged.effective.notes[0]
    assert hit_rate(first_answer()[0]) == 1


def test_shards_each_start_with_a_part_of_every_layer(load):
    places = stages_of(load("granitemoe", devices=2, expert_shards=2, expert_cache=16))[0].cache.slots.places
    assert [sorted(line[line >= 0] // 8) for line in places] == 4 * [[0, 0, 1, 1]]


def test_a_request_outlives_the_thread_that_swaps(load):
    """As it does when the main thread has returned."""
    engine = load("granitemoe", expert_cache=8)
    stages_of(engine)[0].cache._thread.shutdown()
    assert len(engine.generate(PROMPT, **OPTIONS).token_ids) == OPTIONS["max_tokens"]


def test_closing_reads_no_weight(model, tmp_path):
    """Their file may have been cut short, and to read it then kills the process."""
    script = "import os, sys, strata_jax; engine = strata_jax.load(sys.argv[1], expert_cache=8, **eval(sys.argv[2]))\n"
    script += "engine.generate([1, 2], max_tokens=4); os.truncate(sys.argv[1], 0); engine.close()"
    path = shutil.copy(model("granitemoe"), tmp_path)
    nothing_in_the_background = {"repack": 0, "adapt": "sync"}
    subprocess.run([sys.executable, "-c", script, path, repr(SMALL | nothing_in_the_background)], check=True)


def test_where_xla_rounds_the_experts_nothing_is_swapped_unasked(load):
    usual, asked = (
        load("qwen3moe", kernels="xla", expert_cache=6, **keys).effective for keys in ({}, {"adapt": "sync"})
    )
    assert (usual.adapt, usual.exact_experts, usual.notes) == ("off", False, [])
    assert asked.adapt == "sync" and "swaps can change the tokens" in asked.notes[0]


@pytest.mark.parametrize(("cache", "calls"), [("all", False), (10, True)])
def test_only_a_stage_with_misses_calls_the_host(load, cache, calls):
    engine = load("granitemoe", expert_cache=cache)
    stage, x = stages_of(engine)[0], runner_of(engine).pipeline.model.tokens[np.zeros(8, int)]
    rows = Rows.of([], pages=np.zeros((1, 2), np.int32))
    text = program(stage.kernels).lower(stage.weights, stage.state.arrays, x, None, rows).as_text()
    assert ("strata_experts_start" in text) == calls


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_no_resident_expert_on_one_core(model):
    args = "--expert_cache 0 --devices 2 --cpu_workers 2 --prefill_chunk 16 --context 128"
    args += " --max_tokens 120 --ignore_eos --prompt_ids 1 --json"
    core = {min(os.sched_getaffinity(0))}
    script = f"import os, runpy; os.sched_setaffinity(0, {core}); "
    script += "runpy.run_module('strata_jax.generate', run_name='__main__')"
    done = subprocess.run(
        [sys.executable, "-c", script, "--model", model("granitemoe"), *args.split()],
        capture_output=True,
        timeout=300,
    )
    result = json.loads(done.stdout)
    assert len(result["token_ids"]) == 120
    assert result["counters"]["expert_hits"] == 0 < result["counters"]["expert_misses"]


def test_a_profile_has_no_line_for_a_dense_layer(load, tmp_path):
    plain = load("deepseek2", draft="none")
    profile, want = plain.profile([PROMPT], **OPTIONS), plain.generate(PROMPT, **OPTIONS)
    profile.save(tmp_path / "profile.json")
    placed = load("deepseek2", expert_cache=3, expert_profile=tmp_path / "profile.json", draft="none")
    (counts,), (dense, held) = profile.counts, placed.plan.stages[0].resident
    assert not dense and sorted(counts[list(held)]) == sorted(counts)[-3:]
    got = placed.generate(PROMPT, **OPTIONS)
    assert got.logprobs == want.logprobs and got.counters.expert_misses


def test_a_profile_picks_the_resident_experts(load, tmp_path):
    plain = load("granitemoe", expert_cache=12, adapt="off")
    profile, path = plain.profile([PROMPT], **OPTIONS), tmp_path / "profile.json"
    profile.save(path)
    placed = load("granitemoe", expert_cache=12, adapt="off", expert_profile=path)
    held = [
        profile.counts[layer, list(experts)] for layer, experts in enumerate(placed.plan.stages[0].resident)
    ]
    assert sorted(np.concatenate(held)) == sorted(profile.counts.ravel())[-12:]
    assert placed.effective.resident_hash != plain.effective.resident_hash
    assert (
        placed.generate(PROMPT, **OPTIONS).counters.expert_hits
        > plain.generate(PROMPT, **OPTIONS).counters.expert_hits
    )
    with pytest.raises(StrataError, match="is for 4 layers of 8 experts, but the model has 2"):
        load("qwen3moe", expert_profile=path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("[1]", "not an expert profile"),
        ('{"format": "strata-jax expert profile", "version": 2}', "version 2"),
        ('{"format": "strata-jax expert profile", "version": 1, "counts": [[-1]]}', "damaged"),
    ],
)
def test_a_bad_profile_is_named(tmp_path, content, cause):
    (path := tmp_path / "p.json").write_text(content)
    with pytest.raises(StrataError, match=cause):
        ExpertProfile.read(path)


def test_adaptation_is_off_when_everything_is_resident(load):
    effective = load("granitemoe", adapt="async").effective
    assert effective.adapt == "off" and "every expert is resident" in effective.notes[0]
    assert load("granitemoe", strict=True).effective.adapt == "off"
