"""Where a model's thinking begins and ends. Tags count only as tokens, since models also quote them as text."""

import enum
from typing import NamedTuple

from strata_jax.text.tokenizer import Tokenizer, special_id, token_bytes

OPEN, CLOSE = "<think>", "</think>"


class Phase(enum.Enum):
    START = enum.auto()  # only white space so far, so thinking may still open
    THINKING = enum.auto()
    CLOSED = enum.auto()
    ONE_NEWLINE = enum.auto()
    TWO_NEWLINES = enum.auto()
    ANSWER = enum.auto()


GAP = (Phase.CLOSED, Phase.ONE_NEWLINE, Phase.TWO_NEWLINES)  # what templates write before the answer
ANSWERING = (Phase.START, Phase.ANSWER)  # a token that leads to one of these is the answer's


class Thinking(NamedTuple):
    """The rule by which an answer is both split and constrained."""

    tokenizer: Tokenizer
    first: Phase
    open: int | None = None
    close: int | None = None
    call: int | None = None  # a tool call ends thinking that the model forgot to close

    def after(self, phase: Phase, token: int) -> Phase:
        if phase is Phase.THINKING:
            return {self.close: Phase.CLOSED, self.call: Phase.ANSWER}.get(token, phase)
        if phase is Phase.START and token == self.open:
            return Phase.THINKING
        if phase is Phase.ANSWER or token >= len(self.tokenizer):
            return Phase.ANSWER
        spelling = token_bytes(self.tokenizer, token)
        if phase is Phase.START:
            return Phase.ANSWER if spelling.strip() else phase
        newlines = GAP.index(phase) + len(spelling)
        return GAP[newlines] if newlines < len(GAP) and not spelling.strip(b"\n") else Phase.ANSWER


def last_tag(text: str) -> str | None:
    """The tag with which a prompt ends, if any."""
    return next((tag for tag in (OPEN, CLOSE) if text.rstrip().endswith(tag)), None)


def thinking_after(tokenizer: Tokenizer, prompt: list[int], *, may_open: bool, call: str | None) -> Thinking:
    """`may_open` is whether the model may start to think when the prompt has not done that for it."""
    opening, closing = special_id(tokenizer, OPEN), special_id(tokenizer, CLOSE)
    if opening is None or closing is None:
        return Thinking(tokenizer, Phase.ANSWER)
    tag = last_tag(tokenizer.decode(token for token in prompt[-3:] if token < len(tokenizer)))
    first = Phase.THINKING if tag == OPEN else Phase.START if may_open else Phase.ANSWER
    return Thinking(tokenizer, first, opening, closing, special_id(tokenizer, call) if call else None)
