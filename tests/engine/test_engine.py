import gc
import json
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from strata_jax import Drafter, StrataError
from strata_jax.planning import devices
from strata_jax.runtime.stage import Stage
from tests.support import tiny
from tests.support.common import DATA, SMALL, runner_of, scripted, stages_of
from tests.support.exactness import Replay

PROMPT = tiny.PROMPT[:21].tolist()
OPTIONS = {"max_tokens": 24, "ignore_eos": True}


def resident_bytes():
    gc.collect()
    return sum(array.nbytes for array in jax.live_arrays())


def test_the_end_of_the_context(load):
    engine = load("llama")
    result = engine.generate([1] * 124, ignore_eos=True)
    assert (result.finish_reason, len(result.token_ids)) == ("context", 4)
    assert engine.generate([1] * 128).token_ids == engine.generate([1], max_tokens=0).token_ids == []
    with pytest.raises(StrataError, match="129 tokens, but context is 128"):
        engine.stream([1] * 129)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "empty"),
        ("", {"raw": True}, "empty"),
        ([-1], {}, "outside the vocabulary"),
        ([1.5], {}, "list of integers"),
        (None, {}, "list of integers"),
        (b"bytes", {}, "not bytes"),
        ("\ud800", {}, "not valid Unicode"),
        ([{"role": "user"}], {}, "needs a role and content"),
        ("hi", {"max_token": 3}, "did you mean 'max_tokens'"),
        ("hi", {"logits_processor": lambda tokens, logits: None}, "must return an array"),
        ("hi", {"logits_processor": lambda tokens, logits: logits - np.inf}, "left no token"),
    ],
)
def test_mistakes(load, prompt, options, message):
    with pytest.raises(StrataError, match=message):
        load("llama").generate(prompt, **options)


@pytest.mark.parametrize(
    ("drafts", "message"), [([999], "proposed the id 999"), (None, "must return token ids")]
)
def test_a_bad_drafter_is_named(load, drafts, message):
    class Bad:
        def propose(self, tokens, limit):
            return drafts

    assert isinstance(Bad(), Drafter)
    with pytest.raises(StrataError, match=f"Bad.*{message}"):
        load("llama", draft=Bad()).generate([1])


def test_mixed_requests_compile_nothing_and_leave_nothing(load, compiles):
    engine, rng = load("qwen4exp", devices=2), np.random.default_rng(0)
    engine.generate([1], max_tokens=2)
    compiles.clear()
    engine.generate([1], max_tokens=1, logits_processor=jax.jit(lambda _, logits: logits))
    assert compiles  # so a program that the loop's thread compiles is noticed
    compiles.clear()
    before = resident_bytes(), threading.active_count()
    for i in range(70):
        options = {"temperature": rng.choice([0, 0.7, 1.3]), "seed": i, "max_tokens": i % 9, "top_k": i % 5}
        stream = engine.stream(rng.integers(0, 256, i % 70 + 1), presence_penalty=i % 2, **options)
        if i % 3 == 0:
            next(stream)  # and it is left unfinished
        else:
            list(stream)
    del stream
    engine.generate([1], max_tokens=2)
    assert not compiles
    assert resident_bytes() <= before[0] and threading.active_count() <= before[1]


def test_steps_carry_what_the_result_does(load):
    want = load("qwen4exp", draft="none").generate(PROMPT, **OPTIONS)
    *steps, last = load("qwen4exp", draft=Replay(PROMPT + want.token_ids)).stream(PROMPT, **OPTIONS)
    assert [step.token_id for step in steps] == last.result.token_ids == want.token_ids
    assert [step.logprob for step in steps] == want.logprobs
    assert [step.drafted for step in steps] == [True, True, True, False] * 6
    assert json.loads(json.dumps(last.result.to_dict()))["requested"]["draft"] == "Replay"


def test_streams_can_be_interleaved_and_used_from_threads(load):
    prompts = [PROMPT, PROMPT[::-1], PROMPT[:5]]
    want = [load("qwen4exp", draft="none").generate(prompt, **OPTIONS).token_ids for prompt in prompts]
    engine = load("qwen4exp", devices=2, draft=Replay(PROMPT + want[0]), guess="always")
    first, second = (engine.stream(prompt, **OPTIONS) for prompt in prompts[:2])
    steps = []
    for a, b in zip(first, second, strict=True):
        steps.append((a.token_id, b.token_id))
        engine.logits([1, 2])
    assert [list(ids) for ids in zip(*steps[:-1], strict=True)] == want[:2]
    with ThreadPoolExecutor(3) as pool:
        streamed = pool.map(lambda prompt: list(engine.stream(prompt, **OPTIONS)), prompts)
        assert [each[-1].result.token_ids for each in streamed] == want


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize(("stage", "call"), [(0, 1), (0, 5), (1, 4)])
def test_after_a_failure_the_next_request_is_a_fresh_engines(load, monkeypatch, error, stage, call):
    want = load("qwen4exp", draft="none").generate(PROMPT, **OPTIONS).token_ids
    engine = load("qwen4exp", devices=2, draft=Replay(PROMPT + want), guess="always")
    engine.generate([1], max_tokens=1)
    victim, calls, run = stages_of(engine)[stage], [], Stage.run

    def fail(self, *args):
        calls.append(self)
        if self is victim and calls.count(victim) == call:
            jax.tree.map(lambda array: array.delete(), self.state.arrays)  # as if it had been donated
            raise error
        return run(self, *args)

    monkeypatch.setattr(Stage, "run", fail)
    with pytest.raises(error):
        engine.generate(PROMPT, **OPTIONS)
    assert len(calls) <= 2 * call + 3
    assert engine.generate(PROMPT, **OPTIONS).token_ids == want


