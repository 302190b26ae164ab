"""OpenAI's /v1/chat/completions."""

import collections
import json
from collections.abc import Iterable, Iterator
from typing import Annotated

from pydantic import Field

from strata_jax.api.generation import Ending
from strata_jax.api.result import Step
from strata_jax.base import pacing
from strata_jax.base.stored import Items
from strata_jax.decoding.batch import TopLogprobs
from strata_jax.server import agents, refusals
from strata_jax.server.choices import ChoicesReply, ChoicesRequest, finish_reason
from strata_jax.server.exchange import Event, Job, Json, Served, Start
from strata_jax.server.fields import schema_of
from strata_jax.text.calls.cursor import Fragment


class ChatRequest(ChoicesRequest):
    messages: Annotated[Items[Json], Field(min_length=1)]
    tools: Items[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    reasoning: agents.ReasoningField = agents.ReasoningField()
    thinking: agents.ThinkingField = agents.ThinkingField()
    logprobs: bool = False
    top_logprobs: int = 0
    echo: bool = False
    verbosity: agents.Verbosity = "medium"

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs or bool(self.top_logprobs)

    def chat_job(self, served: Served) -> Job:
        if self.echo and self.continue_final_message:
            raise refusals.unsupported("echo")
        asked = [
            self.reasoning.options(),
            self.thinking.options(),
            {"reasoning_effort": self.reasoning_effort},
        ]
        return self.job(
            [agents.with_verbosity(self.messages, self.verbosity)],
            served,
            schema_of(self.response_format),
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            top_logprobs=self.top_logprobs if self.wants_logprobs else None,
            **{name: value for options in asked for name, value in options.items() if value is not None},
        )


def _call(identity: str, name: str, arguments: str) -> Json:
    return {"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}}


class ChatCompletion(ChoicesReply):
    prefix = "chatcmpl-"
    kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"
    request: ChatRequest

    def read(self, body: str) -> Job:
        self.request = ChatRequest.model_validate_json(body)
        self._calls: collections.Counter[int] = collections.Counter()  # begun so far, by choice
        self._spelt: dict[int, Json] = {}
        return self.request.chat_job(self.served)

    def _entry(self, token: int, logprob: float) -> Json:
        pacing.checkpoint()
        if token not in self._spelt:
            spelling = self.spelling(token)
            self._spelt[token] = {"token": spelling.decode(errors="replace"), "bytes": list(spelling)}
        return self._spelt[token] | {"logprob": logprob}

    def _logprobs(self, rows: Iterable[tuple[int, float, TopLogprobs]]) -> Json | None:
        """Of every token, with those of thinking and calls."""
        if not self.request.wants_logprobs:
            return None
        entries = [
            self._entry(token, logprob) | {"top_logprobs": [self._entry(*other) for other in likeliest]}
            for token, logprob, likeliest in rows
        ]
        return {"content": entries, "refusal": None}

    def _delta(self, index: int, part: Fragment) -> Json:
        if part.kind == "thinking":
            return {"reasoning_content": part.text}
        if part.kind == "answer":
            return {"content": part.text}
        if part.kind == "call":
            self._calls[index] += 1
            call = _call(part.id, part.text, arguments="")
        else:
            call = {"function": {"arguments": part.text}}
        return {"tool_calls": [{"index": self._calls[index] - 1} | call]}

    def on_start(self, index: int, start: Start) -> Iterator[Event]:
        yield self.chunk(index, {"delta": {"role": "assistant", "content": ""}})

    def on_step(self, index: int, step: Step, ending: Ending) -> Iterator[Event]:
        chunks: list[Json] = [{"delta": self._delta(index, part)} for part in step.parts]
        if (
            self.job.stream
            and self.request.wants_logprobs
            and step.token_id is not None
            and step.logprob is not None
        ):
            chunks = chunks or [{"delta": {}}]
            chunks[0]["logprobs"] = self._logprobs([(step.token_id, step.logprob, step.top_logprobs)])
        yield from (self.chunk(index, fields) for fields in chunks)
        if step.result:
            self.results[index] = step.result
            yield self.chunk(index, {"delta": {}, "finish_reason": finish_reason(step.result)})

    def choice(self, index: int) -> Json:
        result = self.results[index]
        calls = [_call(c.id, c.name, json.dumps(c.arguments, ensure_ascii=False)) for c in result.tool_calls]
        message: Json = {"role": "assistant", "content": result.answer, "refusal": None, "annotations": []}
        if result.thinking:
            message["reasoning_content"] = result.thinking
        if calls:
            message |= {"content": result.answer or None, "tool_calls": calls}
        likeliest = result.top_logprobs or [()] * len(result.token_ids)
        rows = zip(result.token_ids, result.logprobs, likeliest, strict=True)
        return {"message": message, "logprobs": self._logprobs(rows)}
