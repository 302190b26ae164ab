"""Experts from disk change no bit, stay within their RAM, and need no setting."""

import dataclasses

import numpy as np
import pytest

from bench.synthetic import files
from strata_jax import Config, StrataError
from strata_jax.base import machine
from strata_jax.kernels.native import paging
from strata_jax.residency import expert_ram
from strata_jax.weights.checkpoint import write_checkpoint
from strata_jax.weights.model_file import open_gguf
from tests.support import tiny
from tests.support.common import failing_reads, memory_of, runner_of
from tests.support.exactness import SAMPLING, assert_same, run, said
from tests.support.served import serving, wait_until

PROMPT, OPTIONS = tiny.PROMPT[:21], {"max_tokens": 24, "ignore_eos": True} | SAMPLING[1]
PLENTY = 1 << 32


@pytest.fixture
def free(monkeypatch):
    """Sets the memory that the machine has available."""
    for name in ("_PERIOD_S", "_MAPPED_PERIOD_S"):
        monkeypatch.setattr(expert_ram, name, 0.01)
    return lambda size: monkeypatch.setattr(machine, "available_memory", lambda: size)


def emptied(engine):
    """With no expert present, the first layer must wait. Otherwise reads may always end while others are computed."""
    memory_of(engine).ram.forget()
    return engine


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("quantized", {}),
        ("quantized", {"devices": 2, "expert_cache": 5, "adapt": "sync"}),
        *((name, {}) for name in ("qwen4exp", "gpt-oss", "gemma4", "deepseek2")),
    ],
)
def test_no_expert_ram_changes_a_bit(load, name, keys):
    got = run(emptied(load(name, expert_ram=0, **keys)), PROMPT, **OPTIONS)
    want = run(load(name, expert_ram="auto", **keys), PROMPT, **OPTIONS)
    assert_same(got, want)
    (short, _), (roomy, _) = got, want
    assert roomy.effective.expert_ram == "all" and roomy.counters.ram_hits > 0 == roomy.counters.ram_evictions
    counted = short.counters
    assert min(counted.ram_misses, counted.ram_evictions, counted.disk_rereads, counted.disk_bytes) > 0
    assert short.timings.disk_wait_s > 0 and bool(counted.expert_swaps) == bool(keys)


def test_a_checkpoints_experts_are_read_from_its_pieces(load, model, tmp_path):
    write_checkpoint(open_gguf(model("qwen3moe")), tmp_path / "checkpoint", piece_bytes=9 * 4096)
    result = load(tmp_path / "checkpoint", expert_ram=0).generate(PROMPT, **OPTIONS)
    assert said(result) == said(load("qwen3moe").generate(PROMPT, **OPTIONS)) and result.counters.disk_rereads


def test_changed_experts_stay_in_ram_beside_those_of_the_file(load):
    params, name = load("granitemoe").params, "layers.1.ffn.experts.up"
    changed = params.replace({name: -np.asarray(params[name])})
    short, roomy = (
        load("granitemoe", params=changed, expert_ram=size).generate(PROMPT, **OPTIONS)
        for size in (0, "auto")
    )
    assert said(short) == said(roomy) != said(load("granitemoe").generate(PROMPT, **OPTIONS))
    assert short.counters.disk_rereads


