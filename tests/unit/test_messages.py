"""Messages as clients send them reach the model whole, or are refused by name."""

import json

import pydantic
import pytest

from strata_jax import StrataError
from strata_jax.api.options import Options
from strata_jax.text.template import ChatTemplate
from tests.support import families, tiny
from tests.support.families import TOKENIZER, WEATHER

TEMPLATES = {name: ChatTemplate(source, TOKENIZER) for name, source in families.TEMPLATES.items()}
TEMPLATES["plain"] = ChatTemplate(tiny.TEMPLATE, TOKENIZER)
USER = {"role": "user", "content": "hi"}


def shown(family, *messages, **variables):
    return TOKENIZER.decode(TEMPLATES[family].encode(messages, variables))


def called(arguments, **fields):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call], **fields}


class FromOpenAi(pydantic.BaseModel):
    role: str = "assistant"
    content: str | None = "ok"
    tool_calls: None = None
    audio: None = None


FLAT_CALL = {"role": "assistant", "tool_calls": [{"id": "1", "name": "weather", "arguments": {"days": 2}}]}
FILES = [{"type": "file", "name": "a"}, {"type": "text", "text": "b", "line": 3}]
SAME = {
    "parts": ({"role": "user", "content": [{"type": "text", "text": "h"}, "i"]}, USER | {"content": "h\ni"}),
    "developer": ({"role": "developer", "content": "x"}, {"role": "system", "content": "x"}),
    "letter case": ({"role": "User ", "content": "hi"}, USER),
    "null content": (called({}, content=None), called({}, content="")),
    "absent content": (called({}), called({}, content="")),
    "arguments as text": (called('{"days":\n 2}'), called({"days": 2})),
    "no arguments": (called(""), called({})),
    "a result's call": (FLAT_CALL, called({"days": 2})),
    "data from a tool": ({"role": "tool", "content": {"é": [1]}}, {"role": "tool", "content": '{"é": [1]}'}),
    "a marked part": (
        {
            "role": "tool",
            "content": [{"type": "text", "text": "a", "prompt_cache_breakpoint": {}, "_meta": {}}],
        },
        {"role": "tool", "content": "a"},
    ),
    "no data from a tool": ({"role": "tool", "content": []}, {"role": "tool", "content": "[]"}),
    "data with a type": ({"role": "tool", "content": FILES}, {"role": "tool", "content": json.dumps(FILES)}),
    "text beside data": (
        {"role": "tool", "content": [{"type": "text", "text": "a"}, FILES[0]]},
        {"role": "tool", "content": f"a\n{json.dumps(FILES[0])}"},
    ),
    "a call that was cut short": (called('{"days": 2, "city": "Ro'), called({"days": 2, "city": "Ro"})),
    "half an emoji": (
        called(r'{"city": "\ud83d \ud83d\ude00 \ude00 \\ud83d"}'),
        called({"city": "\ufffd 😀 \ufffd \\ud83d"}),
    ),
    "reasoning": (called({}, reasoning="hm"), called({}, reasoning_content="hm")),
    "a client's object": (FromOpenAi(), {"role": "assistant", "content": "ok"}),
}


@pytest.mark.parametrize("name", SAME)
def test_spellings_of_one_message(name):
    for family in families.TEMPLATES:
        given, plain = (shown(family, USER, message, USER) for message in SAME[name])
        assert given == plain != shown(family, USER, USER)


