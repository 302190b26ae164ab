"""A sliding layer's ring: through rollbacks, the prefix cache, saved conversations and the plan."""

import jax
import numpy as np
import pytest

from strata_jax.kernels.rows import PAGE, WINDOW
from tests.support import tiny
from tests.support.common import stages_of
from tests.support.exactness import Replay, assert_same, run

PROMPT = np.resize(tiny.PROMPT, 150).tolist()
# With the pending rows of two stages it fills the ring, which has no row to spare.
SLIDING = PAGE - 3 * WINDOW
KEYS = {"context": 10 * SLIDING, "devices": 2, "slots": 2}
OPTIONS = {"max_tokens": 140, "ignore_eos": True}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    keys = {"gpt-oss.attention.sliding_window": SLIDING}
    return tiny.build(tmp_path_factory.mktemp("sliding") / "model.gguf", "gpt-oss", keys)


def test_rollbacks_as_the_ring_goes_round_change_no_bit(load, path):
    want = run(load(path, draft="none", **KEYS), PROMPT, **OPTIONS)
    drafter = Replay(PROMPT + want[0].token_ids, lambda position: position % 11 != 3)
    got = run(load(path, draft=drafter, spec=8, guess="always", **KEYS), PROMPT, **OPTIONS)
    assert got[0].counters.rollbacks >= 12 and 0 < got[0].counters.guesses_held < got[0].counters.guesses
    assert_same(got, want)


def test_a_ring_gives_the_bits_of_one_that_never_goes_round(load, path):
    """The ring holds a whole chunk, and on the native kernels a chunk's length changes no bit."""
    small, large = (load(path, prefill_chunk=chunk, **KEYS) for chunk in (16, 320))
    assert_same(run(small, PROMPT, **OPTIONS), run(large, PROMPT, **OPTIONS))


def test_sequences_have_rings_of_their_own(load, path):
    engine, prompts = load(path, **KEYS | {"devices": 1}), [PROMPT[:70], PROMPT[5:40], PROMPT[9:100]]
    together = engine.generate_batch(prompts, max_tokens=70, ignore_eos=True)
    assert together[0].counters.windows_shared
    for prompt, got in zip(prompts, together, strict=True):
        assert got.logprobs == load(path, **KEYS).generate(prompt, max_tokens=70, ignore_eos=True).logprobs


def test_a_conversation_resumes_from_the_prefix_cache_and_from_its_file(load, path, tmp_path):
    def second_turn(chat):
        return chat.send("and then?", max_tokens=30, ignore_eos=True)

    engine = load(path, **KEYS)
    chat = engine.chat()
    chat.send("a long question " * 6, max_tokens=30, ignore_eos=True)
    chat.save(tmp_path / "chat")
    engine.generate_batch([PROMPT, PROMPT[7:]], max_tokens=20, ignore_eos=True)  # it overwrites both rings
    cached, opened = second_turn(chat), second_turn(load(path, **KEYS).load_chat(tmp_path / "chat"))
    afresh = load(path, prefix_cache=0, **KEYS).chat()
    afresh.send("a long question " * 6, max_tokens=30, ignore_eos=True)
    assert cached.counters.checkpoints_loaded == 1 and opened.reused_tokens > PAGE
    assert cached.logprobs == opened.logprobs == second_turn(afresh).logprobs


def test_a_window_longer_than_the_context_is_full_attention_and_takes_no_more(load, tmp_path):
    changes = {"gpt-oss.attention.sliding_window": 1 << 20}, {"gpt-oss.attention.sliding_window_pattern": 1}
    wide, full = (
        load(tiny.build(tmp_path / f"{i}.gguf", "gpt-oss", keys), slots=1) for i, keys in enumerate(changes)
    )
    assert wide.plan.stages[0].total == full.plan.stages[0].total
    assert wide.generate(PROMPT[:70], **OPTIONS).logprobs == full.generate(PROMPT[:70], **OPTIONS).logprobs


def test_a_sliding_layer_does_not_grow_with_the_context(load, path):
    def sizes(engine):
        return [
            sum(leaf.nbytes for leaf in jax.tree.leaves(stage.state.arrays)) for stage in stages_of(engine)
        ]

    short, long = load(path, **KEYS | {"context": SLIDING}), load(path, **KEYS)
    result = long.generate(PROMPT, max_tokens=10 * SLIDING, ignore_eos=True)
    assert result.finish_reason == "context"
    (sliding, full), (short_sliding, short_full) = sizes(long), sizes(short)
    assert sliding == short_sliding and full > 4 * short_full
    assert [stage.bytes["kv"] + stage.bytes["recurrent"] for stage in long.plan.stages] == [sliding, full]
