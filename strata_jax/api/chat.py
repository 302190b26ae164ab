"""Conversations, whose turns reuse the state of the turns before."""

import bisect
import copy
import math
import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, Self

from strata_jax.api import chat_store
from strata_jax.api.generation import Generation, Past, Stream, results
from strata_jax.api.history import Turn, TurnHistory
from strata_jax.api.options import Options
from strata_jax.api.prompts import TextSide, message_ids, prompt_ids
from strata_jax.api.result import Result, Step
from strata_jax.api.runtime import Runtime
from strata_jax.base import display
from strata_jax.base.errors import PromptTooLong, StrataError, brief
from strata_jax.base.files import Pathlike
from strata_jax.text.json_values import as_json
from strata_jax.text.messages import Message, is_message, normalized
from strata_jax.text.tokenizer import splice

_Said = str | Message | Sequence[Message]


def kept_messages(messages: Any) -> tuple[dict[str, Any], ...]:
    """Copies of a user's messages as a conversation holds them, in a form that can be saved."""
    if not isinstance(messages, list | tuple):
        raise StrataError(f"messages must be a list of messages, not {brief(messages)}")
    return tuple(as_json(normalized(messages), "the messages"))


def _said(said: Any) -> tuple[dict[str, Any], ...]:
    if not (isinstance(said, str | list | tuple) or is_message(said)):
        raise StrataError("a message must be text, a dict with a role, or a list of such dicts")
    if not (said.strip() if isinstance(said, str) else said):
        raise StrataError("the message is empty")
    if isinstance(said, str):
        return ({"role": "user", "content": said},)
    return kept_messages([said] if is_message(said) else said)


def _reply(result: Result) -> dict[str, Any]:
    reply = {"content": result.answer, "reasoning_content": result.thinking, "tool_calls": result.tool_calls}
    return normalized([{"role": "assistant"} | reply])[0]


