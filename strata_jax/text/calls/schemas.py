"""What grammars and parsers need to know of a tool's JSON schema."""

import json
import re
from collections.abc import Iterator
from typing import Any

from llguidance import regex_to_lark

from strata_jax.text.json_values import map_objects
from strata_jax.text.messages import Schema, Tool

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


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def literal(text: str) -> str:
    """Write text as a literal of Lark."""
    return dumps(text).replace("\x7f", r"\u007f")


def outermost(tool: Tool) -> Schema:
    """Return a tool's schema; or if that is only a reference, what it refers to."""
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
    """Return the schema of a parameter that is not listed, or False if there may be none."""
    return schema.get("additionalProperties", "properties" not in schema)


def across_members(tool: Tool) -> set[str]:
    """Return the keywords by which a tool relates its parameters to each other."""
    return ACROSS_MEMBERS & outermost(tool).keys()


def named(schema: Schema) -> dict[str, Any]:
    """Return the schema of each parameter that has a name, the required ones first."""
    return dict.fromkeys(required(schema), unlisted(schema) or True) | properties(schema)


def _length_limit(schema: Schema) -> str | None:
    least, most = schema.get("minLength"), schema.get("maxLength")
    if type(least) is not int:
        least = 0
    if type(most) is int:
        return f"/(?s:.{{{least},{most}}})/"
    return f"/(?s:.{{{least},}})/" if least else None


def _pattern_limit(schema: Schema) -> str | None:
    """Write a schema's pattern, which matches anywhere unless anchored, as a terminal, which matches the whole."""
    pattern = schema.get("pattern")
    if not isinstance(pattern, str):
        return None
    inner = re.sub(r"(?<!\\)\$\Z", "", pattern)
    before = "" if pattern.startswith("^") else "(?s:.*)"
    after = "(?s:.*)" if inner == pattern else ""
    return f"/{before}(?:{regex_to_lark(inner.removeprefix('^'), 'dw')}){after}/"


def text_terminal(schema: Schema, writable: str) -> str:
    """Return the body of a terminal for a string of this schema, unquoted, or nothing if any string fits.

    `writable` is the terminal of all the strings that the family can write.
    """
    if isinstance(schema.get("enum"), list):
        return " | ".join(map(literal, schema["enum"]))
    limits = [limit for limit in (_length_limit(schema), _pattern_limit(schema)) if limit]
    return " & ".join([*limits, writable]) if limits else ""


def json_rule(schema: Schema, tool: Tool) -> str:
    """Return Lark for a value of one of this tool's schemas."""
    options = {"whitespace_pattern": GAP, "json_allow_general_unicode_escapes": True}
    options |= {"lenient": not tool.is_strict, "coerce_one_of": not tool.is_strict}
    return "%json " + json.dumps(schema | {"x-guidance": options})


def arguments_rule(tool: Tool) -> str:
    """Return Lark for a tool's arguments in JSON. One that lists its parameters gets no others, unless it asks."""
    schema = tool.parameters | {"type": "object"}
    lists_all = "properties" in schema and set(required(schema)) <= properties(schema).keys()
    if lists_all and _OPEN_ENDED.isdisjoint(schema):
        schema["additionalProperties"] = False
    return json_rule(schema, tool)


def _with_reference_moved(node: Schema) -> Schema:
    reference = node.get("$ref")
    is_local = isinstance(reference, str) and reference.startswith("#")
    return node | {"$ref": f"#/$defs/root{node['$ref'][1:]}"} if is_local else node


def standing_alone(schema: Any, root: Schema) -> Schema:
    """Return a copy of a part of `root` that takes along whatever it refers to."""
    moved = map_objects(schema, _with_reference_moved)
    definitions = {} if moved == schema else {"$defs": {"root": map_objects(root, _with_reference_moved)}}
    return {"allOf": [moved]} | definitions


def _referred(reference: Any, root: Schema) -> Any:
    found: Any = root
    for step in str(reference).split("/")[1:]:
        found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    return found


def _as_schema(value: Any) -> Schema:
    """Return a schema as an object. What is none, such as `true`, counts as allowing everything."""
    return value if isinstance(value, dict) else {}


def _combiners(schema: Schema) -> list[str]:
    return [key for key in ("anyOf", "oneOf", "allOf") if isinstance(schema.get(key), list)]


def _opened(schema: Schema, root: Schema) -> list[Schema]:
    """Return what takes a schema's place once its first list of schemas, or else its reference, is merged into it."""
    rest = dict(schema)
    if not (combiners := _combiners(schema)):
        referred = _referred(rest.pop("$ref"), root)
        return [rest | _as_schema(referred)]
    parts = list(map(_as_schema, rest.pop(combiners[0])))
    if combiners[0] == "allOf":
        return [rest | {key: rule for part in parts for key, rule in part.items()}]
    return [rest | part for part in parts]


def _by_type(schema: Schema) -> Iterator[Schema]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    kinds = schema.get("type", TYPES)
    if not isinstance(kinds, list | tuple):
        kinds = [kinds]
    for kind in kinds:
        if not isinstance(values, list):
            yield schema | {"type": kind}
        elif fitting := [value for value in values if has_type(value, kind)]:
            yield {"type": kind, "enum": fitting}


def alternatives(schema: Any, root: Schema) -> Iterator[Schema]:
    """Yield schemas of one `type` each, that together allow all that this one does. A `const` becomes an `enum`."""
    waiting = [_as_schema(schema)]
    for _ in range(_MOST_ALTERNATIVES):
        if not waiting:
            return
        own = waiting.pop()
        if "$ref" in own or _combiners(own):
            waiting += _opened(own, root)
        else:
            yield from _by_type(own)


def inexact_keywords(schema: Schema, root: Schema) -> set[str]:
    """Return the keywords of this schema, or of what it refers to, for which `alternatives` may allow too much."""
    found = _referred(schema["$ref"], root) if "$ref" in schema else None
    own = schema | _as_schema(found)
    parts = {key: own[key] for key in _combiners(own)}
    overlapping = {
        key
        for key, listed in parts.items()
        if any(isinstance(part, dict) and _MERGED_BADLY & own.keys() & part.keys() for part in listed)
    }
    return overlapping | {key for key in ("oneOf", "allOf") if len(parts.get(key, ())) > 1}


def listed_or(schema: Schema, default: list[Any]) -> list[Any]:
    """Return the values of a schema's `enum`, or `default` if it has none."""
    return schema["enum"] if isinstance(schema.get("enum"), list) else default


def has_type(value: Any, kind: Any) -> bool:
    """Whether a value is of a JSON schema's type. An integer is a number too, and 1.0 an integer."""
    own = _TYPE_NAMES[type(value)]
    is_whole = own == "number" and value.is_integer()
    return kind == own or (own, kind) == ("integer", "number") or (is_whole and kind == "integer")
