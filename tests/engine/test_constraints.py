"""Schemas, thinking and tools in a real engine, and that drafts and the pipeline change none of their tokens."""

import collections
import json
import re

import jsonschema
import numpy as np
import pytest

import strata_jax
from strata_jax import StrataError
from tests.support import families, tiny
from tests.support.common import ROOMY, SMALL, scripted
from tests.support.exactness import Replay
from tests.support.families import WEATHER, saying
from tests.support.schemas import EMAIL, PET, SCHEMA, Pet
from tests.support.served import USER

CALL = "<tool_call>\n<function=weather>\n<parameter=city>\n12\n</parameter>\n</function>\n</tool_call>"


@pytest.fixture(scope="module")
def engine(model):
    with strata_jax.load(model("llama"), **SMALL) as engine:
        yield engine


@pytest.fixture(scope="module")
def xml(talker):
    """An engine whose template thinks, and writes calls in XML."""
    with strata_jax.load(talker("xml"), **ROOMY) as engine:
        yield engine


def test_answers_match(engine):
    def answers(**options):
        results = engine.generate_batch(["hi"] * 4, temperature=1, seed=range(4), **options)
        assert {result.finish_reason for result in results} == {"stop"}
        assert all(result.answer == result.text for result in results)
        return [result.text for result in results]

    pets = set(answers(json_schema=SCHEMA))
    assert len(pets) > 1
    for text in pets:
        jsonschema.validate(json.loads(text), SCHEMA)
    assert all(map(Pet.model_validate_json, answers(json_schema=Pet)))
    assert all(re.fullmatch(r"[a-c]{3}/\d é", text, re.ASCII) for text in answers(regex=r"^[a-c]{3}/\d é$"))
    for source in ('root ::= "x" [0-9] [0-9]', 'start: "x" /[0-9]{2}/'):
        assert all(re.fullmatch(r"x\d\d", text) for text in answers(grammar=source))
    assert engine.generate("hi", regex="<\\|im_end\\|><think>").text == "<|im_end|><think>"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "json_schema cannot be used.*uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "json_schema cannot be used"),
        ({"regex": "("}, "regex cannot be used"),
        ({"grammar": "root ::= missing"}, "grammar cannot be used"),
        ({"tools": [WEATHER]}, "tools cannot be used with this model"),
        ({"stop_ids": [9999]}, "outside the vocabulary"),
    ],
)
def test_what_cannot_be_enforced_is_refused_at_once(engine, options, cause):
    with pytest.raises(StrataError, match=cause):
        engine.stream("hi", **options)


def test_a_grammar_that_passes_a_limit_ends_its_own_request(engine):
    beside = engine.stream("hi", max_tokens=60, ignore_eos=True)
    next(beside)
    with pytest.raises(
        StrataError, match="the constraint failed: it leaves no choice for more than the limit"
    ):
        engine.generate("hi", regex="[ab]{2}(a{300}){300}")
    assert len([*beside][-1].result.token_ids) == 60


CASES = [
    {"json_schema": SCHEMA, "thinking": False},
    {"json_schema": SCHEMA, "thinking_budget": 5, "temperature": 1, "top_logprobs": 2},
    {"regex": "(the [a-z]{2,5} ){4}", "thinking_budget": 0, "temperature": 1.5, "repetition_penalty": 1.2},
    {"tools": [PET], "tool_choice": "pet", "thinking_budget": 3, "temperature": 1},
    {"thinking_budget": 7, "max_tokens": 20, "temperature": 1},
]


def test_drafts_and_the_pipeline_change_no_token(xml, load, talker):
    def said(result):
        return result.token_ids, result.logprobs, result.top_logprobs, result.tool_calls, result.finish_reason

    path, rng, totals = talker("xml"), np.random.default_rng(0), collections.Counter()
    serial, drafter = load(path, draft="none", **ROOMY), Replay([], lambda _: rng.random() < 0.7)
    others = [
        xml,
        load(path, draft=drafter, spec=8, **ROOMY),
        load(path, draft=drafter, devices=2, guess="always", **ROOMY),
    ]
    for options in CASES:
        want = serial.generate("hi", **options)
        assert want.finish_reason != "length" or "max_tokens" in options
        drafter.truth = serial.render("hi", **options) + want.token_ids
        for engine in others:
            for got in [*engine.generate_batch(["hi"] * 2, **options), engine.generate("hi", **options)]:
                assert said(got) == said(want)
                totals.update(got.counters)
    assert 0 < totals["accepted"] < totals["drafted"] and totals["guesses_held"] and totals["rollbacks"]


