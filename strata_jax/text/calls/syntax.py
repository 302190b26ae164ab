"""What a family of models must say about its tool calls, and reading an answer by that as it arrives."""

import abc
import contextlib
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from strata_jax.text.calls.schemas import literal
from strata_jax.text.json_values import from_json
from strata_jax.text.messages import Tool, Toolbox

T = TypeVar("T")
Reading = Generator[None, None, T]
Kind = Literal["thinking", "answer", "call", "arguments"]

_SPACE = " \t\r\n"


class Fragment(NamedTuple):
    """A piece of an answer. A call's text is its whole name; pieces of its arguments, a JSON object, follow it."""

    kind: Kind
    text: str
    id: str = ""  # of a call


class Mismatch(Exception):
    """The text is not what was expected, or has ended too soon."""

    def __init__(self, *, is_the_end: bool = False) -> None:
        self.is_the_end = is_the_end


class Cursor:
    """A place in text that is still arriving, and the fragments that have been read from it.

    A parser is a generator that yields when it needs more text. It decides nothing from text that has not come, so
    it gives the same fragments however the text is cut.
    """

    def __init__(self) -> None:
        self.text = ""  # since the last commit
        self.at = 0
        self.has_ended = False
        self.commits = 0
        self.parts: list[Fragment] = []

    def commit(self) -> None:
        """Drop the text that has been read, so that no parser can go back to it."""
        self.text, self.at = self.text[self.at :], 0
        self.commits += 1

    def emit(self, kind: Kind, text: str) -> None:
        self.commit()
        if kind != "call" and self.parts and self.parts[-1].kind == kind:
            text = self.parts.pop().text + text
        if text:
            self.parts.append(Fragment(kind, text))

    def peek(self) -> Reading[str]:
        """Return the next character, or nothing at the end."""
        while self.at == len(self.text) and not self.has_ended:
            yield
        return self.text[self.at : self.at + 1]

    def take(self) -> Reading[str]:
        character = yield from self.peek()
        if not character:
            raise Mismatch(is_the_end=True)
        self.at += 1
        return character

    def accept(self, *words: str) -> Reading[str]:
        """Pass and return the first of the words that comes next; or else stay, and return nothing."""
        for word in words:
            while not self.has_ended and self._is_short_of(word):
                yield
            if self.text.startswith(word, self.at):
                self.at += len(word)
                return word
        return ""

    def _is_short_of(self, word: str) -> bool:
        return len(self.text) - self.at < len(word) and word.startswith(self.text[self.at :])

    def skip_space(self) -> Reading[None]:
        while (yield from self.accept(*_SPACE)):
            pass

    def expect(self, *words: str) -> Reading[str]:
        """Pass any white space and one of the words, and return that word; or raise Mismatch."""
        yield from self.skip_space()
        word = yield from self.accept(*words)
        if not word:
            raise Mismatch(is_the_end=any(map(self._is_short_of, words)))
        return word

    def until(self, end: str) -> Reading[str]:
        """Return the text before the character `end`, which must be on this line and is passed too."""
        start = self.at
        while (character := (yield from self.take())) != end:
            if character == "\n":
                raise Mismatch
        return self.text[start : self.at - 1]


Function = Mapping[str, Any]  # a name and its arguments


class Syntax(abc.ABC):
    """How a family writes tool calls: their parser and their grammar.

    Calls open with a tag, any white space and a lead. Without the lead a tag is text, since models mention it.
    """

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
        """Read what follows the lead, and emit its calls."""

    @abc.abstractmethod
    def rules(self, toolbox: Toolbox) -> str:
        """Return Lark, in which `call` is what may follow the lead. `read` must read whatever it allows.

        With `untagged_openings`, `untagged_call` is any text and then a call with no tag.
        """

    def grammar(self, toolbox: Toolbox, *, has_format: bool) -> str:
        """Return Lark for a whole answer. With `has_format`, the grammar `@format` is what it may be but calls."""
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
        """Return the texts that open a call with no tag, if the family has any. Each is the lead and a tool's name."""
        return []

    def read_untagged(self, cursor: Cursor, tools: Mapping[str, Tool]) -> Reading[None]:
        """Read what follows a lead that had no tag."""
        return self.read(cursor, tools)

    def unenforced_keyword(self, tool: Tool) -> str | None:
        """Return a keyword of a tool's schema that `rules` leaves out, and that llguidance is not there to report."""
        return None

    @abc.abstractmethod
    def written(self, calls: Sequence[Function]) -> str:
        """Write calls as the model would, for a template that cannot show past calls."""


class CallReader:
    """Splits text into an answer and calls. A call to a tool that was not offered stays in the answer.

    With `has_format`, as in `Syntax.grammar`, the text is either all calls or has none.
    """

    def __init__(self, syntax: Syntax, tools: Mapping[str, Tool], *, has_format: bool = False) -> None:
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
    """Read text and calls in any order. White space before a call, or after the last, belongs to the syntax."""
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
    """Parse a call's arguments, or return None if it was cut short."""
    with contextlib.suppress(ValueError):
        return from_json(text)
    return None
