"""One answer, on its caller's side: the request for it, and the steps and result that its updates make."""

import contextvars
import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from strata_jax.api.answer import Answer
from strata_jax.api.options import Options
from strata_jax.api.result import Record, Result, Step
from strata_jax.api.runtime import Runtime
from strata_jax.decoding.batch import Sampling
from strata_jax.decoding.timeline import Timeline
from strata_jax.ops.sampling import Settings
from strata_jax.scheduling.request import Generate, Origin, Request, Summary, Token, Update
from strata_jax.scheduling.ticket import Ticket

_AHEAD = 32  # tokens that a stream makes before they are read; then it pauses, and gives way to others
_MARK_GAP = 64  # tokens. A checkpoint that saves fewer costs more than it gains
_COLDEST = 1e-6  # a temperature by which logits can still be divided


class Past(NamedTuple):
    """What a conversation adds to a request."""

    decoded: tuple[range, ...]
    origin: Origin | None
    boundary: int  # from here on, the template may write this prompt differently in the next turn


def _marks(prompt: Sequence[int], stop_ids: Collection[int], past: Past | None) -> tuple[int, ...]:
    """After the first turn, which is the system prompt if there is one; and before the prompt's own ending."""
    first = next((i + 1 for i in range(_MARK_GAP, len(prompt)) if prompt[i] in stop_ids), 0)
    if past:
        return first, past.boundary
    last = len(prompt) - _MARK_GAP
    is_worth_a_mark = last >= _MARK_GAP and not 0 <= last - first < _MARK_GAP
    return (first, last) if is_worth_a_mark else (first,)


def sampling_of(options: Options, prompt_length: int) -> Sampling:
    settings = Settings(
        temperature=max(options.temperature, _COLDEST) if options.temperature else 0.0,
        top_k=options.top_k,
        top_p=options.top_p,
        min_p=options.min_p,
        repetition=options.repetition_penalty,
        presence=options.presence_penalty,
        frequency=options.frequency_penalty,
    )
    processor, context = options.logits_processor, contextvars.copy_context()
    if processor is None:
        return Sampling(settings, options.seed, prompt_length)
    # It runs on another thread, with its caller's context variables.
    return Sampling(settings, options.seed, prompt_length, lambda *args: context.run(processor, *args))


class Generation:
    def __init__(
        self,
        runtime: Runtime,
        prompt: list[int],
        options: Options,
        *,
        streamed: bool,
        past: Past | None = None,
    ) -> None:
        runtime.check_length(prompt)
        self.runtime = runtime
        # The loop has an answer of its own, since only the text tells where a stop string ends it.
        self._answer, ending = (
            Answer(runtime.tokenizer, prompt, options, runtime.context, split_thinking=past is not None)
            for _ in range(2)
        )

        def is_last(token: int) -> bool:
            ending.take(Token(token, 0.0, drafted=False))
            return ending.finish_reason is not None

        ahead = 1 if options.logits_processor else _AHEAD  # a reader may steer its processor between steps
        request = Request(
            prompt=np.array(prompt, np.int32),
            task=Generate(sampling_of(options, len(prompt)), ending.end, is_last, runtime.sources),
            label=repr(options.replace(logits_processor=None)),
            ahead=ahead if streamed else None,
            marks=_marks(prompt, runtime.tokenizer.stop_ids, past),
            decoded=past.decoded if past else (),
            origin=past.origin if past else None,
            keeps_answer=past is not None,
        )
        self.ticket = Ticket(request)
        self._allowed = ahead
        self.products_before: dict[str, int] = {}
        self.result: Result | None = None
        self.length = 0  # of the state that it ends with

    def _ask_for_more(self) -> None:
        """A stream goes on in bursts, so that it is not set aside for every token."""
        ahead, read = self.ticket.request.ahead, self._answer.chosen
        if ahead and (allowed := read - read % math.ceil(ahead / 2) + ahead) > self._allowed:
            self.runtime.check_files()
            self._allowed = allowed
            self.runtime.loop.allow(self.ticket, allowed)

    def wait(self) -> Update:
        self.runtime.loop.refuse_reentry()
        self._ask_for_more()
        return self.ticket.get()

    async def wait_async(self) -> Update:
        self._ask_for_more()
        return await self.ticket.aget()

    def cancel(self) -> None:
        """It does nothing once the answer is complete, and is safe in a finalizer."""
        if not self.result:
            self.runtime.loop.cancel(self.ticket)

    def take(self, update: Update) -> list[Step]:
        """The steps of an update's tokens. Its error, if any, is left to the caller to check after them."""
        steps = [step for token in update.tokens if (step := self._answer.take(token))]
        if update.summary:
            assert update.timeline is not None
            self.runtime.check_files()
            last = self._answer.close()
            self.length, self.result = update.summary.length, self._result(update.summary, update.timeline)
            steps.append(dataclasses.replace(last, result=self.result))
        return steps

    def _result(self, summary: Summary, timeline: Timeline) -> Result:
        answer, runtime, seconds = self._answer, self.runtime, summary.seconds
        assert answer.finish_reason
        prefilled = len(answer.prompt) - 1 - summary.reused
        rates = {
            "prefill_tok_s": prefilled / seconds["prefill_s"] if seconds["prefill_s"] else 0.0,
            "decode_tok_s": answer.chosen / seconds["decode_s"] if seconds["decode_s"] else 0.0,
        }
        return Result(
            text=answer.text,
            token_ids=[token.id for token in answer.tokens],
            prompt_tokens=len(answer.prompt),
            reused_tokens=summary.reused,
            finish_reason=answer.finish_reason,
            timings=Record(load_s=runtime.load_s, **seconds, total_s=sum(seconds.values()), **rates),
            requested=Record(runtime.config.to_dict()),
            effective=Record(runtime.effective()),
            counters=Record(**summary.counters, **runtime.products(self.products_before)),
            thinking=answer.thinking and answer.thinking.rstrip("\n"),
            logprobs=[token.logprob for token in answer.tokens],
            timeline=timeline,
        )
