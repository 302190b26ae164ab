"""Where a model's thinking begins and ends. Tags count only as tokens, since models also quote them as text."""

import dataclasses
import enum
import re
from typing import NamedTuple

from strata_jax.text.calls.harmony import CHANNEL, END, FINAL, FUNCTIONS, MESSAGE, ROLE, START, short_header
from strata_jax.text.tokenizer import Tokenizer

_PROMPT_END = 16  # tokens, which hold an opening tag however its label is spelled
_CHANNEL = re.compile(rf"{re.escape(CHANNEL)}\s*(\w+)")
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")
_LONGEST_HEADER = 2048  # bytes; more than any with a tool's name


class Phase(enum.Enum):
    """The part of an answer that a token belongs to."""

    START = enum.auto()  # only white space so far, so thinking may still open
    LABEL = enum.auto()  # in the word that Gemma writes after its opening tag
    THINKING = enum.auto()
    CLOSED = enum.auto()  # just after the closing tag
    ONE_NEWLINE = enum.auto()
    TWO_NEWLINES = enum.auto()
    HEADER = enum.auto()  # before the text of one of Harmony's messages
    ANSWER = enum.auto()


GAP = (Phase.CLOSED, Phase.ONE_NEWLINE, Phase.TWO_NEWLINES)  # what templates write before the answer
ANSWERING = (Phase.START, Phase.ANSWER)  # a token that leads to one of these is the answer's


class ThinkingState(NamedTuple):
    """The state of an answer after a token."""

    phase: Phase
    # In a label or a header, what it has so far. Just after one, the text that takes its place.
    heading: bytes = b""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Thinking:
    """The state machine that tells thinking from answer. Both the text's split and the masks follow it."""

    tokenizer: Tokenizer
    first: ThinkingState
    open: int | None = None
    close: int | None = None
    exits: tuple[int, ...] = ()  # they end thinking that the model forgot to close
    begun: tuple[int, ...] = ()  # what the grammar has a place for, and the prompt has already written

    def after(self, state: ThinkingState, token: int) -> ThinkingState:
        """Return the state that follows a token. For a model that never thinks, it stays as it is."""
        return state


class Tags(NamedTuple):
    """The spellings of the tokens between which a family thinks."""

    open: str
    close: str
    label: str = ""  # a word after the opening tag, which is no part of the thinking
    recur: bool = False  # they also count after the answer has begun

    def opened_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.open + self.label)

    def without_opening(self, prompt: str) -> str:
        """Return a prompt without the thinking, open or empty, that a template writes at its end."""
        before, tag, after = prompt.rpartition(self.open + self.label)
        return before if tag and after.strip() in ("", self.close) else prompt

    def closed_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.close)


_TAGS = (Tags("<|channel>", "<channel|>", label="thought", recur=True), Tags("<think>", "</think>"))


def tags_in(template: str) -> Tags | None:
    """Return the thinking tags that a chat template's source mentions, if any."""
    return next((tags for tags in _TAGS if tags.open in template), None)


