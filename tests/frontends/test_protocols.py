"""The official clients against a real server. Its tiny model is told what to say, and its grammar still holds."""

import json

import anthropic
import numpy as np
import openai
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

import strata_jax
from strata_jax.text.dialect import syntax_of
from tests.support import families, tiny
from tests.support.common import ROOMY
from tests.support.families import WEATHER, saying
from tests.support.schemas import Pet
from tests.support.served import TOOL_LOOPS, USER, serving

CONTEXT = ROOMY["context"]
FLAT = {"type": "function", "input_schema": WEATHER["function"]["parameters"], **WEATHER["function"]}
SCRIPT = {}  # what the model says when its prompt has the key; with none, it is free
PROMPTS = []  # those that it answered from the script


def follow_the_script(tokens, logits):
    text = families.TOKENIZER.decode(tokens)
    said = next((line for cue, line in SCRIPT.items() if cue in text), None)
    if said is None:
        return logits

    def answer(prompt):
        PROMPTS.append(prompt)
        return said

    return saying(answer)(tokens, logits)


def calling(name, **arguments):
    return syntax_of(families.TEMPLATES["xml"]).written([{"name": name, "arguments": arguments}])


def thinking(thought, then):
    return f"<think>\n{thought}\n</think>\n\n{then}"


@pytest.fixture(scope="module")
def running(talker):
    engine = strata_jax.load(talker("xml"), **ROOMY)
    with engine, serving(engine, {"logits_processor": follow_the_script}) as clients:
        yield clients


@pytest.fixture
def server(running):
    SCRIPT.clear()
    return running


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("protocol", TOOL_LOOPS)
def test_a_tool_loop(server, protocol, stream):
    first = [calling("weather", city="12", days=3), calling("weather", city="a\n</parameter>")]
    SCRIPT["result 3"] = thinking("Done.", "Mild.")
    SCRIPT["result 2"] = thinking("More.", calling("weather", city="c"))
    SCRIPT["Weather?"] = thinking("Hm.", "Let me see.\n" + "\n".join(first))
    calls = []

    def run(name, arguments):
        calls.append((name, arguments))
        return f"result {len(calls)}"

    assert TOOL_LOOPS[protocol](server, [WEATHER], "Weather?", run, stream) == "Mild."
    wanted = [{"city": "12", "days": 3}, {"city": "a\n</parameter>"}, {"city": "c"}]
    assert calls == [("weather", arguments) for arguments in wanted]
    history = [
        "system\nBe brief.",
        "user\nWeather?",
        "assistant\n" + thinking("Hm.", "Let me see." + "".join(first)),
        "tool\nresult 1",
        "tool\nresult 2",
        "assistant\n" + SCRIPT["result 2"],
        "tool\nresult 3",
    ]
    assert PROMPTS[-1].endswith("".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in history))


def events(server, path, body):
    lines = server.http.post(path, json=body | {"stream": True}).text.splitlines()
    payloads = [line.removeprefix("data: ") for line in lines if line.startswith("data:")]
    return [payload if payload == "[DONE]" else json.loads(payload) for payload in payloads]


def test_the_shape_of_a_chat_stream(server):
    SCRIPT["hi"] = thinking("Hm.", calling("weather", city="ab"))
    body = {"messages": [USER], "tools": [WEATHER], "stream_options": {"include_usage": True}, "unknown": 1}
    *chunks, last, usage, done = events(server, "/v1/chat/completions", body)
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == "Hm."
    first, *pieces = [delta["tool_calls"][0] for delta in deltas if "tool_calls" in delta]
    assert (first["index"], first["function"]["name"], first["id"][:5]) == (0, "weather", "call_")
    assert len(pieces) > 3 and "".join(piece["function"]["arguments"] for piece in pieces) == '{"city": "ab"}'
    assert (last["choices"][0]["finish_reason"], usage["choices"], done) == ("tool_calls", [], "[DONE]")
    assert usage["usage"]["prompt_tokens"] == len(server.engine.render([USER], tools=[WEATHER]))


def test_the_shape_of_a_messages_stream(server):
    SCRIPT["hi"] = thinking("a", "b")
    seen = [
        e.get("delta", {}).get("type", e["type"])
        for e in events(server, "/v1/messages", {"messages": [USER]})
    ]
    thought = ["content_block_start", "thinking_delta", "signature_delta", "content_block_stop"]
    text = ["content_block_start", "text_delta", "content_block_stop"]
    assert seen == ["message_start", *thought, *text, "message_delta", "message_stop"]


