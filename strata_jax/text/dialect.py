"""What a chat template can show, found by trying it; and messages fitted to that, so that none is lost."""

import functools
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

from strata_jax.base.errors import StrataError, brief
from strata_jax.text import thinking
from strata_jax.text.calls.gemma import GemmaCalls
from strata_jax.text.calls.glm import GlmCalls
from strata_jax.text.calls.harmony import FINAL, HarmonyCalls
from strata_jax.text.calls.json_calls import GraniteCalls, HermesCalls
from strata_jax.text.calls.qwen_xml import QwenXmlCalls
from strata_jax.text.calls.syntax import Syntax
from strata_jax.text.json_values import map_objects
from strata_jax.text.messages import Definition, Message, Schema

# A template has the first of these that fits it.
_SYNTAXES = QwenXmlCalls(), GraniteCalls(), HermesCalls(), GlmCalls(), GemmaCalls(), HarmonyCalls()

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_EFFORTS: tuple[str, ...] = get_args(Effort)

# The parts of trial conversations.
_QUESTION, _REPLY, _PROBE = "probe_question", "probe_reply", "probe_shown"
_USER = {"role": "user", "content": _QUESTION}
_ASSISTANT = {"role": "assistant", "content": _REPLY}
_CALL_ID = "probe1234"  # Mistral's templates insist on nine characters
_CALL = {"id": _CALL_ID, "type": "function", "function": {"name": "f", "arguments": {"x": _PROBE}}}
_CALLING = _ASSISTANT | {"tool_calls": [_CALL]}
_CALLING_BARE = _ASSISTANT | {"tool_calls": [_CALL | {"function": {"name": "f", "arguments": {}}}]}
_RESULT = {"role": "tool", "tool_call_id": _CALL_ID, "name": "f", "content": "1"}
_SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
_TOOLS = [{"type": "function", "function": {"name": "f", "description": _PROBE, "parameters": _SCHEMA}}]


def syntax_of(template: str) -> Syntax | None:
    """Return the syntax of the tool calls that a chat template's source asks for, if it is a known one."""
    return next((syntax for syntax in _SYNTAXES if syntax.fits(template)), None)


class Quirks:
    """What a family's template needs that no trial conversation can find. Most need nothing."""

    efforts: tuple[str, ...] | None = None  # that the model knows, if its template takes any word
    answer_opening = ""  # between the prompt and the start of an answer that has no thinking

    def fitted_messages(self, messages: Sequence[Message]) -> list[Message]:
        return list(messages)

    def fitted_tools(self, tools: Sequence[Definition]) -> list[Definition]:
        return list(tools)

    def with_turn_opened(self, prompt: str, first_prompt: Callable[[], str]) -> str:
        """Return a prompt that ends with the start of the assistant's turn. `first_prompt` renders one question."""
        return prompt


def _exchanges(messages: Sequence[Message]) -> list[tuple[Message, list[Message]]]:
    """Pair each message with the results that follow it, if it has calls."""
    exchanges: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message["role"] == "tool" and exchanges and "tool_calls" in exchanges[-1][0]:
            exchanges[-1][1].append(message)
        else:
            exchanges.append((message, []))
    return exchanges


def _with_thinking(message: Message) -> Message:
    """Move thinking to Harmony's key. Beside a call its template shows text as thinking, and refuses both."""
    rest = {key: value for key, value in message.items() if key != "reasoning_content"}
    if not (thought := message.get("reasoning_content")):
        return rest
    if "tool_calls" in message and message["content"]:
        return rest | {"thinking": f"{thought}\n\n{message['content']}", "content": ""}
    return rest | {"thinking": thought}


