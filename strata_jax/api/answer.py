"""An answer's text, with no engine: what constrains it, where it stops, and its thinking and tool calls."""

import hashlib
import itertools
from typing import NamedTuple

from strata_jax.api.options import Options
from strata_jax.api.prompts import TextSide, template_for
from strata_jax.api.result import Record
from strata_jax.scheduling.batch import Finish, Texts
from strata_jax.text.calls.syntax import CallReader, Fragment, Kind, whole_arguments
from strata_jax.text.guide import Bounds, Guide
from strata_jax.text.messages import Toolbox
from strata_jax.text.stream import CallSigns, TextStream
from strata_jax.text.thinking import ANSWERING, Phase, Thinking, channels_after, thinking_after
from strata_jax.text.tokenizer import checked_ids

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
    """Track thinking that lies between tags, such as `<think>`.

    If a grammar says how the answer starts, thinking may open only in a model that usually opens it itself.
    """
    is_expected = not options.raw and options.wants_thinking is not False
    may_open = not options.has_set_start or (
        is_expected and template_for(text, options).dialect.leaves_thinking_to_the_model
    )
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


class Detokenizer:
    """Turns an answer's tokens into text, and finds where it stops. Only the loop's thread gives it tokens."""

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
