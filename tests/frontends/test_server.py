"""The server under load and at its limits, and its guards."""

import contextlib
import datetime
import itertools
import json
import os
import random
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx2
import hypothesis
import hypothesis.strategies as st
import openai
import pytest

import strata_jax
from strata_jax import StrataError, serve
from strata_jax.server.listener import Listener
from strata_jax.server.settings import ServerSettings
from tests.support import tiny
from tests.support.common import ROOMY, loop_of
from tests.support.schemas import SCHEMA
from tests.support.served import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    PATHS,
    RESPONSES,
    USER,
    Clients,
    gated,
    malformed,
    rich,
    serving,
    wait_until,
)

ANY = {"messages": [USER], "input": "hi", "max_tokens": 4}  # every chat protocol takes it
ENDLESS = ANY | {"max_tokens": None, "ignore_eos": True}


@pytest.fixture(scope="module")
def engine(talker):
    with strata_jax.load(talker("xml"), **ROOMY) as engine:
        yield engine


@pytest.fixture(scope="module")
def server(engine):
    with serving(engine) as clients:
        yield clients


def test_sixteen_clients_get_the_text_that_they_get_alone(server):
    def ask(seed):
        keys = {
            "model": "m",
            "messages": [USER | {"content": f"{'shared ' * 20}{seed % 5}"}],
            "max_tokens": 60,
        }
        extra = {"seed": seed, "thinking_budget": 9} | ({"json_schema": SCHEMA} if seed % 4 == 0 else {})
        if seed % 2:
            with server.anthropic.messages.stream(extra_body=extra, **keys) as stream:
                return "".join(stream.text_stream)
        return server.openai.chat.completions.create(extra_body=extra, **keys).choices[0].message.content

    alone = list(map(ask, range(16)))
    batches = loop_of(server.engine).scheduler._batches
    before, windows = next(batches), server.metric("windows_total")
    with ThreadPoolExecutor(16) as clients:
        assert list(clients.map(ask, range(16))) == alone and len(set(alone)) > 12
    assert next(batches) - before < server.metric("windows_total") - windows  # so they shared windows


@pytest.mark.parametrize(
    ("path", "sign"),
    [(CHAT, ": keep-alive"), (RESPONSES, "event: response.in_progress"), (MESSAGES, "event: ping")],
)
def test_a_waiting_stream_shows_signs_of_life(engine, path, sign):
    with (
        gated(engine, keep_alive=0.01) as (server, gate),
        server.http.stream("POST", path, json=ANY | {"stream": True}) as reply,
    ):
        lines = reply.iter_lines()
        for _ in range(3):
            assert sign in lines  # which reads on to the next
        gate.opened.set()
        assert any(line.startswith("data:") for line in lines)


@pytest.mark.parametrize(("stream", "then"), [(False, b""), (True, b""), (False, b"\r\n"), (True, b"GET /")])
def test_a_disconnect_cancels_the_work(engine, stream, then):
    with gated(engine) as (server, gate):
        with server.post_and_stay(CHAT, ENDLESS | {"stream": stream, "n": 2}, then=then) as connection:
            wait_until(lambda: gate.tokens)
            connection.sendall(then)
            assert server.metric("answers_running")
        wait_until(lambda: server.metric("requests_total", status="499"))
        gate.opened.set()
        wait_until(lambda: not server.metric("answers_running"))
        assert gate.tokens <= 8 and not server.listener.service.queue.answers


def test_the_queue_and_the_body_have_limits(engine):
    with gated(engine, max_queue=1, max_body="1KiB") as (server, gate), ThreadPoolExecutor() as clients:
        full = clients.submit(server.http.post, CHAT, json=ANY | {"n": engine.plan.slots + 1})
        wait_until(lambda: gate.tokens)
        with pytest.raises(anthropic.RateLimitError, match="--max_queue") as failure:
            server.anthropic.messages.create(model="m", messages=[USER], max_tokens=1)
        assert failure.value.response.headers["retry-after"] and server.http.get("/health").is_success
        for content in (b" " * 1025, iter([b" " * 600] * 2)):
            reply = server.http.post(CHAT, content=content)
            assert reply.status_code == 413 and "--max_body" in reply.text
        gate.opened.set()
        assert full.result().is_success and server.http.post(CHAT, json=ANY).is_success


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_a_failure_in_a_stream_is_told_and_quotes_no_prompt(engine, path, caplog):
    def failing(tokens, logits):
        if len(tokens) > 1:  # not the server's own first request
            raise KeyError(engine.tokenizer.decode(tokens))
        return logits

    secret = {"messages": [USER | {"content": "secret"}], "input": "secret"}
    with serving(engine, {"logits_processor": failing}) as server:
        streamed, whole = (
            server.http.post(path, json=secret | {"stream": stream}) for stream in (True, False)
        )
    last = json.loads(streamed.text.splitlines()[-2].removeprefix("data:"))
    assert whole.status_code == 500 and "KeyError" in last.get("response", last)["error"]["message"]
    assert "KeyError" in caplog.text and "secret" not in caplog.text


