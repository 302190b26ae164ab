"""Pydantic types for settings, which come as text from files and flags or as Python values.

A validator's ValueError says what was expected, to complete the line "KEY must be ..., not VALUE".
"""

import dataclasses
import functools
import itertools
import math
import numbers
import os
import re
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

_SEQUENCES = (list, tuple, range, np.ndarray)
_TRUTH = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(["false", "no", "off", "0"], False)
_DECIMAL = r"\d+(?:\.\d*)?|\.\d+"
_POWERS = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}
_FEWEST_BARE_BYTES = 1e6  # a smaller number must have lost its unit


@dataclass_transform(frozen_default=True, kw_only_default=True)
def validated(cls: type[T]) -> type[T]:
    """Makes a frozen, keyword-only dataclass that raises StrataError for a bad value."""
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
    """One value that is not a field."""
    try:
        return pydantic.TypeAdapter(kind).validate_python(value)
    except pydantic.ValidationError as failure:
        raise _one_line(name, value, failure.errors()) from None


def _one_line(name: str, value: Any, errors: Sequence[Mapping[str, Any]]) -> StrataError:
    """A union has an error for each alternative, and a list for each bad item."""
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
    """A field with a few words on its meaning, which a flag shows."""
    return dataclasses.field(default=default, metadata={"help": help})


def key_name(name: object) -> str:
    return word(name).replace("-", "_")


def by_field(cls: Any, keys: Mapping[str, Any], noun: str) -> dict[str, Any]:
    """The same values under the names of the fields of `cls`, which a user calls by `noun`."""
    names = [field.name for field in dataclasses.fields(cls)]
    for given in keys:
        if key_name(given) not in names:
            raise unknown(noun, given, names)
    return {key_name(given): value for given, value in keys.items()}


def expecting(expected: str) -> WrapValidator:
    """Words any failure of what comes before it in an `Annotated`."""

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
    """Bounds an int or a float, and names both bounds whatever is wrong."""

    def schema(kind: Any, handler: pydantic.GetCoreSchemaHandler) -> Any:
        if kind is int:
            spelled = BeforeValidator(_integer), expecting(f"an integer from {least} to {most}")
        else:
            spelled = BeforeValidator(_number), expecting(f"a number from {least:g} to {most:g}")
        return handler.generate_schema(Annotated[kind, Field(ge=least, le=most), *spelled])

    return pydantic.GetPydanticSchema(schema)


def off_as(name: str) -> BeforeValidator:
    """For a choice in which `name` turns a thing off, as all of these words do."""
    return BeforeValidator(lambda value: name if word(value) in ("false", "no", "off", "none") else value)


def _text(value: Any) -> str:
    """In full, a nested list or a vast integer might never be written out."""
    return brief(value) if type(value) in (list, tuple, set, dict, int) else str(value)


def word(value: Any) -> str:
    """Values are judged by their text, so True is no number, and a NumPy scalar is one."""
    pacing.checkpoint()
    return _text(value).strip().lower()


def is_truth_value(value: Any) -> bool:
    return word(value) in _TRUTH


def _name(value: Any) -> str:
    """Pydantic would not compare text that is invalid Unicode, as a flag's can be."""
    return word(value).encode(errors="replace").decode()


def _integer(value: Any) -> int | None:
    match = re.fullmatch(r"([+-]?\d[\d_]{0,30})(\.0*)?", word(value))
    return int(match[1].replace("_", "")) if match else None


def _number(value: Any) -> float | None:
    if not re.fullmatch(rf"[+-]?({_DECIMAL})(e[+-]?\d+)?", word(value)):
        return None
    return float(value)


def _path(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise ValueError("a path")
    return os.fspath(value).strip()


def _size(value: Any) -> int:
    """In bytes. GB is 10^9 and GiB is 2^30."""
    if match := re.fullmatch(rf"({_DECIMAL})\s*(?:([kmgt])(i?))?b?", word(value)):
        amount, prefix, binary = float(match[1]), match[2], match[3]
        size = amount * (1024 if binary else 1000) ** _POWERS[prefix]
        least = 1 if prefix or isinstance(value, numbers.Integral) else _FEWEST_BARE_BYTES
        if least <= size < math.inf:
            return int(size)
    raise ValueError("a size with a unit, such as 8GiB or 8GB")


def _nothing(value: Any) -> Any:
    return None if word(value) in ("none", "null", "~", "") else value


def _items(value: Any) -> list[Any]:
    """`19,37`, `[19, 37]` or a Python sequence."""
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
    return "list" if isinstance(value, _SEQUENCES) or re.search(r"[,\[]", _text(value)) else "one"


Choice = Annotated[T, BeforeValidator(_name)]  # of a Literal
Auto = Choice[Literal["auto"]]
Boolean = Annotated[bool, BeforeValidator(lambda value: _TRUTH.get(word(value))), expecting("true or false")]
PathText = Annotated[str, PlainValidator(_path)]
Size = Annotated[int, PlainValidator(_size)]
Maybe = Annotated[T | None, BeforeValidator(_nothing)]
MaybeBoolean = Maybe[Boolean]
Listed = Annotated[tuple[Item, ...], BeforeValidator(_items)]
Some = Annotated[Listed[Item], such_that(len, "a list that is not empty")]
OneOrList = Annotated[Annotated[T, Tag("one")] | Annotated[Item, Tag("list")], Discriminator(_shape)]
