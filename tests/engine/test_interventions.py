import asyncio
import json
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from strata_jax import Ablate, Steer, StrataError
from tests.support import tiny
from tests.support.common import stages_of
from tests.support.exactness import SAMPLING, Replay, said
from tests.support.saves import manifest_of
from tests.support.storm import letters_only

PROMPT = tiny.PROMPT[:21].tolist()
OPTIONS = {"max_tokens": 12, "ignore_eos": True} | SAMPLING[1]
STREAMS = np.random.default_rng(0).normal(size=(4, 64)).astype(np.float32)
VECTOR = STREAMS[0]
BOTH = [Steer(0, VECTOR), Ablate(1, [0, 3]), Steer(-1, STREAMS[1])]


@pytest.mark.parametrize(
    ("name", "vector"),
    [
        ("granitemoe", jnp.asarray(VECTOR)),
        ("qwen4exp", VECTOR),
        ("qwen4exp", STREAMS),
    ],
)
def test_steer_adds_its_vector_after_the_layer(load, name, vector):
    engine, layers = load(name), [0, 1, 2]
    plain = engine.hidden_states(PROMPT, layers)
    steered = engine.hidden_states(PROMPT, layers, intervene=[Steer(-3, vector)])
    np.testing.assert_array_equal(steered[0], plain[0])
    np.testing.assert_array_equal(steered[1], plain[1] + vector)
    assert not np.allclose(steered[2], plain[2], atol=0.1)
    halves = [Steer(1, vector / 2), Steer(-3, vector / 2)]
    np.testing.assert_array_equal(engine.hidden_states(PROMPT, layers, intervene=halves), steered)


def test_steer_answers_as_a_file_with_that_bias(load, tmp_path):
    path = tiny.build(tmp_path / "biased.gguf", "llama", arrays={"blk.0.ffn_down.bias": tiny.as_f32(VECTOR)})
    want, engine = load(path).generate(PROMPT, **OPTIONS), load("llama")
    got = engine.generate(PROMPT, intervene=[Steer(0, VECTOR)], **OPTIONS)
    assert got.token_ids == want.token_ids != engine.generate(PROMPT, **OPTIONS).token_ids
    assert got.logprobs == pytest.approx(want.logprobs, abs=5e-4)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("granitemoe", {}),
        ("gpt-oss", {"expert_cache": 6}),
    ],
)
def test_ablate_equals_a_file_with_the_experts_output_zeroed(load, tmp_path, name, keys):
    experts, zeroed = [1, 2, 6], {}
    for key, tensor in tiny.tensors(tiny.SHAPES[name]).items():
        if key in ("blk.1.ffn_down_exps.weight", "blk.1.ffn_down_exps.bias"):
            zeroed[key] = tensor.replace(data=tensor.data.copy())
            zeroed[key].data[experts] = 0
    assert len(zeroed) == 1 + (name == "gpt-oss")
    engine = load(name, **keys)
    edited = load(tiny.build(tmp_path / "zeroed.gguf", name, arrays=zeroed), **keys)
    ablate = [Ablate(1, np.array(experts[:2])), Ablate(1, experts[2])]

    got = engine.generate(PROMPT, intervene=ablate, **OPTIONS)
    assert said(got) == said(edited.generate(PROMPT, **OPTIONS)) != said(engine.generate(PROMPT, **OPTIONS))
    assert bool(got.counters.expert_misses) == ("expert_cache" in keys)
    np.testing.assert_array_equal(engine.logits(PROMPT, intervene=ablate), edited.logits(PROMPT))
    routing, want = engine.routing(PROMPT, intervene=ablate), edited.routing(PROMPT)
    np.testing.assert_array_equal(routing.experts, want.experts)
    np.testing.assert_array_equal(routing.weights, want.weights)
    profile = engine.profile([PROMPT], intervene=ablate, **OPTIONS)
    np.testing.assert_array_equal(profile.counts, edited.profile([PROMPT], **OPTIONS).counts)


