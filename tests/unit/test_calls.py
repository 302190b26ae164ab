"""Calls are read alike however the text is cut, and whatever the grammar allows is read as a valid call."""

import itertools
import json

import hypothesis
import hypothesis.strategies as st
import jsonschema
import numpy as np
import pytest

from strata_jax import StrataError
from strata_jax.text.calls.syntax import CallReader
from tests.support import tiny
from tests.support.calls import CALLS, SYNTAXES, TAGS, allows, matcher, read, read_under_every_cut, toolbox
from tests.support.families import TOKENIZER, WEATHER, function
from tests.support.schemas import EMAIL, PICKY, SHORT


@pytest.mark.parametrize("family", SYNTAXES)
def test_written_calls_are_read_back(family):
    syntax = SYNTAXES[family]
    assert read_under_every_cut(syntax, f"Let me see.\n\n{syntax.written(CALLS)}\n") == ("Let me see.", CALLS)


@pytest.mark.parametrize("family", SYNTAXES)
def test_what_is_no_call_stays_text(family):
    syntax = SYNTAXES[family]
    for text in (
        "Use <tool_call> or <|tool_call|> so.\n",
        "a <tool",
        syntax.written([{"name": "x", "arguments": {}}]),
    ):
        assert read_under_every_cut(syntax, text) == (text, [])


@pytest.mark.parametrize("family", SYNTAXES)
def test_a_call_is_named_first_and_grows(family):
    syntax = SYNTAXES[family]
    text = syntax.written([{"name": "edit", "arguments": {"text": "abcd"}}])
    reader = CallReader(syntax, toolbox().tools)
    start = text[: text.index("cd")]
    assert [part[:2] for part in reader.feed(start)] == [("call", "edit"), ("arguments", '{"text": "ab')]
    for length in range(len(syntax.opening), len(start) + 1):  # cut short
        assert read(syntax, ["Hm.", start[:length]])[:2] == ("Hm.", [])


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("granite", '<tool_call> [\n {"arguments": {"days": 2}, "name": "weather"}\n]'),
        ("hermes", '<tool_call>{"name":"weather","arguments":{"days":2}}</tool_call>'),
        ("hermes", '<tool_call>\n{"name": "weather", "arguments": {"days": 2}}\n</tool'),
        ("xml", "<tool_call><function=weather><parameter=days>2</parameter>\n</function>\n</tool_call>"),
        ("glm", "<tool_call>weather\n<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>"),
        ("gemma", '<|tool_call>call:weather{ <|"|>days<|"|>: 2 }<tool_call|>'),
    ],
)
def test_other_spellings(family, text):
    assert read_under_every_cut(SYNTAXES[family], text) == (
        "",
        [{"name": "weather", "arguments": {"days": 2}}],
    )


UNTAGGED = "<function=weather>\n<parameter=city>\n12\n</parameter>\n</function>"


@pytest.mark.parametrize("before", ["", "See.\n\n", "See. "])
@pytest.mark.parametrize(
    ("after", "rest", "count"),
    [
        ("", "", 1),
        ("\n\n", "", 1),
        ("\n</tool_call>", "", 1),
        ("\nSo.", "\nSo.", 1),
        (f"\n\n{UNTAGGED}", "", 2),
    ],
    ids=["nothing", "space", "the closing tag", "text", "another"],
)
def test_a_call_of_qwens_may_lack_its_tags(before, after, rest, count):
    text, call = before + UNTAGGED + after, {"name": "weather", "arguments": {"city": "12"}}
    assert read_under_every_cut(SYNTAXES["xml"], text) == (before.strip() + rest, [call] * count)
    assert allows("xml", toolbox(), text)
    assert not allows("xml", toolbox(), text.replace("city", "days"))  # which leaves out a required one


def test_a_call_with_no_tags_that_ends_too_soon_is_brought_back():
    box = toolbox(function("f", ["a"], a={"type": "string"}, b={"type": "string"}), parallel=False)
    begun = "<function=f>\n<parameter=b>\n2\n</parameter>\n</function>"
    text = f"{begun}\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"
    assert allows("xml", box, text) and not allows("xml", box, begun)
    assert read_under_every_cut(SYNTAXES["xml"], text, box) == (
        "",
        [{"name": "f", "arguments": {"a": "1", "b": "2"}}],
    )


