"""One answer, on its caller's side: the request for it, and the steps and result that its updates make."""

import contextvars
import functools
import hashlib
import itertools
import math
import secrets
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from strata_jax.api.options import Options
from strata_jax.api.prompts import TextSide, check_length, template_for
from strata_jax.api.result import Record, Result, Step
from strata_jax.api.runtime import Runtime
from strata_jax.drafting.drafters import Propose, forced_drafts
from strata_jax.kernels.reference.sampling import SamplerSettings
from strata_jax.runtime.loop import Ticket
from strata_jax.runtime.sampler import Sampling
from strata_jax.scheduling.batch import Finish, Readout, Texts, Token
from strata_jax.scheduling.request import TENANT_BLOCK, Generate, Origin, Request, Summary, Tenant, Update
from strata_jax.text.calls.syntax import CallReader, Fragment, Kind, whole_arguments
from strata_jax.text.guide import Bounds, Guide
from strata_jax.text.messages import Toolbox
from strata_jax.text.stream import CallSigns, TextStream
from strata_jax.text.thinking import ANSWERING, Phase, Thinking, channels_after, thinking_after
from strata_jax.text.tokenizer import checked_ids

_AHEAD = 32  # tokens that a stream makes before they are read; then it pauses, and gives way to others
_MARK_GAP = 64  # tokens. A checkpoint that saves fewer costs more than it gains
_COLDEST = 1e-6  # a temperature by which logits can still be divided
_FRESH_BITS = 53  # of a seed, so that JavaScript can read it and send it back

# A notice may be logged, so it quotes nothing of the request.
_LOOSE = "a schema has rules that cannot be enforced, so an answer may break them; its warnings name them"


class Rules(NamedTuple):
    """How one answer is constrained, and how its thinking and its calls are told from the rest."""

    thinking: Thinking
    guide: Guide | None
    reader: CallReader | None
    call_signs: CallSigns | None
    has_format: bool
    warnings: list[str]


def _between_tags(text: TextSide, prompt: list[int], options: Options, call: str | None) -> Thinking:
    """Thinking between tags. If a grammar says how the answer starts, it may open only by the model's habit."""
    is_expected = not options.raw and options.wants_thinking is not False
    is_habit = is_expected and template_for(text, options).dialect.leaves_thinking_to_the_model
    may_open = is_habit or not options.has_set_start
    return thinking_after(
        text.tokenizer, prompt, may_open=may_open, call=call, is_continued=options.continue_final_message
    )


def _guide(
    text: TextSide, start: int, options: Options, thinking: Thinking, request: int, *, has_channels: bool
) -> tuple[Guide | None, list[str]]:
    """The guide that masks an answer's tokens, if it needs one, and the warnings of its grammar."""
    wanted, toolbox, tokenizer = options.response_format, options.toolbox, text.tokenizer
    # Harmony's template cannot turn thinking off, but a thought can be empty.
    budget = 0 if has_channels and options.wants_thinking is False else options.thinking_budget
    if thinking.first.phase is Phase.ANSWER:
        budget = None
    if has_channels and budget is not None and not options.ignore_eos:
        toolbox = toolbox or Toolbox({})  # only a grammar keeps the model from opening thought after thought
    ends = {*tokenizer.stop_ids, *(options.stop_ids or ())}
    bounds = Bounds(text.vocabulary, budget, options.min_tokens, ends)
    if not (wanted.name or toolbox):
        is_bounded = budget is not None or options.min_tokens or tokenizer.vocabulary.suppressed_ids
        return Guide(None, thinking, bounds, start) if is_bounded else None, []
    constraint = text.constraints.acquire((request, options.digest, toolbox is None), wanted, toolbox)
    return Guide(constraint, thinking, bounds, start), list(constraint.warnings.result())


def rules_of(text: TextSide, prompt: list[int], options: Options, request: int = 0) -> Rules:
    """The rules of an answer. Those with equal options and the same `request` share a grammar's worker."""
    checked_ids(options.stop_ids or (), text.vocabulary)
    dialect, toolbox = template_for(text, options).dialect, options.toolbox
    syntax, has_format = dialect.call_syntax() if toolbox else None, bool(options.response_format.name)
    reader = signs = call = None
    if syntax and toolbox and toolbox.tools:
        reader, call = CallReader(syntax, toolbox.tools, has_format=has_format), syntax.tags[0]
        signs = CallSigns((*syntax.tags, *syntax.untagged_openings(toolbox.tools)), only_at_start=has_format)
    is_framed = dialect.syntax is not None and dialect.syntax.frames_answers
    channels = channels_after(text.tokenizer, prompt) if is_framed else None
    thinking = channels or _between_tags(text, prompt, options, call)
    guide, warnings = _guide(text, len(prompt), options, thinking, request, has_channels=channels is not None)
    if warnings:
        text.notes.differs(_LOOSE)
    return Rules(thinking, guide, reader, signs, has_format, warnings)


