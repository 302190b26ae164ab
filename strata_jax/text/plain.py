"""A user's data as JSON holds it, so that it can be shown to a template, saved and sent."""

import datetime
import json
import re
import sys
from collections.abc import Mapping
from typing import Any, NoReturn

import pydantic_core

from strata_jax.base.errors import PromptTooLong, StrataError
from strata_jax.text.budget import size_of

MAX_PROMPT = 1 << 24  # characters of text, or of all the messages

_HIGH, _LOW = r"[89abAB]", r"[c-fC-F]"  # the second digit of a surrogate
_HALF_A_PAIR = re.compile(rf"\\u[dD](?:{_HIGH}\w\w(?!\\u[dD]{_LOW})|(?<!\\u[dD]{_HIGH}..\\u.){_LOW}\w\w)")


def check_size(size: int) -> None:
    if size > MAX_PROMPT:
        raise PromptTooLong(f"the prompt has more than the limit of {MAX_PROMPT:,} characters; shorten it")


def checked_size(value: Any, name: str) -> int:
    try:
        size = size_of(value, MAX_PROMPT)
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


def _finite(number: str) -> float:
    return max(-sys.float_info.max, min(float(number), sys.float_info.max))


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}")


def with_whole_characters(text: str) -> str:
    """JSON text in which half of an emoji, as JavaScript's `slice` leaves it, is U+FFFD.

    Each backslash that is left in it begins an escape.
    """
    return _HALF_A_PAIR.sub(r"\\ufffd", text.replace("\\\\", r"\u005c"))


def completed(text: str) -> Any:
    """The value so far of JSON text that ends too soon. Any other text is given back as it is."""
    mended = with_whole_characters(text).encode(errors="replace")
    try:
        pydantic_core.from_json(mended)
    except ValueError as error:
        if str(error).startswith("EOF") and text.lstrip().startswith("{"):
            return pydantic_core.from_json(mended, allow_partial="trailing-strings")
    return text


def from_json(text: str) -> Any:
    """Raises only ValueError. `1e999` becomes the greatest float, so that it can be written again."""
    try:
        return json.loads(with_whole_characters(text), parse_float=_finite, parse_constant=_refuse)
    except RecursionError:
        raise ValueError("it is nested too deep") from None


def as_json(value: Any, name: str) -> Any:
    """A copy in plain lists and dicts. Text is read as JSON."""
    try:
        value = from_json(value) if isinstance(value, str) else value
    except ValueError as error:
        raise StrataError(f"{name} is not valid JSON: {error}") from None
    checked_size(value, name)
    try:
        return json.loads(json.dumps(value, default=_simplified, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise StrataError(f"{name} cannot be used: {error}") from None


def as_object(value: Any, name: str) -> dict[str, Any]:
    plain = as_json(value, name)
    if not isinstance(plain, dict):
        raise StrataError(f"{name} must be a JSON object, not {type(plain).__name__}")
    return plain
