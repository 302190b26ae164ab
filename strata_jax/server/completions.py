"""OpenAI's /v1/completions, with `echo` and the prompt's log-probabilities, by which harnesses score a model."""

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

from pydantic import StrictInt

from strata_jax.api.generation import Ending
from strata_jax.api.result import Step
from strata_jax.base.stored import Items
from strata_jax.decoding.batch import TopLogprobs
from strata_jax.server import refusals
from strata_jax.server.choices import ChoicesReply, ChoicesRequest, finish_reason
from strata_jax.server.exchange import Event, Job, Json, Start
from strata_jax.server.fields import schema_of
from strata_jax.text.tokenizer import checked_ids


class _Request(ChoicesRequest):
    prompt: str | Items[StrictInt] | Items[str] | Items[Items[StrictInt]]
    echo: bool = False
    logprobs: int | None = None
    best_of: int = 1


class _Row(NamedTuple):
    token: int
    logprob: float | None  # a prompt's first token has none
    likeliest: TopLogprobs


def _characters_begun(spelling: bytes) -> int:
    """In UTF-8, the later bytes of a character are those that start with the bits 10."""
    return sum(byte >> 6 != 0b10 for byte in spelling)


class Completion(ChoicesReply):
    prefix = "cmpl-"
    kind = chunk_kind = "text_completion"
    request: _Request

    def read(self, body: str) -> Job:
        request = self.request = _Request.model_validate_json(body)
        if request.best_of > request.n:
            raise refusals.unsupported("best_of")
        prompt: Any = request.prompt
        is_batch = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        self._texts: dict[int, list[str]] = collections.defaultdict(list)
        self._rows: dict[int, list[_Row]] = collections.defaultdict(list)
        self._offsets: collections.Counter[int] = collections.Counter()  # how much text its chunks have had
        prompts, schema = prompt if is_batch else [prompt], schema_of(request.response_format)
        job = request.job(prompts, self.served, schema, raw=True, top_logprobs=request.logprobs)
        self._echoes = list(map(self._text_of, prompts)) if request.echo else []
        return job._replace(scores_prompt=request.echo and request.logprobs is not None)

    def _text_of(self, prompt: str | list[int]) -> str:
        if isinstance(prompt, str):
            return prompt
        ids = checked_ids(prompt, self.served.vocabulary)
        return b"".join(map(self.spelling, ids)).decode(errors="replace")

    def _label(self, token: int) -> str:
        """Tokens that are part of a character are spelt as OpenAI does, or they would share one key."""
        try:
            return self.spelling(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.spelling(token))

    def _logprobs(self, rows: list[_Row], offset: int) -> tuple[Json | None, int]:
        """With the offset after these tokens."""
        if self.request.logprobs is None:
            return None, offset
        table: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, logprob, likeliest in rows:
            top = {self._label(other): chance for other, chance in (*likeliest, (token, logprob))}
            table["tokens"].append(self._label(token))
            table["token_logprobs"].append(logprob)
            table["top_logprobs"].append(None if logprob is None else top)
            table["text_offset"].append(offset)
            offset += _characters_begun(self.spelling(token))
        return table, offset

    def _added(self, index: int, text: str, rows: list[_Row], **fields: str) -> Iterator[Event]:
        self._texts[index].append(text)
        self._rows[index] += rows
        if self.job.stream:
            logprobs, self._offsets[index] = self._logprobs(rows, self._offsets[index])
            if text or logprobs or fields:
                yield self.chunk(index, {"text": text, "logprobs": logprobs} | fields)

    def on_start(self, index: int, start: Start) -> Iterator[Event]:
        if self.request.echo:
            scored = (_Row(start.prompt[i], *score) for i, score in enumerate(start.scores, 1))
            rows = [_Row(start.prompt[0], None, ()), *scored]
            yield from self._added(index, self._echoes[index // self.job.copies], rows)

    def on_step(self, index: int, step: Step, ending: Ending) -> Iterator[Event]:
        if step.result:
            self.results[index] = step.result
            # An end token has a row too: lm-eval takes the last row to be the one that was generated.
            token = ending.token
            rows = [_Row(token.id, token.logprob, token.likeliest)] if token else []
            return self._added(index, step.text, rows, finish_reason=finish_reason(step.result))
        assert step.token_id is not None
        return self._added(index, step.text, [_Row(step.token_id, step.logprob, step.top_logprobs)])

    def choice(self, index: int) -> Json:
        logprobs, _ = self._logprobs(self._rows[index], offset=0)
        return {"text": "".join(self._texts[index]), "logprobs": logprobs}