def tags_of(tokenizer: Tokenizer) -> Tags | None:
    """Return the thinking tags that are tokens of this vocabulary, if it has any."""
    special = tokenizer.vocabulary.special
    return next((tags for tags in _TAGS if tags.open in special and tags.close in special), None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _BetweenTags(Thinking):
    """Thinking between an opening and a closing token, as in `<think>Hm.</think>`."""

    tags: Tags

    def after(self, state: ThinkingState, token: int) -> ThinkingState:
        phase = state.phase
        if phase in (Phase.LABEL, Phase.THINKING):
            return self._in_thinking(state, token)
        if token == self.open and (phase is Phase.START or self.tags.recur):
            return ThinkingState(Phase.LABEL if self.tags.label else Phase.THINKING)
        if token == self.close and self.tags.recur:
            return ThinkingState(Phase.CLOSED)
        if phase is Phase.ANSWER or token >= len(self.tokenizer):
            return ThinkingState(Phase.ANSWER)
        spelling = self.tokenizer.codec.token_bytes(token)
        if phase is Phase.START:
            return ThinkingState(Phase.ANSWER if spelling.strip() else phase)
        newlines = GAP.index(phase) + len(spelling)
        is_in_gap = newlines < len(GAP) and not spelling.strip(b"\n")
        return ThinkingState(GAP[newlines] if is_in_gap else Phase.ANSWER)

    def _in_thinking(self, state: ThinkingState, token: int) -> ThinkingState:
        if token == self.close:
            return ThinkingState(Phase.CLOSED)
        if token in self.exits:
            return ThinkingState(Phase.ANSWER)
        if state.phase is Phase.THINKING:
            return ThinkingState(Phase.THINKING)
        label, written = self.tags.label.encode(), state.heading + self.tokenizer.codec.token_bytes(token)
        if label.startswith(written):
            return ThinkingState(Phase.LABEL, written)
        return ThinkingState(Phase.THINKING, written.removeprefix(label))


def _is_left_open(tokenizer: Tokenizer, prompt: list[int], opening: int, closing: int) -> bool:
    """Whether the prompt's last message opens thinking and does not close it."""
    marks = {opening, closing, *tokenizer.vocabulary.message_end_ids}
    return next((token for token in reversed(prompt) if token in marks), closing) == opening


def thinking_after(
    tokenizer: Tokenizer, prompt: list[int], *, may_open: bool, call: str | None, is_continued: bool = False
) -> Thinking:
    """Return the state machine for the answer to a prompt, in a family that thinks between tags or not at all.

    `may_open` is whether the model may start to think when the prompt has not done that for it. The tag `call` ends
    thinking too. With `is_continued`, the prompt ends in the first part of the answer.
    """
    tags, special = tags_of(tokenizer), tokenizer.vocabulary.special
    if tags is None:
        return Thinking(tokenizer=tokenizer, first=ThinkingState(Phase.ANSWER))
    opening, closing = special[tags.open], special[tags.close]
    ending = [token for token in prompt[-_PROMPT_END:] if token < len(tokenizer)]
    if is_continued:
        first = Phase.THINKING if _is_left_open(tokenizer, prompt, opening, closing) else Phase.ANSWER
    elif opening in ending and tags.opened_by(tokenizer.decode(ending)):
        first = Phase.THINKING
    else:
        first = Phase.START if may_open else Phase.ANSWER
    exits = (special[call],) if call in special else ()
    return _BetweenTags(
        tokenizer=tokenizer, first=ThinkingState(first), open=opening, close=closing, exits=exits, tags=tags
    )


def _message_after(header: str) -> ThinkingState:
    """Return the state after a Harmony header. Calls to the model's own tools, such as `python`, are thinking."""
    channels = _CHANNEL.findall(header)
    recipient = next((name for name in _RECIPIENT.findall(header) if name != "assistant"), "")
    if channels[-1:] == ["analysis"] and not recipient.startswith(FUNCTIONS):
        return ThinkingState(Phase.THINKING)
    return ThinkingState(Phase.ANSWER, short_header(recipient).encode() if recipient else b"")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Channels(Thinking):
    """Harmony, in which gpt-oss answers: messages whose headers say whether each is thinking, text or a call.

        <|start|>assistant<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.

    Headers are no part of the thinking or the answer. A call's gives way to the short form that `HarmonyCalls` reads.
    """

    message: int

    def after(self, state: ThinkingState, token: int) -> ThinkingState:
        if token == self.close:
            return ThinkingState(Phase.HEADER)
        if state.phase is not Phase.HEADER:
            if token in self.exits:
                return ThinkingState(Phase.HEADER, self.tokenizer.codec.token_bytes(token))
            return ThinkingState(state.phase)
        if token == self.message:
            return _message_after(state.heading.decode(errors="replace"))
        spelling, role = self.tokenizer.codec.token_bytes(token), ROLE.encode()
        header = state.heading + spelling
        has_no_header = state.heading == role and not spelling.startswith((b" ", b"<"))
        if has_no_header or len(header) > _LONGEST_HEADER:  # then it was the answer all along
            return ThinkingState(Phase.ANSWER, header.removeprefix(role))
        return ThinkingState(Phase.HEADER, header)


def channels_after(tokenizer: Tokenizer, prompt: list[int]) -> Thinking | None:
    """Return Harmony's state machine, or None if its tokens are missing. A prompt with no header is a final message."""
    start, channel, message, end = map(tokenizer.vocabulary.special.get, (START, CHANNEL, MESSAGE, END))
    if start is None or channel is None or message is None or end is None:
        return None
    state = ThinkingState(Phase.HEADER)
    channels = _Channels(tokenizer=tokenizer, first=state, close=end, exits=(start, channel), message=message)
    last = next((i for i in reversed(range(len(prompt))) if prompt[i] == start), None)
    last_message = tokenizer.encode(ROLE + FINAL) if last is None else prompt[last:]
    begun: list[int] = []
    for token in last_message:
        before, state = state, channels.after(state, token)
        if token == end:
            begun.clear()
        elif Phase.HEADER in (before.phase, state.phase):
            begun.append(token)
    return dataclasses.replace(channels, first=state, begun=tuple(begun))
