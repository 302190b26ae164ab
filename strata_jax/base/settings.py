"""Parsers for settings, which come as text from files and flags or as Python values.

A parser returns the clean value, or raises ValueError with what it expected.
"""

import dataclasses
import numbers
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from strata_jax.base.errors import StrataError, unknown

Parser = Callable[[Any], Any]

_UNITS = {"k": 1, "m": 2, "g": 3, "t": 4}
_TRUTH = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}


def key(default: Any, parse: Parser, help: str) -> Any:
    return dataclasses.field(default=default, metadata={"parse": parse, "help": help})


def key_name(name: object) -> str:
    return str(name).strip().lower().replace("-", "_")


@dataclasses.dataclass(frozen=True)
class Validated:
    """A dataclass whose fields are made with `key`."""

    _KIND: ClassVar[str] = "config key"

    def __post_init__(self) -> None:
        given = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        for name, value in self._parse(given).items():
            object.__setattr__(self, name, value)

    @classmethod
    def _parse(cls, keys: Mapping[str, Any]) -> dict[str, Any]:
        parsers, parsed = {field.name: field.metadata["parse"] for field in dataclasses.fields(cls)}, {}
        for given, value in keys.items():
            if (name := key_name(given)) not in parsers:
                raise unknown(cls._KIND, given, parsers)
            try:
                parsed[name] = parsers[name](value)
            except ValueError as expected:
                raise StrataError(f"{name} must be {expected}, not {value!r:.80}") from None
        return parsed


def _word(value: Any) -> str:
    return str(value).strip().lower()


def choice(*names: str) -> Parser:
    def parse(value: Any) -> str:
        word = _word(value)
        if word in ("false", "no", "off", "none"):  # all of them turn a thing off
            word = next((name for name in names if name in ("off", "none")), word)
        if word not in names:
            raise ValueError(" or ".join(filter(None, [", ".join(names[:-1]), names[-1]])))
        return word

    return parse


def boolean(value: Any) -> bool:
    if _word(value) not in _TRUTH:
        raise ValueError("true or false")
    return _TRUTH[_word(value)]


def integer(least: int, most: int) -> Parser:
    def parse(value: Any) -> int:
        match = re.fullmatch(r"([+-]?\d[\d_]{0,30})(\.0*)?", _word(value))
        if not match or not least <= (parsed := int(match[1].replace("_", ""))) <= most:
            raise ValueError(f"an integer from {least} to {most}")
        return parsed

    return parse


def number(least: float, most: float) -> Parser:
    def parse(value: Any) -> float:
        if (
            not re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", _word(value))
            or not least <= float(value) <= most
        ):
            raise ValueError(f"a number from {least:g} to {most:g}")
        return float(value)

    return parse


def path(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise ValueError("a path")
    return os.fspath(value).strip()


def optional(parser: Parser) -> Parser:
    return lambda value: None if _word(value) in ("none", "null", "~", "") else parser(value)


def either(first: Parser, second: Parser) -> Parser:
    def parse(value: Any) -> Any:
        try:
            return first(value)
        except ValueError as one:
            try:
                return second(value)
            except ValueError as other:
                raise ValueError(f"{one}, or {other}") from None

    return parse


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | range | np.ndarray) or any(mark in str(value) for mark in ",[")


def listed(parser: Parser, *, empty: bool = False) -> Parser:
    """`19,37`, `[19, 37]` or a Python sequence."""

    def parse(value: Any) -> tuple[Any, ...]:
        if not isinstance(value, list | tuple | range | np.ndarray):
            text = str(value).strip().strip("[]()").strip().removesuffix(",")
            value = text.split(",") if text else []
        if len(value) == 0 and not empty:
            raise ValueError("a list that is not empty")
        try:
            return tuple(map(parser, value))
        except ValueError as expected:
            raise ValueError(f"a list, each item {expected}") from None

    return parse


def size(value: Any) -> int:
    """In bytes. GB is 10^9 and GiB is 2^30. A bare number below a million must have lost its unit."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?", _word(value))
    if (
        not match
        or not float(match[1])
        or (not match[2] and float(match[1]) < 1e6 and not isinstance(value, numbers.Integral))
    ):
        raise ValueError("a size with a unit, such as 8GiB or 8GB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** _UNITS.get(match[2], 0))


def sizes(value: Any) -> int | tuple[int, ...]:
    return listed(size)(value) if is_list(value) else size(value)