def test_custom_tools_and_namespaces(server):
    SCRIPT["hi"] = thinking("a", calling("patch", input="*** x") + calling("mcp.weather", city="b"))
    spaced = {"type": "namespace", "name": "mcp", "tools": [{"type": "function", **WEATHER["function"]}]}
    body = {"input": "hi", "tools": [{"type": "custom", "name": "patch"}, spaced, {"type": "web_search"}]}
    streamed = events(server, "/v1/responses", body)
    assert [event["sequence_number"] for event in streamed] == list(range(len(streamed)))
    items = [event["item"] for event in streamed if event["type"] == "response.output_item.done"]
    assert items == streamed[-1]["response"]["output"]
    assert items[1].items() >= {"type": "custom_tool_call", "name": "patch", "input": "*** x"}.items()
    assert items[2].items() >= {"type": "function_call", "namespace": "mcp", "name": "weather"}.items()
    outputs = [
        {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": "ok"} for item in items[1:]
    ]
    server.http.post("/v1/responses", json=body | {"input": [USER, *items, *outputs]}).raise_for_status()
    assert SCRIPT["hi"] in PROMPTS[-1] and "web_search" not in PROMPTS[-1]


def test_a_call_that_is_cut_short_is_not_offered_to_run(server):
    SCRIPT["hi"] = thinking("a", calling("weather", city="x" * 99))
    body = {"messages": [USER], "input": "hi", "tools": [FLAT], "max_tokens": 60}
    (choice,) = server.http.post("/v1/chat/completions", json=body).json()["choices"]
    assert choice["finish_reason"] == "length" and "tool_calls" not in choice["message"]
    message = server.http.post("/v1/messages", json=body).json()
    assert message["stop_reason"] == "max_tokens"
    assert [block["type"] for block in message["content"]] == ["thinking"]
    streamed = events(server, "/v1/responses", body)
    done = [event["item"]["type"] for event in streamed if event["type"] == "response.output_item.done"]
    assert (streamed[-1]["type"], done) == ("response.incomplete", ["reasoning"])


def test_a_call_that_was_cut_short_can_be_sent_back(server):
    SCRIPT["hi"] = thinking("a", calling("weather", city="x" * 99))
    body = {"messages": [USER], "tools": [WEATHER], "max_tokens": 60}
    *chunks, _ = events(server, "/v1/chat/completions", body)
    pieces = [
        call["function"] for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", [])
    ]
    call = {"name": "weather", "arguments": "".join(piece["arguments"] for piece in pieces)}
    assert call["arguments"].endswith("xx")
    later = {
        "messages": [USER, {"role": "assistant", "tool_calls": [{"id": "1", "function": call}]}, USER],
        "input": [USER, {"type": "function_call", **call}, USER],
        "max_tokens": 1,
    }
    for path in ("/v1/chat/completions", "/v1/responses"):
        PROMPTS.clear()
        assert server.http.post(path, json=later).is_success and "xx\n</parameter>" in PROMPTS[0]


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [("bash_20250124", {"command": "ls"}), ("text_editor_20250728", {"command": "view", "path": "a"})],
)
def test_anthropics_own_tools_are_offered(server, kind, arguments):
    tools = [{"type": kind, "name": "f"}, {"type": "web_search_20250305", "name": "web_search"}]
    SCRIPT["hi"] = thinking("", calling("f", **arguments))
    message = server.anthropic.messages.create(model="m", max_tokens=200, messages=[USER], tools=tools)
    assert [(block.name, block.input) for block in message.content] == [("f", arguments)]
    assert ["web_search" in warning for warning in message.warnings] == [True]


# The SDK's types of each protocol's reply and events, and the keys that its specification requires beyond those.
TYPES = {
    "/v1/chat/completions": (ChatCompletion, ChatCompletionChunk, ["refusal", "logprobs"]),
    "/v1/responses": (Response, ResponseStreamEvent, ["instructions", "metadata", "temperature", "top_p"]),
    "/v1/messages": (
        Message,
        RawMessageStreamEvent,
        ["citations", "container", "server_tool_use", "service_tier"],
    ),
}


@pytest.mark.parametrize("most", [200, 60], ids=["whole", "cut short"])
@pytest.mark.parametrize("path", TYPES)
def test_replies_and_events_have_the_sdks_types(server, path, most):
    SCRIPT["hi"] = thinking("Hm.", "See." + calling("weather", city="x" * 30))
    body = {"messages": [USER], "input": "hi", "tools": [FLAT], "max_tokens": most, "logprobs": True}
    body["stream_options"] = {"include_usage": True}
    if path == "/v1/responses":
        SCRIPT["hi"] = thinking("Hm.", "See." + calling("patch", input="a") + calling("n.weather", city="b"))
        body["tools"] = [
            {"type": "custom", "name": "patch"},
            {"type": "namespace", "name": "n", "tools": [FLAT]},
        ]
    whole, event, required = TYPES[path]
    reply = server.http.post(path, json=body).text
    whole.model_validate_json(reply, strict=True)
    assert all(f'"{key}":' in reply for key in required)
    adapter = pydantic.TypeAdapter(event)
    for each in events(server, path, body):
        assert each == "[DONE]" or adapter.validate_json(json.dumps(each), strict=True)


