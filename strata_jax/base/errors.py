"""The one exception for mistakes that a user can mend."""

import difflib
from collections.abc import Iterable


class StrataError(ValueError):
    """A bad setting, prompt or file. The message is one line that names the cause."""


def unknown(kind: str, name: object, valid: Iterable[str]) -> StrataError:
    """The error for a name that is not among `valid`, with the nearest one if any is near."""
    names = list(valid)
    nearest = difflib.get_close_matches(str(name).lower(), names, n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"use one of {', '.join(names)}"
    return StrataError(f"unknown {kind} {name!r}; {hint}")
