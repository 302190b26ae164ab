"""Conversations."""

import copy
import threading
from collections.abc import Callable, Iterator
from typing import Any, Self

from strata_jax.api import chat_file, streams
from strata_jax.api.generation import Generation, Past
from strata_jax.api.options import Options
from strata_jax.api.result import Result, Step
from strata_jax.api.runtime import Runtime
from strata_jax.api.turn import Turn
from strata_jax.base import display
from strata_jax.base.errors import StrataError
from strata_jax.base.paths import Pathlike
from strata_jax.base.quoting import brief
from strata_jax.text.splice import splice


class Chat:
    """Made by `Engine.chat` or `Engine.load_chat`. A turn that fails or is left unfinished changes nothing."""

    def __init__(self, runtime: Runtime, turns: list[Turn], options: Options) -> None:
        self._runtime, self._turns, self._options = runtime, turns, options
        self._sending = threading.Lock()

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
        return streams.Stream(*self._begin(text, self._options.replace(**options), streamed=True))

    def send(self, text: str, **options: Any) -> Result:
        self._runtime.loop.refuse_reentry()
        with self._sending:
            generation, finish = self._begin(text, self._options.replace(**options), streamed=False)
            (result,) = streams.results(self._runtime, [generation])
            finish(result)
        return result

    def _begin(
        self, text: str, options: Options, *, streamed: bool
    ) -> tuple[Generation, Callable[[Result], None]]:
        """The next answer, and what makes it a turn."""
        if not isinstance(text, str) or not text.strip():
            raise StrataError("the message is empty" if isinstance(text, str) else "a message must be text")
        if options.raw:
            raise StrataError("a conversation needs the chat template, so raw must be off")
        runtime, before = self._runtime, self._turns[-1]
        messages = [*before.messages, {"role": "user", "content": text}]
        rendered = runtime.template.encode(messages, thinking=options.thinking, context=runtime.context)
        prompt, shared = splice(runtime.tokenizer, before.tokens, rendered)
        unanswered = runtime.template.encode(messages, thinking=options.thinking, reply=False)
        last = len(prompt) - 1
        boundary = min(splice(runtime.tokenizer, prompt, unanswered)[1], last)
        kept = before.cut(min(shared, last), can_cut_back=runtime.can_cut_back)
        past = Past(kept.decoded, kept.origin, boundary)
        generation = Generation(runtime, prompt, options, streamed=streamed, past=past)

        def finish(result: Result) -> None:
            if self._turns[-1] is not before:
                raise StrataError(
                    "the conversation changed while this answer was being read; fork it instead"
                )
            answer = {"role": "assistant", "content": result.text}
            answer |= {"reasoning_content": result.thinking} if result.thinking else {}
            turn = kept._replace(
                messages=(*messages, answer),
                tokens=(*prompt, *result.token_ids),
                decoded=(*kept.decoded, range(last, generation.length)),
                marks=(generation.length,) if runtime.can_cut_back else (boundary, generation.length),
            )
            self._turns.append(turn)

        return generation, finish

    def fork(self) -> Self:
        """A conversation that goes its own way from here. The two share what they have so far."""
        return type(self)(self._runtime, list(self._turns), self._options)

    def rewind(self, turns: int = 1) -> None:
        """Forget the last turns."""
        if not isinstance(turns, int) or not 0 <= turns <= len(self):
            raise StrataError(f"turns must be from 0 to {len(self)}, not {brief(turns)}")
        del self._turns[len(self._turns) - turns :]

    def save(self, path: Pathlike) -> None:
        """Write the conversation, with its state, as a folder. An earlier save there is replaced."""
        chat_file.write(path, self._runtime, self._turns, self._options)
