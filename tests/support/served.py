"""A real server on loopback, with the clients that people use."""

import contextlib
import functools
import json
import socket
import threading
import time
import urllib.parse

import anthropic
import httpx2
import openai
from openai.lib.streaming.chat import ChatCompletionStreamState
from prometheus_client.parser import text_string_to_metric_families

from strata_jax.server.listener import Listener
from strata_jax.server.settings import ServerSettings
from tests.support.schemas import PET, SCHEMA

USER = {"role": "user", "content": "hi"}
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
COMPLETIONS = "/v1/completions"
PATHS = [CHAT, RESPONSES, MESSAGES, COMPLETIONS]


class Clients:
    def __init__(self, url, key="none"):
        self.url, self._key = url, key
        self.http = httpx2.Client(base_url=url, trust_env=False, timeout=60, verify=False)

    def _options(self, package):
        direct = package.DefaultHttpxClient(trust_env=False)
        return {"api_key": self._key, "max_retries": 0, "timeout": 60, "http_client": direct}

    @functools.cached_property
    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", **self._options(openai))

    @functools.cached_property
    def anthropic(self):
        return anthropic.Anthropic(base_url=self.url, **self._options(anthropic))

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [s for family in families for s in family.samples if s.name == f"strata_{name}"]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def connect(self):
        address = urllib.parse.urlsplit(self.url)
        return socket.create_connection((address.hostname, address.port), timeout=60)

    def post_and_stay(self, path, body, cut=None, then=b""):
        """A bare connection with a request on it, or only its first bytes. Closing it drops the request."""
        connection, data = self.connect(), json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
        connection.sendall(head.encode() + data[:cut] + then)
        return connection

    def close(self):
        for name in vars(self).keys() & {"http", "openai", "anthropic"}:
            getattr(self, name).close()


@contextlib.contextmanager
def serving(engine, defaults=None, **settings):
    with Listener(ServerSettings(port=0, **settings)) as listener:
        listener.serve(engine._text, engine._runtime, defaults or {})
        with contextlib.closing(Clients(listener.url, settings.get("api_key", "none"))) as clients:
            clients.engine, clients.listener = engine, listener
            yield clients


class Gate:
    """A logits processor that holds the whole engine until it is opened, and counts the tokens."""

    def __init__(self):
        self.opened, self.tokens = threading.Event(), 0

    def __call__(self, tokens, logits):
        if len(tokens) > 1:  # not the server's own first request
            self.tokens += 1
            assert self.opened.wait(60)
        return logits


@contextlib.contextmanager
def gated(engine, **settings):
    gate = Gate()
    with serving(engine, {"logits_processor": gate}, **settings) as clients:
        try:
            yield clients, gate
        finally:
            gate.opened.set()


def wait_until(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


TOOL = PET | {"type": "function", "input_schema": SCHEMA}
CALL = {
    "type": "tool_use",
    "id": "1",
    "name": "pet",
    "input": {},
    "function": {"name": "pet", "arguments": "{}"},
}
RICH = {
    "max_tokens": 4,
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "hi"}]},
        {"role": "assistant", "content": "a", "tool_calls": [CALL]},
        {"role": "user", "content": "b"},
    ],
    "input": [USER, {"type": "function_call", "name": "pet", "arguments": "{}"}, {"type": "reasoning"}],
    "system": [{"type": "text", "text": "s"}],
    "tools": [TOOL],
    "thinking": {"type": "enabled", "budget_tokens": 1},
    "chat_template_kwargs": {"date": "2020-01-01"},
}
ODD = [None, True, -2, 1e300, 10**30, "", "x", "\ud800", [], [None], [[1]], {}, {"type": []}, {"name": {}}]
FIELDS = (
    "n seed stop tool_choice response_format logit_bias top_logprobs logprobs echo regex grammar json_schema"
)


def spoilt(value, rng):
    """With one value somewhere in it replaced by an odd one."""
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.25:
        return rng.choice(ODD)
    copy = value.copy()
    key = rng.choice(list(copy)) if isinstance(copy, dict) else rng.randrange(len(copy))
    copy[key] = spoilt(copy[key], rng)
    return copy


def rich(path):
    return {"prompt": [[1, 2]], "echo": True, "logprobs": 1, "max_tokens": 4} if path == COMPLETIONS else RICH


def malformed(path, rng):
    odd_field = {rng.choice(FIELDS.split()): rng.choice(ODD)}
    return spoilt(rich(path), rng) if rng.random() < 0.7 else rich(path) | odd_field


def _by_chat(clients, tools, question, run, stream):
    def ask():
        keys = {"model": "m", "messages": messages, "tools": tools, "temperature": 0}
        if not stream:
            return clients.openai.chat.completions.create(**keys).choices[0]
        state = ChatCompletionStreamState()
        for chunk in clients.openai.chat.completions.create(stream=True, **keys):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot.choices[0]

    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        USER | {"content": question},
    ]
    while (choice := ask()).finish_reason == "tool_calls":
        messages.append(choice.message)
        for call in choice.message.tool_calls:
            result = run(call.function.name, json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    assert choice.finish_reason == "stop"
    return choice.message.content


def _by_responses(clients, tools, question, run, stream):
    def ask():
        flat = [{"type": "function", **tool["function"]} for tool in tools]
        keys = {"model": "m", "instructions": "Be brief.", "input": items, "tools": flat, "temperature": 0}
        if not stream:
            return clients.openai.responses.create(**keys)
        with clients.openai.responses.stream(**keys) as events:
            return events.get_final_response()

    items = [USER | {"content": question}]
    response = ask()
    while calls := [item for item in response.output if item.type == "function_call"]:
        items += response.output
        for call in calls:
            result = run(call.name, json.loads(call.arguments))
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
        response = ask()
    assert response.status == "completed"
    return response.output_text


def _by_messages(clients, tools, question, run, stream):
    def ask():
        own = [{**tool["function"], "input_schema": tool["function"]["parameters"]} for tool in tools]
        keys = {"model": "m", "system": "Be brief.", "messages": messages, "tools": own, "max_tokens": 32000}
        keys["extra_body"] = {"temperature": 0}
        if not stream:
            return clients.anthropic.messages.create(**keys)
        with clients.anthropic.messages.stream(**keys) as events:
            return events.get_final_message()

    messages = [USER | {"content": question}]
    while (message := ask()).stop_reason == "tool_use":
        calls = [block for block in message.content if block.type == "tool_use"]
        results = [
            {"type": "tool_result", "tool_use_id": c.id, "content": run(c.name, c.input)} for c in calls
        ]
        messages += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    assert message.stop_reason == "end_turn"
    return "".join(block.text for block in message.content if block.type == "text")


# Each asks a question, runs the tools that are called until there is an answer, and returns that.
TOOL_LOOPS = {"chat": _by_chat, "responses": _by_responses, "messages": _by_messages}
