"""gpt-oss, Gemma 4 and GLM: how a turn's tokens are split and held, alone and then through an engine and its server."""

import datetime
import json

import jsonschema
import numpy as np
import pytest

import strata_jax
from strata_jax import StrataError
from strata_jax.api.options import Options
from strata_jax.api.prompts import message_ids
from tests.support import tiny
from tests.support.common import ROOMY, scripted
from tests.support.families import OWN_TOKENIZERS, WEATHER, function
from tests.support.schemas import PICKY, Pet
from tests.support.served import TOOL_LOOPS, USER, serving
from tests.support.turns import CALLS, CITY, FINAL, NEXT, THOUGHT, WORDS, Turn, text_side


def shown(family, *messages, **keys):
    return OWN_TOKENIZERS[family].decode(message_ids(text_side(family), messages, Options(**keys)))


def parts_of(family, *pieces, **keys):
    """None if the guide does not allow them."""
    turn = Turn(text_side(family), **keys)
    return turn.parts() if turn.say(*pieces) else None


@pytest.mark.parametrize("family", WORDS)
def test_thinking_is_free_and_the_rest_is_held(family):
    words, tools = WORDS[family], [WEATHER]
    pet = '{"kind": "cat"}'
    answer = f"{words.thought}{words.start}{pet}{words.end}"
    call = words.thought + words.call
    for keys in ({}, {"json_schema": Pet}, {"tools": tools}, {"tools": tools, "tool_choice": "none"}):
        assert parts_of(family, answer, **keys) == ("Hm.", pet, [])
    for keys in ({}, {"json_schema": Pet}, {"tool_choice": "weather"}, {"stop": "2"}):
        assert parts_of(family, call, tools=tools, **keys) == ("Hm.", "", CALLS)
    assert parts_of(family, answer.replace("cat", "cow"), json_schema=Pet) is None
    assert parts_of(family, answer, tools=tools, tool_choice="required") is None
    assert parts_of(family, call, tools=tools, tool_choice="none") is None
    assert parts_of(family, call.replace("city", "town"), tools=tools) is None
    assert parts_of(family, words.thought.partition(".")[0], words.end, regex="a") is None


@pytest.mark.parametrize("family", WORDS)
def test_a_call_within_a_formatted_answer_is_text(family):
    words, tokenizer = WORDS[family], OWN_TOKENIZERS[family]
    spelled = {
        "harmony": "to=functions.weather<|message|>{}",
        "gemma": "<|tool_call>call:weather{}<tool_call|>",
    }
    answer = json.dumps(f"a {spelled.get(family, '<tool_call>weather</tool_call>')} b")
    keys = {"tools": [WEATHER], "json_schema": {"type": "string"}}
    said = words.thought, words.start, tokenizer.codec.encode_plain(answer), words.end
    assert parts_of(family, *said, **keys) == ("Hm.", answer, [])


def test_a_format_cannot_pass_for_a_call():
    words, lacking = WORDS["glm"], "<tool_call>weather</tool_call>"
    assert parts_of("glm", words.thought, lacking, tools=[WEATHER], regex=".*") is None
    assert parts_of("glm", words.thought, words.call, tools=[WEATHER], regex=".*") == ("Hm.", "", CALLS)
    with pytest.raises(StrataError, match="grammar cannot be used with tools"):
        Turn(text_side("glm"), tools=[WEATHER], grammar="root ::= .*")


@pytest.mark.parametrize("family", WORDS)
def test_a_budget_closes_the_thinking(family):
    words, turn = WORDS[family], Turn(text_side(family), thinking_budget=2)
    before, _, after = words.thought.partition(".")
    assert turn.say(before) and len(turn.allowed()) == 1
    assert turn.say(after.lstrip(), words.start, "Yes.") and turn.parts() == ("Hm", "Yes.", [])


@pytest.mark.parametrize("family", WORDS)
def test_a_tag_that_is_spelled_out_is_text(family):
    words, tokenizer = WORDS[family], OWN_TOKENIZERS[family]
    before, _, after = words.thought.partition("Hm.")
    spelled = [token for character in after.strip() for token in tokenizer.encode(character)]
    assert parts_of(family, before, spelled, after, words.start, "Yes.") == (after.strip(), "Yes.", [])


@pytest.mark.parametrize("family", WORDS)
def test_no_message_becomes_a_control_token(family):
    runtime = text_side(family)
    controls = {runtime.tokenizer.encode(text)[0] for text in runtime.tokenizer.vocabulary.control}

    def seen(text):
        call = {"name": "f", "arguments": {"x": text}}
        messages = [
            {"role": "user", "content": text},
            {"role": "assistant", "content": text, "reasoning_content": text, "tool_calls": [call]},
            {"role": "tool", "content": text},
        ]
        ids = message_ids(runtime, messages, Options(tools=[function("f", x={"description": text})]))
        return [token for token in ids if token in controls]

    assert seen(runtime.tokenizer.decode(sorted(controls))) == seen("x") != []


