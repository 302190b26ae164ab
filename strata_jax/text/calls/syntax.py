"""What a family of models must say about its tool calls, and reading an answer by that."""

import abc
import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from strata_jax.text.calls.cursor import Cursor, Fragment, Mismatch, Reading
from strata_jax.text.calls.schemas import literal
from strata_jax.text.json_text import from_json
from strata_jax.text.tools import Tool, Toolbox

Function = Mapping[str, Any]  # a name and its arguments


class Syntax(abc.ABC):
    """Calls open with a tag, any white space and a lead. Without the lead a tag is text, since models mention it."""

    tags: tuple[str, ...]
    lead: str  # empty where the function's name follows at once
    opening: str  # as the model usually writes all three
    inner_tags: tuple[str, ...] = ()  # control tokens within a call
    frames_answers = False  # an answer with no call needs `grammar` too

    @abc.abstractmethod
    def fits(self, template: str) -> bool:
        """Whether a chat template with this source asks for such calls."""

    @abc.abstractmethod
    def read(self, cursor: Cursor, tools: Mapping[str, Tool]) -> Reading[None]:
        """From the lead on."""

    @abc.abstractmethod
    def rules(self, toolbox: Toolbox) -> str:
        """Lark, in which `call` is what may follow the lead. `read` must read whatever it allows.

        With `untagged_openings`, `untagged_call` is any text and then a call with no tag.
        """

    def grammar(self, toolbox: Toolbox, *, has_format: bool) -> str:
        """Lark for a whole answer. With `has_format`, the grammar `@format` is what it may be but calls."""
        lines = ["TEXT: /(?s:.*)/", f"TAG: {' | '.join(map(literal, self.tags))}"]
        if not toolbox.tools:
            return "\n".join(["start: PLAIN", "PLAIN: TEXT & ~(TEXT TAG TEXT)", *lines])
        if toolbox.must_call or has_format:
            again = "(AGAIN call)*" if toolbox.parallel else ""
            or_format = "" if toolbox.must_call else "| @format"
            start = f"{literal(self.opening)} call {again} {or_format}"
            lines.append(rf'AGAIN: "\n"? {literal(self.opening)}')
        else:
            call = "head call | untagged_call" if self.untagged_openings(toolbox.tools) else "head call"
            start = f"({call})* TEXT" if toolbox.parallel else f"{call} | TEXT"
            lead = rf"/[ \t\r\n]*/ {literal(self.lead)}" if self.lead else ""
            lines.append(f"head[lazy]: TEXT TAG {lead}")
        return "\n".join([f"start: {start}", *lines, self.rules(toolbox)])

    def untagged_openings(self, tools: Iterable[str]) -> list[str]:
        """The texts that open a call with no tag, if the family has any. Each is the lead and a tool's name."""
        return []

    def read_untagged(self, cursor: Cursor, tools: Mapping[str, Tool]) -> Reading[None]:
        """As `read`, after a lead that had no tag."""
        return self.read(cursor, tools)

    def unheld_rule(self, tool: Tool) -> str | None:
        """A keyword of its schema that `rules` leaves out, and that llguidance is not there to report."""
        return None

    @abc.abstractmethod
    def written(self, calls: Sequence[Function]) -> str:
        """For a template that cannot show past calls."""


class CallReader:
    """Splits text into an answer and calls. A call to a tool that was not offered stays in the answer."""

    def __init__(self, syntax: Syntax, tools: Mapping[str, Tool], *, has_format: bool = False) -> None:
        """With `has_format`, as in `Syntax.grammar`, the text is either all calls or has none."""
        self._cursor = Cursor()
        read = _read_one_or_the_other if has_format else _read_answer
        self._reading = read(self._cursor, syntax, tools)

    def feed(self, text: str, *, is_last: bool = False) -> list[Fragment]:
        cursor = self._cursor
        cursor.text += text
        cursor.has_ended = is_last
        next(self._reading, None)
        parts, cursor.parts = cursor.parts, []
        return parts


def _read_one_or_the_other(cursor: Cursor, syntax: Syntax, tools: Mapping[str, Tool]) -> Reading[None]:
    if (yield from cursor.accept(syntax.opening)):
        cursor.at = 0
        yield from _read_answer(cursor, syntax, tools)
    while (yield from cursor.peek()):
        cursor.at = len(cursor.text)
        cursor.emit("answer", cursor.text)


def _read_answer(cursor: Cursor, syntax: Syntax, tools: Mapping[str, Tool]) -> Reading[None]:
    """White space before a call, or after the last, belongs to the syntax."""
    follows_a_call, may_lack_tag = False, bool(syntax.untagged_openings(tools))
    while True:
        yield from cursor.skip_space()
        if not (yield from cursor.peek()):
            cursor.emit("answer", "" if follows_a_call else cursor.text)
            return
        start, commits = cursor.at, cursor.commits
        has_opened = False
        try:
            if may_lack_tag and (yield from cursor.accept(syntax.lead)):
                yield from syntax.read_untagged(cursor, tools)
            else:
                yield from cursor.expect(*syntax.tags)
                if syntax.lead:
                    yield from cursor.expect(syntax.lead)
                has_opened = True
                yield from syntax.read(cursor, tools)
            cursor.commit()
        except Mismatch as mismatch:
            if mismatch.is_the_end and (has_opened or cursor.commits > commits):
                return
            if cursor.commits == commits:  # nothing of a call has gone out, so its first character is text
                cursor.at = start + 1
                cursor.emit("answer", cursor.text[: cursor.at])
                follows_a_call = False
                continue
        follows_a_call = True


def whole_arguments(text: str) -> dict[str, Any] | None:
    """None for those of a call that was cut short."""
    with contextlib.suppress(ValueError):
        return from_json(text)
    return None
