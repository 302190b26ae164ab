"""The one public exception for mistakes that a user can mend, and how it quotes their values."""

import difflib
import re
import reprlib
from collections.abc import Iterable
from typing import TextIO

_LONGEST = 80
_LONGEST_INTEGER_BITS = 256
_LONGEST_MESSAGE = 2000
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but the tab and the line end


class StrataError(ValueError):
    """A bad setting, prompt or file. The message is one line that names the cause."""

    def __init__(self, message: object = "", *details: object) -> None:
        super().__init__(one_line(str(message)), *details)


class PromptTooLong(StrataError):
    """A prompt does not fit the context. Agents shorten their history when a server tells them of this."""


class TemplateError(StrataError):
    """A chat template is missing, or has failed. `cause` says so to someone who has neither the file nor its flags."""

    cause = ""


class ConstraintError(StrataError):
    """A request's grammar passed a limit while its answer was under way."""


class _Brief(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        bits = x.bit_length()  # Python refuses to write thousands of digits
        return repr(x) if bits <= _LONGEST_INTEGER_BITS else f"an integer of {bits:,} bits"


_BRIEF = _Brief()
_BRIEF.maxlevel = 3
_BRIEF.maxstring = _BRIEF.maxother = _LONGEST


def brief(value: object) -> str:
    """Return a short `repr`, however long, deep or cyclic the value is."""
    return _BRIEF.repr(value)[:_LONGEST]


def one_line(text: str) -> str:
    """Shorten and escape a message, since the names that it quotes may hold line ends, terminal codes or megabytes."""
    if len(text) > _LONGEST_MESSAGE:
        half = _LONGEST_MESSAGE // 2 - 1
        text = f"{text[:half]}…{text[-half:]}"
    return _UNPRINTABLE.sub(_escaped, text)


def for_stream(text: str, stream: TextIO | None) -> str:
    """Spell out control characters for a terminal, as in `\\x1b`. Any other stream gets the text as it is.

    Each character is judged alone, so a code that arrives in pieces is no danger either.
    """
    return _TERMINAL_CONTROLS.sub(_escaped, text) if stream and stream.isatty() else text


def _escaped(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()


def unknown(kind: str, name: object, valid: Iterable[str]) -> StrataError:
    """Return the error for a name that is not among `valid`, with the nearest one if any is near."""
    names = list(valid)
    nearest = difflib.get_close_matches(str(name)[:_LONGEST_MESSAGE].lower(), names, n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"use one of {', '.join(names)}"
    return StrataError(f"unknown {kind} {name!r}; {hint}")