def test_another_functions_name_stays_text():
    text = UNTAGGED.replace("weather", "NAME")
    assert read_under_every_cut(SYNTAXES["xml"], text) == (text, []) and allows("xml", toolbox(), text)


@pytest.mark.parametrize("family", ["xml", "glm"])
@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": ["string", "null"]}, "None", None),
        ({"type": "string", "nullable": True}, "None", None),
        ({}, "False", False),
        ({"type": "boolean"}, "True", True),
        ({"type": ["integer", "null"]}, "None", None),
        ({"type": "string"}, "None", "None"),
        ({"enum": ["None", None]}, "None", "None"),
        ({"anyOf": [{"type": "string"}, {"const": True}]}, "False", "False"),
    ],
)
def test_values_as_python_spells_them(family, schema, text, value):
    box, syntax = toolbox(function("f", x=schema)), SYNTAXES[family]
    written = syntax.written([{"name": "f", "arguments": {"x": text}}])
    (call,) = read_under_every_cut(syntax, written, box)[1]
    assert repr(call["arguments"]["x"]) == repr(value) and allows(family, box, written)


@pytest.mark.parametrize("family", SYNTAXES)
def test_a_look_ahead_lifts_only_its_own_pattern(family):
    def passes(**arguments):
        return allows(family, box, SYNTAXES[family].written([{"name": "f", "arguments": arguments}]))

    code = {"type": "string", "pattern": r"^\d$"}
    box = toolbox(function("f", ["default"], default=EMAIL, code=code, pattern={"const": EMAIL}))
    assert passes(default="a", code="1") and passes(default="a", pattern=EMAIL)
    assert not (passes(code="1") or passes(default="a", code="x") or passes(default="a" * 9))
    assert matcher(family, box, notes := []) and ["(?!" in note for note in notes] == [True]


WORDS = [
    "<tool_call>",
    "</tool_call>",
    "<function=edit>",
    "<parameter=text>",
    "</parameter>\n",
    "</function>\n",
]
WORDS += ['{"name": "edit"', ', "arguments": ', *'{}[]"\\\n a,<']
WORDS += ["<arg_key>count</arg_key><arg_value>", "</arg_value>", '<|"|>', "a:", "<tool_call|>"]


@pytest.mark.parametrize("family", SYNTAXES)
@hypothesis.settings(max_examples=40)
@hypothesis.given(words=st.lists(st.sampled_from(WORDS), max_size=12), opens=st.integers(0, 50))
def test_any_text_is_read_alike_however_it_is_cut(family, words, opens):
    syntax = SYNTAXES[family]
    pieces = [syntax.written(CALLS[1:2])[:opens], *words]
    assert read(syntax, pieces) == read(syntax, "".join(pieces)) == read(syntax, ["".join(pieces)])


@pytest.mark.parametrize(("family", "parallel"), list(itertools.product(SYNTAXES, [True, False])))
def test_a_random_walk_through_the_grammar_makes_valid_calls(family, parallel):
    box = toolbox(
        PICKY, function("none"), function("say", ["text"], text=SHORT), choice="required", parallel=parallel
    )
    fresh = matcher(family, box, notes := [])
    assert not notes
    rng = np.random.default_rng(0)
    seen, most, wanted = set(), 0, {*box.tools, *PICKY["function"]["parameters"]["properties"]}
    for walks in range(40):
        if seen >= wanted and (most > 1) == parallel and walks >= 10:
            break
        walker, tokens = fresh.deep_copy(), []
        while not tokens or tokens[-1] not in TOKENIZER.stop_ids:
            allowed = np.flatnonzero(np.frombuffer(walker.compute_logit_bias(), np.uint8))
            tokens.append(int(rng.choice(allowed)))
            assert walker.consume_token(tokens[-1]) and len(tokens) < 5000, TOKENIZER.decode(tokens)[:400]
        answer, calls, _ = read(SYNTAXES[family], [TOKENIZER.decode(tokens[:-1])], box)
        assert calls and not answer
        for call in calls:
            jsonschema.validate(call["arguments"], box.tools[call["name"]].parameters)
            seen |= {call["name"], *call["arguments"]}
        most = max(most, len(calls))
    assert seen >= wanted and (most > 1) == parallel


