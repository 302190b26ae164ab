"""What a family's chat template needs of its input and its output, where no trial conversation could tell."""

from collections.abc import Sequence

from strata_jax.base.errors import StrataError
from strata_jax.text.calls import harmony
from strata_jax.text.calls.gemma import Gemma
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

    def with_turn_opened(self, prompt: str) -> str:
        """Of a prompt that asks for an answer."""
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
    turns: list[list[Message]] = [
        [{"role": "assistant", "content": "", "tool_calls": [call]}] for call in calls
    ]
    turns[0] = [{**message, "tool_calls": calls[:1]}]
    for place, result in enumerate(results):
        named = (i for i, call in enumerate(calls) if call.get("id") == result.get("tool_call_id"))
        unanswered = (i for i in named if len(turns[i]) == 1)
        turns[next(unanswered, min(place, len(calls) - 1))].append(result)
    return [each for turn in turns for each in turn]


class _OfHarmony(Habits):
    efforts = ("low", "medium", "high")
    answer_opening = harmony.FINAL

    def fitted_messages(self, messages: Sequence[Message]) -> list[Message]:
        exchanges = _exchanges(list(map(_with_thinking, messages)))
        return [each for exchange in exchanges for each in _one_call_each(*exchange)]

    def fitted_tools(self, tools: Sequence[Definition]) -> list[Definition]:
        """The template fails on a tool with no description."""
        return [
            tool | {"function": tool["function"] | {"description": tool["function"].get("description") or ""}}
            for tool in tools
        ]


class _OfGemma(Habits):
    def fitted_messages(self, messages: Sequence[Message]) -> list[Message]:
        if any(message["role"] == "tool" for message, _ in _exchanges(messages)):
            raise StrataError("the chat template has no place for a tool's result that follows no tool_calls")
        return list(messages)

    def with_turn_opened(self, prompt: str) -> str:
        """Text beside a call is shown after the results, and ends the turn; the template then opens no other."""
        return f"{prompt}<|turn>model\n" if prompt.endswith("<turn|>\n") else prompt


def habits_of(syntax: Syntax | None) -> Habits:
    if isinstance(syntax, harmony.Harmony):
        return _OfHarmony()
    return _OfGemma() if isinstance(syntax, Gemma) else Habits()
