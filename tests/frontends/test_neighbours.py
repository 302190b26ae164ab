"""No client of the server can read another's prompt, take its place, or leave work behind."""

import contextlib
import http.client
import json
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import strata_jax
from strata_jax.server import listener
from strata_jax.text import template
from tests.support import tiny
from tests.support.common import ROOMY, allocates_under, runner_of
from tests.support.served import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    PATHS,
    RESPONSES,
    USER,
    gated,
    serving,
    wait_until,
)

ANY = {"messages": [USER], "max_tokens": 1}
SLOW_TO_COMPILE = "[" + "".join(chr(0x100000 - 2 * i) for i in range(200_000)) + "]"  # a regex


@pytest.fixture(scope="module")
def engine(talker):
    with strata_jax.load(talker("xml"), **ROOMY) as engine:
        yield engine


@pytest.fixture(scope="module")
def server(engine):
    with serving(engine) as clients:
        yield clients


def cached(server, path, text, key="", **fields):
    body = (
        {"prompt": text} if path == COMPLETIONS else {"messages": [USER | {"content": text}], "input": text}
    )
    reply = server.http.post(path, json=body | {"max_tokens": 1} | fields, headers={"x-api-key": key})
    match reply.raise_for_status().json()["usage"]:
        case {"prompt_tokens_details": details} | {"input_tokens_details": details}:
            return details["cached_tokens"]
        case usage:
            return usage["cache_read_input_tokens"]


def test_the_cache_tells_nothing_of_a_single_token(server):
    start = "x" * 70 + " PIN: "
    cached(server, COMPLETIONS, f"{start}4711, and so on")
    for guess in ("4", "5", "47", "4711,", "4711, and so on"):
        assert cached(server, COMPLETIONS, f"{start}{guess}") == 64


def test_the_answers_of_one_request_share_all_of_its_prompt_and_no_other_does(server, monkeypatch):
    def tokens_read(**fields):
        read.clear()
        assert cached(server, COMPLETIONS, "y" * 101, **fields) in (0, 64)
        return sum(read)

    def counting(batch):
        read.append(batch.entries[0].length if batch.chunk else 0)
        launch(batch)

    read, launch = [], runner_of(server.engine).launch
    monkeypatch.setattr(runner_of(server.engine), "launch", counting)
    assert [tokens_read(n=4), tokens_read(n=4), tokens_read(), tokens_read()] == [100, 36, 36, 36]


@pytest.mark.parametrize("path", PATHS)
def test_the_cache_is_not_shared_across_keys_salts_or_users(engine, path):
    user = {"metadata": {"user_id": "a"}} if path == MESSAGES else {"user": "a"}
    tenants = [{"key": "one"}, {"key": "two"}, {"key": "one", "cache_salt": "a"}, {"key": "one", **user}]
    with serving(engine, api_key="one two") as server:
        for wanted in (0, 64):
            assert [cached(server, path, path.ljust(80, "x"), **tenant) for tenant in tenants] == [wanted] * 4


def is_closed(connection):
    with contextlib.suppress(ConnectionError):
        while connection.recv(1 << 16):
            pass
    return True


def test_silent_connections_make_way(engine, monkeypatch):
    monkeypatch.setattr(listener, "_SPARE_CONNECTIONS", 8)
    with gated(engine, api_key="k", max_queue=0) as (server, gate), contextlib.ExitStack() as held:
        server.http.headers["x-api-key"] = "k"
        served = held.enter_context(ThreadPoolExecutor(1)).submit(server.http.post, CHAT, json=ANY)
        wait_until(lambda: gate.tokens)
        silent = [held.enter_context(server.connect()) for _ in range(20)]
        status = server.http.get("/props").status_code
        gate.opened.set()
        assert status == served.result().status_code == 200 and is_closed(silent[0])


def test_a_flood_cuts_off_no_reply_that_is_being_read(engine, monkeypatch):
    monkeypatch.setattr(listener, "_SPARE_CONNECTIONS", 8)
    with serving(engine, max_queue=0) as server, contextlib.ExitStack() as held:
        slow = held.enter_context(
            server.post_and_stay("/tokenize", {"prompt": "a" * 250_000, "with_pieces": True})
        )
        reply = http.client.HTTPResponse(slow)
        reply.begin()
        idle = []
        for _ in range(20):  # they were let in too, and have been heard from since
            idle.append(held.enter_context(server.post_and_stay("/tokenize", {"prompt": "a"})))
            assert b"200" in idle[-1].recv(1 << 16)
        assert is_closed(idle[0]) and json.loads(reply.read())["count"] == 250_000