@pytest.mark.parametrize("family", SYNTAXES)
def test_what_the_grammar_lets_through(family):
    def written(name="weather", **arguments):
        return SYNTAXES[family].written([{"name": name, "arguments": arguments}])

    good, auto, none = written(city=TAGS, days=2), toolbox(), toolbox(choice="none")
    assert all(allows(family, auto, text) for text in (good, f"Wait.\n{good}", "No.", ""))
    assert allows(family, auto, f"I mention <tool_call> here.\n{good}") == (family != "glm")
    bad = [
        written(days=2),
        written(city="a", days="x"),
        written(city="a", more=1),
        written("other"),
        good[:-1],
    ]
    assert not any(allows(family, auto, text) for text in bad)
    assert allows(family, none, "No.") and not allows(family, none, good)
    assert not allows(family, toolbox(choice="required"), "No.")
    assert not allows(family, toolbox(choice="edit"), good)
    assert allows(family, toolbox(choice="edit"), written("edit"))
    assert allows(family, toolbox({"name": "any"}), written("any", x="1"))
    assert not allows(family, auto, "a<|im_start|>")
    assert family in ("hermes", "granite") or allows(family, auto, written(days=2, city="a"))


@pytest.mark.parametrize(
    ("begun", "forced", "rest"),
    [
        (
            "b>\n2\n</parameter>\n</function>\n<",
            "parameter=a>\n",
            "1\n</parameter>\n</function>\n</tool_call>",
        ),
        (
            "a>\n1\n</parameter>\n<parameter=b>\n2\n</parameter>\n<parameter=",
            ">\n</function>\n</tool_call>",
            "",
        ),
    ],
    ids=["closed too soon", "one parameter too many"],
)
def test_xml_that_strays_after_free_text_is_brought_back(begun, forced, rest):
    box = toolbox(function("f", ["a"], a={"type": "string"}, b={"type": "string"}))
    walker, begun = matcher("xml", box), f"<tool_call>\n<function=f>\n<parameter={begun}"
    assert walker.consume_tokens(list(begun.encode())) and walker.compute_ff_bytes() == forced.encode()
    text = begun + forced + rest
    assert allows("xml", box, text)
    assert read_under_every_cut(SYNTAXES["xml"], text, box) == (
        "",
        [{"name": "f", "arguments": {"a": "1", "b": "2"}}],
    )


@pytest.mark.parametrize("family", SYNTAXES)
@pytest.mark.parametrize(
    "rule", [{"type": "array", "uniqueItems": True}, {"type": "string", "pattern": "(?!a)b"}]
)
def test_a_rule_that_cannot_be_enforced_is_noted_or_refused(family, rule):
    odd, notes = function("odd", x=rule), []
    assert matcher(family, toolbox(odd, WEATHER), notes) and "cannot be enforced" in notes[0]
    assert not allows(family, toolbox(odd, WEATHER), SYNTAXES[family].written(CALLS[-1:]))
    with pytest.raises(StrataError, match="schema of the tool odd cannot be used"):
        matcher(family, toolbox(odd["function"] | {"strict": True}))


@pytest.mark.parametrize("family", SYNTAXES)
@pytest.mark.parametrize(
    ("parameters", "good", "bad"),
    [
        (
            {"$ref": "#/$defs/a", "$defs": {"a": WEATHER["function"]["parameters"]}},
            {"city": "1"},
            {"days": 1},
        ),
        ({"additionalProperties": {"type": "string", "maxLength": 2}}, {"a": "12", "b": ""}, {"a": "123"}),
        ({"properties": {"a": {"enum": [1]}}, "additionalProperties": True}, {"a": 1, "b": 2}, {"a": 2}),
        ({"properties": {"a": {"type": "string", "pattern": r"^\d\$"}}}, {"a": "5$ x"}, {"a": "5"}),
    ],
)
def test_less_usual_schemas(family, parameters, good, bad):
    box, syntax = toolbox({"name": "f", "parameters": parameters, "strict": True}), SYNTAXES[family]
    good, bad = ([{"name": "f", "arguments": arguments}] for arguments in (good, bad))
    assert allows(family, box, syntax.written(good)) and not allows(family, box, syntax.written(bad))
    assert read(syntax, [syntax.written(good)], box)[1] == good


