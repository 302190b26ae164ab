"""What a chat template may call, and what each call costs, judged from its arguments before it runs.

A cost bounds both the time and the size of the result, within a constant factor. Each function here takes
the arguments of what it prices. None stands for constant time. What is not listed is not offered.
"""

import re
import string
from collections.abc import Callable, Mapping, Sized
from typing import Any

from strata_jax.base.errors import StrataError
from strata_jax.text.budget import ITEM, checked_length, size

Cost = Callable[..., int]

MAX_INTEGER_BITS = 128
_POINTER = 8  # a list's item that is only copied
_STRFTIME_GROWTH = 256  # Python gives up on a longer result
_PERCENT_WIDTHS = re.compile(r"[%)][-+ #0]*(\*|\d*)\.?(\*|\d*)")


def checked_number(value: Any) -> Any:
    """With only small integers, all arithmetic takes constant time."""
    if isinstance(value, int) and value.bit_length() > MAX_INTEGER_BITS:
        raise StrataError(f"it makes an integer of more than the limit of {MAX_INTEGER_BITS} bits")
    return value


def _length(value: Any) -> int:
    return len(value) if isinstance(value, Sized) else 0


def _width(value: Any) -> int:
    """Of padding that is given as a count or as text."""
    return abs(value) if isinstance(value, int) else _length(value)


def copied(value: Any) -> int:
    return len(value) if isinstance(value, str) else _POINTER * _length(value)


def _reads(*args: Any, **kwargs: Any) -> int:
    """Goes once through all of its arguments."""
    return sum(map(size, args)) + sum(map(size, kwargs.values()))


def _reads_slowly(*args: Any, **kwargs: Any) -> int:
    """The same, but in Python, or with an object for every few characters."""
    return ITEM * _reads(*args, **kwargs)


def _rewrites(*args: Any, **kwargs: Any) -> int:
    """May copy the text, or another argument, for each of its characters."""
    return _reads(*args, **kwargs) ** 2


def _reads_the_rest(_: Any, /, *args: Any) -> int:
    return _reads(*args)


def visits(value: Any, *args: Any, **kwargs: Any) -> int:
    """Takes each item, but does not look inside it. A filter or test that it calls pays for itself."""
    return _length(value) * (ITEM + _reads(*args, **kwargs))


def _compares(value: Any, *args: Any, **kwargs: Any) -> int:
    """`sort` copies a key for each attribute in a list with commas."""
    keys = 1 + sum(each.count(",") for each in (*args, *kwargs.values()) if isinstance(each, str))
    return keys * (size(value) + visits(value, *args, **kwargs))


def _hashes(value: Any = (), /, *args: Any, **kwargs: Any) -> int:
    """Keys can be made to collide."""
    if not _length(value):
        return 0
    return _compares(value, *args, **kwargs) + _length(value) ** 2


def searched(container: Any) -> int:
    return 0 if isinstance(container, Mapping) else size(container)


def _searches(value: Any, seq: Any) -> int:
    return size(value) + searched(seq)


def _pads(value: Any, width: Any = 80, *_: Any) -> int:
    return checked_length(size(value) + _width(width))


def _groups(value: Any, *args: Any, **kwargs: Any) -> int:
    """There may be as many groups, or as much filling, as is asked for."""
    return visits(value) + ITEM * sum(map(_width, [*args, *kwargs.values()]))


def _rounds(value: Any, precision: int = 0, method: str = "common") -> int:
    return _width(precision) ** 2  # it takes that power of ten


def _sums(iterable: Any, attribute: Any = None, start: Any = 0) -> int:
    """Lists are copied for each one that is added."""
    copies = 1 if isinstance(start, int | float) else _length(iterable)
    return copies * _reads(iterable, start) + visits(iterable, attribute)


def _joins(value: Any, d: Any = "", attribute: Any = None) -> int:
    return checked_length(size(value) + _length(value) * size(d)) + visits(value, attribute or "")


def _replaces(s: Any, old: Any, new: Any, count: Any = None) -> int:
    plain = type(s) is str and type(old) is str  # or else they may be converted or escaped first
    found = s.count(old) if plain else size(s) + 1
    most = min(found, count) if isinstance(count, int) and count >= 0 else found
    return checked_length(_reads(s, old, new) + most * size(new))


def _indents(s: str, width: Any = 4, first: bool = False, blank: bool = False) -> int:
    lines = 1 + sum(map(s.count, "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"))
    return checked_length(len(s) + lines * _width(width)) + lines * ITEM


def _splits(text: str, sep: str | None = None, maxsplit: int = -1) -> int:
    pieces = text.count(sep) if sep else len(text) // 2
    return _reads(text, sep) + ITEM * (pieces if maxsplit < 0 else min(pieces, maxsplit))


