"""Harmony, in which gpt-oss answers: messages whose headers say whether each is thinking, text or a call.

    <|start|>assistant<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.

Headers are no part of the thinking or the answer. A call's header gives way to its short form, which
`calls/harmony.py` reads.
"""

import dataclasses
import re

from strata_jax.text.calls.harmony import CHANNEL, END, FINAL, FUNCTIONS, MESSAGE, ROLE, START, short_header
from strata_jax.text.thinking import Phase, Thinking, ThinkingState
from strata_jax.text.tokenizer import Tokenizer, special_id

_CHANNEL = re.compile(rf"{re.escape(CHANNEL)}\s*(\w+)")
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")
_LONGEST_HEADER = 2048  # bytes; more than any with a tool's name


def _message_after(header: str) -> ThinkingState:
    """The model's own tools, such as `python`, are never offered: in the analysis, calls to them are thinking."""
    channels = _CHANNEL.findall(header)
    recipient = next((name for name in _RECIPIENT.findall(header) if name != "assistant"), "")
    if channels[-1:] == ["analysis"] and not recipient.startswith(FUNCTIONS):
        return ThinkingState(Phase.THINKING)
    return ThinkingState(Phase.ANSWER, short_header(recipient).encode() if recipient else b"")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Channels(Thinking):
    message: int

    def after(self, place: ThinkingState, token: int) -> ThinkingState:
        if token == self.close:
            return ThinkingState(Phase.HEADER)
        if place.phase is not Phase.HEADER:
            return (
                ThinkingState(Phase.HEADER, self._spelling(token))
                if token in self.exits
                else ThinkingState(place.phase)
            )
        if token == self.message:
            return _message_after(place.heading.decode(errors="replace"))
        spelling, role = self._spelling(token), ROLE.encode()
        header = place.heading + spelling
        has_no_header = place.heading == role and not spelling.startswith((b" ", b"<"))
        if has_no_header or len(header) > _LONGEST_HEADER:  # then it was the answer all along
            return ThinkingState(Phase.ANSWER, header.removeprefix(role))
        return ThinkingState(Phase.HEADER, header)


def channels_after(tokenizer: Tokenizer, prompt: list[int]) -> Thinking | None:
    """None if the vocabulary lacks Harmony's tokens. A raw prompt with no header counts as a final message."""
    start, channel, message, end = (special_id(tokenizer, tag) for tag in (START, CHANNEL, MESSAGE, END))
    if start is None or channel is None or message is None or end is None:
        return None
    place = ThinkingState(Phase.HEADER)
    channels = _Channels(tokenizer=tokenizer, first=place, close=end, exits=(start, channel), message=message)
    last = next((i for i in reversed(range(len(prompt))) if prompt[i] == start), None)
    last_message = tokenizer.encode(ROLE + FINAL) if last is None else prompt[last:]
    begun: list[int] = []
    for token in last_message:
        before, place = place, channels.after(place, token)
        if token == end:
            begun.clear()
        elif Phase.HEADER in (before.phase, place.phase):
            begun.append(token)
    return dataclasses.replace(channels, first=place, begun=tuple(begun))
