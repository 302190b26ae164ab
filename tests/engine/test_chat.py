import json

import pytest

from strata_jax import StrataError, Tokenizer
from strata_jax.text.tokenizer import splice
from tests.support import tiny
from tests.support.exactness import said
from tests.support.saves import manifest_of
from tests.support.storm import letters_only

OPTIONS = {"max_tokens": 6, "temperature": 1.0, "logits_processor": letters_only}


@pytest.mark.parametrize("name", ["granitemoe", "qwen4exp"])
def test_a_follow_up_reads_only_its_new_tokens(load, name):
    engine = load(name, kv="f32")
    chat, length = engine.chat("a", **OPTIONS), 1
    for text in ("one", "two", "three"):
        result = chat.send(text)
        assert result.reused_tokens == length - 1
        length = result.prompt_tokens + len(result.token_ids)
        fresh = engine.generate(chat._turns.last.tokens[: result.prompt_tokens], **OPTIONS)
        assert result.token_ids == fresh.token_ids
        assert result.logprobs == pytest.approx(fresh.logprobs, abs=5e-4)
    assert [message["role"] for message in chat.messages] == ["system", *["user", "assistant"] * 3]


@pytest.mark.parametrize("name", ["granitemoe", "qwen4exp"])
def test_fork_rewind_and_restore_continue_exactly(load, tmp_path, name):
    chat = load(name).chat(**OPTIONS)
    chat.send("one")
    fork = chat.fork()
    chat.save(tmp_path / "saved")
    want = [said(chat.send(text)) for text in ("two", "three")]
    assert [said(fork.send(text)) for text in ("two", "three")] == want
    chat.rewind(2)
    assert said(chat.send("other")) != want[0]
    chat.rewind()
    assert [said(chat.send(text)) for text in ("two", "three")] == want

    restored = load(name, devices=2, draft="none").load_chat(tmp_path / "saved")  # another split, and no MTP
    second = restored.send("two", logits_processor=letters_only)
    assert said(second) == want[0] and second.reused_tokens == len(restored._turns.first(2).last.tokens) - 1
    restored.save(tmp_path / "saved")
    again = load(name).load_chat(tmp_path / "saved")
    assert said(again.send("three", logits_processor=letters_only)) == want[1]


@pytest.mark.parametrize("name", ["granitemoe", "qwen4exp"])
def test_thinking_is_kept_apart_and_reuse_survives_dropping_it(load, name):
    chat, script = load(name).chat(thinking=True), [*b"hmm\n", tiny.END_THINK, *b"\n\nyes", tiny.IM_END]

    def think(tokens, logits):
        since = tokens[::-1].index(tiny.THINK) - 1
        return logits.at[script[min(since, len(script) - 1)]].add(1e4)

    *steps, last = chat.stream("one", logits_processor=think)
    assert (last.result.thinking, last.result.text) == ("hmm", "yes")
    assert ("".join(s.thinking for s in steps), "".join(s.text for s in steps)) == ("hmm\n", "yes")
    second = chat.send("two", logits_processor=think)
    assert second.reused_tokens >= len(b"_user\none_\n") - 1  # each _ stands for a control token
    assert tiny.END_THINK not in chat._turns.last.tokens[: second.prompt_tokens]


def test_a_turn_that_is_left_changes_nothing(load):
    chat = load("qwen4exp").chat(**OPTIONS)
    chat.send("one")
    want = said(chat.fork().send("two"))
    next(chat.stream("never finished"))
    assert len(chat) == 1 and said(chat.send("two")) == want
    with pytest.raises(StrataError, match="from 0 to 2"):
        chat.rewind(3)


def test_the_models_own_spelling_is_kept():
    tokenizer = Tokenizer(tiny.tokenizer_metadata())
    old, new = [*b"a the end"], tokenizer.encode("a the other")
    spliced, shared = splice(tokenizer, old, new)
    assert (shared, spliced[:6], tokenizer.decode(spliced)) == (6, old[:6], "a the other")


def test_a_save_grows_in_proportion_to_the_turns(load, tmp_path):
    path = tiny.build(tmp_path / "long.gguf", "llama", {"llama.context_length": 1024})
    engine, sizes = load(path, context=1024), []
    chat = engine.chat(**OPTIONS | {"max_tokens": 1})
    for _ in range(3):
        for _ in range(12):
            last = chat.send("a")
        chat.save(tmp_path / "saved")
        sizes.append(len(json.dumps(manifest_of(tmp_path / "saved"))))
    assert sizes[2] - sizes[1] < 1.05 * (sizes[1] - sizes[0])
    restored = engine.load_chat(tmp_path / "saved")
    assert [turn[:3] for turn in restored._turns] == [turn[:3] for turn in chat._turns]
    restored.rewind()
    again = restored.send("a", logits_processor=letters_only)
    assert said(again) == said(last) and again.reused_tokens


def test_what_cannot_be_restored_is_refused(load, tmp_path):
    chat, path = load("qwen4exp").chat(**OPTIONS), tmp_path / "saved"
    chat.save(path)
    assert len(load("qwen4exp").load_chat(path)) == 0
    chat.send("one")
    chat.save(path)
    with pytest.raises(StrataError, match="raise context"):
        load("qwen4exp", context=16).load_chat(path)
    for other in (tmp_path, tmp_path / "absent"):
        with pytest.raises(StrataError, match="is not a saved conversation"):
            load("qwen4exp").load_chat(other)


@pytest.mark.parametrize("count", [-1, 2, "1"])
def test_only_turns_that_there_are_can_be_dropped(load, count):
    (chat := load("llama").chat("a")).add_turn("b", "c")
    assert chat.without_oldest(1).messages == chat.messages[:1]
    with pytest.raises(StrataError, match="count must be from 0 to 1"):
        chat.without_oldest(count)


def test_dropping_turns_frees_half_of_the_context_and_no_more(load):
    def length_without(count):
        return len(engine.render([*chat.without_oldest(count).messages, {"role": "user", "content": "next"}]))

    engine = load("granitemoe")
    chat, context = engine.chat("be brief"), engine.config.context
    for turn in range(context // 20):
        chat.add_turn(f"question {turn}", "yes")
    count = chat.turns_to_drop("next")
    assert length_without(count) <= context / 2 < length_without(count - 1)
    assert chat.turns_to_drop("x" * context) == 0


def test_a_fork_with_other_options_leaves_the_original_alone(load):
    chat = load("granitemoe").chat(max_tokens=3, ignore_eos=True)
    assert len(chat.with_options({"max_tokens": 5}).send("one").token_ids) == 5
    assert len(chat) == 0 and len(chat.send("one").token_ids) == 3
