"""How large a value is, and how much work a chat template may do. Both are counted in characters."""

import contextlib
import contextvars
import itertools
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any

from strata_jax.base import pacing
from strata_jax.base.errors import StrataError

MAX_DEPTH = 64
MAX_STRING = 1 << 25
ITEM = 32  # what a value counts for, beside its text

# Real templates look through a conversation again for each message, so a long one earns much more work.
LEAST_BUDGET = 1 << 25
BUDGET_FOR_A_CHARACTER = 2048
MOST_BUDGET = 1 << 30

_CONTAINERS = (list, tuple, set, frozenset, range, ItemsView, KeysView, ValuesView)


def size_of(value: Any, most: int, *, item: int = ITEM, indent: int = 0) -> int:
    """About the length of `value` written out. The count ends once it passes `most`.

    A part counts each time it occurs, since a few shared lists can print, compare or hash for ever.
    """
    size = 0

    def add(parts: Iterable[Any], depth: int) -> None:
        nonlocal size
        for part in parts:
            pacing.checkpoint()
            if size > most:
                return
            if depth > MAX_DEPTH:
                raise StrataError(f"a value is nested more than {MAX_DEPTH} deep, or holds itself")
            size += item + indent * depth
            if isinstance(part, str):
                size += len(part)
            elif isinstance(part, (dict, Mapping)):  # the plain types come first, as they are quick to test
                add(itertools.chain(part, part.values()), depth + 1)
            elif isinstance(part, _CONTAINERS):
                add(part, depth + 1)
            elif depth and isinstance(part, Iterator):
                raise StrataError("a value holds an iterator, whose size is unknown")
            else:
                size += len(repr(part))

    add([value], 0)
    return size


class Budget:
    """Of one rendering. It has no clock, so the same input is always accepted or always refused."""

    def __init__(self, input_size: int) -> None:
        self.total = self.left = min(LEAST_BUDGET + BUDGET_FOR_A_CHARACTER * input_size, MOST_BUDGET)
        self.calls = 0  # that have not returned


_current: contextvars.ContextVar[Budget] = contextvars.ContextVar("budget")
current = _current.get


@contextlib.contextmanager
def spending(input_size: int) -> Iterator[None]:
    token = _current.set(Budget(input_size))
    try:
        yield
    finally:
        _current.reset(token)


def spend(amount: int) -> None:
    pacing.checkpoint()
    budget = current()
    budget.left -= amount
    if budget.left < 0:
        raise StrataError(f"it needs more than its limit of {budget.total:,} units of work")


def checked_length(length: int) -> int:
    """Of a string that is about to be made."""
    if length > MAX_STRING:
        raise StrataError(f"it makes a value of more than the limit of {MAX_STRING:,} characters")
    return length


def size(value: Any, *, item: int = ITEM, indent: int = 0) -> int:
    """`size_of`, for a template's value."""
    if isinstance(value, str):
        return checked_length(len(value))
    return checked_length(size_of(value, MAX_STRING, item=item, indent=indent))
