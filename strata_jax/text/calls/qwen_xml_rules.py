"""The grammar of Qwen's XML calls.

Free text may hold closing tags, so it ends only once the tags after it show what the model wants next: another
parameter, or the function's end. By then they are written, even if the schema forbids that. So the grammar has two
repairs, which the parser reads: a parameter after `</function>`, and a last parameter that has no name.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from strata_jax.base.errors import StrataError
from strata_jax.text.calls import members, raw_values, schemas
from strata_jax.text.calls.schemas import literal
from strata_jax.text.tools import Tool

_COMMON = r"""
text_then_more[lazy]: /(?s:.*)/ "</parameter>\n<parameter="
text_then_last[lazy]: /(?s:.*)/ "</parameter>\n</function>\n<"
END: "\n</parameter>\n<"
NO_END: ~/(?s:.*)<\/parameter>(\n(<(?s:.*))?)?/
LAST: "/function>\n</tool_call>"
ANY_KEY: /[^>\n]+>\n/
"""


def _start(key: str) -> str:
    return literal(f"{key}>\n")


def _ways(name: str, number: int, start: str, schema: Any, tool: Tool) -> tuple[list[str], list[str]]:
    """The ways to write one parameter and go on, and the rules that they need."""
    value = raw_values.rules(f"{name}_{number}", schema, tool)
    free = [f"text_then_more {name}_key", f"text_then_last {name}_closed"]
    ways = [f"{name}_{number} {name}_next"] if value else free
    return [f"{start} {way}::set_bit({number})" for way in ways], value


def _parameters(name: str, tool: Tool) -> Iterator[str]:
    """From after a `<`. They come in any order, each at most once, and the required ones at least once."""
    schema = schemas.outermost(tool)
    others, required = schemas.unlisted(schema), schemas.required(schema)
    named = schemas.named(schema)
    listed = {_start(key): rule for key, rule in named.items() if rule is not False}
    if len(listed) > members.MOST_MEMBERS or any(not key or ">" in key or "\n" in key for key in named):
        raise StrataError(f"the parameters of the tool {tool.name} cannot be held to this model's XML")
    if not listed and others is False:
        yield f"{name}: LAST"
        return
    has_enough = f"is_ones([0:{len({*required})}])" if required else "true"
    has_all = f"is_ones([0:{len(listed)}])" if others is False else "not(true)"
    more = f'"parameter=" {name}_key::_ %if not({has_all})'
    yield f"{name}: {name}_next::0x0"
    yield f"{name}_next::_ : LAST %if {has_enough} | {more}"
    yield f'{name}_closed::_ : "/tool_call>" %if {has_enough} | {more}'
    keys = [rf'">\n<" LAST %if {has_all}']
    for i, (start, rule) in enumerate(listed.items()):
        ways, needed = _ways(name, i, start, rule, tool)
        keys += [f"{way} %if bit_clear({i})" for way in ways]
        yield from needed
    if others is not False:
        taken = [f"~{_start(key)}" for key in named]
        ways, needed = _ways(name, len(listed), f"{name.upper()}_OTHER", others, tool)
        keys += ways
        yield from [*needed, f"{name.upper()}_OTHER: {' & '.join(['ANY_KEY', *taken])}"]
    yield f"{name}_key::_ : {' | '.join(keys)}"


def rules(tools: Sequence[Tool]) -> str:
    heads = [literal(f"{tool.name}>\n<") + f" tool{i}" for i, tool in enumerate(tools)]
    bodies = [line for i, tool in enumerate(tools) for line in _parameters(f"tool{i}", tool)]
    return "\n".join([f"call: {' | '.join(heads)}", *bodies, _COMMON])