def _one_call_each(message: Message, results: Sequence[Message]) -> list[Message]:
    """Give each call its own message, and then its result: Harmony's template shows only a message's first call."""
    if "tool_calls" not in message:
        return [message]
    calls = message["tool_calls"]
    turns: list[list[Message]] = [[{**message, "tool_calls": calls[:1]}]]
    turns += [[{"role": "assistant", "content": "", "tool_calls": [call]}] for call in calls[1:]]
    for place, result in enumerate(results):
        named = (i for i, call in enumerate(calls) if call.get("id") == result.get("tool_call_id"))
        unanswered = (i for i in named if len(turns[i]) == 1)
        by_order = min(place, len(calls) - 1)
        turns[next(unanswered, by_order)].append(result)
    return [each for turn in turns for each in turn]


def _with_default_as_text(schema: Schema) -> Schema:
    """Write the default of an `enum` or a `oneOf` as JSON, since Harmony's template adds it to a string."""
    has_choices = any(isinstance(schema.get(key), list) for key in ("enum", "oneOf"))
    if has_choices and not isinstance(schema.get("default", ""), str):
        return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}
    return schema


def _with_description(tool: Definition) -> Definition:
    """Give a tool an empty description if it has none, since Harmony's template would fail."""
    function = tool["function"]
    return tool | {"function": function | {"description": function.get("description") or ""}}


class _HarmonyQuirks(Quirks):
    efforts = ("low", "medium", "high")
    answer_opening = FINAL

    def fitted_messages(self, messages: Sequence[Message]) -> list[Message]:
        exchanges = _exchanges(list(map(_with_thinking, messages)))
        return [each for exchange in exchanges for each in _one_call_each(*exchange)]

    def fitted_tools(self, tools: Sequence[Definition]) -> list[Definition]:
        return [_with_description(map_objects(tool, _with_default_as_text)) for tool in tools]


class _GemmaQuirks(Quirks):
    def fitted_messages(self, messages: Sequence[Message]) -> list[Message]:
        if any(message["role"] == "tool" for message, _ in _exchanges(messages)):
            raise StrataError("the chat template has no place for a tool's result that follows no tool_calls")
        return list(messages)

    def with_turn_opened(self, prompt: str, first_prompt: Callable[[], str]) -> str:
        """Text beside a call is shown after the results, and ends the turn; the template then opens no other."""
        end = "<turn|>\n"
        if not prompt.endswith(end):
            return prompt
        _, _, opening = first_prompt().rpartition(end)
        return prompt + opening


_QUIRKS: dict[type, type[Quirks]] = {HarmonyCalls: _HarmonyQuirks, GemmaCalls: _GemmaQuirks}


