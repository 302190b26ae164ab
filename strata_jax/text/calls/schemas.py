"""What grammars and parsers need to know of a tool's JSON schema."""

import json
import re
from collections.abc import Iterator
from typing import Any

from llguidance import regex_to_lark

from strata_jax.text.tools import Schema, Tool

TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
GAP = r"( |\n[ \t]{0,40})"  # between JSON's tokens. With no bound, a small model can pad for ever
# Keywords that relate an object's members, which only llguidance's own grammar of JSON can enforce.
ACROSS_MEMBERS = {
    "$ref", "allOf", "anyOf", "oneOf", "not", "if", "enum", "const", "dependencies", "dependentRequired",
    "dependentSchemas", "minProperties", "maxProperties", "patternProperties", "propertyNames",
}  # fmt: skip

_TYPE_NAMES = dict(zip((str, float, int, bool, type(None), list, dict), TYPES, strict=True))
_OPEN_ENDED = {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref"}
_MERGED_BADLY = {"properties", "required", "items", "pattern"}  # of two, `alternatives` keeps one
_MOST_ALTERNATIVES = 256  # references can make a cycle, or a tree far larger than their text


def literal(text: str) -> str:
    """As Lark writes it."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def type_of(value: Any) -> str:
    return _TYPE_NAMES[type(value)]


def outermost(tool: Tool) -> Schema:
    """Its schema; or if that is only a reference, what it refers to."""
    schema = tool.parameters
    is_reference = "$ref" in schema and not {"properties", "required"} & schema.keys()
    found = _referred(schema["$ref"], schema) if is_reference else None
    return found if isinstance(found, dict) else schema


def properties(schema: Schema) -> dict[str, Any]:
    listed = schema.get("properties")
    return listed if isinstance(listed, dict) else {}


def required(schema: Schema) -> list[str]:
    listed = schema.get("required")
    return [name for name in listed if isinstance(name, str)] if isinstance(listed, list) else []


def unlisted(schema: Schema) -> Any:
    """The schema of a parameter that is not listed, or False if there may be none."""
    return schema.get("additionalProperties", "properties" not in schema)


def across_members(tool: Tool) -> set[str]:
    """The keywords by which a tool relates its parameters to each other."""
    return ACROSS_MEMBERS & outermost(tool).keys()


def named(schema: Schema) -> dict[str, Any]:
    """The schema of each parameter that has a name, the required ones first."""
    return dict.fromkeys(required(schema), unlisted(schema) or True) | properties(schema)


def text_terminal(schema: Schema, writable: str) -> str:
    """The body of a terminal for a string of this schema, unquoted, or nothing if any string fits.

    `writable` is the terminal of all the strings that the family can write.
    """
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
    return " & ".join([*limits, writable]) if limits else ""


def json_rule(schema: Schema, tool: Tool) -> str:
    """Lark for a value of one of this tool's schemas."""
    options = {"whitespace_pattern": GAP, "json_allow_general_unicode_escapes": True}
    options |= {"lenient": not tool.is_strict, "coerce_one_of": not tool.is_strict}
    return "%json " + json.dumps(schema | {"x-guidance": options})


def arguments_rule(tool: Tool) -> str:
    """A tool that lists its parameters gets no others, unless it asks for them."""
    schema = tool.parameters | {"type": "object"}
    if (
        "properties" in schema
        and not _OPEN_ENDED & schema.keys()
        and {*required(schema)} <= {*properties(schema)}
    ):
        schema["additionalProperties"] = False
    return json_rule(schema, tool)


def standing_alone(schema: Any, root: Schema) -> Schema:
    """A part of `root` that takes along whatever it refers to."""
    has_references = False

    def moved(value: Any) -> Any:
        nonlocal has_references
        if isinstance(value, list):
            return list(map(moved, value))
        if not isinstance(value, dict):
            return value
        copy = {key: moved(item) for key, item in value.items()}
        if isinstance(reference := value.get("$ref"), str) and reference.startswith("#"):
            has_references, copy["$ref"] = True, f"#/$defs/root{reference[1:]}"
        return copy

    alone: Schema = {"allOf": [moved(schema)]}
    return alone | {"$defs": {"root": moved(root)}} if has_references else alone


def _referred(reference: Any, root: Schema) -> Any:
    found: Any = root
    for step in str(reference).split("/")[1:]:
        found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    return found


def alternatives(schema: Any, root: Schema) -> Iterator[Schema]:
    """Schemas with one `type` each, that together allow all that this one does. A `const` becomes an `enum`."""
    waiting = [schema]
    for _ in range(_MOST_ALTERNATIVES):
        if not waiting:
            return
        own = dict(found) if isinstance(found := waiting.pop(), dict) else {}
        key = next((key for key in ("anyOf", "oneOf", "allOf") if isinstance(own.get(key), list)), None)
        if "$ref" in own or key:
            others = own.pop(key) if key else [_referred(own.pop("$ref"), root)]
            others = [other if isinstance(other, dict) else {} for other in others]
            if key == "allOf":
                others = [{name: rule for other in others for name, rule in other.items()}]
            waiting += [own | other for other in others]
            continue
        values = [own["const"]] if "const" in own else own.get("enum")
        kinds = own.get("type", TYPES)
        for kind in kinds if isinstance(kinds, list | tuple) else [kinds]:
            if not isinstance(values, list):
                yield own | {"type": kind}
            elif fitting := [value for value in values if has_type(value, [kind])]:
                yield {"type": kind, "enum": fitting}


def blurred(schema: Schema, root: Schema) -> set[str]:
    """The keywords of this schema, or of what it refers to, for which `alternatives` may allow too much."""
    found = _referred(schema["$ref"], root) if "$ref" in schema else None
    own = schema | found if isinstance(found, dict) else schema
    parts = {key: own[key] for key in ("anyOf", "oneOf", "allOf") if isinstance(own.get(key), list)}
    overlapping = {
        key
        for key, listed in parts.items()
        if any(isinstance(part, dict) and _MERGED_BADLY & own.keys() & part.keys() for part in listed)
    }
    return overlapping | {key for key in ("oneOf", "allOf") if len(parts.get(key, ())) > 1}


def has_type(value: Any, types: list[Any]) -> bool:
    own = type_of(value)
    is_whole = own == "number" and value.is_integer()
    return own in types or (own == "integer" and "number" in types) or (is_whole and "integer" in types)
