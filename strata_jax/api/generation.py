"""One request for an answer: building it, waiting for it, and the steps and result that its updates make.

However a caller stops waiting, the request is cancelled.
"""

import contextlib
import contextvars
import functools
import math
import secrets
from collections.abc import AsyncGenerator, Callable, Collection, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from strata_jax.api.answer import Detokenizer, Transcript, rules_of
from strata_jax.api.options import Options
from strata_jax.api.prompts import TextSide, check_length
from strata_jax.api.result import Record, Result, Step
from strata_jax.api.runtime import Runtime
from strata_jax.base.notices import progress
from strata_jax.drafting.drafters import Propose, forced_drafts
from strata_jax.kernels.reference.sampling import SamplerSettings
from strata_jax.runtime.loop import Ticket
from strata_jax.runtime.sampler import Sampling
from strata_jax.scheduling.batch import Readout, Token
from strata_jax.scheduling.request import TENANT_BLOCK, Generate, Origin, Request, Summary, Tenant, Update
from strata_jax.text.guide import Guide

_AHEAD = 32  # tokens that a stream makes before they are read; then it pauses, and gives way to others
_MARK_GAP = 64  # tokens. A checkpoint that saves fewer costs more than it gains
_COLDEST = 1e-6  # a temperature by which logits can still be divided
_FRESH_BITS = 53  # of a seed, so that JavaScript can read it and send it back
_LONG_PROMPT = 2  # chunks, beyond which there is a progress bar
_CLOSING = Update()  # wakes the reader of a stream that another thread has closed


class Ending(NamedTuple):
    """What stopped an answer, which its result leaves out."""

    stop_string: str | None
    token: Token | None


class Past(NamedTuple):
    """What a conversation's earlier turns add to a request."""

    decoded: tuple[range, ...]  # the positions of earlier answers
    origin: Origin | None  # state from a saved file
    boundary: int  # from here on, the template may write this prompt differently in the next turn


def _marks(
    prompt: Sequence[int], message_ends: Collection[int], past: Past | None, unit: int
) -> tuple[int, ...]:
    """The positions, as multiples of `unit`, at which a prompt's state is worth a checkpoint.

    They are after the first turn, which is the system prompt if there is one, and before the prompt's own ending.
    """
    first = next((i + 1 for i in range(_MARK_GAP, len(prompt)) if prompt[i] in message_ends), 0)
    if past:
        return first, past.boundary
    first, last = (position - position % unit for position in (first, len(prompt) - _MARK_GAP))
    is_just_after_first = first <= last < first + _MARK_GAP
    is_worth_a_mark = last >= _MARK_GAP and not is_just_after_first
    return (first, last) if is_worth_a_mark else (first,)


def sampler_settings(options: Options) -> SamplerSettings:
    return SamplerSettings(
        temperature=max(options.temperature, _COLDEST) if options.temperature else 0.0,
        top_k=options.top_k,
        top_p=options.top_p,
        min_p=options.min_p,
        repetition=options.repetition_penalty,
        presence=options.presence_penalty,
        frequency=options.frequency_penalty,
    )


def _sampling(
    options: Options,
    prompt_length: int,
    answer: Detokenizer,
    guide: Guide | None,
    drafters: dict[str, Propose],
) -> Sampling:
    settings = sampler_settings(options)
    seed = secrets.randbits(_FRESH_BITS) if options.seed is None else options.seed
    if guide:
        drafters = {"forced": functools.partial(forced_drafts, guide), **drafters}
    sampling = Sampling(
        settings, seed, prompt_length, answer.detokenize, options.top_logprobs, guide=guide, drafters=drafters
    )
    processor, context = options.logits_processor, contextvars.copy_context()
    if processor is None:
        return sampling
    # It runs on another thread, with its caller's context variables.
    return sampling._replace(processor=lambda *args: context.run(processor, *args))


