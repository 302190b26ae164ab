"""A chat template is a stranger's program: it ends soon, in little memory, or renders as plain Jinja would."""

import concurrent.futures
import datetime
import enum
import os
import shutil
import sys
import types

import jinja2
import numpy as np
import psutil
import pydantic
import pytest

from strata_jax import StrataError, Tokenizer
from strata_jax.base import pacing
from strata_jax.text import sandbox, template
from strata_jax.text.constraints import Constraints
from strata_jax.text.grammar import ResponseFormat
from strata_jax.text.template import ChatTemplate
from strata_jax.text.worker import NICENESS, WorkerPool
from tests.support import tiny
from tests.support.common import allocates_under
from tests.support.served import wait_until

TOKENIZER = Tokenizer(tiny.tokenizer_metadata())
USER = [{"role": "user", "content": "hi"}]
ECHO = "{{ messages[0].content }}"

NS = "{% set ns = namespace(a='xx', t=(1,), u=(1,)) %}"
# Two equal tuples that take a few hundred bytes, and have 2^50 leaves.
TREES = NS + "{% for _ in range(50) %}{% set ns.t = (ns.t, ns.t) %}{% set ns.u = (ns.u, ns.u) %}{% endfor %}"


def often(body):
    return "{% for i in range(99999) %}" + body + "{% endfor %}"


ENDLESS = often(often(""))
HOSTILE = {
    "a loop": (ENDLESS, "limit of 0.2 seconds"),
    "a loop in C, which takes no signal": (TREES + "{{ ns.t == ns.u }}", "limit of 0.2 seconds"),
    "a vast number": ("{{ 9 ** 999999999 }}", "limit of 0.2 seconds"),
    "a vast error": (TREES + "{{ raise_exception(ns.t) }}", "limit of 0.2 seconds"),
    "work as it compiles": ("{{ 'x' | center(99999) | list | join('y' * 99999) }}", "256 MiB"),
    "a vast source": ("{{ 1 }}" * 500_000, "limit of 0.2 seconds"),
    "a doubling text": (NS + often("{% set ns.a = ns.a ~ ns.a %}"), "256 MiB"),
    "a vast output": (often("x" * 100_000), "256 MiB"),
    "recursion": ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "maximum recursion depth exceeded"),
    "another file": ("{% include 'other' %}", "no loader"),
    "Python's internals": ("{{ cycler.__init__.__globals__.os }}", "'__init__' .* is unsafe"),
    "chance": ("{{ [1, 2] | random }}", "No filter named 'random'"),
    "random words": ("{{ lipsum() }}", "'lipsum' is undefined"),
    "a change to the messages": ("{{ messages.append(1) }}", "'append' .* is unsafe"),
}


def render(source, messages=USER):
    return ChatTemplate(source, TOKENIZER).render(messages)


def workers():
    return psutil.Process(template._renderers(os.getpid()).server.process.pid).children()


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_template_is_refused_and_the_next_one_renders(name, monkeypatch):
    def refused():
        with pytest.raises(StrataError, match=f"^the model's chat template failed: .*{cause}.*--raw"):
            render(source)

    source, cause = HOSTILE[name]
    monkeypatch.setattr(template, "_LEAST_SECONDS", 0.2)
    assert allocates_under(20e6, refused)
    assert render(ECHO) == "hi"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_memory_and_output_have_limits_of_their_own():
    text = "('x' * messages[0].size)"
    assert render("{{ " + text + " | length }}", [{"size": 100 << 20}]) == str(100 << 20)
    with pytest.raises(StrataError, match="256 MiB"):
        render("{{ " + text + " | length }}", [{"size": 300 << 20}])
    with pytest.raises(StrataError, match="limit of 33,554,432 characters"):
        render("{{ " + text + " }}", [{"size": 33 << 20}])


