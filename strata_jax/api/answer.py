"""An answer as it grows: its text, its thinking, and why it ends."""

from typing import NamedTuple

from strata_jax.api.options import Options
from strata_jax.api.rules import Rules
from strata_jax.text.stream import TextStream
from strata_jax.text.thinking import ANSWERING, Phase


class Texts(NamedTuple):
    """What a token adds."""

    text: str
    thinking: str
    rest: str  # all but the thinking and its tags and headers, so with any calls


class Answer:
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

    @property
    def stop_string(self) -> str | None:
        """The one that ended it."""
        return self._text.stopped

    def _limit(self) -> str | None:
        if self.length >= self._most:
            return "length"
        return "context" if self.length >= self._room else None

    def _split(self, token: int) -> tuple[str, str]:
        """Into thinking and the rest. The newlines after a tag belong to the template."""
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
        """None for an end token."""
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
        """What was held back."""
        thought, rest = self._thoughts.flush(), self._rest.flush()
        text = rest if self._hides_thinking else self._text.flush()
        return Texts(text, thought, rest)