def test_a_size_bounds_the_slots_and_the_copies(load):
    whole = memory_of(load("quantized")).ram._expert_bytes
    most = load("quantized", expert_ram=whole - 1, repack=PLENTY)
    assert whole * 0.7 < most.effective.expert_ram < whole
    held = [
        memory_of(engine).repacker.copies.held
        for engine in (most, load("quantized", expert_ram=whole + whole // 2, repack=PLENTY))
    ]
    assert held[0][:-16].any() and held[0][-16:].sum() == 0 < held[1][-16:].sum() < 16


def test_auto_follows_the_free_memory_both_ways(load, free, monkeypatch):
    free(PLENTY)
    engine = load("quantized", prefix_cache=0)
    want = engine.generate(PROMPT, **OPTIONS)
    mapped = load("quantized", expert_ram="all")
    free(100 << 20)  # for state, and none for weights
    assert load("quantized").effective.expert_ram == "all"  # as in tmpfs, the file is in RAM all the same
    monkeypatch.setattr(paging, "is_any_absent", lambda _: True)  # another program has pushed it out
    wait_until(lambda: engine.effective.expert_ram != "all")
    short = engine.generate(PROMPT, **OPTIONS)
    wait_until(lambda: engine.generate(PROMPT, **OPTIONS).counters.disk_rereads)
    assert mapped.effective.expert_ram == "all"
    free(PLENTY)
    wait_until(lambda: engine.effective.expert_ram == "all")
    again = engine.generate(PROMPT, **OPTIONS)
    assert said(want) == said(short) == said(again) and not again.counters.ram_evictions
    assert not sum(pool.nbytes for pool in memory_of(engine).ram._wanted)


def test_the_hot_experts_stay_through_a_prompt_and_come_back_at_the_next_start(load, tmp_path):
    path = files.build(tmp_path / "m.gguf", dataclasses.replace(tiny.SHAPES["granitemoe"], experts=32))
    # Padding doubles so small an expert, so half get slots. In so few, a prompt may hold three quarters at once.
    keys = {"expert_ram": memory_of(load(path)).ram._expert_bytes - 1, "prefix_cache": 0}
    engine = load(path, **keys)
    assert sum(pool.limit for pool in memory_of(engine).ram._wanted) <= 64

    def misses(engine):
        return engine.generate([7], max_tokens=1).counters.ram_misses

    for _ in range(100):
        misses(engine)
    assert engine.generate(list(range(113)), max_tokens=1).counters.ram_evictions > 128  # of all there are
    assert misses(engine) == 0
    engine.close()
    ram = memory_of(later := load(path, **keys)).ram
    wait_until(lambda: sum(pool.nbytes for pool in ram._wanted) == ram.limit_bytes)
    # Slots that are still being read count as full. This waits for them, and would count any read of its own.
    ram._guesses.depth = 0
    assert later.generate([7], max_tokens=1).counters.disk_bytes == 0 == misses(later)


@pytest.mark.parametrize(
    ("name", "keys", "prompt"),
    [
        ("quantized", {}, PROMPT),
        ("quantized", {"devices": 2, "expert_cache": 5, "adapt": "off"}, PROMPT),
        ("qwen4exp", {"draft": "mtp"}, [7]),  # whose first program is the drafter's
    ],
)
def test_a_read_error_ends_the_request_with_one_line(load, model, name, keys, prompt):
    engine = load(name, expert_ram=0, **keys)
    want, line = engine.generate(prompt, **OPTIONS), f"^cannot read {model(name)}: Is a directory$"
    with failing_reads(memory_of(engine).ram._tier), pytest.raises(StrataError, match=line):
        engine.generate(prompt, **OPTIONS)
    assert said(engine.generate(prompt, **OPTIONS)) == said(want)


def test_mapped_experts_are_looked_for_only_while_some_are_absent(load, monkeypatch):
    monkeypatch.setattr(expert_ram, "_page_faults", lambda: 0)
    engine = load("quantized", prefix_cache=0, draft="none")
    ram, active = memory_of(engine).ram, []

    def watch(_, logits):
        active.append(ram.is_active)
        return logits

    engine.generate(PROMPT, logits_processor=watch, **OPTIONS)
    assert not any(active)
    monkeypatch.setattr(paging, "is_any_absent", lambda _: True)
    engine.generate(PROMPT, logits_processor=watch, **OPTIONS)
    assert active[24] and not active[-1]


def test_the_ngram_rows_of_the_next_chunk_are_asked_for_early(load, monkeypatch):
    engine, asked = load("qwen4exp", draft="none"), []
    monkeypatch.setattr(paging, "ask_for_rows", lambda table, rows: asked.append((table, rows)))
    engine.generate(PROMPT, max_tokens=1)
    ngrams = runner_of(engine).pipeline.model.ngrams
    rows = ngrams.rows(np.array(PROMPT), 0)
    # After a page fault, the token table's rows are asked for too.
    of_ngrams = [own.tolist() for table, own in asked if table is ngrams.table]
    assert of_ngrams[:2] == [rows[:16].tolist(), rows[16:].tolist()]


def test_guesses_go_as_deep_as_wastes_little():
    guesses = expert_ram.GuessDepth(used=10)
    wasted = [0, 0, 0, 0, 1, 3, 6, 20, 40, 60, 80]  # of a hundred bytes, at each depth
    depths = []
    for _ in range(200):
        depths.append(guesses.depth)
        guesses.observe(100, wasted[guesses.depth])
    assert np.mean(depths) > 4 and np.mean(np.take(wasted, depths)) < 10


@pytest.mark.parametrize("word", ["off", "none", None])
def test_no_word_for_no_limit_means_no_ram(word):
    with pytest.raises(StrataError, match="expert_ram must be"):
        Config(expert_ram=word)


def test_a_size_that_can_have_no_effect_is_reported(load):
    assert "expert_ram has no effect" in load("llama", expert_ram=PLENTY).effective.notes[0]


def test_the_server_counts_the_reads(load):
    with serving(emptied(load("granitemoe", expert_ram=0))) as server:
        before = server.metric("disk_bytes_total")
        server.http.post("/v1/completions", json={"prompt": "hello", "max_tokens": 8})
        assert server.metric("disk_bytes_total") > before
        assert server.metric("disk_wait_seconds_total") > 0 < server.metric("ram_misses_total")