def test_drafts_and_the_split_change_no_bit(load):
    name = "granitemoe"
    shape = tiny.SHAPES[name]
    vector = np.random.default_rng(1).normal(size=shape.d)
    # One of them is at the end of a stage.
    intervene = [*(Steer(layer, vector / 3) for layer in range(shape.layers)), Ablate(-1, [0, 3])]
    serial = load(name, draft="none").generate(PROMPT, intervene=intervene, **OPTIONS)
    drafter = Replay(PROMPT + serial.token_ids, lambda position: position % 5)
    got = load(name, devices=2, draft=drafter, guess="always").generate(
        PROMPT, intervene=intervene, **OPTIONS
    )
    assert said(got) == said(serial)
    assert got.counters.accepted and got.counters.guesses


def test_requests_together_get_what_they_would_alone(load):
    variants = [(), BOTH, (), BOTH, BOTH[:1], BOTH[1:2]]
    alone = load("qwen4exp", prefix_cache=0, draft="none")
    want = [said(alone.generate(PROMPT, intervene=each, **OPTIONS)) for each in variants]
    assert len(set(map(repr, want))) == 4
    engine = load("qwen4exp")

    async def together():
        return await asyncio.gather(*(engine.agenerate(PROMPT, intervene=v, **OPTIONS) for v in variants))

    assert list(map(said, asyncio.run(together()))) == want
    batch = engine.generate_batch([PROMPT] * 2, intervene=BOTH, **OPTIONS)
    assert list(map(said, batch)) == [want[1]] * 2 and batch[0].counters.windows_shared
    assert json.loads(json.dumps(batch[0].to_dict()))["token_ids"] == batch[0].token_ids


def test_the_first_use_spares_an_answer_that_is_under_way(load):
    """Compiling the programs runs them, which must empty no slot that is in use."""
    engine = load("qwen4exp", draft="none")
    options = OPTIONS | {"logits_processor": lambda _, logits: logits}  # so the stream does not run ahead
    want = engine.generate(PROMPT, **options)
    stream = engine.stream(PROMPT, **options)
    steps = [next(stream) for _ in range(3)]
    engine.generate(PROMPT, intervene=BOTH, max_tokens=1)
    steps += stream
    assert said(steps[-1].result) == said(want) and not steps[-1].result.counters.set_aside


def test_only_equal_interventions_share_state(load):
    engine = load("granitemoe")

    def reused(*intervene):
        return engine.generate(PROMPT, intervene=intervene, max_tokens=1).reused_tokens

    nudged = VECTOR.copy()
    nudged[-1] = np.nextafter(nudged[-1], np.float32(9))
    for intervene in [Steer(1, VECTOR), Steer(2, VECTOR), Steer(1, nudged), Ablate(1, 0), Ablate(2, 0)]:
        assert reused(intervene) == 0
    assert reused() == 0
    assert reused(Steer(-3, jnp.asarray(VECTOR))) == reused(Ablate(-2, [0, 0])) == reused() == len(PROMPT) - 1


def test_nothing_compiles_after_the_first_use(load, compiles, unoptimized):
    engine = load("granitemoe", prefill_chunk=24)  # which no other test has compiled with edits
    engine.generate(PROMPT, max_tokens=2)
    compiles.clear()
    first = engine.generate([1], intervene=[Steer(0, VECTOR)], max_tokens=1)
    assert compiles and first.timings.compile_s > 0
    compiles.clear()
    for intervene in [
        BOTH,
        [Ablate(0, range(8))],
        [Steer(layer, VECTOR.astype(float)) for layer in range(4)],
    ]:
        engine.generate(PROMPT, intervene=intervene, **OPTIONS)
    assert not compiles


def test_a_plain_request_is_given_no_edits(load, monkeypatch):
    engine = load("granitemoe")
    (stage,) = stages_of(engine)
    place_edits = mock.Mock(wraps=stage._placed)
    monkeypatch.setattr(stage, "_placed", place_edits)
    engine.generate(PROMPT, intervene=BOTH, max_tokens=2)
    assert place_edits.called
    place_edits.reset_mock()
    for nothing in ([], None):
        engine.generate(PROMPT[::-1], intervene=nothing, max_tokens=2)
    assert not place_edits.called


