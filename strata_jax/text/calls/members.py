"""The grammar of an object that is not written in JSON.

Its members come in any order, each at most once, and the required ones at least once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from strata_jax.base.errors import StrataError
from strata_jax.text.calls import schemas
from strata_jax.text.tools import Schema

MOST_MEMBERS = 63  # llguidance notes those that have been given in the bits of one word


class Notation(NamedTuple):
    """In Lark."""

    first: str  # before the first key
    separator: str  # before each later one
    key: Callable[[str], str]  # a terminal's body: that key, and all up to its value
    any_key: str  # the same for every key
    end: str


def rules(name: str, schema: Schema, notation: Notation, value: Callable[[Any], str]) -> list[str]:
    """`name` is the members and the end. `value` gives the name of a rule for a member's schema."""
    others, required = schemas.unlisted(schema), schemas.required(schema)
    named = schemas.named(schema)
    listed = {key: rule for key, rule in named.items() if rule is not False}
    if len(listed) > MOST_MEMBERS:
        raise StrataError(f"an object has over the limit of {MOST_MEMBERS} properties for this model's calls")
    if not listed and others is False:
        return [f"{name}: {notation.end}"]
    lines, ways = [], []
    for i, (key, rule) in enumerate(listed.items()):
        lines.append(f"{name.upper()}_KEY{i}: {notation.key(key)}")
        ways.append(f"{name.upper()}_KEY{i} {value(rule)} {name}_next::set_bit({i}) %if bit_clear({i})")
    if others is not False:
        taken = [f"~({notation.key(key)})" for key in named]
        lines.append(f"{name.upper()}_OTHER: {' & '.join([notation.any_key, *taken])}")
        ways.append(f"{name.upper()}_OTHER {value(others)} {name}_next::_")
    has_enough = f"is_ones([0:{len({*required})}])" if required else "true"
    has_room = f"not(is_ones([0:{len(listed)}]))" if others is False else "true"
    return [
        f"{name}: {notation.first} {name}_member::0x0 {'' if required else f'| {notation.end}'}",
        f"{name}_next::_ : {notation.end} %if {has_enough} | {notation.separator} {name}_member::_ %if {has_room}",
        f"{name}_member::_ : {' | '.join(ways)}",
        *lines,
    ]