@pytest.mark.parametrize("pipeline", [True, False])
def test_prefill_chunks_flow_through_the_stages_together(load, monkeypatch, pipeline):
    """The last stage waits in its first chunk for the front stage to begin the second."""
    engine = load("granitemoe", devices=2, pipeline=pipeline)
    second_began, overlapped, run = threading.Event(), [], Stage.run
    engine.generate([1], max_tokens=1)

    def watch(self, x, ngrams, rows, *rest):
        is_front, position = self.layers.start == 0, rows.on_host.position[0]
        if not is_front and position == 0:
            overlapped.append(second_began.wait(30 if pipeline else 0.2))
        elif is_front and position == SMALL["prefill_chunk"]:
            second_began.set()
        return run(self, x, ngrams, rows, *rest)

    monkeypatch.setattr(Stage, "run", watch)
    engine.generate(tiny.PROMPT, max_tokens=0)
    assert overlapped == [pipeline]


def test_a_copy_that_gives_zeros_is_caught(load, monkeypatch):
    want, put = load("granitemoe").generate(PROMPT, **OPTIONS).token_ids, jax.device_put
    assert devices.copies_work(*jax.devices()[:2])
    monkeypatch.setattr(jax, "device_put", lambda x, *to: put(x * 0 if isinstance(x, jax.Array) else x, *to))
    result = load("granitemoe", devices=2).generate(PROMPT, **OPTIONS)
    assert "corrupted" in result.effective.notes[0] and result.token_ids == want


def test_stages_share_the_devices_of_a_jax_that_has_started(load):
    jax.devices()
    engine = load("llama", devices="5,6")
    assert engine.effective.devices == [0, 1] and "already started" in engine.effective.notes[0]
    assert "runs in 2 stages" in load("llama", devices=3).effective.notes[0]
    assert "no MTP block" in load("llama", draft="mtp").effective.notes[0]
    assert "model's own limit" in load("llama", context=1024).effective.notes[0]


def test_close_frees_memory_and_threads(load):
    before = resident_bytes(), threading.active_count()
    with load("qwen4exp", devices=2) as engine:
        stream = engine.stream(PROMPT, **OPTIONS)
        weights = weakref.ref(runner_of(engine).pipeline.model.tokens)
        next(stream)
        assert resident_bytes() > before[0] and threading.active_count() > before[1]
    with pytest.raises(StrataError, match="closed"):
        list(stream)
    assert resident_bytes() <= before[0] and threading.active_count() <= before[1] and weights() is None


def test_looking_inside(load, unoptimized):
    engine, want = load("granitemoe", kv="f32", devices=2), np.load(DATA / "logits.npz")["granitemoe"]
    np.testing.assert_allclose(
        engine.logprobs(tiny.PROMPT), jax.nn.log_softmax(want)[np.arange(59), tiny.PROMPT[1:]], atol=5e-4
    )
    hidden = engine.hidden_states(tiny.PROMPT, [-1, 0])
    assert isinstance(hidden, jax.Array) and hidden.shape == (2, 60, 64)
    stored = {
        name: array.data.view(np.float32) for name, array in tiny.tensors(tiny.SHAPES["granitemoe"]).items()
    }
    normed = (
        hidden[0] / np.sqrt((hidden[0] ** 2).mean(-1, keepdims=True) + 1e-5) * stored["output_norm.weight"]
    )
    np.testing.assert_allclose(normed @ stored["token_embd.weight"].T / 4, want, atol=5e-4)

    routing = engine.routing(tiny.PROMPT)
    assert routing.experts.shape == routing.weights.shape == (4, 60, 3)
    np.testing.assert_allclose(routing.weights.sum(axis=-1), 1, atol=1e-6)
    np.testing.assert_array_equal(
        routing.experts, load("granitemoe", kv="f32", kernels="xla").routing(tiny.PROMPT).experts
    )
    with pytest.raises(StrataError, match="from 0 to 3"):
        engine.hidden_states([1], [4])
    with pytest.raises(StrataError, match="dense"):
        load("llama").routing([1])


def test_the_mesh_has_a_row_for_each_stage(load):
    engine = load("granitemoe", devices=2)
    assert dict(engine.mesh.shape) == {"stage": 2, "expert": 1}
    assert [row[0] for row in engine.mesh.devices] == [stage.device for stage in stages_of(engine)]


def test_notebook_display(load):
    engine = load("granitemoe", devices=2)
    result = engine.generate([1], max_tokens=3, logits_processor=scripted(b"<b>", start=1))
    assert "&lt;b&gt;" in result._repr_html_() and str(result) == "<b>"
    assert "stage 1" in engine._repr_html_() and "2 cpu stage" in repr(engine)
    for figure in (engine.plan.plot(), result.timeline.plot(), engine.routing("hi").plot()):
        assert figure._repr_png_().startswith(b"\x89PNG")