@pytest.mark.parametrize(
    "header",
    [
        " to=functions.weather<|channel|>commentary json",
        " to=functions.weather<|channel|>analysis",
        "<|channel|>commentary to=functions.weather<|constrain|>json",
        "<|channel|>analysis to=functions.weather code",
    ],
)
def test_harmony_takes_the_recipient_in_either_place(header):
    preamble, call = f"<|channel|>commentary<|message|>See.{NEXT}", f"{header}<|message|>{CITY}<|call|>"
    tools = [WEATHER, function("weather2")]
    assert parts_of("harmony", THOUGHT, preamble, call, tools=tools) == ("Hm.", "See.", CALLS)
    assert parts_of("harmony", call, tools=tools, stop="\n") == ("", "", CALLS)
    assert parts_of("harmony", call[:-10], tools=tools) == ("", "", [])
    assert parts_of("harmony", call.replace("weather", "wet"), tools=tools) is None


@pytest.mark.parametrize(
    ("said", "thinking", "answer"),
    [
        (f"{THOUGHT}{THOUGHT}<|channel|>commentary<|message|>A{NEXT}{FINAL}B", "Hm.\n\nHm.", "A\n\nB"),
        (f"<|channel|>analysis<|message|>Hm.{FINAL}B", "Hm.", "B"),
        ("<|channel|>final <|constrain|>JSON<|message|>雪", "", "雪"),
        ("<|channel|>commentary to=assistant<|channel|>analysis<|message|>Hm.", "Hm.", ""),
        ("<|channel|>analysis to=python code<|message|>1<|call|>", "1", ""),
        ("<|channel|>commentary to=functions.f<|message|>{}<|call|>", "", "to=functions.f<|message|>{}"),
        ("雪, with no header", "", "雪, with no header"),
        (" a" * 1100, "", " a" * 1100),
    ],
    ids=range(8),
)
def test_harmony_with_no_grammar(said, thinking, answer):
    assert parts_of("harmony", said) == (thinking, answer, [])


def test_harmonys_grammar_lets_a_thought_end_only_one_way_and_drafts_what_follows():
    turn = Turn(text_side("harmony"), regex="a")
    assert turn.say(THOUGHT.removesuffix(NEXT))
    assert not set(turn.tokenizer.encode("<|start|><|channel|>")) & set(turn.allowed())
    assert turn.say("<|end|>")
    turn.wait()
    forced = turn.guide.forced(np.array(turn.tokens), 99)
    assert turn.tokenizer.decode(forced).startswith("<|start|>assistant<|channel|>fina")


def test_harmony_text_cannot_pass_for_a_call():
    spelled = OWN_TOKENIZERS["harmony"].codec.encode_plain(f"to=functions.weather<|message|>{CITY}")
    assert parts_of("harmony", FINAL, spelled, tools=[WEATHER]) is None
    mention = "Use to=functions.weather"
    assert parts_of("harmony", FINAL, mention, tools=[WEATHER]) == ("", mention, [])


def test_harmony_with_thinking_off_has_at_most_an_empty_thought():
    empty = THOUGHT.replace("Hm.", "")
    assert parts_of("harmony", empty, FINAL, "A", thinking=False) == ("", "A", [])
    assert parts_of("harmony", THOUGHT, thinking=False) is None
    assert parts_of("harmony", empty, empty, thinking=False) is None
    assert parts_of("harmony", FINAL, "A<|return|>B", thinking=False, ignore_eos=True) == ("", "AB", [])


@pytest.mark.parametrize(
    ("prompt", "said"),
    [
        ("Once", "ab"),
        (f"<|start|>assistant{FINAL}So ", "ab"),
        ("<|start|>user<|message|>hi<|end|>", f"<|start|>assistant{FINAL}ab"),
        ("<|start|>assistant<|channel|>analysis<|message|>So", f"{NEXT}{FINAL}ab"),
    ],
)
def test_harmony_goes_on_from_where_a_raw_prompt_ends(prompt, said):
    assert parts_of("harmony", said, "<|return|>", prompt=prompt, raw=True, regex="ab") == ("", "ab", [])


def test_harmony_refuses_a_call_in_a_final_message():
    with pytest.raises(StrataError, match="prompt ends in a message that cannot hold"):
        parts_of("harmony", prompt="Once", raw=True, tools=[WEATHER], tool_choice="required")


