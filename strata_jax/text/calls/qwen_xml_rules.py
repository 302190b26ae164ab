"""The grammar of Qwen's XML calls.

Free text may hold closing tags, so it ends only once the tags after it show what the model wants next: another
parameter, or the function's end. By then they are written, even if the schema forbids that. So the grammar has two
repairs, which the parser reads: a parameter after `</function>`, and a last parameter that has no name.
"""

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
any_key: /[^>\n]+>\n/ (text_then_more any_key | text_then_last "/tool_call>")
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
        before, after = ("" if held else "(?s:.*)" for held in (pattern[:1] == "^", pattern[-1:] == "$"))
        limits.append(
            f"/{before}(?:{regex_to_lark(pattern.removeprefix('^').removesuffix('$'), 'dw')}){after}/"
        )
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


def _parameters(name: str, tool: Tool) -> Iterator[str]:
    """From after a `<`. They come in any order, each at most once, and the required ones at least once."""
    required = dict.fromkeys(schemas.required(tool), True)
    listed = {key: rule for key, rule in (required | schemas.properties(tool)).items() if rule is not False}
    if len(listed) > _MOST_PARAMETERS or any(not key or ">" in key or "\n" in key for key in listed):
        raise StrataError(f"the parameters of the tool {tool.name} cannot be held to this model's XML")
    if not listed:
        takes_any = tool.parameters.get("additionalProperties", "properties" not in tool.parameters)
        yield f"{name}: LAST" + (' | "parameter=" any_key' if takes_any else "")
        return
    has_enough, has_all = (
        f"is_ones([0:{len(required)}])" if required else "true",
        f"is_ones([0:{len(listed)}])",
    )
    more = f'"parameter=" {name}_key::_ %if not({has_all})'
    yield f"{name}: {name}_next::0x0"
    yield f"{name}_next::_ : LAST %if {has_enough} | {more}"
    yield f'{name}_closed::_ : "/tool_call>" %if {has_enough} | {more}'
    keys = [rf'">\n<" LAST %if {has_all}']
    for i, (key, schema) in enumerate(listed.items()):
        yield from (value := _held_value(f"{name}_{i}", schema, tool))
        start, noted = literal(f"{key}>\n"), f"::set_bit({i}) %if bit_clear({i})"
        ways = (
            [f"{name}_{i} {name}_next"]
            if value
            else [f"text_then_more {name}_key", f"text_then_last {name}_closed"]
        )
        keys += [f"{start} {way}{noted}" for way in ways]
    yield f"{name}_key::_ : {' | '.join(keys)}"


def rules(tools: Sequence[Tool]) -> str:
    heads = [literal(f"{tool.name}>\n<") + f" tool{i}" for i, tool in enumerate(tools)]
    bodies = [line for i, tool in enumerate(tools) for line in _parameters(f"tool{i}", tool)]
    return "\n".join([f"call: {' | '.join(heads)}", *bodies, _COMMON])
