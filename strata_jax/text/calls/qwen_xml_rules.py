"""The grammar of Qwen's XML calls.

Free text may hold closing tags, so it ends only once the tags after it show what the model wants next: another
parameter, or the function's end. By then they are written, even if the schema forbids that. So the grammar has two
repairs, which the parser reads: a parameter after `</function>`, and a last parameter that has no name.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from llguidance import regex_to_lark

from strata_jax.base.errors import StrataError
from strata_jax.text.calls import schemas
from strata_jax.text.calls.schemas import literal
from strata_jax.text.tools import Schema, Tool

_MOST_PARAMETERS = 63  # llguidance notes those that have been given in the bits of one word
_COMMON = r"""
text_then_more[lazy]: /(?s:.*)/ "</parameter>\n<parameter="
text_then_last[lazy]: /(?s:.*)/ "</parameter>\n</function>\n<"
END: "\n</parameter>\n<"
NO_END: ~/(?s:.*)<\/parameter>(\n(<(?s:.*))?)?/
LAST: "/function>\n</tool_call>"
ANY_KEY: /[^>\n]+>\n/
"""


def _limits(schema: Schema) -> str:
    """The body of a terminal for a string of this schema, or nothing if any string fits."""
    if isinstance(schema.get("enum"), list):
        return " | ".join(map(literal, schema["enum"]))
    limits = []
    least, most = (
        schema.get(key) if type(schema.get(key)) is int else "" for key in ("minLength", "maxLength")
    )
    if least or most != "":
        limits.append(f"/(?s:.{{{least or 0},{most}}})/")
    if isinstance(pattern := schema.get("pattern"), str):
        inner = re.sub(r"(?<!\\)\$\Z", "", pattern)
        before, after = ("" if is_held else "(?s:.*)" for is_held in (pattern[:1] == "^", inner != pattern))
        limits.append(f"/{before}(?:{regex_to_lark(inner.removeprefix('^'), 'dw')}){after}/")
    return " & ".join([*limits, "NO_END"]) if limits else ""


def _held_value(name: str, schema: Any, tool: Tool) -> list[str]:
    """The rules for a value and the `<` after its closing tag, or none if it is free text."""
    choices = list(schemas.alternatives(schema, tool.parameters))
    strings = [_limits(choice) for choice in choices if choice["type"] == "string"]
    if not choices or "" in strings:
        return []
    lines, bodies = [], []
    if strings:
        lines.append(f"{name}_text[lazy]: ({' | '.join(f'({limits})' for limits in strings)}) END")
        bodies.append(f"{name}_text")
    if others := [kind for kind in schemas.TYPES[1:] if any(choice["type"] == kind for choice in choices)]:
        alone = schemas.standing_alone(schema, tool.parameters) | {"type": others}
        bodies.append(f"{schemas.json_rule(alone, tool)} END")
    return [*lines, f"{name}: {' | '.join(bodies)}"]


def _start(key: str) -> str:
    return literal(f"{key}>\n")


def _ways(name: str, number: int, start: str, schema: Any, tool: Tool) -> tuple[list[str], list[str]]:
    """The ways to write one parameter and go on, and the rules that they need."""
    value = _held_value(f"{name}_{number}", schema, tool)
    free = [f"text_then_more {name}_key", f"text_then_last {name}_closed"]
    ways = [f"{name}_{number} {name}_next"] if value else free
    return [f"{start} {way}::set_bit({number})" for way in ways], value


def _parameters(name: str, tool: Tool) -> Iterator[str]:
    """From after a `<`. They come in any order, each at most once, and the required ones at least once."""
    schema = schemas.outermost(tool)
    others, required = schemas.unlisted(schema), schemas.required(schema)
    named = dict.fromkeys(required, others or True) | schemas.properties(schema)
    listed = {_start(key): rule for key, rule in named.items() if rule is not False}
    if len(listed) > _MOST_PARAMETERS or any(not key or ">" in key or "\n" in key for key in named):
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
