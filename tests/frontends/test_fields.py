"""Each field that would change an answer is honoured, or refused by name; and what clients really send is taken."""

import json

import pytest

import strata_jax
from tests.support import families, tiny
from tests.support.common import ROOMY
from tests.support.families import WEATHER, function
from tests.support.schemas import EMAIL, PET, Pet
from tests.support.served import CHAT, COMPLETIONS, MESSAGES, PATHS, RESPONSES, USER, serving

ANY = {"messages": [USER], "input": "hi", "max_tokens": 1, "chat_template_kwargs": {"enable_thinking": False}}
PROMPTS = []


def noting(tokens, logits):
    PROMPTS.append(families.TOKENIZER.decode(tokens))
    return logits


@pytest.fixture(scope="module")
def server(talker):
    engine = strata_jax.load(talker("xml"), **ROOMY)
    with engine, serving(engine, {"logits_processor": noting, "temperature": 0}) as clients:
        yield clients


def post(server, path, **fields):
    PROMPTS.clear()
    usual = {"prompt": "hi", "max_tokens": 1} if path.endswith("/completions") and "chat" not in path else ANY
    return server.http.post(path, content=json.dumps(usual | fields))


def said(server, path, **fields):
    match post(server, path, **{"max_tokens": 99} | fields).raise_for_status().json():
        case {"choices": [{"text": text} | {"message": {"content": text}}]} | {"content": [{"text": text}]}:
            return text
        case {"output": [{"content": [{"text": text}]}]}:
            return text
    return ""


@pytest.mark.parametrize("path", PATHS)
def test_other_servers_fields_are_honoured(server, path):
    only_a, ends = [[ord("a"), 50]], {str(tiny.IM_END): 100, str(ord("a")): 50}
    assert said(server, path, logit_bias=only_a, n_predict=3, grammar="") == "aaa"
    assert said(server, path, logit_bias=ends, min_tokens=2) == "aa"
    assert said(server, path, logit_bias=[[ord("a"), False]], regex="[ab]{9}") == "b" * 9
    assert said(server, path, logit_bias=[["b", False], ["c", False]], regex="[ab]{9}c") == "a" * 9 + "c"
    assert said(server, path, guided_choice=['a"b', 'a"b']) == 'a"b'
    assert (
        said(server, path, structured_outputs={"regex": "yes"})
        == said(server, path, guided_regex="yes")
        == "yes"
    )
    assert Pet.model_validate_json(said(server, path, structured_outputs={"json": Pet.model_json_schema()}))


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_a_final_message_is_continued(server, path):
    begun = [USER, {"role": "assistant", "content": "It is"}]
    post(server, path, messages=begun, input=begun, continue_final_message=True, add_generation_prompt=False)
    assert PROMPTS[0].endswith("</think>\n\nIt is")


REFUSED = [
    {"repeat_last_n": 64, "repeat_penalty": 1.1},
    {"documents": [{"text": "a"}]},
    {"typical_p": 0.5},
    {"mirostat": 2},
    {"dry_multiplier": 0.8},
    {"xtc_probability": 0.5},
    {"top_n_sigma": 1},
    {"dynatemp_range": 0.5},
    {"samplers": ["top_k"]},
    {"bad_words": ["a"]},
    {"allowed_token_ids": [1]},
    {"use_beam_search": True},
    {"truncate_prompt_tokens": 5},
    {"add_generation_prompt": False},
    {"chat_template": "a"},
    {"web_search_options": {}},
    {"mcp_servers": [{}]},
    {"structured_outputs": {"structural_tag": "a"}},
]


@pytest.mark.parametrize("fields", REFUSED, ids=lambda fields: next(iter(fields)))
def test_the_others_are_refused_by_name(server, fields):
    for path in PATHS:
        reply = post(server, path, **fields)
        assert reply.status_code == 400 and next(iter(fields)) in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (RESPONSES, {"top_logprobs": 2}, "top_logprobs"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "include"),
        (RESPONSES, {"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        (RESPONSES, {"tools": [{"type": "shell"}]}, "'shell'"),
        (RESPONSES, {"tools": [{"type": "apply_patch"}]}, "'apply_patch'"),
        (RESPONSES, {"tools": [{"type": "custom", "name": "a"}] * 2}, "two tools"),
        (MESSAGES, {"tools": [{"type": "computer_20250124", "name": "computer"}]}, "'computer_20250124'"),
        (
            MESSAGES,
            {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}},
            "clear_tool_uses",
        ),
        (
            CHAT,
            {"json_schema": {"type": "null"}, "response_format": {"type": "json_object"}},
            "only one format",
        ),
    ],
)
def test_so_is_what_one_protocol_has(server, path, fields, cause):
    reply = post(server, path, **fields)
    assert reply.status_code == 400 and cause in reply.json()["error"]["message"]