@pytest.mark.parametrize("family", ["xml", "glm", "gemma"])
def test_what_is_not_json_says_that_it_cannot_relate_parameters(family):
    tool, notes = {"name": "f", "parameters": {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}}, []
    assert matcher(family, toolbox(tool), notes) and notes
    with pytest.raises(StrataError, match="anyOf cannot be enforced"):
        matcher(family, toolbox(tool | {"strict": True}))


TREE = {
    "type": "object",
    "properties": {
        "a:b": {"type": "array", "items": {"type": "integer", "minimum": 1}, "minItems": 2, "maxItems": 3},
        "below": {"type": "array", "items": {"$ref": "#"}},
        "pair": {"const": {"x": ["y"]}},
        "any": {},
    },
}


@pytest.mark.parametrize(
    ("arguments", "is_valid"),
    [
        ({"below": [{"below": []}, {"a:b": [1, 2, 3]}], "pair": {"x": ["y"]}}, True),
        ({"any": {"http://a": [None, {}, -1.5, "</arg_value>\\", '"'], "": True}}, True),
        ({"below": [{"a:b": [1]}]}, False),
        ({"below": [{"a:b": [1, 2, 3, 4]}]}, False),
        ({"a:b": [1, 0]}, False),
        ({"pair": {"x": []}}, False),
        ({"below": [{"other": 1}]}, False),
    ],
)
def test_gemma_holds_values_at_any_depth(arguments, is_valid):
    box = toolbox({"name": "f", "parameters": TREE, "strict": True})
    calls = [{"name": "f", "arguments": arguments}]
    text = SYNTAXES["gemma"].written(calls)
    assert allows("gemma", box, text) == is_valid
    assert read_under_every_cut(SYNTAXES["gemma"], text, box) == ("", calls)


@pytest.mark.parametrize(
    ("keyword", "rule"),
    [
        ("oneOf", {"oneOf": [{"type": "integer"}, {"type": "number"}]}),
        ("anyOf", {"required": ["a"], "anyOf": [{"required": ["b"]}]}),
        ("minProperties", {"items": {"minProperties": 1}}),
        ("maxItems", {"maxItems": 257}),
    ],
)
def test_gemma_names_a_nested_rule_that_it_cannot_enforce(keyword, rule):
    with pytest.raises(StrataError, match=f"{keyword} cannot be enforced"):
        matcher("gemma", toolbox(function("f", x=rule)["function"] | {"strict": True}))


def test_gemma_reads_a_call_that_nests_without_end():
    assert read(SYNTAXES["gemma"], ["<|tool_call>call:edit{items:" + "[" * 5000])[:2] == ("", [])


def test_glm_lets_json_hold_a_closing_tag():
    calls = [{"name": "edit", "arguments": {"items": ['\\"</arg_value>'], "count": 1}}]
    text = SYNTAXES["glm"].written(calls)
    assert allows("glm", toolbox(), text) and read_under_every_cut(SYNTAXES["glm"], text) == ("", calls)


GLM_COUNT = "<arg_key>count</arg_key><arg_value>1</arg_value>"


@pytest.mark.parametrize(
    ("family", "begun", "again", "end"),
    [
        ("gemma", "<|tool_call>call:edit{count:1", ",count:2", "}<tool_call|>"),
        ("glm", f"<tool_call>edit{GLM_COUNT}", GLM_COUNT, "</tool_call>"),
    ],
    ids=["gemma", "glm"],
)
def test_a_parameter_comes_once(family, begun, again, end):
    assert allows(family, toolbox(), begun + end)
    assert not allows(family, toolbox(), begun + again + end)


KEYWORDS = ["type", "enum", "const", "$ref", "anyOf", "allOf", "pattern", "maxLength", "properties"]
JSON = st.recursive(
    st.sampled_from([None, True, 1, -1, 1.5, "string", "object", "#", "#/properties/x", "a/\n", ""]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS), inner),
    max_leaves=6,
)


@hypothesis.settings(max_examples=60)
@hypothesis.given(schema=JSON)
def test_no_schema_of_a_tool_stops_a_request(schema):
    box = toolbox(function("odd", x=schema))
    for family, syntax in SYNTAXES.items():
        assert matcher(family, box).try_consume_tokens([*b"ok", tiny.IM_END]) >= 2
        text = syntax.written([{"name": "odd", "arguments": {"x": json.dumps(schema)}}])
        _, calls, _ = read(syntax, [text], box)
        assert [call["name"] for call in calls] == ["odd"]
