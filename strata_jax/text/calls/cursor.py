"""Reading text that is still arriving.

A parser is a generator that yields when it needs more text. It decides nothing from text that has not come, so
it gives the same parts however the text is cut.
"""

from collections.abc import Generator
from typing import Literal, NamedTuple, TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Kind = Literal["thinking", "answer", "call", "arguments"]

SPACE = " \t\r\n"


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
    def __init__(self) -> None:
        self.text = ""  # since the last commit
        self.at = 0
        self.has_ended = False
        self.commits = 0
        self.parts: list[Fragment] = []

    def commit(self) -> None:
        """What has been read will not be read again."""
        self.text, self.at = self.text[self.at :], 0
        self.commits += 1

    def emit(self, kind: Kind, text: str) -> None:
        self.commit()
        if kind != "call" and self.parts and self.parts[-1].kind == kind:
            text = self.parts.pop().text + text
        if text:
            self.parts.append(Fragment(kind, text))

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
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
        """Passes the first of the words that comes next, and gives it; or else stays, and gives nothing."""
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
        while (yield from self.accept(*SPACE)):
            pass

    def expect(self, *words: str) -> Reading[str]:
        """One of the words, after any white space."""
        yield from self.skip_space()
        word = yield from self.accept(*words)
        if not word:
            raise Mismatch(is_the_end=any(map(self._is_short_of, words)))
        return word

    def until(self, end: str) -> Reading[str]:
        """The text before a character on this line, which is passed too."""
        start = self.at
        while (character := (yield from self.take())) != end:
            if character == "\n":
                raise Mismatch
        return self.text[start : self.at - 1]