def test_agents_keep_their_prompt_cache(load, talker, unoptimized):
    """On a hybrid, which can go on only from a checkpoint."""

    def ask(system, messages, **keys):
        stamp = {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2; cch={next(stamps)};"}
        body = {"system": [stamp, {"type": "text", "text": system}], "messages": messages, "max_tokens": 2}
        return server.http.post(MESSAGES, json=body | keys).json()["usage"]

    stamps = itertools.count()
    system, messages = "You are an agent. " * 10, [USER]
    with serving(load(talker("xml", "qwen4exp"), **ROOMY)) as server:
        before = ask(system, messages)
        for step in range(4):
            ask("Write a title. " * 9, [USER | {"content": f"{step}"}])
            call = {"type": "tool_use", "id": "1", "name": "f", "input": {"step": step}}
            result = {"type": "tool_result", "tool_use_id": "1", "content": "ok"}
            messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
            messages.append({"role": "system", "content": "A reminder."})
            usage = ask(system, messages)
            last_prompt = before["input_tokens"] + before["cache_read_input_tokens"]
            assert usage["cache_read_input_tokens"] >= last_prompt - 2 * ROOMY["prefill_chunk"]
            before = usage
        assert server.metric("cached_tokens_total") > 4 * len(system) and server.metric("prefix_cache_bytes")
        assert ask(system, messages, cache_prompt=False)["cache_read_input_tokens"] == 0


def test_the_date_follows_the_clock_however_busy_the_server_is(load, talker, monkeypatch):
    def date_at(moment):
        clock = types.SimpleNamespace(datetime=types.SimpleNamespace(now=lambda: moment))
        monkeypatch.setattr("strata_jax.text.template.datetime", clock)
        server.http.post(CHAT, json=ANY).raise_for_status()
        return prompts[-1][:10]

    def noting(tokens, logits):
        prompts.append(engine.tokenizer.decode(tokens))
        return logits

    engine, prompts = load(talker("granite"), **ROOMY), []
    evening = datetime.datetime(2030, 1, 1, 23, 59)
    with serving(engine, {"logits_processor": noting}) as server:
        assert [date_at(evening + datetime.timedelta(minutes=n)) for n in (0, 2)] == [
            "2030-01-01",
            "2030-01-02",
        ]


def test_errors_show_no_path_and_no_flag_of_a_command(load, tmp_path):
    path = tiny.build(
        tmp_path / "m.gguf", "llama", {"tokenizer.chat_template": "{{ raise_exception('no') }}"}
    )
    with serving(load(path)) as server:
        refusal = server.http.post(CHAT, json=ANY)
        os.utime(path, (0, 0))
        replies = [refusal, server.http.get("/health"), server.http.post(COMPLETIONS, json={"prompt": "a"})]
    assert [reply.status_code for reply in replies] == [400, 503, 500] and "failed: no" in refusal.text
    assert not any(word in reply.text for reply in replies for word in ("m.gguf", "--raw"))


def test_metrics_outlast_the_engine(load):
    engine = load("llama")
    with serving(engine) as server:
        engine.close()
        assert server.http.get("/health").status_code == 503
        assert server.metric("slots") == engine.plan.slots


def test_a_worker_that_cannot_start_is_the_servers_fault(load, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    with serving(load("llama")) as server:
        reply = server.http.post(COMPLETIONS, json={"prompt": "a", "regex": "a"})
    assert reply.status_code == 500 and "sys.executable" in caplog.text


def test_defaults_come_from_the_request_the_flags_and_the_file(load, tmp_path, capsys):
    file = {"general.sampling.temp": 1.5, "general.sampling.top_k": 3, "general.sampling.top_p": 7.0}
    engine = load(tiny.build(tmp_path / "m.gguf", "granitemoe", file))
    with serving(engine, {"max_tokens": 20}) as server:
        for given in ({}, {"top_k": 50}):
            reply = server.http.post(COMPLETIONS, json={"prompt": "hi", "seed": 1} | given).json()
            want = engine.generate(
                "hi", raw=True, seed=1, max_tokens=20, temperature=1.5, **{"top_k": 3} | given
            )
            assert reply["choices"][0]["text"] == want.text
    assert "general.sampling.top_p is not used" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("headers", "status", "cause"),
    [
        ({"Host": "LOCALHOST:1"}, 200, ""),
        ({"Host": "[::1]:1"}, 200, ""),
        ({"Host": "evil.example"}, 403, "--allowed_hosts"),
        ({"Host": "localhost.evil.example"}, 403, "--allowed_hosts"),
        ({"Origin": "http://localhost:3000"}, 403, "--allowed_origins"),
        ({"Origin": "null"}, 403, "--allowed_origins"),
    ],
)
def test_with_no_key_web_pages_are_kept_out(server, headers, status, cause):
    reply = server.http.post(CHAT, json=ANY, headers=headers)
    assert reply.status_code == status and cause in reply.text
    assert "access-control-allow-origin" not in reply.headers


def test_hosts_and_origins_can_be_let_in(engine):
    page = {"Origin": "http://page.example", "Host": "box.example:80"}
    with serving(engine, allowed_hosts="a, Box.example", allowed_origins="http://page.example/") as server:
        asked = server.http.options(CHAT, headers=page | {"Access-Control-Request-Method": "POST"})
        for reply in (asked, server.http.post(CHAT, json=ANY, headers=page)):
            assert reply.is_success and reply.headers["access-control-allow-origin"] == page["Origin"]
        assert server.http.post(CHAT, content=json.dumps(ANY), headers=page).status_code == 415


def test_a_key(engine):
    with (
        serving(engine, api_key="sesame") as server,
        contextlib.closing(Clients(server.url, "sesam")) as wrong,
    ):
        assert server.openai.models.list().data and server.anthropic.models.list().data
        for client, package in ((wrong.openai, openai), (wrong.anthropic, anthropic)):
            with pytest.raises(package.AuthenticationError):
                client.models.list()
        for path, status in {"/health": 200, "/metrics": 401, "/x": 401}.items():
            assert server.http.get(path).status_code == status
        assert server.http.get("/props", headers={"x-api-key": "é".encode()}).status_code == 401
        assert server.http.get("/props", headers={"Host": "box", "Authorization": "bearer sesame"}).is_success


def test_before_the_model_is_loaded():
    with Listener(ServerSettings(port=0)) as listener, contextlib.closing(Clients(listener.url)) as early:
        assert early.http.get("/health").status_code == early.http.post(CHAT, json=ANY).status_code == 503


def test_bad_flags_are_named_before_the_model_is_looked_for(server):
    for flags, cause in [
        (["--port", server.url.rpartition(":")[2]], "cannot listen on 127.0.0.1 port"),
        (["--api_key", ""], "api_key must be"),
        (["--top_p", "2"], "top_p must be"),
    ]:
        with pytest.raises(StrataError, match=cause):
            serve._main(serve._parser().parse_args(["--model", "none.gguf", *flags]))


def test_answers_that_outlast_the_drain_are_told(load, talker):
    engine = load(talker("xml"), **ROOMY)
    with gated(engine, drain=0.01) as (server, gate), ThreadPoolExecutor() as threads:
        reply = threads.submit(server.http.post, CHAT, json=ENDLESS)
        wait_until(lambda: gate.tokens)
        closed = threads.submit(server.listener.close)
        wait_until(lambda: server.listener.service._is_stopping)
        gate.opened.set()
        assert reply.result().status_code == 503
        closed.result()
        with pytest.raises(httpx2.ConnectError):
            server.http.get("/health")


@pytest.mark.parametrize("path", PATHS)
def test_the_requests_that_get_spoilt_are_good(server, path):
    assert server.http.post(path, json=rich(path)).is_success


@hypothesis.settings(max_examples=150)
@hypothesis.given(seed=st.integers(0, 1 << 30), path=st.sampled_from([*PATHS, "/v1/messages/count_tokens"]))
def test_no_request_is_the_servers_fault(server, seed, path):
    body = malformed(path, random.Random(seed))
    body = body | {"max_completion_tokens": 2} if isinstance(body, dict) else body
    reply = server.http.post(path, content=json.dumps(body))
    assert reply.status_code in (200, 400) and reply.json(), body
