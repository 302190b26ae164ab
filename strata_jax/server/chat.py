"""OpenAI's /v1/chat/completions."""

import collections
import json
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

from pydantic import Field

from strata_jax.api.generation import Ending
from strata_jax.api.result import Step
from strata_jax.base.errors import StrataError
from strata_jax.decoding.batch import Likeliest
from strata_jax.server import agents
from strata_jax.server.choices import Choices, ChoicesRequest, finish_reason
from strata_jax.server.exchange import Event, Job, Json, Start
from strata_jax.server.fields import schema_of
from strata_jax.text.calls.cursor import Part


class _Request(ChoicesRequest):
    messages: Annotated[list[Json], Field(min_length=1)]
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    functions: Any = None
    reasoning_effort: str | None = None
    reasoning: agents.Reasoning = agents.Reasoning()
    thinking: agents.Thinking = agents.Thinking()
    logprobs: bool = False
    top_logprobs: int | None = None


def _call(identity: str, name: str, arguments: str) -> Json:
    return {"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}}


class ChatCompletion(Choices):
    prefix = "chatcmpl-"
    kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"
    request: _Request

    def read(self, body: bytes) -> Job:
        request = self.request = _Request.model_validate_json(body)
        if request.functions:
            raise StrataError("functions is not supported; send them as tools")
        self._calls: collections.Counter[int] = collections.Counter()  # begun so far, by choice
        return request.job(
            [request.messages],
            self.served,
            tools=request.tools,
            tool_choice=request.tool_choice,
            parallel_tool_calls=request.parallel_tool_calls,
            json_schema=schema_of(request.response_format),
            reasoning_effort=request.reasoning_effort or request.reasoning.effort,
            top_logprobs=request.top_logprobs if request.logprobs else None,
            **request.thinking.options(),
        )

    def _entry(self, token: int, logprob: float) -> Json:
        spelling = self.spelling(token)
        return {"token": spelling.decode(errors="replace"), "logprob": logprob, "bytes": list(spelling)}

    def _logprobs(self, rows: Iterable[tuple[int, float, Likeliest]]) -> Json | None:
        """Of every token, with those of thinking and calls."""
        if not self.request.logprobs:
            return None
        entries = [
            self._entry(token, logprob) | {"top_logprobs": [self._entry(*other) for other in likeliest]}
            for token, logprob, likeliest in rows
        ]
        return {"content": entries, "refusal": None}

    def _delta(self, index: int, part: Part) -> Json:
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
        if self.request.logprobs and step.token_id is not None and step.logprob is not None:
            chunks = chunks or [{"delta": {}}]
            chunks[0]["logprobs"] = self._logprobs([(step.token_id, step.logprob, step.top_logprobs)])
        yield from (self.chunk(index, fields) for fields in chunks)
        if step.result:
            self.results[index] = step.result
            yield self.chunk(index, {"delta": {}, "finish_reason": finish_reason(step.result)})

    def choice(self, index: int) -> Json:
        result = self.results[index]
        calls = [_call(c.id, c.name, json.dumps(c.arguments, ensure_ascii=False)) for c in result.tool_calls]
        message: Json = {"role": "assistant", "content": result.answer}
        if result.thinking:
            message["reasoning_content"] = result.thinking
        if calls:
            message |= {"content": result.answer or None, "tool_calls": calls}
        likeliest = result.top_logprobs or [()] * len(result.token_ids)
        rows = zip(result.token_ids, result.logprobs, likeliest, strict=True)
        return {"message": message, "logprobs": self._logprobs(rows)}