class Answer:
    """Turns an answer's tokens into text, and finds where it ends. Only the loop's thread gives it tokens."""

    def __init__(self, rules: Rules, options: Options, room: int, *, hides_thinking: bool) -> None:
        """With `hides_thinking`, thinking is no part of the text, and a stop string in it ends nothing."""
        thinking, tokenizer = rules.thinking, rules.thinking.tokenizer
        self._thinking, self._hides_thinking = thinking, hides_thinking
        self._place = thinking.first
        self._least, self._most, self._room = options.min_tokens, options.max_tokens, room
        self._has_format = rules.has_format
        self._ends = set(options.stop_ids or ())
        if not options.ignore_eos:
            self._ends |= tokenizer.stop_ids
        self._rest = TextStream(tokenizer, options.stop, rules.call_signs)
        self._thoughts = TextStream(tokenizer, () if hides_thinking else options.stop)
        self._text = self._rest if hides_thinking else TextStream(tokenizer, options.stop)
        self._thoughts.skips_newlines = True
        self.length = 0  # in tokens, without an end token
        self.finish_reason = self._limit()

    def _limit(self) -> str | None:
        if self.length >= self._most:
            return "length"
        return "context" if self.length >= self._room else None

    def _split(self, token: int) -> tuple[str, str]:
        """Split a token's text into thinking and the rest. The newlines after a tag belong to the template."""
        before = self._place.phase
        self._place = self._thinking.after(self._place, token)
        phase, heading = self._place
        if phase is Phase.THINKING:
            goes_on = before is Phase.THINKING
            thought = self._thoughts.push(token) if goes_on else self._thoughts.begin_passage(heading)
            return thought, ""
        if phase is Phase.CLOSED:
            self._rest.skips_newlines = not self._has_format  # which may ask for them
        held = self._thoughts.flush() if before is Phase.THINKING else ""
        if phase not in ANSWERING:
            return held, ""
        rest = self._rest.begin_passage(heading) if before is Phase.HEADER else self._rest.push(token)
        return held, rest

    def take(self, token: int) -> Texts | None:
        """What a token adds, or None for an end token."""
        if token in self._ends:
            self.finish_reason = "stop"
            return None
        self.length += 1
        for stream in (self._text, self._rest, self._thoughts):
            stream.may_stop = self.length > self._least
        thought, rest = self._split(token)
        self._text.stops = self._rest.stops  # none, once a call has opened
        text = rest if self._hides_thinking else self._text.push(token)
        self.finish_reason = "stop" if self._text.stopped else self._limit()
        return Texts(text, thought, rest)

    def close(self) -> Texts:
        """The text that was held back, in case it began a stop string or a character."""
        thought, rest = self._thoughts.flush(), self._rest.flush()
        text = rest if self._hides_thinking else self._text.flush()
        return Texts(text, thought, rest)

    def finish(self) -> Finish:
        assert self.finish_reason
        return Finish(self.finish_reason, self._text.stopped, self.close())

    def detokenize(self, token: int) -> tuple[Texts | None, Finish | None]:
        """What a token adds, and how the answer ends if it is the last."""
        texts = self.take(token)
        return texts, self.finish() if self.finish_reason else None


