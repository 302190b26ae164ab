"""Showing a user's value in an error."""

import reprlib

_LONGEST = 80
_LONGEST_INTEGER_BITS = 256


class _Brief(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        bits = x.bit_length()  # Python refuses to write thousands of digits
        return repr(x) if bits <= _LONGEST_INTEGER_BITS else f"an integer of {bits:,} bits"


_BRIEF = _Brief()
_BRIEF.maxlevel = 3
_BRIEF.maxstring = _BRIEF.maxother = _LONGEST


def brief(value: object) -> str:
    """A short `repr`, however long, deep or cyclic the value is."""
    return _BRIEF.repr(value)[:_LONGEST]
