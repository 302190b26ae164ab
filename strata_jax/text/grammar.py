"""What an answer must match: a format, tool calls, or either."""

import contextlib
import re
from collections.abc import Callable
from typing import NamedTuple

import llguidance

from strata_jax.base.errors import StrataError
from strata_jax.text.calls.syntax import Syntax
from strata_jax.text.gbnf import lark_of
from strata_jax.text.matchers import Compiler, Grammar, Matcher
from strata_jax.text.tokenizer import Tokenizer
from strata_jax.text.tools import Schema, Tool, Toolbox

# With no choice of white space, a model cannot pad, and more of its tokens are forced.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LOOSE = "a tool's schema has rules that cannot be enforced, so calls may break them; strict: true refuses it"


class Format(NamedTuple):
    """At most one is given."""

    json_schema: Schema | None = None
    regex: str | None = None
    grammar: str | None = None

    @property
    def names(self) -> list[str]:
        """Of those that are."""
        return [name for name, value in self._asdict().items() if value is not None]


def _of_format(wanted: Format) -> Grammar:
    if wanted.json_schema is not None:
        return {"json_schema": {"x-guidance": _ONE_LINE} | wanted.json_schema}
    if wanted.regex is not None:
        whole = re.sub(r"\A\^|(?<!\\)\$\Z", "", wanted.regex)  # it is anchored in any case
        return {"lark_grammar": f"start: /(?:{llguidance.regex_to_lark(whole, use_ascii='d')})/"}
    return {"lark_grammar": lark_of(wanted.grammar or "")}


class Grammars:
    """For one model. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, syntax: Syntax | None, differs: Callable[[str], None]) -> None:
        self._syntax, self._differs = syntax, differs
        tags = (*syntax.tags, *syntax.inner_tags) if syntax else ()
        self._compiled = Compiler(tokenizer, tags).compiled

    def _for_calls(self, name: str, toolbox: Toolbox, *formats: Grammar) -> Matcher:
        assert self._syntax
        source = self._syntax.grammar(toolbox, has_format=bool(formats))
        return self._compiled(name, {"lark_grammar": source}, *formats)

    def _usable(self, tool: Tool) -> Tool:
        """Agents bring tools that their users did not write, so one odd schema must not stop them all."""
        try:
            self._for_calls(f"the schema of the tool {tool.name}", Toolbox({tool.name: tool}, must_call=True))
        except StrataError:
            if tool.is_strict:
                raise
            self._differs(_LOOSE)
            return tool._replace(parameters={})
        return tool

    def _check_relations(self, toolbox: Toolbox) -> None:
        assert self._syntax
        for tool in toolbox.tools.values():
            rule = self._syntax.unheld_rule(tool)
            if rule and tool.is_strict:
                raise StrataError(
                    f"the schema of the tool {tool.name} cannot be used: {rule} cannot be enforced"
                )
            if rule:
                self._differs(_LOOSE)

    def matcher(self, wanted: Format, toolbox: Toolbox | None) -> Matcher | None:
        """With both a format and tools, the model either answers in the format or calls."""
        formats = [_of_format(wanted) | {"name": "format"}] if wanted.names else []
        alone = self._compiled(wanted.names[0], *formats) if formats else None
        if alone and not (toolbox and toolbox.tools):
            is_framed = self._syntax and self._syntax.frames_answers
            return self._for_calls(wanted.names[0], Toolbox({}), *formats) if is_framed else alone
        if toolbox is None:
            return None
        self._check_relations(toolbox)
        with contextlib.suppress(StrataError):
            return self._noted(self._for_calls("tools", toolbox, *formats))
        usable = {name: self._usable(tool) for name, tool in toolbox.tools.items()}
        return self._noted(self._for_calls("tools", toolbox._replace(tools=usable), *formats))

    def _noted(self, matcher: Matcher) -> Matcher:
        if matcher.get_grammar_warnings():
            self._differs(_LOOSE)
        return matcher
