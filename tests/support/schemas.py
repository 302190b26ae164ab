"""Schemas and tools that hold a model to a few short answers."""

from typing import Literal

import pydantic

from tests.support.families import function

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "kind": {"enum": ["cat", "dog"]}},
    "required": ["name", "kind"],
    "additionalProperties": False,
}
PET = {"name": "pet", "parameters": SCHEMA}


class Pet(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat", "dog"]


SHORT = {"type": "string", "maxLength": 4}
PICKY = function(
    "picky",
    ["kind", "code", "point"],
    kind={"enum": ["cat", "dog", 7, None]},
    code={"type": "string", "pattern": "^[A-C]{2}/\\d$"},
    note={"type": ["string", "null"], "minLength": 1, "maxLength": 3},
    size={"type": "integer", "minimum": 3, "maximum": 40},
    point={"$ref": "#/$defs/point"},
    other={"$ref": "#/properties/point"},
    flags={"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
)
PICKY["function"]["parameters"]["$defs"] = {
    "point": {"type": "object", "properties": {"x": SHORT}, "required": ["x"], "additionalProperties": False}
}


EMAIL = {
    "type": "string",
    "pattern": r"^(?!\.)[a-z.]+@[a-z]+$",
    "maxLength": 8,
}  # with a look-ahead, as zod's