def test_forced_tokens_are_drafts_that_always_hold(load):
    text = "no word comes twice, so (1) LOOKUP [is] of_little help"
    regex = re.escape(text).replace("\\ ", " ")
    *steps, last = load("llama", draft="suffix", spec=8).stream("hi", regex=regex)
    counters = last.result.counters
    assert last.result.text == text and counters.accepted == counters.drafted
    assert counters.windows == len(steps) // 8 + 1
    assert sum(step.drafted for step in steps) == counters.accepted


@pytest.mark.parametrize("family", ["xml", "hermes"])
def test_thinking_is_free_and_the_answer_is_held(load, talker, family):
    engine, thought = load(talker(family), **ROOMY), "a </think b"
    script = saying(lambda _: f'<think>\n{thought}\n</think>\n\n{{"kind": "cat"}} and more')
    *steps, last = engine.stream("hi", json_schema=Pet, logits_processor=script)
    result = last.result
    assert (result.thinking, result.answer, result.finish_reason) == (thought, '{"kind": "cat"}', "stop")
    assert result.text == engine.tokenizer.decode(result.token_ids) and "</think>" in result.text
    parts = [part for step in steps for part in step.parts]
    assert "".join(part.text for part in parts if part.kind == "thinking") == thought
    short = engine.generate("hi", json_schema=Pet, logits_processor=script, thinking_budget=3)
    start = 1 if family == "hermes" else 0  # there the model writes <think>, and not the template
    thinking = short.token_ids[start : short.token_ids.index(tiny.END_THINK)]
    assert len(thinking) == 3 and Pet.model_validate_json(short.answer)
    off = engine.generate(
        "hi", json_schema=Pet, thinking=False, logits_processor=lambda _, x: x.at[tiny.THINK].add(99)
    )
    assert off.thinking is None and Pet.model_validate_json(off.text)


def test_the_gap_after_thinking_is_not_the_answers(xml):
    script = saying(lambda _: "<think>\na\n</think>\n\nb\nc")
    assert xml.chat(stop="\n", logits_processor=script).send("hi").text == "b"
    newlines = saying(lambda _: "<think>\n</think>" + "\n" * 9)
    assert xml.generate("hi", regex="\nyes", logits_processor=newlines).answer == "\nyes"


def test_a_stop_string_does_not_cut_a_call(xml):
    script = saying(lambda _: f"<think>\n\n</think>\n\n{CALL}")
    options = {"tools": [WEATHER], "stop": "2", "thinking": False, "logits_processor": script}
    assert xml.generate("hi", **options).tool_calls[0].arguments == {"city": "12"}


@pytest.mark.parametrize(
    ("said", "options"),
    [("<function=x> STOP", {}), ('"<tool_call> STOP"', {"json_schema": {"type": "string"}})],
)
def test_a_stop_string_counts_after_what_is_no_call(xml, said, options):
    options |= {"tools": [WEATHER], "stop": "STOP", "thinking": False}
    script = saying(lambda _: f"<think>\n\n</think>\n\n{said}")
    result = xml.generate("hi", logits_processor=script, **options)
    assert result.text == result.answer == said.partition("STOP")[0]


def test_a_long_chain_of_references_does_not_end_the_process(engine):
    def chain(length):
        links = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(length)}
        return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}

    assert engine.generate("hi", json_schema=chain(5000), max_tokens=1).text == "["


def test_a_grammar_is_refused_at_the_limit_of_memory(engine):
    with pytest.raises(StrataError, match=r"regex cannot be used: .* 256 MiB"):
        engine.generate("hi", regex=r"\w" * 300_000)


