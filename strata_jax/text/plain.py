"""A user's data as JSON holds it, so that it can be shown to a template, saved and sent."""

import datetime
import json
from collections.abc import Mapping
from typing import Any

from strata_jax.base.errors import PromptTooLong, StrataError
from strata_jax.text.budget import size_of
from strata_jax.text.json_text import from_json

MAX_PROMPT = 1 << 24  # characters of text, or of all the messages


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


def as_json(value: Any, name: str, *, may_be_cut: bool = False) -> Any:
    """A copy in plain lists and dicts. Text is read as JSON."""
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
    plain = as_json(value, name, may_be_cut=may_be_cut)
    if not isinstance(plain, dict):
        raise StrataError(f"{name} must be a JSON object, not {type(plain).__name__}")
    return plain