def _scans(value: Any, chars: Any = None, *_: Any) -> int:
    """Stripping, and searching from the right, may compare each character with each of `chars`."""
    return size(value) * (1 + _length(chars) // _POINTER) + _length(chars)


def _splits_from_the_right(text: str, sep: str | None = None, maxsplit: int = -1) -> int:
    return _splits(text, sep, maxsplit) + _scans(text, sep)


def _filled(pattern: str, fields: int, widths: list[str], values: Any) -> int:
    return checked_length(len(pattern) + fields * size(values) + sum(map(int, filter(None, widths))))


def _formats(pattern: str, /, *args: Any, **kwargs: Any) -> int:
    parsing = checked_length(ITEM * len(pattern))
    fields = [
        (name, spec or "") for _, name, spec, _ in string.Formatter().parse(pattern) if name is not None
    ]
    if any("." in name or "[" in name or "{" in spec for name, spec in fields):
        raise StrataError("format takes only plain fields, with no attributes and no nested widths")
    widths = [width for _, spec in fields for width in re.findall(r"\d+", spec)]
    return parsing + _filled(pattern, len(fields), widths, (args, kwargs))


def _interpolates(pattern: Any, /, *args: Any, **kwargs: Any) -> int:
    if not isinstance(pattern, str):
        raise StrataError("a format must be a string")
    parsing = checked_length(ITEM * len(pattern))
    widths = [width for pair in _PERCENT_WIDTHS.findall(pattern) for width in pair]
    if "*" in widths:
        raise StrataError("a format takes no * as a width")
    return parsing + _filled(pattern, pattern.count("%"), widths, (args, kwargs))


def _dumps(
    value: Any,
    ensure_ascii: Any = False,
    *,
    indent: Any = None,
    separators: Any = None,
    sort_keys: Any = False,
) -> int:
    padding = size(separators) if separators else 0
    return size(value, item=ITEM + padding, indent=_width(indent)) + checked_length(_width(indent))


def _adds(left: Any, right: Any) -> int:
    return checked_length(copied(left) + copied(right))


def _subtracts(left: Any, right: Any) -> int:
    """The keys of a mapping are a set."""
    return _hashes(left) + _hashes(right)


def _multiplies(left: Any, right: Any) -> int:
    count, repeated = (left, right) if isinstance(left, int) else (right, left)
    return checked_length(max(count, 0) * copied(repeated)) if isinstance(count, int) else 0


def _raises(base: Any, exponent: Any) -> int:
    if isinstance(base, int) and isinstance(exponent, int) and abs(base) > 1 and exponent > 0:
        checked_number(1 << min(exponent, MAX_INTEGER_BITS))  # the least that it can come to
    return 0


def _takes_the_remainder(value: Any, num: Any = 2) -> int:
    return _interpolates(value, num) if isinstance(value, str) else 0


def _table(*rows: tuple[Cost | None, str]) -> dict[str, Cost | None]:
    return {name: cost for cost, names in rows for name in names.split()}


OPERATORS: dict[str, Cost] = {
    "+": _adds,
    "-": _subtracts,
    "*": _multiplies,
    "**": _raises,
    "%": _takes_the_remainder,
}

FILTERS = _table(
    (None, "abs count d default first last length"),
    (_reads, "attr capitalize e escape float forceescape int lower safe string truncate upper"),
    (_reads_slowly, "filesizeformat pprint title urlencode wordcount xmlattr"),
    (_rewrites, "striptags urlize wordwrap"),
    (visits, "items list map random reject rejectattr reverse select selectattr"),
    (_compares, "dictsort groupby max min sort"),
    (_hashes, "unique"),
    (_groups, "batch slice"),
    (_pads, "center"),
    (_interpolates, "format"),
    (_indents, "indent"),
    (_joins, "join"),
    (_replaces, "replace"),
    (_rounds, "round"),
    (_sums, "sum"),
    (_dumps, "tojson"),
    (_scans, "trim"),
)

TESTS = _table(
    (None, "boolean callable defined escaped false float integer iterable mapping none number sameas"),
    (None, "sequence string true undefined"),
    (_reads, "filter lower test upper == != < <= > >= eq equalto ge greaterthan gt le lessthan lt ne"),
    (_takes_the_remainder, "divisibleby even odd"),
    (_searches, "in"),
)

# Of strings, lists, mappings, `loop` and `cycler`. The first argument is the owner.
METHODS = _table(
    (None, "cycle items keys next reset values"),
    (_reads_the_rest, "changed endswith get startswith"),
    (_reads, "capitalize casefold copy count find index lower partition removeprefix removesuffix"),
    (_reads, "isalnum isalpha isascii isdecimal isdigit isidentifier islower isnumeric isprintable isspace"),
    (_reads, "istitle isupper swapcase title upper"),
    (_reads_slowly, "splitlines"),
    (_scans, "lstrip rfind rindex rpartition rstrip strip"),
    (_pads, "center ljust rjust zfill"),
    (_splits, "split"),
    (_splits_from_the_right, "rsplit"),
    (_formats, "format"),
    (lambda separator, items: _joins(items, separator), "join"),
    (_replaces, "replace"),
)

GLOBALS = _table(
    (_reads, "cycler joiner raise_exception range"),
    (_hashes, "dict namespace"),
    (lambda pattern: _STRFTIME_GROWTH * size(pattern), "strftime_now"),
)
