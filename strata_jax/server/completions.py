"""OpenAI's /v1/chat/completions and /v1/completions."""

import abc
import collections
import json
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import AliasChoices, Field, StrictInt

from strata_jax.api.generation import Ending
from strata_jax.api.result import Result, Step
from strata_jax.base import pacing
from strata_jax.base.stored import Items
from strata_jax.scheduling.batch import TopLogprobs
from strata_jax.server.exchange import Event, Exchange, Failure, Job, Json, Scores, Served
from strata_jax.server.fields import (
    GenerationRequest,
    ReasoningField,
    RequestModel,
    ThinkingField,
    Verbosity,
    schema_of,
    unsupported,
    with_verbosity,
    without_nulls,
)
from strata_jax.text.calls.syntax import Fragment
from strata_jax.text.tokenizer import checked_ids

_MAX_COPIES = 128


class _StreamOptions(RequestModel):
    include_usage: bool = False


class _ChoicesRequest(GenerationRequest):
    n: Annotated[int, Field(ge=1, le=_MAX_COPIES, validation_alias=AliasChoices("n_cmpl", "n"))] = 1
    stream_options: _StreamOptions = _StreamOptions()
    response_format: Json | None = None


class _Scored(NamedTuple):
    """A token with its log-probability, and the most probable tokens in its place."""

    token: int
    logprob: float | None  # a prompt's first token has none
    top: TopLogprobs


def _finish_reason(result: Result) -> str:
    return "length" if result.finish_reason == "context" else result.finish_reason


class _ChoicesExchange(Exchange):
    """What the two protocols share: a reply with a list of choices, which a stream sends in chunks."""

    kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, request: _ChoicesRequest, job: Job, served: Served) -> None:
        super().__init__(job._replace(copies=request.n), served)
        self.wants_logprobs = "top_logprobs" in job.options
        self._includes_usage = request.stream_options.include_usage
        self.spelling = served.tokenizer.codec.token_bytes
        self.results: dict[int, Result] = {}
        self._has_begun = False

    @abc.abstractmethod
    def choice(self, index: int) -> Json:
        """A whole choice, but for its index and its reason to finish."""

    def _framed(self, kind: str, choices: list[Json]) -> Json:
        frame = {"id": self.id, "object": kind, "created": self.created, "model": self.served.name}
        return frame | {"choices": choices}

    def chunk(self, index: int, fields: Json) -> Event:
        choice = {"index": index, "logprobs": None, "finish_reason": None} | fields
        noted, self._has_begun = {} if self._has_begun else self.noted, True
        usage = {"usage": None} if self._includes_usage else {}
        return Event(self._framed(self.chunk_kind, [choice]) | usage | noted)

    def _usage(self) -> Json:
        """The counts of tokens. A prompt counts once, however many answers it has."""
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
        if self._includes_usage:
            yield Event(self._framed(self.chunk_kind, []) | {"usage": self._usage()})
        yield Event("[DONE]")

    def on_silence(self) -> Event:
        return Event(None)

    def on_failure(self, failure: Failure) -> Event:
        return Event(failure.for_openai())

    def whole(self) -> Json:
        choices = [
            {"index": index, "finish_reason": _finish_reason(result)} | self.choice(index)
            for index, result in sorted(self.results.items())
        ]
        return self._framed(self.kind, choices) | {"usage": self._usage()} | self.noted