def test_a_trial_conversation_that_runs_out_of_time_is_an_error(monkeypatch):
    monkeypatch.setattr(template, "_LEAST_SECONDS", 0.1)
    with pytest.raises(StrataError, match=r"limit of 0\.1 seconds"):
        ChatTemplate(ENDLESS, TOKENIZER).dialect.effort("low")


def test_a_slow_render_gives_way_holds_up_no_other_and_ends_when_it_is_cancelled(monkeypatch):
    def lowered():
        return {each for each in workers() if each.nice() == min(os.nice(0) + NICENESS, 19)}

    monkeypatch.setattr(template, "_LEAST_SECONDS", 30)
    pool = WorkerPool(sandbox.__name__)
    monkeypatch.setattr(template, "_renderers", lambda _: pool)
    assert render(ECHO) == "hi" and not lowered()
    throttle = pacing.Throttle(lambda: False)
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        slow = thread.submit(throttle.run, render, ENDLESS)
        try:
            wait_until(lowered)
            (worker,) = lowered()
            assert render(ECHO) == "hi" and not slow.done()
        finally:
            throttle.cancel()
        assert isinstance(slow.exception(10), pacing.Cancelled)
    worker.wait(10)


def test_a_worker_is_used_again_and_one_that_is_killed_is_replaced():
    assert render(ECHO) == "hi"
    before = set(workers())
    assert render(ECHO) == "hi" and before and set(workers()) == before
    assert not any("jaxlib" in region.path for each in before for region in each.memory_maps())
    server = template._renderers(os.getpid()).server.process
    for worker in before:
        worker.kill()
    wait_until(lambda: all(worker.status() == psutil.STATUS_ZOMBIE for worker in before))
    server.kill()
    server.wait()
    assert render(ECHO) == "hi"


def test_a_worker_that_has_given_way_renders_no_other_prompt(monkeypatch):
    pool, turns = WorkerPool(sandbox.__name__), 64
    monkeypatch.setattr(template, "_renderers", lambda _: pool)
    assert render(ECHO) == "hi"
    while pool._idle:  # if it were kept, the limit on time would end this
        render("{% for _ in range(messages[0].turns) %}" + often("") + "{% endfor %}", [{"turns": turns}])
        turns *= 2


@pytest.mark.parametrize(
    ("program", "cause"), [("missing", "No such file"), ("true", "(it exited|Broken pipe)")]
)
def test_a_process_that_cannot_start_is_not_blamed_on_a_limit(monkeypatch, tmp_path, program, cause):
    monkeypatch.setattr(sys, "executable", shutil.which(program) or str(tmp_path / program))
    monkeypatch.setattr(template, "_renderers", lambda _: WorkerPool(sandbox.__name__))
    broken = ChatTemplate.of({"tokenizer.chat_template": ECHO}, TOKENIZER, print)
    with pytest.raises(StrataError, match=f"cannot be started: {cause}.*sys.executable"):
        broken.encode(USER)
    with pytest.raises(StrataError, match=f"cannot be started: {cause}.*sys.executable"):
        Constraints(TOKENIZER, None).acquire(0, ResponseFormat(regex="a"), None)


def test_a_program_with_no_stderr_renders(monkeypatch):
    pool = WorkerPool(sandbox.__name__)
    monkeypatch.setattr(template, "_renderers", lambda _: pool)
    os.set_inheritable(2, False)
    try:
        assert render(ECHO) == "hi"
    finally:
        os.set_inheritable(2, True)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_has_workers_of_its_own():
    assert render(ECHO) == "hi"
    ours = set(workers())
    if (child := os.fork()) == 0:
        is_right = False
        try:
            is_right = render(ECHO) == "hi" and ours.isdisjoint(workers())
        finally:
            os._exit(not is_right)
    assert os.waitpid(child, 0)[1] == 0 and render(ECHO) == "hi" and set(workers()) == ours


