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


class Members:
    """What an object's schema allows. In the conditions, bit `i` says that the `i`th of `listed` has been given."""

    def __init__(self, schema: Schema) -> None:
        self.named = schemas.named(schema)  # the required ones come first
        self.listed = {key: own for key, own in self.named.items() if own is not False}
        self.others = schemas.unlisted(schema)
        self.is_closed = self.others is False
        self.required = set(schemas.required(schema))
        self.has_enough = f"is_ones([0:{len(self.required)}])" if self.required else "true"
        self.has_all_listed = f"is_ones([0:{len(self.listed)}])"

    def other_key(self, any_key: str, key_terminal: Callable[[str], str]) -> str:
        """The body of a terminal for every key that the schema does not name."""
        return " & ".join([any_key, *(f"~({key_terminal(key)})" for key in self.named)])


def member_rules(name: str, schema: Schema, notation: Notation, value: Callable[[Any], str]) -> list[str]:
    """`name` is the members and the end. `value` gives the name of a rule for a member's schema."""
    members = Members(schema)
    if len(members.listed) > MOST_MEMBERS:
        raise StrataError(f"an object has over the limit of {MOST_MEMBERS} properties for this model's calls")
    if members.is_closed and not members.listed:
        return [f"{name}: {notation.end}"]
    terminals, ways = [], []
    for i, (key, own) in enumerate(members.listed.items()):
        terminals.append(f"{name.upper()}_KEY{i}: {notation.key(key)}")
        ways.append(f"{name.upper()}_KEY{i} {value(own)} {name}_next::set_bit({i}) %if bit_clear({i})")
    if not members.is_closed:
        terminals.append(f"{name.upper()}_OTHER: {members.other_key(notation.any_key, notation.key)}")
        ways.append(f"{name.upper()}_OTHER {value(members.others)} {name}_next::_")
    has_room = f"not({members.has_all_listed})" if members.is_closed else "true"
    more = f"{notation.separator} {name}_member::_ %if {has_room}"
    or_empty = "" if members.required else f"| {notation.end}"
    return [
        f"{name}: {notation.first} {name}_member::0x0 {or_empty}",
        f"{name}_next::_ : {notation.end} %if {members.has_enough} | {more}",
        f"{name}_member::_ : {' | '.join(ways)}",
        *terminals,
    ]