class Dialect:
    """What one template can show. `probe(*messages, **variables)` returns its text, or None if it refuses them."""

    def __init__(self, source: str, probe: Callable[..., str | None]) -> None:
        self._source, self._probe = source, probe
        self.syntax = syntax_of(source)
        self.quirks = _QUIRKS.get(type(self.syntax), Quirks)()
        self._shows_role = functools.lru_cache(maxsize=32)(self._probe_role)
        self.effort = functools.cache(self._nearest_effort)

    def _shows(self, words: Sequence[str], *messages: Message, **variables: Any) -> bool:
        """Whether the text of these messages has all of the words, in this order."""
        text = self._probe(*messages, **variables) or ""
        places = [text.find(word) for word in words]
        return min(places) >= 0 and places == sorted(places)

    def _probe_role(self, role: str) -> bool:
        """Whether the template shows a role. A refusal counts as yes, so that its own words name the cause."""
        message = {"role": role, "content": _PROBE, "tool_call_id": _CALL_ID, "name": "f"}
        if role == "tool" and self._shows([_PROBE], _USER, _CALLING_BARE, message):
            return True  # Gemma's shows a result only after its call
        before = [_USER, _ASSISTANT] if role != "system" else []
        after = [_USER] if role == "system" else []
        text = self._probe(*before, message, *after)
        return text is None or _PROBE in text

    @functools.cached_property
    def _shows_later_systems(self) -> bool:
        return self._shows([_REPLY, _PROBE], _USER, _ASSISTANT, {"role": "system", "content": _PROBE}, _USER)

    @functools.cached_property
    def _shows_calls(self) -> bool:
        return self._shows([_PROBE], _USER, _CALLING | {"content": ""}, _RESULT)

    @functools.cached_property
    def _shows_text_beside_calls(self) -> bool:
        return all(self._shows([word], _USER, _CALLING, _RESULT) for word in (_REPLY, _PROBE))

    @functools.cached_property
    def _shows_tools(self) -> bool:
        return self._shows([_PROBE], _USER, tools=_TOOLS)

    @functools.cached_property
    def writes_keys_as_tags(self) -> bool:
        """Whether the keys of a tool's schema become tags, as in Qwen3-Coder's template."""
        schema = _SCHEMA | {_PROBE: "x", "properties": {"x": {"type": "string", _PROBE: "x"}}}
        tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
        return self._shows([f"<{_PROBE}>"], _USER, tools=[tool])

    @functools.cached_property
    def leaves_thinking_to_the_model(self) -> bool:
        """Whether the model writes the tag that opens thinking, as with Qwen3 and Gemma, and not the template."""
        if (tags := thinking.tags_in(self._source)) is None:  # which covers a model with no template
            return False
        text = self._probe(_USER, enable_thinking=True) or ""
        return not (tags.opened_by(text) or tags.closed_by(text))

    def uses(self, variable: str) -> bool:
        """Whether the template's source mentions a variable."""
        return variable in self._source

    def _nearest_effort(self, effort: str) -> str:
        """Return the nearest effort that the template accepts; of two as near, the greater."""
        wanted = _EFFORTS.index(effort)
        order = sorted(range(1, len(_EFFORTS)), key=lambda level: (abs(level - wanted), -level))
        known = self.quirks.efforts or _EFFORTS
        for level in order:
            near = _EFFORTS[level]
            if near in known and self._probe(_USER, reasoning_effort=near) is not None:
                return near
        return effort

    def call_syntax(self) -> Syntax:
        if self.syntax is None:
            raise StrataError(
                "tools cannot be used with this model: its chat template does not ask for calls "
                "as Qwen, Hermes, Granite, GLM, Gemma 4 or gpt-oss models write them"
            )
        return self.syntax

    def check_tools(self) -> None:
        self.call_syntax()
        if not self._shows_tools:
            raise StrataError("tools cannot be used with this model: its chat template does not show them")

    def with_systems_placed(self, messages: Sequence[Message]) -> list[Message]:
        """Give the user any later system message that cannot be shown: moved up, it would spoil the prefix cache."""
        if all(message["role"] != "system" for message in messages[1:]) or self._shows_later_systems:
            return list(messages)
        leading = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
        placed: list[Message] = []
        if leading:
            placed.append({"role": "system", "content": "\n".join(message["content"] for message in leading)})
        for message in messages[len(leading) :]:
            placed.append({**message, "role": "user"} if message["role"] == "system" else message)
        return placed

    def check_roles(self, messages: Sequence[Message]) -> None:
        for role in dict.fromkeys(message["role"] for message in messages):
            if role not in ("user", "assistant") and not self._shows_role(role):
                raise StrataError(f"the chat template has no place for a message with the role {brief(role)}")

    def with_calls_written(self, message: Message) -> Message:
        """Put calls that the template would leave out into the content, as the model wrote them."""
        if "tool_calls" not in message:
            return message
        is_shown = self._shows_text_beside_calls if message["content"].strip() else self._shows_calls
        if is_shown:
            return message
        if self.syntax is None:
            beside = "text beside " if self._shows_calls else ""
            raise StrataError(f"the chat template has no place for {beside}an assistant's tool_calls")
        calls = self.syntax.written([call["function"] for call in message["tool_calls"]])
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return rest | {"content": "\n".join(filter(None, [message["content"], calls]))}
