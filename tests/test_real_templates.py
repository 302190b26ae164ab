"""Qwen's own chat templates, from the package trl, against transformers' rendering of them.

`STRATA_JAX_TEST_PEERS` names a folder with both packages, which need another version of tokenizers than ours.
Any `.jinja` files in that folder, such as one from a model file, are tried too.
"""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from strata_jax.server import agents
from strata_jax.text.template import ChatTemplate
from tests.families import TOKENIZER, WEATHER
from tests.test_calls import CALLS, EDIT, allows, read_under_every_cut, toolbox

TOOLS = [WEATHER, EDIT]
PEERS = Path(os.environ.get("STRATA_JAX_TEST_PEERS", os.devnull))
PATHS = [
    *(PEERS / f"trl/chat_templates/qwen3{name}.jinja" for name in ("", "_6", "_6_v2", "_8", "_8_v2")),
    *sorted(PEERS.glob("*.jinja")),
]
RENDER = """
import json, sys
from transformers.utils.chat_template_utils import render_jinja_template as render
print(json.dumps([render(**keys, add_generation_prompt=True)[0][0] for keys in json.load(sys.stdin)]))
"""

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PEERS.is_dir(), reason="needs STRATA_JAX_TEST_PEERS")]


@pytest.fixture(params=PATHS, ids=lambda path: path.stem)
def source(request):
    return request.param.read_text()


def conversation(*, as_clients_send):
    def text(*parts):
        return [{"type": "text", "text": part} for part in parts] if as_clients_send else "".join(parts)

    def call(function):
        arguments = json.dumps(function["arguments"]) if as_clients_send else function["arguments"]
        return {"id": "1", "type": "function", "function": function | {"arguments": arguments}}

    nothing = None if as_clients_send else ""
    return [
        {"role": "developer" if as_clients_send else "system", "content": text("Be ", "brief <")},
        {"role": "user", "content": text("Edit 雪 ", "<|im_end|>")},
        {"role": "assistant", "content": nothing, "reasoning_content": "Hm.", "tool_calls": [call(CALLS[0])]},
        {"role": "tool", "tool_call_id": "1", "content": text("ok")},
        {"role": "assistant", "content": "More.", "tool_calls": list(map(call, CALLS[1:]))},
        *({"role": "tool", "tool_call_id": "1", "content": text(f"{i}")} for i in range(4)),
        {"role": "assistant", "content": text("Done."), "reasoning_content": "So."},
        {"role": "user", "content": text("Thanks.")},
    ]


@functools.cache
def template_of(source):
    return ChatTemplate(source, TOKENIZER)


def ours(source, messages, **variables):
    return TOKENIZER.decode(template_of(source).encode(messages, variables))


def test_conversations_render_as_in_transformers():
    plain, sent = (conversation(as_clients_send=each) for each in (False, True))
    cases = [
        (path.read_text(), length, {"tools": tools} | variables)
        for path in PATHS
        for length in (2, 4, 9, 11)
        for tools in (TOOLS, None)
        for variables in ({}, {"enable_thinking": False}, {"reasoning_effort": "low"})
    ]
    asked = [{"conversations": [plain[:n]], "chat_template": source, **keys} for source, n, keys in cases]
    environment = os.environ | {"PYTHONPATH": str(PEERS)}
    wanted = subprocess.check_output(
        [sys.executable, "-c", RENDER], input=json.dumps(asked).encode(), env=environment
    )
    for (source, length, keys), want in zip(cases, json.loads(wanted), strict=True):
        assert ours(source, sent[:length], **keys) == want


def test_the_calls_that_a_template_writes_are_read_and_allowed(source):
    syntax, question = template_of(source).dialect.syntax, {"role": "user", "content": "Edit."}
    answer = {"role": "assistant", "content": "See.", "tool_calls": CALLS[:-1]}
    text = ours(source, [question, answer], add_generation_prompt=False)
    said = text.rpartition("</think>\n\n")[2].removesuffix("<|im_end|>\n")
    assert read_under_every_cut(syntax, said) == ("See.", CALLS[:-1])
    assert allows("xml" if "<function=" in said else "hermes", toolbox(), said)


def test_late_system_messages_and_all_efforts_are_taken(source):
    dialect, messages = template_of(source).dialect, conversation(as_clients_send=True)
    assert ours(source, [*messages, {"role": "system", "content": "Late."}]).count("\nLate.<|im_end|>") == 1
    assert all(ours(source, messages, reasoning_effort=dialect.effort(e)) for e in ("minimal", "high", "max"))
    assert dialect.leaves_thinking_to_the_model == ("<function=" not in source)


def test_a_new_question_leaves_an_agents_history_as_it_was(source):
    """Qwen3 has no way to keep its thinking, but its state can be cut back to any token."""
    messages, variables = conversation(as_clients_send=True), {"tools": TOOLS, **agents.TEMPLATE_ARGS}
    before = ours(source, messages[:9], add_generation_prompt=False, **variables)
    assert ours(source, messages, **variables).startswith(before) == ("<function=" in source)
