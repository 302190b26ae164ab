"""Qwen3-Coder, Qwen3.5 and later: a tag on its own line for the function, and for each parameter.

A value is raw text, which may hold closing tags. So it ends only once the tags after it show what the model wants
next: another parameter, or the function's end. By then they are written, even if the schema forbids that. So the
grammar has two repairs, which the parser reads: a parameter after `</function>`, and a last parameter with no name.

A call with no `<tool_call>` may lack `</tool_call>` too, so there `</function>` ends it, whatever follows.
"""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

from strata_jax.base.errors import StrataError
from strata_jax.text.calls import notation, schemas
from strata_jax.text.calls.notation import MOST_MEMBERS, Members
from strata_jax.text.calls.schemas import dumps, literal
from strata_jax.text.calls.syntax import Cursor, Function, Mismatch, Reading, Syntax
from strata_jax.text.messages import Tool, Toolbox

_MORE, _END, _CLOSE = "<parameter=", "</function>", "\n</tool_call>"
_LAST = _END + _CLOSE
_REPAIR = f"\n{_MORE}"  # after `_END`
_UNTAGGED = MOST_MEMBERS  # the bit, beyond those of the parameters, that says that a call had no tag
_COMMON = rf"""
text_then_more[lazy]: /(?s:.*)/ "</parameter>\n<parameter="
text_then_last[lazy]: /(?s:.*)/ "</parameter>\n</function>\n<"
text_then_end[lazy]: /(?s:.*)/ "</parameter>\n</function>"
END: "\n</parameter>\n<"
NO_END: ~/(?s:.*)<\/parameter>(\n(<(?s:.*))?)?/
last::_ : "/function>\n</tool_call>" %if bit_clear({_UNTAGGED}) | "/function>" %if bit_set({_UNTAGGED})
ANY_KEY: /[^>\n]+>\n/
"""


def _key_terminal(key: str) -> str:
    return literal(f"{key}>\n")


def _ways(
    name: str, number: int | None, start: str, schema: Any, tool: Tool
) -> Generator[str, None, list[str]]:
    """Yield a parameter's rules, and return the ways to write it and go on. An unlisted one has no number."""
    own = f"{name}_{'other' if number is None else number}"
    given, is_new = ("_", "true") if number is None else (f"set_bit({number})", f"bit_clear({number})")
    if value := notation.value_rules(own, schema, tool):
        yield from value
        return [f"{start} {own} {name}_next::{given} %if {is_new}"]
    return [
        f"{start} text_then_more {name}_key::{given} %if {is_new}",
        f"{start} text_then_last {name}_closed::{given} %if and({is_new}, bit_clear({_UNTAGGED}))",
        f"{start} text_then_end {name}_closed::{given} %if and({is_new}, bit_set({_UNTAGGED}))",
    ]


def _parameters(name: str, tool: Tool) -> Iterator[str]:
    """Yield the rules of a tool's parameters, from after a `<`."""
    members = Members(schemas.outermost(tool))
    has_unwritable_key = any(not key or ">" in key or "\n" in key for key in members.named)
    if len(members.listed) > MOST_MEMBERS or has_unwritable_key:
        raise StrataError(f"the parameters of the tool {tool.name} cannot be held to this model's XML")
    if members.is_closed and not members.listed:
        yield f"{name}_next::_ : last::_"
        return
    is_full, has_enough = members.has_all_listed if members.is_closed else "not(true)", members.has_enough
    yield f'{name}_next::_ : last::_ %if {has_enough} | "parameter=" {name}_key::_ %if not({is_full})'
    closings = [
        f'"/tool_call>" %if and(bit_clear({_UNTAGGED}), {has_enough})',
        f'"parameter=" {name}_key::_ %if and(bit_clear({_UNTAGGED}), not({is_full}))',
        f'"" %if and(bit_set({_UNTAGGED}), {has_enough})',
        rf'"\n<parameter=" {name}_key::_ %if and(bit_set({_UNTAGGED}), not({has_enough}))',
    ]
    yield f"{name}_closed::_ : {' | '.join(closings)}"
    keys = [rf'">\n<" last::_ %if {is_full}']
    for i, (key, own) in enumerate(members.listed.items()):
        keys += yield from _ways(name, i, _key_terminal(key), own, tool)
    if not members.is_closed:
        keys += yield from _ways(name, None, f"{name.upper()}_OTHER", members.others, tool)
        yield f"{name.upper()}_OTHER: {members.other_key('ANY_KEY', _key_terminal)}"
    yield f"{name}_key::_ : {' | '.join(keys)}"


