"""Pydantic types for settings, which come as text from files and flags or as Python values.

A validator's ValueError says what was expected, to complete the line "KEY must be ..., not VALUE".
"""

import dataclasses
import functools
import itertools
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar, dataclass_transform

import numpy as np
import pydantic
from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, PlainValidator, Tag, WrapValidator

from strata_jax.base import pacing
from strata_jax.base.errors import StrataError, brief, unknown

T = TypeVar("T")
Item = TypeVar("Item")

MAX_ITEMS = 1 << 16  # of a list
SIZE = "a size with a unit, such as 8GiB or 8GB"

_SEQUENCES = (list, tuple, range, np.ndarray)
_FEWEST_BARE_BYTES = 1e6  # a smaller number must have lost its unit


@dataclass_transform(frozen_default=True, kw_only_default=True)
def validated(cls: type[T]) -> type[T]:
    """Make a frozen, keyword-only dataclass that raises StrataError for a bad value."""
    rules = pydantic.ConfigDict(extra="forbid", validate_default=True)
    made: Any = pydantic.dataclasses.dataclass(cls, frozen=True, kw_only=True, config=rules)
    validate = made.__init__

    @functools.wraps(validate)
    def init(self: T, /, **keys: Any) -> None:
        try:
            validate(self, **keys)
        except pydantic.ValidationError as failure:
            first = failure.errors()[0]
            if not first["loc"]:  # from `__post_init__`, which words its own
                raise first["ctx"]["error"] from None
            name = str(first["loc"][0])
            if first["type"] == "unexpected_keyword_argument":
                raise TypeError(f"{cls.__name__}() got an unexpected keyword argument {name!r}") from None
            errors = [error for error in failure.errors() if error["loc"][0] == name]
            raise _one_line(name, keys.get(name), errors) from None

    made.__init__ = init
    return made


def parse(name: str, kind: Any, value: Any) -> Any:
    """Validate one value that is not a field, and call it `name` in an error."""
    try:
        return pydantic.TypeAdapter(kind).validate_python(value)
    except pydantic.ValidationError as failure:
        raise _one_line(name, value, failure.errors()) from None


def _one_line(name: str, value: Any, errors: Sequence[Mapping[str, Any]]) -> StrataError:
    """Join pydantic's errors, of which a union has one for each alternative, and a list for each bad item."""
    alternatives = []
    for error in errors:
        expected = _expected(error)
        in_list = any(isinstance(step, int) for step in error["loc"])
        alternatives.append(f"a list, each item {expected}" if in_list else expected)
    return StrataError(f"{name} must be {', or '.join(dict.fromkeys(alternatives))}, not {brief(value)}")


def _expected(error: Mapping[str, Any]) -> str:
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    if error["type"] == "literal_error":
        return str(error["ctx"]["expected"]).replace("'", "")
    return str(error["msg"]).removeprefix("Input should be ")


def key(default: Any, help: str) -> Any:
    """Return a field with a few words on its meaning, which a flag shows."""
    return dataclasses.field(default=default, metadata={"help": help})


def key_name(name: object) -> str:
    return word(name).replace("-", "_")


def by_field(cls: Any, keys: Mapping[str, Any], noun: str) -> dict[str, Any]:
    """Return the same values under the names of the fields of `cls`, which a user calls by `noun`."""
    names = [field.name for field in dataclasses.fields(cls)]
    for given in keys:
        if key_name(given) not in names:
            raise unknown(noun, given, names)
    return {key_name(given): value for given, value in keys.items()}


def expecting(expected: str) -> WrapValidator:
    """Report any failure of what comes before it in an `Annotated` as "must be `expected`"."""

    def validate(value: Any, inner: Callable[[Any], Any]) -> Any:
        try:
            return inner(value)
        except pydantic.ValidationError:
            raise ValueError(expected) from None

    return WrapValidator(validate)


