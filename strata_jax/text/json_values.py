"""Users' data as JSON holds it, parsed as clients really write it and within limits."""

import datetime
import itertools
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Set, ValuesView
from typing import Any, NoReturn

import pydantic_core

from strata_jax.base import pacing
from strata_jax.base.errors import PromptTooLong, StrataError

_MAX_PROMPT = 1 << 24  # characters of text, or of all the messages
_VALUE_SIZE = 32  # what a value counts for, beside its text
_MAX_DEPTH = 64

# Parsing holds the GIL throughout, and makes a hundred bytes or more of each of these.
_MAX_VALUES = 1 << 20
_MAX_CONTAINERS = 1 << 17

_HIGH, _LOW = "[89abAB]", "[c-fC-F]"  # the second digit of a surrogate
_HALF_A_PAIR = re.compile(rf"\\u[dD](?:{_HIGH}\w\w(?!\\u[dD]{_LOW})|(?<!\\u[dD]{_HIGH}..\\u.){_LOW}\w\w)")


def _replacement(_: re.Match[str]) -> str:
    pacing.checkpoint()
    return r"\ufffd"


def _check_counts(text: str) -> None:
    """Refuse JSON that has too many values. Each backslash in the text must begin an escape."""
    # Past the split's limit, strings count as if they were outside. So many are refused in any case.
    outside = "".join(text.replace('\\"', "").split('"', 2 * _MAX_VALUES)[::2])
    if outside.count(",") + outside.count(":") > _MAX_VALUES:
        raise ValueError(f"it has more than the limit of {_MAX_VALUES:,} keys and values")
    if outside.count("[") + outside.count("{") > _MAX_CONTAINERS:
        raise ValueError(f"it has more than the limit of {_MAX_CONTAINERS:,} lists and objects")


def safe_to_parse(text: str) -> str:
    """Replace each half of an emoji, as JavaScript's `slice` leaves it, by U+FFFD. Raises ValueError past a limit."""
    text = text.replace("\\\\", r"\u005c")  # so that no backslash is escaped
    pacing.checkpoint()
    _check_counts(text)
    pacing.checkpoint()
    return _HALF_A_PAIR.sub(_replacement, text)


def _finite(number: str) -> float:
    pacing.checkpoint()
    return max(-sys.float_info.max, min(float(number), sys.float_info.max))


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}")


def _object_so_far(text: str) -> Any:
    """Parse an object that only ends too soon, or return None: pydantic would also pass over other faults."""
    try:
        pydantic_core.from_json(text)
    except ValueError as error:
        if str(error).startswith("EOF") and text.lstrip().startswith("{"):
            return pydantic_core.from_json(text, allow_partial="trailing-strings")
    return None


def from_json(text: str, *, may_be_cut: bool = False) -> Any:
    """Parse JSON, or raise ValueError. `1e999` becomes the greatest float, so that it can be written again.

    With `may_be_cut`, the start of an object gives what it has so far.
    """
    text = safe_to_parse(text)
    try:
        return json.loads(text, parse_float=_finite, parse_constant=_refuse)
    except RecursionError:
        raise ValueError("it is nested too deep") from None
    except json.JSONDecodeError:
        if may_be_cut and (so_far := _object_so_far(text.encode(errors="replace").decode())) is not None:
            return so_far
        raise


def check_size(size: int) -> None:
    """Refuse a prompt of too many characters."""
    if size > _MAX_PROMPT:
        raise PromptTooLong(f"the prompt has more than the limit of {_MAX_PROMPT:,} characters; shorten it")


def checked_size(value: Any, name: str) -> int:
    """Return about the length of `value` written out, or refuse one that is too large or too deep.

    A part counts each time it occurs, since a few shared lists can print, compare or hash for ever.
    """
    size = 0

    def add(parts: Iterable[Any], depth: int) -> None:
        nonlocal size
        for part in parts:
            pacing.checkpoint()
            if size > _MAX_PROMPT:
                return
            if depth > _MAX_DEPTH:
                raise ValueError(f"a value is nested more than {_MAX_DEPTH} deep, or holds itself")
            size += _VALUE_SIZE
            if isinstance(part, str):
                size += len(part)
            elif isinstance(part, (dict, Mapping)):  # the plain types come first, as they are quick to test
                add(itertools.chain(part, part.values()), depth + 1)
            elif isinstance(part, (list, tuple, Set, ValuesView, range)):
                add(part, depth + 1)
            elif isinstance(part, Iterator):
                raise ValueError("a value holds an iterator, whose size is unknown")
            else:
                size += len(repr(part))

    try:
        add([value], 0)
    except (ValueError, RecursionError) as error:  # also from the `repr` of some other object
        raise StrataError(f"{name} cannot be used: {error}") from None
    check_size(size)
    return size


def _simplified(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, datetime.date):
        return value.isoformat()
    raise TypeError(f"JSON has no {type(value).__name__}")


def as_json(value: Any, name: str, *, may_be_cut: bool = False) -> Any:
    """Return a copy in plain lists and dicts. Text is read as JSON."""
    try:
        value = from_json(value, may_be_cut=may_be_cut) if isinstance(value, str) else value
    except ValueError as error:
        raise StrataError(f"{name} is not valid JSON: {error}") from None
    checked_size(value, name)
    try:
        return json.loads(json.dumps(value, default=_simplified, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise StrataError(f"{name} cannot be used: {error}") from None


def as_object(value: Any, name: str, *, may_be_cut: bool = False) -> dict[str, Any]:
    """Do as `as_json`, for a value that must be an object."""
    plain = as_json(value, name, may_be_cut=may_be_cut)
    if not isinstance(plain, dict):
        raise StrataError(f"{name} must be a JSON object, not {type(plain).__name__}")
    return plain


def map_objects(value: Any, change: Callable[[dict[str, Any]], Any]) -> Any:
    """Return a copy of plain JSON data, in which `change` has replaced each object, the innermost first."""
    return json.loads(json.dumps(value), object_hook=change)