@pytest.mark.parametrize(
    ("family", "message", "cause"),
    [
        ("xml", {"role": "user", "content": [{"type": "image_url", "image_url": {}}]}, "type 'image_url'"),
        ("xml", {"role": "tool", "content": [{"type": "image", "source": {}}]}, "type 'image'"),
        ("xml", {"role": "user", "content": [{"type": "text"}]}, "needs text"),
        ("xml", {"role": "user", "content": 5}, "text or a list of parts"),
        ("xml", {"role": "user", "text": "hi"}, "needs a role and content"),
        ("plain", {"role": "", "content": "hi"}, "needs a role and content"),
        ("xml", {"role": "assistant", "function_call": {"name": "f"}}, "function_call"),
        ("xml", called('{"a": 1 "b": 2}'), "call to 'weather' is not valid JSON"),
        ("xml", called("[1]"), "must be a JSON object"),
        ("xml", {"role": "assistant", "tool_calls": [{}]}, "needs a name"),
        ("hermes", {"role": "critic", "content": "no"}, "role 'critic'"),
        ("plain", called({}), "no place for an assistant's tool_calls"),
    ],
)
def test_what_cannot_be_shown_is_refused_by_name(family, message, cause):
    with pytest.raises(StrataError, match=cause):
        shown(family, USER, message)


def test_a_template_that_shows_either_text_or_calls():
    template = ChatTemplate("{% for m in messages %}{{ m.tool_calls or m.content }}{% endfor %}", TOKENIZER)
    assert "weather" in TOKENIZER.decode(template.encode([USER, called({})]))
    with pytest.raises(StrataError, match="no place for text beside"):
        template.encode([USER, called({}, content="See.")])


def test_tools_need_a_template_that_shows_them():
    with pytest.raises(StrataError, match="does not ask for calls"):
        shown("plain", USER, tools=[WEATHER])
    blind = ChatTemplate(families.TEMPLATES["hermes"].replace("if tools", "if false"), TOKENIZER)
    with pytest.raises(StrataError, match="does not show them"):
        blind.encode([USER], {"tools": [WEATHER]})


def test_a_later_system_message_stays_in_place():
    first, late = ({"role": "system", "content": text} for text in ("first", "late"))
    assert shown("hermes", first, USER, late).count("<|im_start|>system") == 2
    assert shown("xml", first, USER, late) == shown("xml", first, USER, late | {"role": "user"})
    assert "system\nfirst\nlate<|im_end|>" in shown("xml", first, late, USER)


def test_calls_that_the_template_ignores_are_written_as_the_model_writes_them():
    ids = TEMPLATES["granite"].encode([USER, called({"city": "<|tool_call|>"}, content="See.")])
    assert (
        'See.\n<|tool_call|>[{"name": "weather", "arguments": {"city": "<|tool_call|>"}}]'
        in TOKENIZER.decode(ids)
    )
    assert ids.count(families.GRANITE_CALL) == 1


def test_marks_leave_no_trace_where_a_template_escapes_text():
    template = ChatTemplate("{{ messages[0].content | tojson(ensure_ascii=true) }}", TOKENIZER)
    assert TOKENIZER.decode(template.encode([{"role": "user", "content": "a <"}])) == '"a <"'


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": {"name": "f"}}, "tools must be a list"),
        ({"tools": "[{"}, "tools is not valid JSON"),
        ({"tools": [{"type": "web_search"}]}, "type 'web_search'"),
        ({"tools": [{"name": "a b"}]}, "needs a name"),
        ({"tools": [{"name": "f", "parameters": {"type": "string"}}]}, "schema of an object"),
        ({"tools": [{"name": "f", "parameters": {"default": {1}}}]}, "JSON has no set"),
        ({"tools": [WEATHER, WEATHER]}, "two tools have the name weather"),
        ({"tools": [WEATHER], "tool_choice": "wether"}, "did you mean 'weather'"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": [WEATHER], "ignore_eos": True}, "ignore_eos excludes tools"),
        ({"regex": "a", "json_schema": {}}, "only one of json_schema and regex"),
        ({"json_schema": "[]"}, "json_schema must be a JSON object"),
        ({"template_args": {"messages": []}}, "cannot set messages"),
        ({"template_args": {"date": "today"}}, "date 'today'"),
        ({"reasoning_effort": "huge"}, "reasoning_effort must be none, minimal"),
    ],
)
def test_bad_options_are_named(options, cause):
    with pytest.raises(StrataError, match=cause):
        Options(**options)