def such_that(holds: Callable[[Any], object], expected: str) -> AfterValidator:
    def validate(value: Any) -> Any:
        if not holds(value):
            raise ValueError(expected)
        return value

    return AfterValidator(validate)


def between(least: float, most: float) -> pydantic.GetPydanticSchema:
    """Bound an int or a float, and name both bounds whatever is wrong."""

    def schema(kind: Any, handler: pydantic.GetCoreSchemaHandler) -> Any:
        span = f"an integer from {least} to {most}" if kind is int else f"a number from {least:g} to {most:g}"
        bounded = Annotated[kind, Field(ge=least, le=most), BeforeValidator(_number), expecting(span)]
        return handler.generate_schema(bounded)

    return pydantic.GetPydanticSchema(schema)


def off_as(off: object) -> BeforeValidator:
    """Read all the words that turn a thing off as the value `off`."""
    return BeforeValidator(lambda value: off if word(value) in ("false", "no", "off", "none") else value)


def _text(value: Any) -> str:
    """Return a value as text. In full, a nested list or a vast integer might never be written out."""
    return brief(value) if type(value) in (list, tuple, set, dict, int) else str(value)


def word(value: Any) -> str:
    """Return a value as stripped, lower-case text that is valid Unicode, which a flag's need not be."""
    return _text(value).strip().lower().encode(errors="replace").decode()


def _number(value: Any) -> Any:
    """Unwrap an array's scalar, and refuse True, which pydantic would read as 1."""
    pacing.checkpoint()
    value = value.item() if getattr(value, "shape", None) == () else value
    if isinstance(value, bool):
        raise ValueError
    return value


def _path(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise ValueError("a path")
    return os.fspath(value).strip()


class _ByteSize(pydantic.ByteSize):
    byte_string_pattern = pydantic.ByteSize.byte_string_pattern + "$"  # or `7,5GiB` would be 7 bytes


_BYTE_SIZE = pydantic.TypeAdapter(_ByteSize)


def _bytes(value: Any) -> int:
    text = word(value)
    size = int(_BYTE_SIZE.validate_python(text))
    is_bare = text[-1].isdigit() and not isinstance(value, numbers.Integral)
    if is_bare and 0 < float(text) < _FEWEST_BARE_BYTES:
        raise ValueError
    return size


def _nothing(value: Any) -> Any:
    return None if word(value) in ("none", "null", "~", "") else value


def _items(value: Any) -> list[Any]:
    """Return the items of `19,37`, `[19, 37]` or a Python sequence."""
    if isinstance(value, _SEQUENCES):
        items: list[Any] = list(itertools.islice(value, MAX_ITEMS + 1))
    elif isinstance(value, int):  # the text of a vast one has commas
        items = [value]
    else:
        text = _text(value).strip().strip("[]()").strip().removesuffix(",")
        items = text.split(",", MAX_ITEMS) if text else []
    if len(items) > MAX_ITEMS:
        raise ValueError(f"a list of up to {MAX_ITEMS:,} items")
    return items


def _shape(value: Any) -> str:
    return "list" if isinstance(value, _SEQUENCES) or {",", "["} & set(_text(value)) else "one"


Choice = Annotated[T, BeforeValidator(word)]  # of a Literal
Auto = Choice[Literal["auto"]]
Boolean = Annotated[bool, BeforeValidator(word), expecting("true or false")]
PathText = Annotated[str, PlainValidator(_path)]
SizeOrZero = Annotated[int, PlainValidator(_bytes), expecting(SIZE)]  # GB is 10^9 bytes, and GiB is 2^30
Size = Annotated[SizeOrZero, such_that(bool, SIZE)]
Maybe = Annotated[T | None, BeforeValidator(_nothing)]
MaybeBoolean = Maybe[Boolean]
Listed = Annotated[tuple[Item, ...], BeforeValidator(_items)]
Some = Annotated[Listed[Item], such_that(len, "a list that is not empty")]
OneOrList = Annotated[Annotated[T, Tag("one")] | Annotated[Item, Tag("list")], Discriminator(_shape)]