@pytest.mark.parametrize("path", PATHS)
def test_values_that_change_nothing_are_taken(server, path):
    idle = {
        "typical_p": 1.0,
        "mirostat": 0,
        "repeat_last_n": 64,
        "bad_words": [],
        "top_n_sigma": -1,
        "audio": None,
    }
    assert post(server, path, unknown=1, **idle).is_success
    assert post(server, path.removeprefix("/v1")).is_success


def test_verbosity_ends_the_system_prompt(server):
    system = {"role": "system", "content": "Help."}
    for path, fields in {
        CHAT: {"messages": [system, USER], "verbosity": "low"},
        RESPONSES: {"instructions": "Help.", "text": {"verbosity": "low"}},
    }.items():
        assert (
            post(server, path, **fields).is_success
            and "Help.\nKeep your answers brief.<|im_end|>" in PROMPTS[0]
        )


def test_documents_reach_a_template_that_shows_them(load, tmp_path):
    path = tiny.build(tmp_path / "m.gguf", "llama", {"tokenizer.chat_template": "{{ documents[0].text }}"})
    with serving(load(path), {"logits_processor": noting}) as server:
        assert post(server, CHAT, documents=[{"text": "a page"}]).is_success and PROMPTS == ["a page"]


def test_a_client_can_have_earlier_thinking_dropped(server):
    def kept(path, **fields):
        post(server, path, **fields).raise_for_status()
        return "Hm." in PROMPTS[0]

    messages = [USER, {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}]}, USER]
    for keep, is_kept in [("all", True), ({"type": "thinking_turns", "value": 1}, False)]:
        edits = {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}
        assert kept(MESSAGES, messages=messages, context_management=edits) == is_kept
    items = [USER, {"type": "reasoning", "content": "Hm."}, USER]
    assert kept(RESPONSES, input=items) and not kept(
        RESPONSES, input=items, reasoning={"context": "current_turn"}
    )


@pytest.mark.parametrize(
    ("result", "text"),
    [
        ([], "[]"),
        ([{"type": "row", "id": 1}], '[{"type": "row", "id": 1}]'),
        ([{"type": "tool_reference", "tool_name": "f"}], '[{"type": "tool_reference", "tool_name": "f"}]'),
        ("half \ud83d", "half \ufffd"),
    ],
)
def test_a_tools_result_reaches_the_model(server, result, text):
    for path, fields in {
        CHAT: {"messages": [USER, {"role": "tool", "content": result}]},
        RESPONSES: {"input": [USER, {"type": "function_call_output", "output": result}]},
        MESSAGES: {"messages": [USER | {"content": [{"type": "tool_result", "content": result}]}]},
    }.items():
        assert post(server, path, **fields).is_success and f"tool\n{text}<|im_end|>" in PROMPTS[0]


def test_allowed_tools(server):
    keys = {"max_tokens": 300, "parallel_tool_calls": False}
    some = {"mode": "required", "tools": [{"type": "function", "function": {"name": "pet"}}]}
    reply = post(
        server,
        CHAT,
        tools=[WEATHER, PET],
        tool_choice={"type": "allowed_tools", "allowed_tools": some},
        **keys,
    )
    assert reply.json()["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "pet"
    assert "weather" in PROMPTS[0]
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "pet"}]}
    flat = [{"type": "function", **tool["function"]} for tool in (WEATHER, {"function": PET})]
    assert (
        post(server, RESPONSES, tools=flat, tool_choice=choice, **keys).json()["output"][0]["name"] == "pet"
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", PATHS)
def test_a_reply_names_a_pattern_that_was_not_enforced(server, path, stream):
    tool = function("mail", to=EMAIL)["function"]
    tools = {"tools": [{"type": "function", "input_schema": tool["parameters"], **tool}]}
    reply = post(server, path, stream=stream, **{"json_schema": EMAIL} if path == COMPLETIONS else tools)
    first = json.loads(reply.text.partition("data: ")[2].partition("\n")[0]) if stream else reply.json()
    (warning,) = first.get("response", first.get("message", first))["warnings"]
    assert "(?!" in warning


def test_the_options_of_tokenize(server):
    def tokenize(**fields):
        return server.http.post("/tokenize", json=fields).raise_for_status().json()

    assert tokenize(content="<think>", parse_special=False)["tokens"] == [
        *b"<th",
        tiny.TOKENS.index("in"),
        *b"k>",
    ]
    pieces = [
        {"id": 0xC3, "piece": [0xC3]},
        {"id": 0xA9, "piece": [0xA9]},
        {"id": tiny.THINK, "piece": "<think>"},
    ]
    assert tokenize(content="é<think>", with_pieces=True)["tokens"] == pieces
    assert tokenize(prompt=" the", return_token_strs=True)["token_strs"] == ["Ġthe"]
    whole = server.engine.render([USER], tools=[WEATHER])
    assert tokenize(messages=[USER], tools=[WEATHER])["tokens"] == whole
    unanswered = tokenize(messages=[USER], tools=[WEATHER], add_generation_prompt=False)["tokens"]
    assert server.engine.tokenizer.decode(whole[len(unanswered) :]) == "<|im_start|>assistant\n<think>\n"