def _turn_starts(messages: Sequence[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if message["role"] == "user"]


def _check_count(name: str, count: object, most: int) -> None:
    if not isinstance(count, int) or not 0 <= count <= most:
        raise StrataError(f"{name} must be from 0 to {most}, not {brief(count)}")


class Chat:
    """A conversation, from `Engine.chat` or `load_chat`. A turn that fails or is left unfinished changes nothing."""

    def __init__(self, text: TextSide, runtime: Runtime, turns: TurnHistory, options: Options) -> None:
        self._text, self._runtime = text, runtime
        self._turns, self._options = turns, options
        self._sending = threading.Lock()

    @property
    def messages(self) -> list[dict[str, Any]]:
        return copy.deepcopy(list(self._turns.last.messages))

    def __len__(self) -> int:
        """The number of turns so far."""
        return len(self._turns) - 1

    def __repr__(self) -> str:
        return f"Chat({len(self)} turns, {len(self._turns.last.tokens)} tokens)"

    def _repr_html_(self) -> str:
        return display.table((message["role"], message["content"]) for message in self.messages)

    def stream(self, text: _Said, **options: Any) -> Generator[Step, None, None]:
        """Say something, and get the answer token by token. Options are those of `Engine.generate`.

        In place of a user's text, give a message or a list of them, such as the results of tools.
        """
        return Stream(*self._begin(text, self._options.replace(**options), streamed=True))

    def send(self, text: _Said, **options: Any) -> Result:
        """As `stream`, but wait for the whole answer."""
        self._runtime.refuse_reentry()
        with self._sending:
            generation, finish = self._begin(text, self._options.replace(**options), streamed=False)
            (result,) = results(self._runtime, [generation])
            finish(result)
        return result

    def _begin(
        self, text: _Said, options: Options, *, streamed: bool
    ) -> tuple[Generation, Callable[[Result], None]]:
        """Prepare the next answer. Returns it, and the function that makes its result a turn."""
        if options.raw:
            raise StrataError("a conversation needs the chat template, so raw must be off")
        if options.continue_final_message:
            raise StrataError("a conversation's turn is a new message, so continue_final_message must be off")
        runtime, before = self._runtime, self._turns.last
        messages = [*before.messages, *_said(text)]
        rendered = message_ids(self._text, messages, options)
        prompt, shared = splice(self._text.tokenizer, before.tokens, rendered)
        unanswered = message_ids(self._text, messages, options, reply=False)
        last = len(prompt) - 1
        boundary = min(splice(self._text.tokenizer, prompt, unanswered)[1], last)
        kept = before.cut(min(shared, last), can_cut_back=runtime.can_cut_back)
        past = Past(kept.decoded, kept.origin, boundary)
        generation = Generation(
            self._text, runtime, prompt, options, streamed=streamed, hides_thinking=True, past=past
        )

        def finish(result: Result) -> None:
            if self._turns.last != before:
                raise StrataError(
                    "the conversation changed while this answer was being read; fork it instead"
                )
            turn = kept._replace(
                messages=(*messages, _reply(result)),
                tokens=(*prompt, *result.token_ids),
                decoded=(*kept.decoded, range(last, generation.length)),
                marks=(generation.length,) if runtime.can_cut_back else (boundary, generation.length),
            )
            self._turns = self._turns.then(turn)

        return generation, finish

    def fork(self) -> Self:
        """A conversation that goes its own way from here. The two share what they have so far."""
        return self._with(self._turns, self._options)

    def rewind(self, turns: int = 1) -> None:
        """Forget the last turns."""
        _check_count("turns", turns, len(self))
        self._turns = self._turns.first(len(self._turns) - turns)

    def save(self, path: Pathlike) -> None:
        """Write the conversation, with its state, as one file. An earlier save there is replaced."""
        chat_store.write(path, self._runtime, self._turns, self._options)

    def with_options(self, options: Mapping[str, Any]) -> Self:
        """A fork whose turns have these options by default."""
        return self._with(self._turns, self._options.replace(**options))

    def count_turns(self) -> int:
        """The number of the user's messages. Unlike `len`, it counts those that the conversation began with."""
        return len(_turn_starts(self._turns.last.messages))

    def add_turn(self, text: str, answer: str) -> None:
        """Append a question with a given answer, such as one that was stopped. The next turn prefills both."""
        before = self._turns.last
        said = kept_messages([{"role": "user", "content": text}, {"role": "assistant", "content": answer}])
        self._turns = self._turns.then(before._replace(messages=(*before.messages, *said)))

    def without_oldest(self, count: int) -> Self:
        """A fork with the system prompt, but not the first turns. The others move, so their state is not kept."""
        _check_count("count", count, self.count_turns())
        messages = self._turns.last.messages
        edges = [*_turn_starts(messages), len(messages)]
        start, stop = edges[0], edges[count]
        later = (turn.messages for turn in self._turns if len(turn.messages) >= stop)
        return self._with(TurnHistory.of(Turn(kept[:start] + kept[stop:]) for kept in later), self._options)

    def turns_to_drop(self, text: str) -> int:
        """How many turns must go, so that `text` can be sent with half of the context free; 0 if that cannot help.

        All that is kept must be prefilled again, so dropping a turn at a time would make every answer slow.
        """
        context, total = self._text.context, self.count_turns()

        def length_without(count: int) -> float:
            messages = [*self.without_oldest(count).messages, {"role": "user", "content": text}]
            try:
                return len(prompt_ids(self._text, messages, self._options))
            except PromptTooLong:
                return math.inf

        if length_without(total) >= context:
            return 0
        fewest = bisect.bisect_left(range(total), True, key=lambda n: length_without(n) <= context / 2)
        return min(max(fewest, 1), total)

    def _with(self, turns: TurnHistory, options: Options) -> Self:
        return type(self)(self._text, self._runtime, turns, options)