def test_a_random_walk_through_harmony_makes_a_valid_call():
    rng, seen = np.random.default_rng(0), set()
    tools = [PICKY, function("none")]
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    for _ in range(8):
        turn = Turn(text_side("harmony"), tools=tools, tool_choice="required", thinking_budget=3)
        while not turn.growing.finish_reason:
            turn.take(int(rng.choice(turn.allowed())))
        _, answer, [(name, arguments)] = turn.parts()
        jsonschema.validate(arguments, schemas[name])
        assert not answer
        seen.add(name)
    assert seen == set(schemas)


def test_harmony_is_shown_each_call_with_its_result():
    calls = [{"id": name, "name": name, "arguments": {}} for name in "fg"]
    calling = {"role": "assistant", "content": "See.", "reasoning_content": "Hm.", "tool_calls": calls}
    results = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in "gf"]
    text = shown("harmony", USER, calling, *results, tools=[WEATHER])
    places = [text.index(word) for word in ("Hm.\n\nSee.", "functions.f", ">F<", "functions.g", ">G<")]
    assert places == sorted(places)


def test_harmony_knows_three_efforts():
    efforts = [shown("harmony", USER, reasoning_effort=e) for e in ("minimal", "medium", "max")]
    assert [text.split("|>")[2].removesuffix("<|end") for text in efforts] == ["low", "medium", "high"]


@pytest.mark.parametrize(
    ("prompt", "said", "parts"),
    [
        ("<|channel>thought\n", "Hm.<channel|>A", ("Hm.", "A", [])),
        ("<|channel>thought\n<channel|>", "thought", ("", "thought", [])),
        ("a", "<|channel>then<channel|>A", ("then", "A", [])),
        ("a", "A<|channel>thought\n<channel|>B<channel|>", ("", "AB", [])),
    ],
)
def test_gemmas_thought_channel(prompt, said, parts):
    assert parts_of("gemma", said, prompt=prompt, raw=True) == parts


def test_gemma_can_be_held_to_its_own_sign_for_a_space():
    turn = Turn(text_side("gemma"), regex="a▁ a", thinking=False)
    while not turn.growing.finish_reason:
        turn.take(turn.allowed()[-1])
    assert turn.parts() == ("", "a▁ a", [])


def test_harmony_gets_the_default_of_a_choice_as_text():
    schemas = {
        "a": {"enum": [1, 2], "default": 1},
        "b": {"oneOf": [{}], "default": None},
        "c": {"default": 3},
    }
    (tool,) = text_side("harmony").template.dialect.quirks.fitted_tools([function("f", **schemas)])
    fitted = tool["function"]["parameters"]["properties"]
    assert [schema["default"] for schema in fitted.values()] == ["1", "null", 3]
    assert schemas["a"]["default"] == 1  # the caller's own is not changed


def test_gemmas_history():
    calling = {"role": "assistant", "content": "See.", "tool_calls": [{"name": "f", "arguments": {}}]}
    result = {"role": "tool", "content": "17"}
    assert shown("gemma", USER, calling, result).endswith(
        "See.<turn|>\n<|turn>model\n<|channel>thought\n<channel|>"
    )
    assert shown("gemma", USER, calling | {"content": ""}, result).endswith("<tool_response|>")
    with pytest.raises(StrataError, match="result that follows no tool_calls"):
        shown("gemma", USER, result)


class Script:
    """A logits processor by which the model says each of the lines in turn, as far as it is allowed."""

    def __init__(self, tokenizer):
        self._tokenizer = tokenizer
        self.expect("a")  # for the server's warm-up

    def expect(self, *lines):
        self._waiting = [token for line in lines for token in self._tokenizer.encode(line)]
        self._is_starting, self.prompts = True, []

    def __call__(self, tokens, logits):
        if self._is_starting:
            self.prompts.append(self._tokenizer.decode(tokens))
        wanted = self._waiting.pop(0)
        self._is_starting = wanted in self._tokenizer.stop_ids
        return np.asarray(logits) + 1e4 * (np.arange(len(logits)) == wanted)


@pytest.fixture(scope="module", params=WORDS)
def talking(request, talker):
    engine = strata_jax.load(talker(request.param), draft="none", **ROOMY)
    script = Script(engine.tokenizer)
    with engine, serving(engine, {"logits_processor": script, "thinking": True}) as clients:
        yield clients, script, WORDS[request.param]


def test_an_engine_streams_the_parts(talking):
    clients, script, words = talking
    script.expect(said := f"{words.thought}{words.start}雪.", words.end)
    *steps, last = clients.engine.stream("hi", thinking=True, logits_processor=script)
    result = last.result
    assert (result.text, result.thinking, result.answer, result.finish_reason) == (said, "Hm.", "雪.", "stop")
    assert [part[:2] for step in steps for part in step.parts][-2:] == [("answer", "雪"), ("answer", ".")]