class ChatRequest(_ChoicesRequest):
    messages: Annotated[Items[Json], Field(min_length=1)]
    tools: Items[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    reasoning: ReasoningField = ReasoningField()
    thinking: ThinkingField = ThinkingField()
    logprobs: bool = False
    top_logprobs: int = 0
    echo: bool = False
    verbosity: Verbosity = "medium"

    def chat_job(self, served: Served) -> Job:
        if self.echo and self.continue_final_message:
            raise unsupported("echo")
        effort = {"reasoning_effort": self.reasoning_effort}
        return self.job(
            [with_verbosity(self.messages, self.verbosity)],
            served,
            schema_of(self.response_format),
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            top_logprobs=self.top_logprobs if self.logprobs or self.top_logprobs else None,
            **without_nulls(self.reasoning.options(), self.thinking.options(), effort),
        )


def _call(identity: str, name: str, arguments: str) -> Json:
    return {"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}}


class ChatCompletion(_ChoicesExchange):
    """A request to /v1/chat/completions, and its reply."""

    prefix = "chatcmpl-"
    kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def __init__(self, body: str, served: Served) -> None:
        request = ChatRequest.model_validate_json(body)
        super().__init__(request, request.chat_job(served), served)
        self._calls: collections.Counter[int] = collections.Counter()  # begun so far, by choice
        self._spelt: dict[int, Json] = {}  # by token, so that a long reply holds each spelling once

    def _entry(self, token: int, logprob: float | None) -> Json:
        pacing.checkpoint()
        if token not in self._spelt:
            spelling = self.spelling(token)
            self._spelt[token] = {"token": spelling.decode(errors="replace"), "bytes": list(spelling)}
        return self._spelt[token] | {"logprob": logprob}

    def _logprobs(self, rows: Iterable[_Scored]) -> Json | None:
        """The `logprobs` of a choice, which has the tokens of thinking and calls too."""
        if not self.wants_logprobs:
            return None
        entries = [
            self._entry(token, logprob) | {"top_logprobs": [self._entry(*other) for other in top]}
            for token, logprob, top in rows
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

    def on_start(self, index: int, prompt: list[int], scores: Scores) -> Iterator[Event]:
        yield self.chunk(index, {"delta": {"role": "assistant", "content": ""}})

    def on_step(self, index: int, step: Step, ending: Ending) -> Iterator[Event]:
        chunks: list[Json] = [{"delta": self._delta(index, part)} for part in step.parts]
        if self.job.stream and self.wants_logprobs and step.token_id is not None:
            chunks = chunks or [{"delta": {}}]
            chunks[0]["logprobs"] = self._logprobs([_Scored(step.token_id, step.logprob, step.top_logprobs)])
        yield from (self.chunk(index, fields) for fields in chunks)
        if step.result:
            self.results[index] = step.result
            yield self.chunk(index, {"delta": {}, "finish_reason": _finish_reason(step.result)})

    def choice(self, index: int) -> Json:
        result = self.results[index]
        calls = [_call(c.id, c.name, json.dumps(c.arguments, ensure_ascii=False)) for c in result.tool_calls]
        message: Json = {"role": "assistant", "content": result.answer, "refusal": None, "annotations": []}
        if result.thinking:
            message["reasoning_content"] = result.thinking
        if calls:
            message |= {"content": result.answer or None, "tool_calls": calls}
        top = result.top_logprobs or [()] * len(result.token_ids)
        rows = map(_Scored, result.token_ids, result.logprobs, top)
        return {"message": message, "logprobs": self._logprobs(rows)}


class _CompletionRequest(_ChoicesRequest):
    prompt: str | Items[StrictInt] | Items[str] | Items[Items[StrictInt]]
    echo: bool = False
    logprobs: int | None = None
    best_of: int = 1


def _characters_begun(spelling: bytes) -> int:
    """How many characters begin in these bytes. In UTF-8, only the later bytes of one start with the bits 10."""
    return sum(byte >> 6 != 0b10 for byte in spelling)


class Completion(_ChoicesExchange):
    """A request to /v1/completions, whose prompts get no chat template, and its reply."""

    prefix = "cmpl-"
    kind = chunk_kind = "text_completion"

    def __init__(self, body: str, served: Served) -> None:
        request = _CompletionRequest.model_validate_json(body)
        if request.best_of > request.n:
            raise unsupported("best_of")
        prompt: Any = request.prompt
        is_batch = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        prompts, schema = prompt if is_batch else [prompt], schema_of(request.response_format)
        job = request.job(prompts, served, schema, raw=True, top_logprobs=request.logprobs)
        super().__init__(
            request, job._replace(scores_prompt=request.echo and request.logprobs is not None), served
        )
        self._echoes = list(map(self._text_of, prompts)) if request.echo else []
        self._texts: dict[int, list[str]] = collections.defaultdict(list)
        self._rows: dict[int, list[_Scored]] = collections.defaultdict(list)
        self._offsets: collections.Counter[int] = collections.Counter()  # how much text its chunks have had

    def _text_of(self, prompt: str | list[int]) -> str:
        if isinstance(prompt, str):
            return prompt
        ids = checked_ids(prompt, self.served.vocabulary)
        return b"".join(map(self.spelling, ids)).decode(errors="replace")

    def _label(self, token: int) -> str:
        """A token's key in the table. Parts of a character are spelt as OpenAI does, or they would share one."""
        try:
            return self.spelling(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.spelling(token))

    def _logprobs(self, rows: list[_Scored], offset: int) -> tuple[Json | None, int]:
        """The table of these tokens, and the offset in the text after them."""
        if not self.wants_logprobs:
            return None, offset
        table: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, logprob, top in rows:
            by_label = {self._label(other): chance for other, chance in (*top, (token, logprob))}
            table["tokens"].append(self._label(token))
            table["token_logprobs"].append(logprob)
            table["top_logprobs"].append(None if logprob is None else by_label)
            table["text_offset"].append(offset)
            offset += _characters_begun(self.spelling(token))
        return table, offset

    def _added(self, index: int, text: str, rows: list[_Scored], **fields: str) -> Iterator[Event]:
        self._texts[index].append(text)
        self._rows[index] += rows
        if self.job.stream:
            logprobs, self._offsets[index] = self._logprobs(rows, self._offsets[index])
            if text or logprobs or fields:
                yield self.chunk(index, {"text": text, "logprobs": logprobs} | fields)

    def on_start(self, index: int, prompt: list[int], scores: Scores) -> Iterator[Event]:
        if self._echoes:
            scored = (_Scored(prompt[i], *score) for i, score in enumerate(scores, 1))
            rows = [_Scored(prompt[0], None, ()), *scored]
            yield from self._added(index, self._echoes[index // self.job.copies], rows)

    def on_step(self, index: int, step: Step, ending: Ending) -> Iterator[Event]:
        if step.result:
            self.results[index] = step.result
            # An end token has a row too: lm-eval takes the last row to be the one that was generated.
            token = ending.token
            rows = [_Scored(token.id, token.logprob, token.top_logprobs)] if token else []
            return self._added(index, step.text, rows, finish_reason=_finish_reason(step.result))
        assert step.token_id is not None
        return self._added(index, step.text, [_Scored(step.token_id, step.logprob, step.top_logprobs)])

    def choice(self, index: int) -> Json:
        logprobs, _ = self._logprobs(self._rows[index], offset=0)
        return {"text": "".join(self._texts[index]), "logprobs": logprobs}