def test_a_constraint_compiles_no_program(engine, compiles):
    engine.generate("hi", max_tokens=2)
    compiles.clear()
    engine.generate_batch(["hi"] * 2, json_schema=SCHEMA, top_logprobs=2)
    assert not compiles


def test_a_closing_tag_counts_only_as_a_token(xml):
    tokens, start = [*b"a</think>b", tiny.END_THINK, *b"c", tiny.IM_END], len(xml.render("hi"))
    result = xml.generate("hi", logits_processor=lambda ids, x: x.at[tokens[len(ids) - start]].add(1e4))
    assert (result.thinking, result.answer) == ("a</think>b", "c")


def test_a_call_ends_thinking_that_was_left_open(xml):
    script = saying(lambda _: f"<think>\nhm\n{CALL}")
    result = xml.generate("hi", tools=[WEATHER], logits_processor=script)
    assert (result.thinking, result.answer, result.tool_calls[0].arguments) == ("hm", "", {"city": "12"})


def test_tools_with_a_schema_give_one_or_the_other(load, talker):
    options = {
        "tools": [PET],
        "json_schema": Pet,
        "thinking": False,
        "temperature": 9,
        "parallel_tool_calls": False,
    }
    results = load(talker("hermes"), **ROOMY).generate_batch(["hi"] * 8, seed=range(8), **options)
    assert {result.finish_reason for result in results} == {"stop", "tool_calls"}
    assert all(result.tool_calls or Pet.model_validate_json(result.answer) for result in results)


def test_a_conversation_with_tools_is_saved_and_goes_on(xml, tmp_path):
    script = saying(
        lambda p: "<think>\nhm\n</think>\n\n" + ("Mild." if "<|im_start|>tool\n" in p else f"See.{CALL}")
    )
    chat = xml.chat(messages=[{"role": "developer", "content": "x"}], tools=[WEATHER], seed=None)
    first = chat.send("hi", logits_processor=script)
    (call,) = first.tool_calls
    assert (first.finish_reason, first.answer) == ("tool_calls", "See.")
    assert (call["name"], call.arguments) == ("weather", {"city": "12"})
    assert first.to_dict()["tool_calls"] == [call]
    chat.save(tmp_path / "chat")
    for each in (chat, xml.load_chat(tmp_path / "chat")):
        second = each.send(
            {"role": "tool", "tool_call_id": call.id, "content": "17"}, logits_processor=script
        )
        assert second.answer == "Mild." and second.reused_tokens == first.prompt_tokens + len(first.token_ids)
        roles = [message["role"] for message in each.messages]
        assert roles == ["system", "user", "assistant", "tool", "assistant"]
    third = chat.send("again", logits_processor=saying(lambda _: f"<think>\n{CALL}"))
    assert third.tool_calls[0].id != call.id


def test_fresh_seeds(engine):
    options = {"temperature": 1, "max_tokens": 12, "ignore_eos": True}
    fresh = [
        *engine.generate_batch(["hi"] * 4, seed=None, **options),
        engine.generate("hi", seed="-1", **options),
    ]
    assert len({tuple(result.token_ids) for result in fresh}) == 5
    again = engine.generate_batch(["hi"] * 5, seed=np.array([result.seed for result in fresh]), **options)
    assert [result.token_ids for result in again] == [result.token_ids for result in fresh]
    assert engine.generate("hi", **options).seed == 0
    with pytest.raises(StrataError, match="one for each of the 2 prompts"):
        engine.generate_batch(["hi"] * 2, seed=[1])