def test_a_callers_own_objects_reach_the_template_as_plain_data():
    class Colour(enum.StrEnum):
        RED = "red"

    class Note(pydantic.BaseModel):
        text: str

    extra = [Colour.RED, np.int32(2), np.float32(0.5), Note(text="a"), {(1, 2): True, 3: None}]
    message = USER[0] | {"extra": extra, "odd": types.SimpleNamespace(a="<|im_end|>")}
    ids = ChatTemplate("{{ messages[0].extra }} {{ messages[0].odd }}", TOKENIZER).encode([message])
    want = "['red', 2, 0.5, {'text': 'a'}, {'(1, 2)': True, 3: None}] namespace(a='<|im_end|>')"
    assert TOKENIZER.decode(ids) == want and tiny.IM_END not in ids


def test_templates_have_the_extensions_of_transformers():
    source = "{{ strftime_now('%Y') }} {% generation %}{{ word }}{% endgeneration %} {{ ['<é>'] | tojson }}"
    now = datetime.datetime(2030, 1, 1)
    assert sandbox.render(source, {"word": "hi"}, now) == ('2030 hi ["<é>"]', "")
    assert sandbox.render("{{ raise_exception('not\\nso') }}", {}, now) == ("", "not so")
    assert render("{{ strftime_now('%Y') }}") == str(datetime.date.today().year)


# The habits of real templates: text that grows in a namespace, a search of the rest for each message, and recursion.
BUSY = """
{%- macro spell(value) -%}
  {%- if value is mapping -%}
    {%- for key, item in value | dictsort -%}{{ key }}:{{ spell(item) }}{{ ',' if not loop.last }}{%- endfor -%}
  {%- elif value is iterable and value is not string -%}[{{ value | map('string') | join(', ') }}]
  {%- else -%}{{ value | tojson }}{%- endif -%}
{%- endmacro -%}
{%- set ns = namespace(calls='', seen=[]) -%}
{%- for message in messages if message.role in ['user', 'assistant'] -%}
  {%- for later in messages[loop.index:] -%}
    {%- if later['role'] == 'tool' and later.content.startswith('stop') %}!{% endif -%}
  {%- endfor -%}
  {{ '<%s %03d>' % (message.role | upper, loop.index0) + loop.cycle('a', 'b') }}
  {{- message.content.split('</think>')[-1].lstrip('\\n') | replace('word', 'term') | trim | indent(2) }}
  {%- for call in message.get('tool_calls', []) -%}
    {%- set ns.calls = ns.calls ~ '{}={name}'.format(loop.index * 2 ** 3 // 3 - 1, name=call.name) -%}
    {%- set ns.seen = ns.seen + [call.name] -%}
    {{ spell(call) }}{{ call | tojson(indent=2) }}
  {%- endfor -%}
{%- endfor -%}
{%- filter lower %}{{ ns.calls }} END{% endfilter -%}
{{ ns.seen | unique | sort | reverse | list }} {{ 'a' in ns.seen | map('first') }} {{ 1 < 2 <= 2 }}
{{ (messages | selectattr('role', 'equalto', 'user') | reverse)[0].content[:9] }} {{ dict(a=1, **{'b': 2}) }}
"""


def test_long_conversations_render_as_in_plain_jinja_on_many_threads():
    messages = []
    for i in range(20):
        call = {"name": f"tool{i % 7}", "arguments": {"path": "a/b", "lines": [1, i], "how": {"fast": None}}}
        messages += [
            {"role": "user", "content": "a word\n" * 20},
            {"role": "assistant", "content": "why</think>\n\nso", "tool_calls": [call]},
            {"role": "tool", "content": "stop" if i % 9 else "go"},
        ]
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True)
    environment.policies["json.dumps_kwargs"] = {}
    plain, conversations = environment.from_string(BUSY), [messages[:end] for end in range(3, 61, 3)]
    with concurrent.futures.ThreadPoolExecutor(6) as threads:
        got = list(threads.map(ChatTemplate(BUSY, TOKENIZER).render, conversations))
    assert got == [plain.render(messages=each) for each in conversations]
