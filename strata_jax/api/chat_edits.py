"""What the terminal does to a conversation, beyond the public methods. Here a turn begins at each user's message."""

import bisect
import math
from collections.abc import Mapping, Sequence
from typing import Any

from strata_jax.api.chat import Chat
from strata_jax.api.history import TurnHistory
from strata_jax.api.prompts import prompt_ids
from strata_jax.api.turn import Turn
from strata_jax.base.errors import PromptTooLong
from strata_jax.text.messages import Message


def _starts(messages: Sequence[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if message["role"] == "user"]


def count_turns(chat: Chat) -> int:
    return len(_starts(chat._turns[-1].messages))


def with_options(chat: Chat, options: Mapping[str, Any]) -> Chat:
    return Chat(chat._runtime, chat._turns, chat._options.replace(**options))


def add_turn(chat: Chat, text: str, answer: str) -> None:
    """For an answer that was stopped. The state stays that of the turn before, so it is read as a prompt."""
    before = chat._turns[-1]
    said = {"role": "user", "content": text}, {"role": "assistant", "content": answer}
    chat._turns = chat._turns.then(before._replace(messages=(*before.messages, *said)))


def without_oldest(chat: Chat, count: int) -> Chat:
    """The system prompt stays. The other turns move, so none of their state does."""
    messages = chat._turns[-1].messages
    edges = [*_starts(messages), len(messages)]
    start, stop = edges[0], edges[count]
    later = (turn.messages for turn in chat._turns if len(turn.messages) >= stop)
    return Chat(
        chat._runtime, TurnHistory.of(Turn(kept[:start] + kept[stop:]) for kept in later), chat._options
    )


def turns_to_drop(chat: Chat, text: str) -> int:
    """How many must go, so that `text` can be sent with half of the context free; 0 if dropping cannot help.

    All that is kept must be read again, so dropping a turn at a time would make every answer slow.
    """
    runtime, total = chat._runtime, count_turns(chat)

    def length_without(count: int) -> float:
        messages = [*without_oldest(chat, count).messages, {"role": "user", "content": text}]
        try:
            return len(prompt_ids(runtime, messages, chat._options))
        except PromptTooLong:
            return math.inf

    if length_without(total) >= runtime.context:
        return 0
    fewest = bisect.bisect_left(range(total), True, key=lambda n: length_without(n) <= runtime.context / 2)
    return min(max(fewest, 1), total)
