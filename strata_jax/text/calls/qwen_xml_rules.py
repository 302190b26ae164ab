"""The grammar of Qwen's XML calls.

Free text may hold closing tags, so it ends only once the tags after it show what the model wants next: another
parameter, or the function's end. By then they are written, even if the schema forbids that. So the grammar has two
repairs, which the parser reads: a parameter after `</function>`, and a last parameter that has no name. The
answer may also end after that `</function>`, since nothing can be forced there.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from strata_jax.base.errors import StrataError
from strata_jax.text.calls import raw_values, schemas
from strata_jax.text.calls.members import MOST_MEMBERS, Members
from strata_jax.text.calls.schemas import literal
from strata_jax.text.tools import Tool

_COMMON = r"""
text_then_more[lazy]: /(?s:.*)/ "</parameter>\n<parameter="
text_then_last[lazy]: /(?s:.*)/ "</parameter>\n</function>\n<"
TEXT_TO_THE_END: /(?s:.*)/ "</parameter>\n</function>" "\n"?
END: "\n</parameter>\n<"
NO_END: ~/(?s:.*)<\/parameter>(\n(<(?s:.*))?)?/
LAST: "/function>\n</tool_call>"
ANY_KEY: /[^>\n]+>\n/
"""


def _start(key: str) -> str:
    return literal(f"{key}>\n")


def _ways(
    name: str, number: int, start: str, schema: Any, tool: Tool, members: Members
) -> tuple[list[str], list[str]]:
    """The ways to write one parameter and go on, and the rules that they need."""
    value = raw_values.rules(f"{name}_{number}", schema, tool)
    free = [f"text_then_more {name}_key", f"text_then_last {name}_closed"]
    may_come = f"bit_clear({number})" if number < len(members.listed) else "true"
    ways = [f"{name}_{number} {name}_next"] if value else free
    ways = [f"{start} {way}::set_bit({number}) %if {may_come}" for way in ways]
    if not value:
        ways.append(f"{start} TEXT_TO_THE_END %if and({may_come}, {members.has_enough_with(number)})")
    return ways, value


def _parameters(name: str, tool: Tool) -> Iterator[str]:
    """From after a `<`. They come in any order, each at most once, and the required ones at least once."""
    members = Members(schemas.outermost(tool))
    has_unwritable_key = any(not key or ">" in key or "\n" in key for key in members.named)
    if len(members.listed) > MOST_MEMBERS or has_unwritable_key:
        raise StrataError(f"the parameters of the tool {tool.name} cannot be held to this model's XML")
    if members.is_closed and not members.listed:
        yield f"{name}: LAST"
        return
    is_full = members.has_all_listed if members.is_closed else "not(true)"
    more = f'"parameter=" {name}_key::_ %if not({is_full})'
    yield f"{name}: {name}_next::0x0"
    yield f"{name}_next::_ : LAST %if {members.has_enough} | {more}"
    yield f'{name}_closed::_ : "/tool_call>" %if {members.has_enough} | {more}'
    keys = [rf'">\n<" LAST %if {is_full}']
    for i, (key, own) in enumerate(members.listed.items()):
        ways, needed = _ways(name, i, _start(key), own, tool, members)
        keys += ways
        yield from needed
    if not members.is_closed:
        ways, needed = _ways(
            name, len(members.listed), f"{name.upper()}_OTHER", members.others, tool, members
        )
        keys += ways
        yield from needed
        yield f"{name.upper()}_OTHER: {members.other_key('ANY_KEY', _start)}"
    yield f"{name}_key::_ : {' | '.join(keys)}"


def rules(tools: Sequence[Tool]) -> str:
    tagged, untagged, lines = [], [], []
    for i, tool in enumerate(tools):
        tagged.append(literal(f"{tool.name}>\n<") + f" tool{i}")
        untagged.append(rf'head{i} "\n<" tool{i}')
        lines += [f"head{i}[lazy]: TEXT {literal(f'<function={tool.name}>')}", *_parameters(f"tool{i}", tool)]
    return "\n".join(
        [f"call: {' | '.join(tagged)}", f"untagged_call: {' | '.join(untagged)}", *lines, _COMMON]
    )