def _ends(*thens: str) -> list[str]:
    """Return the texts that end a value, when one of `thens` follows it."""
    return [f"{newline}</parameter>\n{then}" for newline in ("\n", "") for then in thens]


def _read_call(cursor: Cursor, tools: Mapping[str, Tool], *, is_tagged: bool) -> Reading[None]:
    name = yield from cursor.until(">")
    if name not in tools:
        raise Mismatch
    tool, last = tools[name], _LAST if is_tagged else _END
    ends = _ends(_MORE, last, _END + _REPAIR) if is_tagged else _ends(_MORE, last)
    lacking = set(schemas.required(schemas.outermost(tool)))
    cursor.emit("call", tool.name)
    cursor.emit("arguments", "{")
    passed = yield from cursor.expect(_MORE, last)
    separator = ""
    while passed.endswith(_MORE):
        key = yield from cursor.until(">")
        if not key:  # the other repair
            yield from cursor.expect(last)
            break
        cursor.emit("arguments", f"{separator}{dumps(key)}: ")
        yield from cursor.accept("\n")
        passed = yield from notation.read_value(cursor, notation.choices_of(tool, key), ends)
        lacking.discard(key)
        if passed.endswith(_END) and lacking:
            passed = yield from cursor.accept(_REPAIR)
        separator = ", "
    cursor.emit("arguments", "}")


def _written_call(call: Function) -> str:
    parameters = "".join(
        f"{_MORE}{key}>\n{notation.raw_text(value)}\n</parameter>\n"
        for key, value in call["arguments"].items()
    )
    return f"{QwenXmlCalls.opening}{call['name']}>\n{parameters}{_LAST}"


class QwenXmlCalls(Syntax):
    tags = ("<tool_call>",)
    lead = "<function="
    opening = "<tool_call>\n<function="

    def fits(self, template: str) -> bool:
        return all(tag in template for tag in ("<tool_call>", "<function=", "<parameter="))

    def read(self, cursor: Cursor, tools: Mapping[str, Tool]) -> Reading[None]:
        yield from _read_call(cursor, tools, is_tagged=True)

    def read_untagged(self, cursor: Cursor, tools: Mapping[str, Tool]) -> Reading[None]:
        yield from _read_call(cursor, tools, is_tagged=False)
        yield from cursor.accept(_CLOSE)

    def untagged_openings(self, tools: Iterable[str]) -> list[str]:
        # Leaving out the tag is a habit of Qwen3-Coder's.
        return [f"{self.lead}{name}>" for name in tools]

    def rules(self, toolbox: Toolbox) -> str:
        tagged, untagged, lines = [], [], []
        for i, tool in enumerate(toolbox.tools.values()):
            tagged.append(literal(f"{tool.name}>\n<") + f" tool{i}_next::0x0")
            untagged.append(rf'head{i} "\n<" tool{i}_next::{1 << _UNTAGGED:#x}')
            lines += [
                f"head{i}[lazy]: TEXT {literal(f'<function={tool.name}>')}",
                *_parameters(f"tool{i}", tool),
            ]
        calls = [
            f"call: {' | '.join(tagged)}",
            rf"""untagged_call: ({" | ".join(untagged)}) "\n</tool_call>"?""",
        ]
        return "\n".join([*calls, *lines, _COMMON])

    def unenforced_keyword(self, tool: Tool) -> str | None:
        return min(schemas.across_members(tool), default=None)

    def written(self, calls: Sequence[Function]) -> str:
        return "\n".join(map(_written_call, calls))
