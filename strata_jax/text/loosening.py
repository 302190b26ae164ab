"""Taking out of a JSON schema the patterns that cannot be enforced, so that all its other rules still are."""

from collections.abc import Callable
from typing import Any

from strata_jax.text.tools import Schema

_DATA = {"const", "enum", "default", "examples"}  # keywords whose values are no schemas
_BY_NAME = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}


def without_patterns(schema: Schema, is_unusable: Callable[[str], bool]) -> Schema:
    """A copy, in which a string may be anything that such a pattern would have judged."""

    def loosened(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(loosened, node))
        if not isinstance(node, dict):
            return node
        copy = {key: within(key, value) for key, value in node.items()}
        if isinstance(node.get("pattern"), str) and is_unusable(node["pattern"]):
            del copy["pattern"]
        by_pattern = copy.get("patternProperties")
        if isinstance(by_pattern, dict) and (unusable := set(filter(is_unusable, by_pattern))):
            copy["patternProperties"] = {key: own for key, own in by_pattern.items() if key not in unusable}
            copy["additionalProperties"] = True  # the keys that it stood for are among these now
        return copy

    def within(key: str, value: Any) -> Any:
        if key in _BY_NAME and isinstance(value, dict):
            return {name: loosened(own) for name, own in value.items()}
        return value if key in _DATA else loosened(value)

    return loosened(schema)