def test_lookups_and_errors_have_the_sdks_types(server):
    for kind in (openai.types.Model, anthropic.types.ModelInfo):
        kind.model_validate_json(server.http.get("/v1/models/m").text, strict=True)
    for content in (b"{}", b" " * (33 << 20)):
        reply = server.http.post("/v1/messages", content=content)
        anthropic.types.ErrorResponse.model_validate_json(reply.text, strict=True)


def test_formats(server):
    keys = {"model": "m", "extra_body": {"thinking_budget": 2}}
    chat = server.openai.chat.completions.parse(messages=[USER], response_format=Pet, **keys)
    response = server.openai.responses.parse(input="hi", text_format=Pet, **keys)
    message = server.anthropic.messages.parse(messages=[USER], output_format=Pet, max_tokens=99, **keys)
    parsed = chat.choices[0].message.parsed, response.output_parsed, message.parsed_output
    assert all(isinstance(each, Pet) for each in parsed)


@pytest.mark.parametrize(
    ("path", "control", "options"),
    [
        ("chat/completions", {"reasoning_effort": "max"}, {"reasoning_effort": "xhigh"}),
        ("chat/completions", {"chat_template_kwargs": {"enable_thinking": False}}, {"thinking": False}),
        ("responses", {"reasoning": {"effort": "none"}}, {"thinking": False}),
        ("messages", {"thinking": {"type": "disabled"}}, {"thinking": False}),
        ("messages", {"output_config": {"effort": "medium"}}, {"reasoning_effort": "low"}),
    ],
)
def test_controls_of_thinking(server, path, control, options):
    body = {"messages": [USER], "input": "hi", "max_tokens": 1, "cache_prompt": False} | control
    usage = server.http.post(f"/v1/{path}", json=body).json()["usage"]
    length = usage.get("prompt_tokens") or usage["input_tokens"]
    assert length == len(server.engine.render("hi", **options)) != len(server.engine.render("hi"))


def test_budget_stops_and_prefill_in_messages(server):
    def ask(messages=(USER,), **keys):
        return server.anthropic.messages.create(model="m", max_tokens=30, messages=messages, **keys)

    SCRIPT["hi"] = thinking("a;cdef", "one;two")
    message = ask(stop_sequences=[";"])
    assert (message.content[0].thinking, message.content[1].text) == ("a;cdef", "one")
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", ";")
    assert ask(thinking={"type": "enabled", "budget_tokens": 3}).content[0].thinking == "a;c"
    SCRIPT["hi"] = thinking("", "one;two")
    begun = [USER, {"role": "assistant", "content": "one"}]
    message = ask(begun)
    counted = server.anthropic.messages.count_tokens(model="m", messages=begun).input_tokens
    assert message.content[0].text == ";two"
    assert counted == message.usage.input_tokens + message.usage.cache_read_input_tokens
    long = [USER | {"content": "x" * 40 * CONTEXT}]
    assert server.anthropic.messages.count_tokens(model="m", messages=long).input_tokens > 40 * CONTEXT


def test_choices_seeds_and_logprobs(server):
    keys = {"model": "m", "messages": [USER], "max_completion_tokens": 8, "reasoning_effort": "none"}
    reply = server.openai.chat.completions.create(n=3, seed=5, logprobs=True, top_logprobs=2, **keys)
    options = {"max_tokens": 8, "thinking": False, "temperature": 1, "top_logprobs": 2}
    wanted = server.engine.generate_batch(["hi"] * 3, seed=[5, 6, 7], **options)
    for choice, want in zip(reply.choices, wanted, strict=True):
        assert choice.message.content == want.text
        assert [entry.logprob for entry in choice.logprobs.content] == want.logprobs
        runners_up = [entry.top_logprobs[1].logprob for entry in choice.logprobs.content]
        assert runners_up == [logprob for _, (_, logprob) in want.top_logprobs]
    assert reply.usage.prompt_tokens == wanted[0].prompt_tokens
    assert reply.usage.completion_tokens == sum(len(want.token_ids) for want in wanted)
    unseeded = [server.openai.chat.completions.create(n=2, **keys).choices for _ in range(2)]
    assert len({choice.message.content for choices in unseeded for choice in choices}) == 4
    biased = server.openai.chat.completions.create(logit_bias={ord("q"): 100}, **keys)
    assert biased.choices[0].message.content == "q" * 8