def test_top_logprobs_stop_ids_and_masks_on_the_reference_kernels(load):
    engine, prompt = load("llama", kv="f32", kernels="xla"), tiny.PROMPT[:9].tolist()
    result = engine.generate(prompt, max_tokens=6, ignore_eos=True, top_logprobs=3)
    logits = np.asarray(engine.logits(prompt + result.token_ids))[len(prompt) - 1 : -1]
    logprobs = logits - np.logaddexp.reduce(logits, 1, keepdims=True)
    ids, chances = np.array(result.top_logprobs).transpose(2, 0, 1)
    np.testing.assert_array_equal(ids, np.argsort(-logprobs)[:, :3])
    np.testing.assert_allclose(chances, -np.sort(-logprobs)[:, :3], atol=5e-4)
    assert chances[:, 0].tolist() == result.logprobs
    last = result.token_ids[3]
    ended = engine.generate(prompt, stop_ids=[last], ignore_eos=True)
    assert ended.token_ids == result.token_ids[: result.token_ids.index(last)]
    assert ended.finish_reason == "stop"
    assert Pet.model_validate_json(engine.generate("hi", json_schema=Pet, temperature=1).text)


def test_a_pattern_that_cannot_be_enforced_is_named_and_the_rest_holds(engine, load):
    schema = {
        "type": "object",
        "properties": {"to": EMAIL},
        "required": ["to"],
        "additionalProperties": False,
    }
    result = engine.generate("hi", json_schema=schema, temperature=1)
    assert len(json.loads(result.answer)["to"]) <= 8
    assert ["(?!" in warning for warning in result.warnings] == [True]
    with pytest.raises(StrataError, match="strict is on"):
        load("llama", strict=True).generate("hi", json_schema=schema)


def test_nothing_ends_an_answer_before_min_tokens(engine):
    def said(ending, **options):
        def prefer(_, logits):
            return logits.at[ending].add(1e4).at[ord("a")].add(1e3)

        return engine.generate("hi", logits_processor=prefer, min_tokens=3, **options).text

    assert said(tiny.IM_END) == said(ord("b"), stop_ids=[ord("b")]) == said(ord("a"), stop="a") == "aaa"
    assert said(tiny.IM_END, regex="a") == "a"  # the grammar leaves no other token


def test_a_files_suppressed_tokens_are_never_said(engine, load, tmp_path):
    options = {"max_tokens": 8, "ignore_eos": True}
    usual = engine.generate("hi", **options).token_ids
    other = load(tiny.build(tmp_path / "m.gguf", "llama", {"tokenizer.ggml.suppress_tokens": [*usual, 9999]}))
    assert set(other.generate("hi", **options).token_ids).isdisjoint(usual)


def test_a_files_second_template_serves_tools(load, tmp_path):
    keys = families.keys("hermes")
    keys |= {
        "tokenizer.chat_template": tiny.TEMPLATE,
        "tokenizer.chat_template.tool_use": "T" + families.TEMPLATES["hermes"],
    }
    engine = load(
        tiny.build(tmp_path / "m.gguf", "granitemoe", keys | {"granitemoe.context_length": 2048}), **ROOMY
    )
    assert engine.generate("hi", tools=[PET], tool_choice="pet", thinking=False).tool_calls[0].name == "pet"
    assert [engine.render("hi", **options)[0] for options in ({}, {"tools": [PET]})] == [
        tiny.IM_START,
        ord("T"),
    ]


@pytest.mark.parametrize(
    ("begun", "ending", "parts"),
    [
        ({"content": "a<think>"}, "assistant\na<think>", (None, "x</think>y")),
        ({"content": "a", "reasoning_content": "b"}, "<think>\nb\n</think>\n\na", (None, "x</think>y")),
        ({"content": "<think>b"}, "<|im_end|>\n<|im_start|>assistant\n<think>b", ("x", "y")),
    ],
)
def test_a_final_message_is_continued(xml, begun, ending, parts):
    messages = [USER, {"role": "assistant"} | begun]
    ids = xml.render(messages, continue_final_message=True)
    assert xml.tokenizer.decode(ids).endswith(ending)
    script = scripted([ord("x"), tiny.END_THINK, ord("y"), tiny.IM_END], len(ids))
    result = xml.generate(messages, continue_final_message=True, logits_processor=script)
    assert (result.thinking, result.answer) == parts
    for prompt in ("hi", [1], [USER, USER]):
        with pytest.raises(StrataError, match="continue_final_message needs"):
            xml.generate(prompt, continue_final_message=True)
