"""What OpenAI's chat and text completions share: numbered choices, their chunks, and usage."""

import abc
from collections.abc import Iterator
from typing import Annotated, ClassVar

from pydantic import AliasChoices, Field

from strata_jax.api.result import Result
from strata_jax.server.errors import Failure
from strata_jax.server.exchange import Event, Exchange, Job, Json, Served
from strata_jax.server.fields import RequestModel, Sampled
from strata_jax.text.tokenizer import token_bytes

MAX_COPIES = 128


class _StreamOptions(RequestModel):
    include_usage: bool = False


class ChoicesRequest(Sampled):
    n: Annotated[int, Field(ge=1, le=MAX_COPIES, validation_alias=AliasChoices("n_cmpl", "n"))] = 1
    stream_options: _StreamOptions = _StreamOptions()
    response_format: Json | None = None


def finish_reason(result: Result) -> str:
    return "length" if result.finish_reason == "context" else result.finish_reason


class ChoicesReply(Exchange):
    kind: ClassVar[str]
    chunk_kind: ClassVar[str]
    request: ChoicesRequest

    def __init__(self, body: str, served: Served, key: str) -> None:
        super().__init__(body, served, key)
        self.job: Job = self.job._replace(copies=self.request.n)
        self.results: dict[int, Result] = {}
        self._has_begun = False

    @abc.abstractmethod
    def choice(self, index: int) -> Json:
        """A whole one, but for its index and its reason to finish."""

    def spelling(self, token: int) -> bytes:
        """A model may have more rows than its tokenizer has tokens."""
        return token_bytes(self.served.tokenizer, token) if token < len(self.served.tokenizer) else b""

    def _framed(self, kind: str, choices: list[Json]) -> Json:
        frame = {"id": self.id, "object": kind, "created": self.created, "model": self.served.name}
        return frame | {"choices": choices}

    def chunk(self, index: int, fields: Json) -> Event:
        choice = {"index": index, "logprobs": None, "finish_reason": None} | fields
        noted, self._has_begun = {} if self._has_begun else self.noted, True
        usage = {"usage": None} if self.request.stream_options.include_usage else {}
        return Event(self._framed(self.chunk_kind, [choice]) | usage | noted)

    def _usage(self) -> Json:
        """A prompt counts once, however many answers it has."""
        firsts = [result for index, result in self.results.items() if index % self.job.copies == 0]
        prompt = sum(result.prompt_tokens for result in firsts)
        completion = sum(len(result.token_ids) for result in self.results.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(result.reused_tokens for result in firsts)},
        }

    def on_end(self) -> Iterator[Event]:
        if self.request.stream_options.include_usage:
            yield Event(self._framed(self.chunk_kind, []) | {"usage": self._usage()})
        yield Event("[DONE]")

    def on_silence(self) -> Event:
        return Event(None)

    def on_failure(self, failure: Failure) -> Event:
        return Event(failure.for_openai())

    def whole(self) -> Json:
        choices = [
            {"index": index, "finish_reason": finish_reason(result)} | self.choice(index)
            for index, result in sorted(self.results.items())
        ]
        return self._framed(self.kind, choices) | {"usage": self._usage()} | self.noted