@pytest.mark.parametrize("stream", [False, True])
def test_completions_score_their_prompts(server, stream):
    prompts, engine = [tiny.PROMPT.tolist() * 2, [*b"short"]], server.engine
    keys = {"model": "m", "prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    reply = server.openai.completions.create(stream=stream, **keys)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    for index, prompt in enumerate(prompts):
        own = [choice for choice in choices if choice.index == index]
        want = engine.generate(prompt, max_tokens=1)
        logprobs = [value for choice in own for value in choice.logprobs.token_logprobs]
        tops = [max(top.values()) for choice in own for top in choice.logprobs.top_logprobs if top]
        assert logprobs == [None, *engine.logprobs(prompt).tolist(), *want.logprobs]
        logits = np.asarray(engine.logits(prompt))
        np.testing.assert_allclose(tops, logits.max(1) - np.logaddexp.reduce(logits, 1), atol=1e-4)
        assert "".join(choice.text for choice in own) == engine.tokenizer.decode(prompt) + want.text


def test_an_end_token_has_its_row_for_lm_eval(server):
    body = {
        "prompt": [1, 2, 3],
        "echo": True,
        "logprobs": 1,
        "max_tokens": 1,
        "logit_bias": {tiny.IM_END: 100},
    }
    (choice,) = server.http.post("/v1/completions", json=body).json()["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("\1\2\3", [*"\1\2\3", "<|im_end|>"])


def test_an_answer_may_fill_the_context(server):
    body = {"prompt": [1] * (CONTEXT - 300), "ignore_eos": True}
    reply = server.http.post("/v1/completions", json=body).json()
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (CONTEXT, "length")
    body = {"messages": [USER | {"content": "x" * (CONTEXT - 50)}], "ignore_eos": True}
    assert (
        server.http.post("/v1/messages", json=body).json()["stop_reason"] == "model_context_window_exceeded"
    )


def test_lookups(server):
    for client in (server.openai, server.anthropic):
        assert [model.id for model in client.models.list()] == ["granitemoe-xml"]
    assert server.openai.models.retrieve("any/name").id == "granitemoe-xml"
    for key in ("prompt", "content"):
        tokens = server.http.post("/tokenize", json={key: "the é<|im_end|>"}).json()["tokens"]
        assert tokens == server.engine.tokenizer.encode("the é<|im_end|>")
        assert server.http.post("/detokenize", json={"tokens": tokens}).json()[key] == "the é<|im_end|>"
    assert server.http.get("/tokenizer_info").json()["eos_token"] == "<|im_end|>"
    assert server.http.get("/props").json()["default_generation_settings"]["n_ctx"] == CONTEXT
    assert server.http.post("/tokenize", content='\ufeff{"prompt":\r\n"a"}'.encode()).json()["tokens"] == [97]


def test_each_client_gets_its_own_errors(server):
    long = {"model": "m", "messages": [USER | {"content": "x" * CONTEXT}], "max_tokens": 1}
    with pytest.raises(openai.BadRequestError, match="maximum context length") as failure:
        server.openai.chat.completions.create(stream=True, **long)
    assert failure.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as failure:
        server.anthropic.messages.create(**long)
    assert failure.value.body["type"] == "error"
    assert failure.value.body["error"]["type"] == "invalid_request_error"


IMAGE = [{"role": "user", "content": [{"type": "image", "source": {}}]}]


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("chat/completions", {}, 400, "messages: Field required"),
        ("chat/completions", [], 400, "the request: Input should be an object"),
        ("chat/completions", {"messages": [USER], "temperature": "hot"}, 400, "temperature must be a number"),
        (
            "chat/completions",
            {"messages": [USER], "response_format": {"type": "xml"}},
            400,
            "a format must be",
        ),
        ("chat/completions", {"messages": [USER], "functions": [{}]}, 400, "send them as tools"),
        ("chat/completions", {"messages": IMAGE}, 400, "type 'image'"),
        ("messages", {"messages": IMAGE}, 400, "type 'image'"),
        ("messages", {"messages": [{"role": "robot", "content": ""}]}, 400, "messages.0.role"),
        (
            "messages",
            {"messages": [USER, USER | {"role": "assistant"}], "regex": "a"},
            400,
            "cannot be continued",
        ),
        ("responses", {"input": "hi", "previous_response_id": "x"}, 400, "previous_response_id is not"),
        ("responses", {"input": [{"type": "item_reference"}]}, 400, "type 'item_reference'"),
        ("completions", {"prompt": [9999]}, 400, "outside the vocabulary"),
        ("completions", {"prompt": "a", "suffix": "b"}, 400, "suffix is not supported"),
        ("completions", {"prompt": ["a"] * 999}, 400, "--max_queue"),
        ("embeddings", {}, 404, "there is no POST /v1/embeddings"),
        ("models", {}, 405, "there is no POST /v1/models"),
    ],
)
def test_bad_requests_are_named(server, path, body, status, cause):
    reply = server.http.post(f"/v1/{path}", json=body)
    assert reply.status_code == status and cause in reply.json()["error"]["message"]