def test_a_conversation_goes_on_after_a_call(talking):
    clients, script, words = talking
    script.expect(words.thought + words.call, f"{words.thought}{words.start}Mild.{words.end}")
    chat = clients.engine.chat(tools=[WEATHER], thinking=True, logits_processor=script)
    first = chat.send("hi")
    (call,) = first.tool_calls
    assert (first.finish_reason, first.thinking, call.arguments) == ("tool_calls", "Hm.", json.loads(CITY))
    second = chat.send({"role": "tool", "tool_call_id": call.id, "content": "17"})
    assert second.text == "Mild." and second.reused_tokens > first.prompt_tokens + len("Hm.")
    assert all(word in script.prompts[1] for word in ("Hm.", "12", "17"))


def test_a_tool_loop_through_the_server(talking):
    """Each family takes another protocol."""
    clients, script, words = talking
    protocol = list(TOOL_LOOPS)[list(WORDS.values()).index(words)]
    script.expect(words.thought + words.call, f"{words.thought}{words.start}Mild.{words.end}")
    calls = []

    def run(name, arguments):
        calls.append((name, arguments))
        return "17"

    answer = TOOL_LOOPS[protocol](clients, [WEATHER], "hi", run, stream=True)
    assert (answer, calls) == ("Mild.", CALLS) and "Hm." in script.prompts[1]


def test_a_begun_answer_is_continued(talking):
    clients, script, words = talking
    script.expect(f" is.{words.end}")
    messages = [USER, {"role": "assistant", "content": "It"}]
    message = clients.anthropic.messages.create(model="m", messages=messages, max_tokens=9)
    assert [block.text for block in message.content] == [" is."]
    assert script.prompts[0].endswith(f"{words.start}It")


def test_forced_drafts_change_no_token_of_harmony(load, talker):
    options = {"tools": [PICKY], "tool_choice": "picky", "thinking_budget": 2, "temperature": 1}
    serial, drafting = (
        load(talker("harmony"), draft=draft, **ROOMY).generate_batch(["hi"] * 2, seed=range(2), **options)
        for draft in ("none", "suffix")
    )
    assert [result.token_ids for result in serial] == [result.token_ids for result in drafting]
    assert all(result.tool_calls and result.counters.accepted for result in drafting)


@pytest.mark.parametrize(
    ("budget", "whole"), [(17, "雪が降る 🦊"), (15, "雪が降る ")], ids=["all", "half a fox"]
)
def test_characters_are_streamed_whole(load, budget, whole):
    engine, said = load("llama"), list("雪が降る 🦊".encode())
    options = {"max_tokens": budget, "logits_processor": scripted(said, 1)}
    pieces = [step.text for step in engine.stream([1], **options)]
    assert "".join(pieces) == engine.generate([1], **options).text == engine.tokenizer.decode(said[:budget])
    assert "".join(pieces[:-1]) == whole


@pytest.mark.parametrize("end", [tiny.IM_END, tiny.TURN, tiny.END_OF_TEXT])
def test_each_end_token_stops_and_is_not_printed(load, tmp_path, end):
    engine = load(tiny.build(tmp_path / "m.gguf", "llama", {"tokenizer.ggml.eot_token_id": tiny.TURN}))
    script = scripted([*b"ok", end, *b"!"], 1)
    result = engine.generate([1], logits_processor=script)
    assert (result.text, result.token_ids, result.finish_reason) == ("ok", [*b"ok"], "stop")
    assert engine.generate([1], logits_processor=script, ignore_eos=True, max_tokens=4).text == "ok!"


def test_options_reach_the_template(load, talker, capsys):
    def rendered(engine, prompt="hi", **options):
        return engine.tokenizer.decode(engine.render(prompt, **options))

    xml, granite = load(talker("xml")), load(talker("granite"))
    efforts = [
        rendered(xml, reasoning_effort=e).partition("<")[0] for e in ("minimal", "medium", "HIGH", "max")
    ]
    assert efforts == ["low", "low", "xhigh", "xhigh"]
    off = rendered(xml, thinking=False)
    assert rendered(xml, reasoning_effort="none") == off != rendered(xml)
    assert rendered(xml, template_args='{"enable_thinking": false}') == off
    assert rendered(granite, template_args={"date": datetime.date(2020, 2, 3)}).startswith("2020-02-03<")
    assert not capsys.readouterr().err
    rendered(granite, [USER, {"role": "assistant", "reasoning_content": "hm"}], reasoning_effort="low")
    assert [("reasoning_effort" in note, "thinking" in note) for note in granite.effective.notes] == [
        (True, False),
        (False, True),
    ]
