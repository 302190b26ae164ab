"""What a family's chat template needs of its input and its output, where no trial conversation could tell."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from strata_jax.base.errors import StrataError
from strata_jax.text.calls import harmony
from strata_jax.text.calls.gemma import GemmaCalls
from strata_jax.text.calls.syntax import Syntax
from strata_jax.text.messages import Message
from strata_jax.text.tools import Definition


class Habits:
    """Of most templates, which need nothing."""

    efforts: tuple[str, ...] | None = None  # that the model knows, if its template takes any word
    answer_opening = ""  # between the prompt and the start of an answer that has no thinking

    def fitted_messages(self, messages: Sequence[Message]) -> list[Message]:
        return list(messages)

    def fitted_tools(self, tools: Sequence[Definition]) -> list[Definition]:
        return list(tools)

    def with_turn_opened(self, prompt: str, first_prompt: Callable[[], str]) -> str:
        """Of a prompt that asks for an answer. `first_prompt` gives that of a single question."""
        return prompt


def _exchanges(messages: Sequence[Message]) -> list[tuple[Message, list[Message]]]:
    """Each message, with the results that follow it if it has calls."""
    exchanges: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message["role"] == "tool" and exchanges and "tool_calls" in exchanges[-1][0]:
            exchanges[-1][1].append(message)
        else:
            exchanges.append((message, []))
    return exchanges


def _with_thinking(message: Message) -> Message:
    """Harmony's template has its own key for it. Beside a call it shows text as thinking, and refuses both."""
    rest = {key: value for key, value in message.items() if key != "reasoning_content"}
    if not (thought := message.get("reasoning_content")):
        return rest
    if "tool_calls" in message and message["content"]:
        return rest | {"thinking": f"{thought}\n\n{message['content']}", "content": ""}
    return rest | {"thinking": thought}


def _one_call_each(message: Message, results: Sequence[Message]) -> list[Message]:
    """Harmony's template shows only a message's first call, and takes a result to be that of the call before it."""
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


def _with_defaults_as_text(node: Any) -> Any:
    """Harmony's template adds the default of an `enum` or a `oneOf` to a string as it is."""
    if isinstance(node, list):
        return list(map(_with_defaults_as_text, node))
    if not isinstance(node, dict):
        return node
    fitted = {key: _with_defaults_as_text(value) for key, value in node.items()}
    has_choices = any(isinstance(node.get(key), list) for key in ("enum", "oneOf"))
    if has_choices and not isinstance(node.get("default", ""), str):
        fitted["default"] = json.dumps(node["default"], ensure_ascii=False)
    return fitted


def _with_description(tool: Definition) -> Definition:
    """Harmony's template fails on a tool that has none."""
    function = tool["function"]
    return tool | {"function": function | {"description": function.get("description") or ""}}


class _OfHarmony(Habits):
    efforts = ("low", "medium", "high")
    answer_opening = harmony.FINAL

    def fitted_messages(self, messages: Sequence[Message]) -> list[Message]:
        exchanges = _exchanges(list(map(_with_thinking, messages)))
        return [each for exchange in exchanges for each in _one_call_each(*exchange)]

    def fitted_tools(self, tools: Sequence[Definition]) -> list[Definition]:
        return [_with_description(_with_defaults_as_text(tool)) for tool in tools]


class _OfGemma(Habits):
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


def habits_of(syntax: Syntax | None) -> Habits:
    if isinstance(syntax, harmony.HarmonyCalls):
        return _OfHarmony()
    return _OfGemma() if isinstance(syntax, GemmaCalls) else Habits()
