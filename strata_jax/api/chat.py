"""Conversations."""

import copy
from collections.abc import Iterator
from typing import Any, Self

from strata_jax.api import chat_file
from strata_jax.api.chat_file import Turn
from strata_jax.api.options import Options
from strata_jax.api.request import Request
from strata_jax.api.result import Result, Step
from strata_jax.api.runtime import Runtime
from strata_jax.api.snapshots import TurnRecall, splice
from strata_jax.base import display
from strata_jax.base.errors import StrataError
from strata_jax.base.files import Pathlike


class Chat:
    """Made by `Engine.chat` or `Engine.load_chat`. A turn that fails or is left unfinished changes nothing."""

    def __init__(self, runtime: Runtime, turns: list[Turn], options: Options) -> None:
        self._runtime, self._turns, self._options = runtime, turns, options

    @property
    def messages(self) -> list[dict[str, str]]:
        return copy.deepcopy(list(self._turns[-1].messages))

    def __len__(self) -> int:
        """The number of turns so far."""
        return len(self._turns) - 1

    def __repr__(self) -> str:
        return f"Chat({len(self)} turns, {len(self._turns[-1].tokens)} tokens)"

    def _repr_html_(self) -> str:
        return display.table((message["role"], message["content"]) for message in self.messages)

    def stream(self, text: str, **options: Any) -> Iterator[Step]:
        """Say something, and get the answer token by token. Options are those of `Engine.generate`."""
        if not isinstance(text, str) or not text.strip():
            raise StrataError("the message is empty" if isinstance(text, str) else "a message must be text")
        chosen = self._options.replace(**options)
        if chosen.raw:
            raise StrataError("a conversation needs the chat template, so raw must be off")
        runtime, before = self._runtime, self._turns[-1]
        messages = [*before.messages, {"role": "user", "content": text}]
        rendered = runtime.template.encode(messages, thinking=chosen.thinking)
        prompt, shared = splice(runtime.tokenizer, before.tokens, rendered)
        _, boundary = splice(
            runtime.tokenizer,
            prompt,
            runtime.template.encode(messages, thinking=chosen.thinking, reply=False),
        )
        recall = TurnRecall(
            runtime, before.snapshots, min(shared, len(prompt) - 1), min(boundary, len(prompt) - 1)
        )
        request = Request(runtime, prompt, chosen, recall)

        def steps() -> Iterator[Step]:
            for step in request.steps():
                if result := step.result:
                    if self._turns[-1] is not before:
                        raise StrataError(
                            "the conversation changed while this answer was being read; fork it instead"
                        )
                    answer = {"role": "assistant", "content": result.text}
                    answer |= {"reasoning_content": result.thinking} if result.thinking else {}
                    self._turns.append(
                        Turn((*messages, answer), (*prompt, *result.token_ids), tuple(recall.snapshots))
                    )
                yield step

        return steps()

    def send(self, text: str, **options: Any) -> Result:
        with self._runtime.lock:
            *_, last = self.stream(text, **options)
        assert last.result
        return last.result

    def fork(self) -> Self:
        """A conversation that goes its own way from here. The two share what they have so far."""
        return type(self)(self._runtime, list(self._turns), self._options)

    def rewind(self, turns: int = 1) -> None:
        """Forget the last turns."""
        if not isinstance(turns, int) or not 0 <= turns <= len(self):
            raise StrataError(f"turns must be from 0 to {len(self)}, not {turns!r}")
        del self._turns[len(self._turns) - turns :]

    def save(self, path: Pathlike) -> None:
        """Write the conversation, with its state, as a folder. An earlier one there is replaced."""
        chat_file.write(path, self._runtime, self._turns, self._options)