@pytest.mark.parametrize("sent", [b"", b"POST /", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"])
def test_headers_have_a_deadline(server, monkeypatch, sent):
    monkeypatch.setattr("strata_jax.server.listener.HEADERS_S", 0.1)
    with server.connect() as connection:
        connection.sendall(sent)
        if sent.startswith(b"GET"):
            assert b"200" in connection.recv(1 << 16)
            connection.sendall(b"G")
        assert is_closed(connection)


@pytest.mark.parametrize(("request_line", "status"), [("GET /health", b"200"), (f"POST {CHAT}", b"401")])
def test_no_body_is_read_without_a_key(engine, request_line, status):
    with serving(engine, api_key="k") as server, server.connect() as connection:
        connection.settimeout(10)
        connection.sendall(f"{request_line} HTTP/1.1\r\nHost: a\r\nContent-Length: 30000000\r\n\r\n".encode())
        assert status in connection.recv(1 << 16)
        with pytest.raises(ConnectionError):
            connection.sendall(b" " * 30_000_000)


LONG = 100_000


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"prompt": [0.5] * LONG}),
        (COMPLETIONS, {"prompt": "a", "stop": [1] * LONG}),
        (COMPLETIONS, {"prompt": "a", "logit_bias": ["a"] * LONG}),
        (CHAT, {"messages": [1] * LONG}),
        (RESPONSES, {"input": [1] * LONG}),
        (MESSAGES, {"messages": [USER | {"content": [1] * LONG}]}),
        ("/detokenize", {"tokens": ["a"] * LONG}),
    ],
    ids=lambda value: value if isinstance(value, str) else list(value)[-1],
)
def test_a_long_list_is_refused_at_its_first_bad_item(server, path, body):
    def refused():
        assert server.http.post(path, content=content).status_code == 400

    content = json.dumps(body)
    assert allocates_under(100 * LONG, refused)


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (COMPLETIONS, {"prompt": "a", "unknown": [0] * (1 << 20)}, "1,048,576 keys and values"),
        (COMPLETIONS, {"prompt": "a", "json_schema": "[]," * (1 << 18)}, "131,072 lists and objects"),
        (COMPLETIONS, {"prompt": "a", "unknown": [[]] * (1 << 17)}, "131,072 lists and objects"),
        (
            COMPLETIONS,
            {"prompt": "a", "n": 128, "logprobs": 100, "max_tokens": 41},
            "524,288 log-probabilities",
        ),
        (
            COMPLETIONS,
            {"prompt": "a" * 999, "n": 6, "logprobs": 100, "echo": True},
            "524,288 log-probabilities",
        ),
        (CHAT, ANY | {"regex": "(a{300}){300}", "n": 8}, "65,536 bytes in a row"),
        ("/tokenize", {"prompt": "a" * ((1 << 18) + 1)}, "262,144 tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_costly_requests_have_limits(server, path, body, cause):
    reply = server.http.post(path, json=body)
    assert reply.status_code == 400 and cause in reply.text


def test_text_is_no_part_of_the_count_of_values(server):
    assert server.http.post(CHAT, json=ANY | {"unknown": '\\",[{' * (1 << 18) + "\\"}).is_success


def test_with_no_max_tokens_an_answer_ends_at_the_limit_of_logprobs(server, monkeypatch):
    monkeypatch.setattr("strata_jax.server.service.MAX_LOGPROBS", 50)
    body = {"messages": [USER], "top_logprobs": 5, "n": 2, "ignore_eos": True}
    choices = server.http.post(CHAT, json=body).json()["choices"]
    assert [(len(each["logprobs"]["content"]), each["finish_reason"]) for each in choices] == [
        (5, "length")
    ] * 2


def test_a_large_n_gives_way_and_keeps_its_answers(engine):
    def noting(tokens, logits):
        if load().running == engine.plan.slots and not is_full.is_set():
            is_full.set()
            wait_until(lambda: engine._runtime._loop._arrivals)  # the lone request
        order.append(chr(tokens[0]))
        return logits

    load, is_full, order = engine._runtime._loop.scheduler.load, threading.Event(), []
    many = {"prompt": "m", "n": engine.plan.slots, "max_tokens": 40, "ignore_eos": True, "seed": 0}
    with serving(engine, {"logits_processor": noting}) as server, ThreadPoolExecutor(1) as thread:
        crowd = thread.submit(server.http.post, COMPLETIONS, json=many)
        assert is_full.wait(60)
        server.http.post(
            COMPLETIONS, json=many | {"prompt": "l", "n": 1, "max_tokens": 12}
        ).raise_for_status()
        assert crowd.result().json()["choices"] == server.http.post(COMPLETIONS, json=many).json()["choices"]
        meanwhile = "".join(order).strip("\0m")
        assert meanwhile.count("m") <= meanwhile.count("l") == 12 and server.metric("set_aside_total")


def test_a_stream_that_is_not_read_limits_no_other(engine):
    body = {"prompt": "a", "logprobs": 100, "ignore_eos": True, "stream": True, "n": 4}
    with serving(engine) as server:
        queue = server.listener.service.queue
        wait_until(lambda: server.listener._server.started)
        (listening,) = server.listener._server.servers[0].sockets
        listening.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # so that it fills soon
        with server.post_and_stay(COMPLETIONS, body):
            wait_until(lambda: any(place.unread for place in list(queue._reservations)))
            assert queue._share() == engine.plan.slots
        wait_until(lambda: not queue.answers)


def test_a_prompt_is_scored_once_for_all_its_answers(server, monkeypatch):
    runs, arun = [], server.engine._runtime.arun
    monkeypatch.setattr(server.engine._runtime, "arun", lambda request: runs.append(request) or arun(request))
    body = {"prompt": ["ab", "cd"], "n": 3, "echo": True, "logprobs": 1, "max_tokens": 0}
    assert len(server.http.post(COMPLETIONS, json=body).json()["choices"]) == 6 and len(runs) == 2


def busy_workers():
    children = psutil.Process().children()
    servers = [child for child in children if child.cmdline()[-1:] == ["strata_jax.text.grammar"]]
    return [worker for server in servers for worker in server.children()]


def test_abandoned_grammars_block_nothing_and_end(server):
    before = set(busy_workers())
    with contextlib.ExitStack() as abandoned:
        for number in range(3):
            abandoned.enter_context(
                server.post_and_stay(CHAT, ANY | {"regex": SLOW_TO_COMPILE + " " * number})
            )
        assert server.http.post(CHAT, json=ANY | {"regex": "a"}).is_success
        wait_until(lambda: len(set(busy_workers()) - before) == 3)
        workers = set(busy_workers()) - before
    _, alive = psutil.wait_procs(workers, timeout=5)  # on their own, they would run for ten seconds
    assert not alive


def test_requests_share_no_worker(engine):
    before = set(busy_workers())
    with gated(engine) as (server, gate), ThreadPoolExecutor(2) as threads:
        replies = [
            threads.submit(server.http.post, CHAT, json=ANY | {"regex": "a", "n": 2}) for _ in range(2)
        ]
        wait_until(lambda: server.listener.service.queue.running == 2)
        count = len(set(busy_workers()) - before)
        gate.opened.set()
        assert count == 2 and all(reply.result().is_success for reply in replies)


def test_the_drain_ends_a_grammar_that_is_compiling(load, talker):
    before = set(busy_workers())
    with serving(load(talker("xml"), **ROOMY), drain=0.01) as server, ThreadPoolExecutor(1) as thread:
        reply = thread.submit(server.http.post, CHAT, json=ANY | {"regex": SLOW_TO_COMPILE})
        wait_until(lambda: set(busy_workers()) - before)
        server.listener.close()
        assert reply.result().status_code == 503


def test_a_disconnect_cancels_a_template(load, tmp_path, monkeypatch):
    def busy_renderers():
        workers = psutil.Process(template._renderers(os.getpid()).server.process.pid).children()
        return [worker for worker in workers if worker.cpu_times().user > spent.get(worker, 0) + 0.1]

    endless = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
    source = "{% if messages[0].content == 'slow' %}" + endless + "{% endif %}x"
    monkeypatch.setattr(template, "_LEAST_SECONDS", 60)
    with serving(
        load(tiny.build(tmp_path / "m.gguf", "llama", {"tokenizer.chat_template": source}))
    ) as server:
        assert server.http.post(CHAT, json=ANY).is_success
        spent = {}
        spent |= {worker: worker.cpu_times().user for worker in busy_renderers()}
        with server.post_and_stay(CHAT, {"messages": [USER | {"content": "slow"}]}):
            wait_until(busy_renderers)
            busy = busy_renderers()
        _, alive = psutil.wait_procs(busy, timeout=10)
    assert not alive
