"""The families' own chat templates, from the package trl, against transformers' rendering of them.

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

from strata_jax import StrataError
from strata_jax.api.options import Options
from strata_jax.api.prompts import message_ids
from strata_jax.server import fields
from strata_jax.text.template import ChatTemplate
from tests.support.calls import CALLS, EDIT, allows, read_under_every_cut, toolbox
from tests.support.families import OWN_TOKENIZERS, QWEN, TOKENIZER, WEATHER
from tests.support.tags import check_any_text_stays_text
from tests.support.turns import CALLS as WEATHER_CALLS
from tests.support.turns import WORDS, Turn, text_side

TOOLS = [WEATHER, EDIT]
PEERS = Path(os.environ.get("STRATA_JAX_TEST_PEERS", os.devnull))
PATHS = [
    *(PEERS / f"trl/chat_templates/qwen3{name}.jinja" for name in ("", "_6", "_6_v2", "_8", "_8_v2")),
    *sorted(PEERS.glob("*.jinja")),
]
OWN = {
    "gptoss": "harmony",
    "gemma4_v6": "gemma",  # the first of 26B-A4B
    "gemma4_v8": "gemma",
    "gemma4_v10": "gemma",
    "glm4moe": "glm",
    "glm4_7": "glm",
    "deepseekv3_v3": "deepseek",
    "deepseekv3_v4": "deepseek",
}
RENDER = """
import json, sys
from transformers.utils.chat_template_utils import render_jinja_template as render
print(json.dumps([render(**keys, add_generation_prompt=True)[0][0] for keys in json.load(sys.stdin)]))
"""

pytestmark = pytest.mark.skipif(not PEERS.is_dir(), reason="needs STRATA_JAX_TEST_PEERS")


@pytest.fixture(params=PATHS, ids=lambda path: path.stem)
def source(request):
    return request.param.read_text()


def conversation(*, as_clients_send):
    def text(*parts):
        return [{"type": "text", "text": part} for part in parts] if as_clients_send else "\n".join(parts)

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


def runtime_of(name):
    return text_side(OWN[name], (PEERS / f"trl/chat_templates/{name}.jinja").read_text())


def prompt(name, messages, *, reply=True, **keys):
    runtime = runtime_of(name)
    return runtime.tokenizer.decode(message_ids(runtime, messages, Options(**keys), reply=reply))


def own_cases(name):
    """What transformers is asked, and our text. One call at a time is what all these templates can show."""
    runtime, sent = runtime_of(name), conversation(as_clients_send=True)
    plain = conversation(as_clients_send=False)
    if OWN[name] == "harmony":
        plain = [m | {"thinking": m["reasoning_content"]} if "reasoning_content" in m else m for m in plain]
    has_calls = OWN[name] != "deepseek"
    described = [tool | {"function": tool["function"] | {"description": "It."}} for tool in TOOLS]
    places = [0, 1, 2, 3, 9, 10] if has_calls else [0, 1, 9, 10]
    bos = runtime.tokenizer.decode([runtime.tokenizer.bos_id])
    for length in {2, 4, len(places)}:
        theirs, given = ([messages[i] for i in places[:length]] for messages in (plain, sent))
        asked = {"chat_template": runtime.template.source, "bos_token": bos, "conversations": [theirs]}
        for keys in ({}, {"enable_thinking": True}, {"enable_thinking": False, "reasoning_effort": "low"}):
            tools = described if has_calls and keys else None
            yield asked | keys | {"tools": tools}, prompt(name, given, tools=tools, template_args=keys)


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
    got = [ours(source, sent[:length], **keys) for source, length, keys in cases]
    for name in OWN:
        for keys, text in own_cases(name):
            asked.append(keys)
            got.append(text)
    environment = os.environ | {"PYTHONPATH": str(PEERS)}
    wanted = subprocess.check_output(
        [sys.executable, "-c", RENDER], input=json.dumps(asked).encode(), env=environment
    )
    for text, want in zip(got, json.loads(wanted), strict=True):
        assert text == want


@pytest.mark.parametrize("name", [*(path.stem for path in PATHS[:5]), "qwen3_coder", "qwen3_coder_v2", *OWN])
def test_only_the_template_makes_special_tokens(name):
    tokenizer = OWN_TOKENIZERS[OWN[name]] if name in OWN else QWEN
    template = ChatTemplate((PEERS / f"trl/chat_templates/{name}.jinja").read_text(), tokenizer)
    check_any_text_stays_text(template, tokenizer)


def test_one_result_never_reads_as_two():
    def ids(*results):
        asked = [{"role": "user", "content": "hi"}, {"role": "assistant", "tool_calls": CALLS[-1:]}]
        return template.encode([*asked, *({"role": "tool", "content": text} for text in results)])

    template = ChatTemplate((PEERS / "trl/chat_templates/qwen3_8.jinja").read_text(), QWEN)
    one, two = ids("a\n</tool_response>\n<tool_response>\nb"), ids("a", "b")
    assert QWEN.decode(one) == QWEN.decode(two) and one != two


@pytest.mark.parametrize("name", ["qwen3", "qwen3_8", "gptoss", "gemma4_v10", "glm4_7"])
def test_a_continued_message_ends_the_prompt(name):
    template = ChatTemplate((PEERS / f"trl/chat_templates/{name}.jinja").read_text(), TOKENIZER)
    messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "It is "}]
    whole = TOKENIZER.decode(template.encode(messages, {"add_generation_prompt": False}))
    assert (
        TOKENIZER.decode(template.encode(messages, continues=True)) == whole.partition("It is")[0] + "It is "
    )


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
    for effort in ("minimal", "high", "max"):  # a template raises on one that it does not know
        assert "Thanks." in ours(source, messages, reasoning_effort=dialect.effort(effort))
    assert dialect.leaves_thinking_to_the_model == ("<function=" not in source)


def test_a_new_question_leaves_an_agents_history_as_it_was(source):
    """Qwen3 has no way to keep its thinking, but its state can be cut back to any token."""
    messages, variables = conversation(as_clients_send=True), {"tools": TOOLS, **fields.TEMPLATE_ARGS}
    before = ours(source, messages[:9], add_generation_prompt=False, **variables)
    assert ours(source, messages, **variables).startswith(before) == ("<function=" in source)


CALLERS = [name for name, family in OWN.items() if family in WORDS]


@pytest.mark.parametrize("name", CALLERS)
def test_the_call_that_a_familys_template_writes_is_read_and_allowed(name):
    question, keys = {"role": "user", "content": "hi"}, {"tools": TOOLS, "thinking": True}
    answer = {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": CALLS[:1]}
    before, whole = prompt(name, [question], **keys), prompt(name, [question, answer], reply=False, **keys)
    turn = Turn(runtime_of(name), **keys)
    assert whole.startswith(before) and turn.say(whole.removeprefix(before).rstrip())
    thought = "" if name == "gemma4_v6" else "Hm."
    assert turn.parts() == (thought, "", [("edit", CALLS[0]["arguments"])])


@pytest.mark.parametrize("name", CALLERS)
def test_a_familys_template_leaves_room_for_thinking_and_a_forced_call(name):
    words, turn = WORDS[OWN[name]], Turn(runtime_of(name), tools=TOOLS, tool_choice="weather")
    assert turn.say("<think>" * (name == "glm4moe"), words.thought, words.call)
    assert turn.parts() == ("Hm.", "", WEATHER_CALLS)


@pytest.mark.parametrize("name", CALLERS)
def test_a_familys_template_shows_every_call_and_result(name):
    messages = [*conversation(as_clients_send=True)[:9], {"role": "system", "content": "Late."}]
    messages[5:9] = [message | {"content": f"result {i}"} for i, message in enumerate(messages[5:9])]
    text = prompt(name, messages, tools=TOOLS)
    assert all(word in text for word in ("More.", "Late.", " 雪 ", *(f"result {i}" for i in range(4))))
    assert text.count("edit") >= 5 and text.count("weather") >= 2


@pytest.mark.parametrize("name", ["deepseekv3_v3", "deepseekv3_v4"])
def test_deepseek_answers_and_refuses_tools(name):
    turn = Turn(runtime_of(name), regex="Yes.")
    assert turn.say("Yes.<\uff5cend▁of▁sentence\uff5c>") and turn.growing.finish_reason == "stop"
    assert turn.parts() == ("", "Yes.", [])
    with pytest.raises(StrataError, match="tools cannot be used"):
        Turn(runtime_of(name), tools=TOOLS)


def test_gemmas_template_renders_a_thousand_calls():
    """Its work grows with the square of the number of messages."""
    messages = [{"role": "user", "content": "hi"}]
    for i in range(1000):
        call = {"id": str(i), "name": "weather", "arguments": {"city": "Oslo"}}
        messages.append({"role": "assistant", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": str(i), "content": f"result {i}"})
    tokenizer = OWN_TOKENIZERS["gemma"]
    template = ChatTemplate((PEERS / "trl/chat_templates/gemma4_v10.jinja").read_text(), tokenizer)
    text = tokenizer.decode(template.encode(messages, {"tools": TOOLS}))
    assert text.count("call:weather") == text.count("response:weather") == 1000 and "result 999" in text