class Transcript:
    """Collects an answer's texts, on its caller's side, as fragments of thinking, answer and calls."""

    def __init__(self, reader: CallReader | None, prompt: bytes) -> None:
        """A call's id follows from the prompt, so it is new in each turn and the same in each run."""
        self._reader = reader
        digest = hashlib.blake2b(prompt, digest_size=10).hexdigest() if reader else ""
        self._ids = (f"call_{digest}{number:04x}" for number in itertools.count())
        self._texts: list[str] = []
        self._parts: list[Fragment] = []
        # Those at the end of the thinking so far. If it ends there, they belong to the template.
        self._newlines = ""

    def add(self, texts: Texts, *, is_last: bool = False) -> tuple[Fragment, ...]:
        """Take a token's texts, and return the fragments that they add."""
        pending = self._newlines + texts.thinking
        thought = pending.rstrip("\n")
        self._newlines = pending[len(thought) :]
        rest = (
            self._reader.feed(texts.rest, is_last=is_last)
            if self._reader
            else [Fragment("answer", texts.rest)]
        )
        named = (part._replace(id=next(self._ids)) if part.kind == "call" else part for part in rest)
        parts = tuple(part for part in (Fragment("thinking", thought), *named) if part.text)
        self._texts.append(texts.text)
        self._parts += parts
        return parts

    @property
    def text(self) -> str:
        return "".join(self._texts)

    def joined(self, kind: Kind) -> str:
        return "".join(part.text for part in self._parts if part.kind == kind)

    def calls(self) -> list[Record]:
        """The tool calls whose arguments are whole."""
        begun: list[tuple[Fragment, list[str]]] = []
        for part in self._parts:
            if part.kind == "call":
                begun.append((part, []))
            elif part.kind == "arguments":
                begun[-1][1].append(part.text)
        parsed = ((call, whole_arguments("".join(pieces))) for call, pieces in begun)
        return [
            Record(id=call.id, name=call.text, arguments=given) for call, given in parsed if given is not None
        ]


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
    options: Options, prompt_length: int, answer: Answer, guide: Guide | None, drafters: dict[str, Propose]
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
    """One request for an answer, from its ticket to its result. `streams` submits it and waits for it."""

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
        self.runtime, self.prompt, self._hides_thinking = runtime, prompt, hides_thinking
        rules = rules_of(text, prompt, options, tenant.request if tenant else 0)
        guide, room = rules.guide, text.context - len(prompt)
        self._guide, self.warnings = guide, rules.warnings
        answer = Answer(rules, options, room, hides_thinking=hides_thinking)
        self._finish = answer.finish() if answer.finish_reason else None  # it may have no room for a token
        sampling = _sampling(options, len(prompt), answer, guide, runtime.drafters)
        end = len(prompt) + min(options.max_tokens, room)
        ahead = 1 if options.logits_processor else _AHEAD  # a reader may steer its processor between steps
        edits = runtime.edits(options.intervene)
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
        self.products_before: dict[str, int] = {}
        self.result: Result | None = None
        self.length = 0  # of the state that it ends with

    @property
    def ending(self) -> Ending:
        """What stopped the answer. Both fields are None until it has ended."""
        end_token = next((token for token in self._tokens[-1:] if token.texts is None), None)
        return Ending(self._finish.stop_string if self._finish else None, end_token)

    def _allowance(self) -> float:
        """How many tokens it may have by now. A stream goes on in bursts, so as not to be preempted for each."""
        ahead = self.ticket.request.ahead
        if self._is_held or not ahead:
            return 0 if self._is_held else math.inf
        burst = math.ceil(ahead / 2)
        return len(self._tokens) // burst * burst + ahead

    def _tell_loop(self) -> None:
        self._allowed = self._allowance()
        self.runtime.allow(self.ticket, self._allowed)

    def _ask_for_more(self) -> None:
        self._is_submitted = True
        if self._allowance() != self._allowed:
            self.runtime.check_files()
            self._tell_loop()

    def hold(self, is_held: bool) -> None:
        """Pause or resume the answer. While held it makes no tokens, and gives its slot to whoever needs one."""
        was_held, self._is_held = self._is_held, is_held
        if self._is_submitted and is_held != was_held:
            self._tell_loop()

    def wait(self) -> Update:
        self.runtime.refuse_reentry()
        self._ask_for_more()
        return self.ticket.get()

    async def wait_async(self, gather_s: float) -> Update:
        """Wait for the updates of about `gather_s` seconds. The first token never waits for others."""
        self._ask_for_more()
        if gather_s and self._tokens:
            return await self.ticket.agather(gather_s)
        return await self.ticket.aget()

    def cancel(self) -> None:
        """Free the request and its grammar. Call it even if the answer is complete; it is safe in a finalizer."""
        if not self.result:
            self.runtime.cancel(self.ticket)
        if self._guide:
            self._guide.close()

    def take(self, update: Update) -> list[Step]:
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
            self.runtime.check_files()
            held = self._finish.held_back
            parts = self._transcript.add(held, is_last=True)
            self.length = update.summary.length
            self.result = self._result(update.summary, self._finish.reason)
            steps.append(Step(text=held.text, thinking=held.thinking, parts=parts, result=self.result))
        return steps

    def _result(self, summary: Summary, reason: str) -> Result:
        runtime, seconds, transcript = self.runtime, summary.seconds, self._transcript
        tokens = [token for token in self._tokens if token.texts]
        calls = transcript.calls()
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
            top_logprobs=[token.top_logprobs for token in tokens if token.top_logprobs],
            timeline=self.ticket.timeline,
            warnings=self.warnings,
        )
