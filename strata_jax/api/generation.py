"""One answer, on its caller's side: the request for it, and the steps and result that its updates make."""

import contextvars
import math
import secrets
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from strata_jax.api.answer import Answer
from strata_jax.api.options import Options
from strata_jax.api.result import Record, Result, Step
from strata_jax.api.rules import rules_of
from strata_jax.api.runtime import Runtime
from strata_jax.api.transcript import Transcript
from strata_jax.decoding.batch import Sampling
from strata_jax.decoding.drafters import Forced
from strata_jax.decoding.timeline import Timeline
from strata_jax.ops.rows import PAGE
from strata_jax.ops.sampling import SamplerSettings
from strata_jax.scheduling.request import Generate, Origin, Request, Summary, Tenant, Token, Update
from strata_jax.scheduling.ticket import Ticket
from strata_jax.text.guide import Guide
from strata_jax.text.tokenizer import message_end_ids

_AHEAD = 32  # tokens that a stream makes before they are read; then it pauses, and gives way to others
_MARK_GAP = 64  # tokens. A checkpoint that saves fewer costs more than it gains
_COLDEST = 1e-6  # a temperature by which logits can still be divided
_FRESH_BITS = 53  # of a seed, so that JavaScript can read it and send it back


class Ending(NamedTuple):
    """What stopped an answer, which its result leaves out."""

    stop_string: str | None
    token: Token | None


class Past(NamedTuple):
    """What a conversation adds to a request."""

    decoded: tuple[range, ...]
    origin: Origin | None
    boundary: int  # from here on, the template may write this prompt differently in the next turn


def _marks(
    prompt: Sequence[int], message_ends: Collection[int], past: Past | None, unit: int
) -> tuple[int, ...]:
    """After the first turn, which is the system prompt if there is one; and before the prompt's own ending.

    They are multiples of `unit`.
    """
    first = next((i + 1 for i in range(_MARK_GAP, len(prompt)) if prompt[i] in message_ends), 0)
    if past:
        return first, past.boundary
    first, last = (position - position % unit for position in (first, len(prompt) - _MARK_GAP))
    is_just_after_first = first <= last < first + _MARK_GAP
    is_worth_a_mark = last >= _MARK_GAP and not is_just_after_first
    return (first, last) if is_worth_a_mark else (first,)


def sampling_of(options: Options, prompt_length: int, guide: Guide | None = None) -> Sampling:
    settings = SamplerSettings(
        temperature=max(options.temperature, _COLDEST) if options.temperature else 0.0,
        top_k=options.top_k,
        top_p=options.top_p,
        min_p=options.min_p,
        repetition=options.repetition_penalty,
        presence=options.presence_penalty,
        frequency=options.frequency_penalty,
    )
    seed = secrets.randbits(_FRESH_BITS) if options.seed is None else options.seed
    sampling = Sampling(settings, seed, prompt_length, guide=guide, top=options.top_logprobs)
    processor, context = options.logits_processor, contextvars.copy_context()
    if processor is None:
        return sampling
    # It runs on another thread, with its caller's context variables.
    return sampling._replace(processor=lambda *args: context.run(processor, *args))


