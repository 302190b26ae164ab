"""Qwen's own chat templates, from the package trl, against transformers' rendering of them.

`STRATA_JAX_TEST_TEMPLATES` may name a folder of more `.jinja` files, such as one taken from a model file.
"""

import importlib.util
import json
import os
from pathlib import Path

import pytest

from strata_jax.server import agents
from strata_jax.text.template import ChatTemplate
from tests.families import TOKENIZER, WEATHER
from tests.test_calls import CALLS, EDIT, allows, read_under_every_cut, toolbox

pytestmark = pytest.mark.slow

TOOLS = [WEATHER, EDIT]
MORE = sorted(Path(os.environ.get("STRATA_JAX_TEST_TEMPLATES", os.devnull)).glob("*.jinja"))


@pytest.fixture(params=["qwen3", "qwen3_6", "qwen3_6_v2", "qwen3_8", "qwen3_8_v2", *MORE], ids=str)
def source(request):
    if isinstance(request.param, Path):
        return request.param.read_text()
    if not (package := importlib.util.find_spec("trl")):
        pytest.skip("needs the package trl")
    return (Path(package.origin).parent / "chat_templates" / f"{request.param}.jinja").read_text()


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


def ours(source, messages, **variables):
    return TOKENIZER.decode(ChatTemplate(source, TOKENIZER).encode(messages, variables))


@pytest.mark.parametrize("variables", [{}, {"enable_thinking": False}, {"reasoning_effort": "low"}], ids=str)
def test_conversations_render_as_in_transformers(source, variables):
    peer = pytest.importorskip("transformers.utils.chat_template_utils")
    for length in (2, 4, 9, 11):
        plain, sent = (conversation(as_clients_send=each)[:length] for each in (False, True))
        keys = {"chat_template": source, "add_generation_prompt": True, **variables}
        for tools in (TOOLS, None):
            (want,), _ = peer.render_jinja_template([plain], tools=tools, **keys)
            assert ours(source, sent, tools=tools, **variables) == want


def test_the_calls_that_a_template_writes_are_read_and_allowed(source):
    syntax, question = ChatTemplate(source, TOKENIZER).dialect.syntax, {"role": "user", "content": "Edit."}
    answer = {"role": "assistant", "content": "See.", "tool_calls": CALLS[:-1]}
    text = ours(source, [question, answer], add_generation_prompt=False)
    said = text.rpartition("</think>\n\n")[2].removesuffix("<|im_end|>\n")
    assert read_under_every_cut(syntax, said) == ("See.", CALLS[:-1])
    assert allows("xml" if "<function=" in said else "hermes", toolbox(), said)


def test_late_system_messages_and_all_efforts_are_taken(source):
    dialect, messages = ChatTemplate(source, TOKENIZER).dialect, conversation(as_clients_send=True)
    assert ours(source, [*messages, {"role": "system", "content": "Late."}]).count("\nLate.<|im_end|>") == 1
    assert all(ours(source, messages, reasoning_effort=dialect.effort(e)) for e in ("minimal", "high", "max"))
    assert dialect.leaves_thinking_to_the_model == ("<function=" not in source)


def test_a_new_question_leaves_an_agents_history_as_it_was(source):
    """Qwen3 has no way to keep its thinking, but its state can be cut back to any token."""
    messages, variables = conversation(as_clients_send=True), {"tools": TOOLS, **agents.TEMPLATE_ARGS}
    before = ours(source, messages[:9], add_generation_prompt=False, **variables)
    assert ours(source, messages, **variables).startswith(before) == ("<function=" in source)
