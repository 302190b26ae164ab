"""Converting GBNF, llama.cpp's notation for grammars, to llguidance's Lark."""

import re

from strata_jax.text.gbnf.lark import written
from strata_jax.text.gbnf.lexemes import divide, fill_turns
from strata_jax.text.gbnf.parser import parse

# After its comments, Lark opens with a directive, or with a name and then a colon, options or parameters.
_LARK = re.compile(r"(?:\s|(?:#|//)[^\r\n]*)*+(?:%|[?!]?[\w-]++\s*+(?::(?!:?=)|[\[.{]))")


def lark_of(source: str) -> str:
    """Return Lark as it is, and convert GBNF to Lark that accepts the same strings."""
    source = source.removeprefix("\ufeff")
    if _LARK.match(source):
        return source
    root = parse(source)
    fill_turns(root)
    return written(root, divide(root))
