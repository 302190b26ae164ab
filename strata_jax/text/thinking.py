"""Where a model's thinking begins and ends. Tags count only as tokens, since models also quote them as text."""

import enum
from typing import NamedTuple

from strata_jax.text.tokenizer import Tokenizer, special_id, token_bytes

OPEN, CLOSE = "<think>", "</think>"
GAP = 2  # newlines that templates write after the closing tag


class Phase(enum.Enum):
    START = enum.auto()  # only white space so far, so thinking may still open
    THINKING = enum.auto()
    GAP = enum.auto()  # only newlines since it closed
    ANSWER = enum.auto()


class Thinking(NamedTuple):
    """The rule by which an answer is both split and constrained."""

    tokenizer: Tokenizer
    first: Phase
    open: int | None = None
    close: int | None = None
    call: int | None = None  # a tool call ends thinking that the model forgot to close

    def after(self, phase: Phase, token: int) -> Phase:
        if phase is Phase.THINKING:
            return {self.close: Phase.GAP, self.call: Phase.ANSWER}.get(token, phase)
        if phase is Phase.START and token == self.open:
            return Phase.THINKING
        if phase is Phase.ANSWER or token >= len(self.tokenizer):
            return Phase.ANSWER
        blanks = b"\n" if phase is Phase.GAP else None
        return Phase.ANSWER if token_bytes(self.tokenizer, token).strip(blanks) else phase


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