@pytest.mark.parametrize("name", ["granitemoe", "qwen4exp"])
def test_each_turn_sees_the_whole_conversation_with_its_own_interventions(load, tmp_path, name):
    options = {"max_tokens": 5, "temperature": 1.0, "logits_processor": letters_only}
    engine = load(name)
    chat = engine.chat(intervene=BOTH, **options)
    chat.send("one")
    chat.save(tmp_path / "saved")
    assert "intervene" not in manifest_of(tmp_path / "saved")["options"]
    restored = load(name).load_chat(tmp_path / "saved")
    for intervene in (BOTH, BOTH[:1], []):
        fork = chat.fork()
        result = fork.send("two", intervene=intervene)
        fresh = engine.generate(
            fork._turns.last.tokens[: result.prompt_tokens], intervene=intervene, **options
        )
        assert result.logprobs == pytest.approx(fresh.logprobs, abs=5e-4)
        assert said(restored.fork().send("two", intervene=intervene, **options)) == said(result)
        assert intervene is not BOTH or result.reused_tokens == len(chat._turns.last.tokens) - 1


def test_steer_keeps_its_own_copy():
    vector = np.ones(64, np.float32)
    steer = Steer(np.int64(2), vector)
    vector[:] = 0
    assert steer.vector.all() and repr(steer) == "Steer(layer=2, vector of shape (64,))"
    assert Steer(0, jnp.ones(64, jnp.bfloat16)).vector.dtype == np.float32
    assert Ablate(0, jnp.arange(2)) == Ablate(0, [0, 1]) == Ablate(0, iter((0, 1)))


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("granitemoe", lambda: Steer(4, VECTOR), r"Steer's layer must be from 0 to 3 .*, not 4"),
        ("granitemoe", lambda: Ablate(-5, 0), r"Ablate's layer must be from 0 to 3 .*, not -5"),
        ("granitemoe", lambda: Steer(1.0, VECTOR), "layer must be an integer, not 1.0"),
        ("granitemoe", lambda: Steer(0, STREAMS), r"the shape \(64,\), not \(4, 64\)"),
        ("granitemoe", lambda: Steer(0, 1.0), r"the shape \(64,\), not \(\)"),
        ("qwen4exp", lambda: Steer(0, STREAMS[:1]), r"the shape \(64,\) or \(4, 64\), not \(1, 64\)"),
        ("granitemoe", lambda: Steer(0, VECTOR * np.nan), "NaN"),
        ("granitemoe", lambda: Steer(0, np.full(64, 1e39)), "infinite as a float32"),
        ("granitemoe", lambda: [Steer(0, np.full(64, 3e38))] * 2, "add up to more than"),
        ("granitemoe", lambda: Steer(0, "happy"), "real numbers, not 'happy'"),
        ("granitemoe", lambda: Steer(0, [[1], [1, 2]]), "cannot be read as an array"),
        ("granitemoe", lambda: Steer(0, np.broadcast_to(1.0, 10**12)), "the limit is"),
        ("granitemoe", lambda: jax.eval_shape(lambda v: Steer(0, v), VECTOR), "being traced"),
        ("granitemoe", lambda: Ablate(0, [8]), "from 0 to 7, not 8"),
        ("granitemoe", lambda: Ablate(0, [-1]), "from 0 to 7, not -1"),
        ("granitemoe", lambda: Ablate(0, np.ones(8, bool)), "must be an integer"),
        ("granitemoe", lambda: Ablate(0, range(10**30)), "up to 65,536 experts"),
        ("llama", lambda: Ablate(0, 0), "layer 0 is dense"),
        ("deepseek2", lambda: Ablate(0, 0), "layer 0 is dense"),
        ("granitemoe", lambda: [(0, VECTOR)], "^intervene must be a list of .*Steer"),
    ],
)
def test_mistakes(load, name, make, message):
    engine = load(name)
    for call in (engine.generate, engine.stream, engine.logits, engine.chat):
        with pytest.raises(StrataError, match=message):
            call("hi", intervene=make())