class Generation:
    """One request for an answer, from its ticket to its result. It is submitted when it is first waited for."""

    def __init__(
        self,
        text: TextSide,
        runtime: Runtime,
        prompt: list[int],
        options: Options,
        *,
        streamed: bool,
        hides_thinking: bool = False,
        uses_cache: bool = True,
        tenant: Tenant | None = None,
        past: Past | None = None,
        readout: Readout | None = None,
    ) -> None:
        check_length(text, prompt)
        self._runtime, self.prompt, self._hides_thinking = runtime, prompt, hides_thinking
        edits = runtime.shape.edits(options.intervene)
        rules = rules_of(text, prompt, options, tenant.request if tenant else 0)
        guide, room = rules.guide, text.context - len(prompt)
        self._guide, self.warnings = guide, rules.warnings
        answer = Detokenizer(rules, options, room, hides_thinking=hides_thinking)
        self._finish = answer.finish() if answer.finish_reason else None  # it may have no room for a token
        sampling = _sampling(options, len(prompt), answer, guide, runtime.drafters)
        end = len(prompt) + min(options.max_tokens, room)
        ahead = 1 if options.logits_processor else _AHEAD  # a reader may steer its processor between steps
        request = Request(
            prompt=np.array(prompt, np.int32),
            task=Generate(
                end, sampling.seed, tuple(sampling.drafters), has_grammar=guide is not None, readout=readout
            ),
            edits=edits,
            label=f"{options.digest} {options.seed}",
            ahead=ahead if streamed else None,
            marks=_marks(
                prompt, text.tokenizer.vocabulary.message_end_ids, past, unit=TENANT_BLOCK if tenant else 1
            ),
            decoded=past.decoded if past else (),
            origin=past.origin if past and not edits else None,  # saved state was made without edits
            keeps_answer=past is not None,
            uses_cache=uses_cache,
            tenant=tenant,
        )
        self.ticket = Ticket(request, sampling)
        self._transcript = Transcript(rules.reader, request.prompt.tobytes())
        self._tokens: list[Token] = []  # with any end token
        self._is_submitted = self._is_held = False
        self._allowed = self._allowance()
        self._totals_before: dict[str, float] = {}
        self.result: Result | None = None
        self.length = 0  # of the state that it ends with

    @property
    def ending(self) -> Ending:
        """What stopped the answer. Both fields are None until it has ended."""
        end_token = next((token for token in self._tokens[-1:] if token.texts is None), None)
        return Ending(self._finish.stop_string if self._finish else None, end_token)

    def begin(self) -> Ticket:
        """Return the ticket, which the caller must submit at once. The result's counters start from here."""
        self._is_submitted, self._totals_before = True, self._runtime.totals()
        return self.ticket

    def wait(self) -> Result:
        """Wait for the result of a request that has been submitted."""
        for update in self._updates():
            self._take(self._runtime.check(update))
        assert self.result
        return self.result

    def steps(self, finish: Callable[[Result], None]) -> Generator[Step, None, None]:
        """Submit the request, and yield its steps. `finish` is called just before the last."""
        try:
            self._runtime.submit([self.begin()])
            for update in self._updates():
                if update is _CLOSING:
                    return
                for step in self._take(update):
                    if step.result:
                        finish(step.result)
                    yield step
                self._runtime.check(update)
        finally:
            self.cancel()

    async def bursts(self, gather_s: float = 0) -> AsyncGenerator[list[Step], None]:
        """Submit the request, and yield the steps of each window, or of about `gather_s` seconds."""
        try:
            self._runtime.submit([self.begin()])
            while not self.result:
                self._ask_for_more()
                may_wait = gather_s and self._tokens  # the first token never waits for others
                update = await (self.ticket.agather(gather_s) if may_wait else self.ticket.aget())
                yield self._take(update)
                self._runtime.check(update)
        finally:
            self.cancel()

    def hold(self, is_held: bool) -> None:
        """Pause or resume the answer. While held it makes no tokens, and gives its slot to whoever needs one."""
        was_held, self._is_held = self._is_held, is_held
        if self._is_submitted and is_held != was_held:
            self._tell_loop()

    def cancel(self) -> None:
        """Free the request and its grammar. Call it even if the answer is complete; it is safe in a finalizer."""
        if not self.result:
            self._runtime.cancel(self.ticket)
        if self._guide:
            self._guide.close()

    def _allowance(self) -> float:
        """How many tokens it may have by now. A stream goes on in bursts, so as not to be preempted for each."""
        ahead = self.ticket.request.ahead
        if self._is_held or not ahead:
            return 0 if self._is_held else math.inf
        burst = math.ceil(ahead / 2)
        return len(self._tokens) // burst * burst + ahead

    def _tell_loop(self) -> None:
        self._allowed = self._allowance()
        self._runtime.allow(self.ticket, self._allowed)

    def _ask_for_more(self) -> None:
        self._runtime.check_open()
        if self._allowance() != self._allowed:
            self._runtime.check_files()
            self._tell_loop()

    def _next_update(self) -> Update:
        self._runtime.refuse_reentry()
        self._ask_for_more()
        return self.ticket.get()

    def _updates(self) -> Iterator[Update]:
        """Yield the request's updates, but for those of its prefill, which move a progress bar."""
        update, length = self._next_update(), len(self.prompt)
        if update.prefilled:
            show = length > _LONG_PROMPT * self._runtime.config.prefill_chunk
            with progress("reading the prompt", length, show=show) as advance:
                while update.prefilled:
                    advance(update.prefilled)
                    update = self._next_update()
        yield update
        while not update.is_last:
            yield (update := self._next_update())

    def _take(self, update: Update) -> list[Step]:
        """The steps of an update's tokens. Its error, if any, is left to the caller to check after them."""
        self._tokens += update.tokens
        if update.tokens:
            self._finish = update.tokens[-1].finish
        steps = [
            Step(
                text=texts.text,
                thinking=texts.thinking,
                parts=self._transcript.add(texts),
                token_id=token.id,
                logprob=token.logprob,
                top_logprobs=token.top_logprobs,
                drafted=token.drafted,
            )
            for token in update.tokens
            if (texts := token.texts)
        ]
        if update.summary:
            assert self._finish
            self._runtime.check_files()
            held = self._finish.held_back
            parts = self._transcript.add(held, is_last=True)
            self.length = update.summary.length
            self.result = self._result(update.summary, self._finish.reason)
            steps.append(Step(text=held.text, thinking=held.thinking, parts=parts, result=self.result))
        return steps

    def _result(self, summary: Summary, reason: str) -> Result:
        runtime, seconds, transcript = self._runtime, summary.seconds, self._transcript
        tokens = [token for token in self._tokens if token.texts]
        calls = transcript.calls()
        prefilled = len(self.prompt) - 1 - summary.reused
        rates = {
            "prefill_tok_s": prefilled / seconds["prefill_s"] if seconds["prefill_s"] else 0.0,
            "decode_tok_s": len(self._tokens) / seconds["decode_s"] if seconds["decode_s"] else 0.0,
        }
        totals = {name: total - self._totals_before[name] for name, total in runtime.totals().items()}
        waited = totals.pop("disk_wait_s")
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
            timings=Record(
                load_s=runtime.load_s, **seconds, total_s=sum(seconds.values()), disk_wait_s=waited, **rates
            ),
            requested=Record(runtime.config.to_dict()),
            effective=Record(runtime.effective()),
            counters=Record(**summary.counters, **totals),
            logprobs=[token.logprob for token in tokens],
            top_logprobs=[token.top_logprobs for token in tokens if token.top_logprobs],
            timeline=self.ticket.timeline,
            warnings=self.warnings,
        )


def results(runtime: Runtime, generations: Sequence[Generation]) -> list[Result]:
    """Submit the requests together, and wait for them all."""
    try:
        runtime.submit([generation.begin() for generation in generations])
        return [generation.wait() for generation in generations]
    finally:
        for generation in generations:
            generation.cancel()


class Stream(Generator[Step, None, None]):
    """A generator that starts its request when it is first read, and that any thread may close."""

    def __init__(self, generation: Generation, finish: Callable[[Result], None] = lambda _: None) -> None:
        self._ticket, self._steps = generation.ticket, generation.steps(finish)

    def send(self, value: None) -> Step:
        return self._steps.send(value)

    def throw(self, *error: Any) -> Step:
        return self._steps.throw(*error)

    def close(self) -> None:
        self._ticket.put(_CLOSING)
        with contextlib.suppress(ValueError):  # another thread is reading, and ends at that update
            self._steps.close()