class Generation:
    def __init__(
        self,
        runtime: Runtime,
        prompt: list[int],
        options: Options,
        *,
        streamed: bool,
        hides_thinking: bool = False,
        uses_cache: bool = True,
        tenant: Tenant | None = None,
        past: Past | None = None,
    ) -> None:
        runtime.check_length(prompt)
        self.runtime, self.prompt, self._hides_thinking = runtime, prompt, hides_thinking
        rules = rules_of(runtime, prompt, options, tenant.request if tenant else 0)
        guide, room = rules.guide, runtime.context - len(prompt)
        self._guide, self.warnings = guide, rules.warnings
        # The loop has an answer of its own, since only the text tells where a stop string ends it.
        loop_answer = Answer(rules, options, room, hides_thinking=hides_thinking)
        self._answer = Answer(rules, options, room, hides_thinking=hides_thinking)

        def is_last(token: int) -> bool:
            loop_answer.take(token)
            return loop_answer.finish_reason is not None

        end = len(prompt) + min(options.max_tokens, room)
        sources = [Forced(guide), *runtime.sources] if guide else list(runtime.sources)
        ahead = 1 if options.logits_processor else _AHEAD  # a reader may steer its processor between steps
        edits = runtime.anatomy.edits(options.intervene)
        request = Request(
            prompt=np.array(prompt, np.int32),
            task=Generate(sampling_of(options, len(prompt), guide), end, is_last, sources),
            edits=edits,
            label=f"{options.digest} {options.seed}",
            ahead=ahead if streamed else None,
            marks=_marks(prompt, message_end_ids(runtime.tokenizer), past, unit=PAGE if tenant else 1),
            decoded=past.decoded if past else (),
            origin=past.origin if past and not edits else None,  # saved state was made without edits
            keeps_answer=past is not None,
            uses_cache=uses_cache,
            tenant=tenant,
        )
        self.ticket = Ticket(request)
        self._transcript = Transcript(rules.reader, request.prompt.tobytes())
        self._tokens: list[Token] = []  # with any end token
        self._is_submitted = self._is_held = False
        self._allowed = self._allowance()
        self.products_before: dict[str, int] = {}
        self.result: Result | None = None
        self.length = 0  # of the state that it ends with

    @property
    def ending(self) -> Ending:
        after = self._tokens[self._answer.length :]
        return Ending(self._answer.stop_string, token=after[0] if after else None)

    def _allowance(self) -> float:
        """The tokens that it may have. A stream goes on in bursts, so that it is not set aside for every token."""
        ahead = self.ticket.request.ahead
        if self._is_held or not ahead:
            return 0 if self._is_held else math.inf
        burst = math.ceil(ahead / 2)
        return len(self._tokens) // burst * burst + ahead

    def _tell_loop(self) -> None:
        self._allowed = self._allowance()
        self.runtime.loop.allow(self.ticket, self._allowed)

    def _ask_for_more(self) -> None:
        self._is_submitted = True
        if self._allowance() != self._allowed:
            self.runtime.check_files()
            self._tell_loop()

    def hold(self, is_held: bool) -> None:
        """While it is held it makes no tokens, and gives its slot to whoever needs one."""
        was_held, self._is_held = self._is_held, is_held
        if self._is_submitted and is_held != was_held:
            self._tell_loop()

    def wait(self) -> Update:
        self.runtime.loop.refuse_reentry()
        self._ask_for_more()
        return self.ticket.get()

    async def wait_async(self, gather_s: float) -> Update:
        """The first token never waits for others."""
        self._ask_for_more()
        if gather_s and self._tokens:
            return await self.ticket.agather(gather_s)
        return await self.ticket.aget()

    def cancel(self) -> None:
        """Call it in the end, even if the answer is complete. It is safe in a finalizer."""
        if not self.result:
            self.runtime.loop.cancel(self.ticket)
        if self._guide:
            self._guide.close()

    def take(self, update: Update) -> list[Step]:
        """The steps of an update's tokens. Its error, if any, is left to the caller to check after them."""
        self._tokens += update.tokens
        steps = [
            Step(
                text=texts.text,
                thinking=texts.thinking,
                parts=self._transcript.add(texts),
                token_id=token.id,
                logprob=token.logprob,
                top_logprobs=token.likeliest,
                drafted=token.drafted,
            )
            for token in update.tokens
            if (texts := self._answer.take(token.id))
        ]
        if update.summary:
            assert update.timeline is not None
            self.runtime.check_files()
            held = self._answer.close()
            parts = self._transcript.add(held, is_last=True)
            self.length = update.summary.length
            self.result = self._result(update.summary, update.timeline)
            steps.append(Step(text=held.text, thinking=held.thinking, parts=parts, result=self.result))
        return steps

    def _result(self, summary: Summary, timeline: Timeline) -> Result:
        runtime, seconds, transcript = self.runtime, summary.seconds, self._transcript
        tokens = self._tokens[: self._answer.length]
        calls = transcript.calls()
        reason = self._answer.finish_reason
        assert reason
        prefilled = len(self.prompt) - 1 - summary.reused
        rates = {
            "prefill_tok_s": prefilled / seconds["prefill_s"] if seconds["prefill_s"] else 0.0,
            "decode_tok_s": len(self._tokens) / seconds["decode_s"] if seconds["decode_s"] else 0.0,
        }
        return Result(
            text=transcript.text,
            answer=transcript.joined("answer"),
            thinking=transcript.joined("thinking") or ("" if self._hides_thinking else None),
            tool_calls=calls,
            token_ids=[token.id for token in tokens],
            prompt_tokens=len(self.prompt),
            reused_tokens=summary.reused,
            finish_reason="tool_calls" if calls and reason == "stop" else reason,
            seed=summary.seed,
            timings=Record(load_s=runtime.load_s, **seconds, total_s=sum(seconds.values()), **rates),
            requested=Record(runtime.config.to_dict()),
            effective=Record(runtime.effective()),
            counters=Record(**summary.counters, **runtime.products(self.products_before)),
            logprobs=[token.logprob for token in tokens],
            top_logprobs=[token.likeliest for token in tokens if token.likeliest],
            timeline=timeline,
            warnings=self.warnings,
        )
