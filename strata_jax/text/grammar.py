"""What an answer must match: a format, tool calls, or either."""

import contextlib
import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import llguidance

from strata_jax.base.errors import StrataError
from strata_jax.base.quoting import brief
from strata_jax.text.calls.schemas import literal
from strata_jax.text.calls.syntax import Syntax
from strata_jax.text.gbnf import lark_of
from strata_jax.text.loosening import without_patterns
from strata_jax.text.matchers import Compiler, Grammar, Matcher
from strata_jax.text.tokenizer import Tokenizer
from strata_jax.text.tools import Schema, Tool, Toolbox

# With no choice of white space, a model cannot pad, and more of its tokens are forced.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class ResponseFormat(NamedTuple):
    """At most one is given."""

    json_schema: Schema | None = None
    regex: str | None = None
    grammar: str | None = None

    @property
    def names(self) -> list[str]:
        """Of those that are."""
        return [name for name, value in self._asdict().items() if value is not None]

    @property
    def name(self) -> str | None:
        return next(iter(self.names), None)


def _of_format(wanted: ResponseFormat, call_opening: str | None = None) -> Grammar:
    """A regex does not match what begins with `call_opening`."""
    if wanted.json_schema is not None:
        return {"json_schema": {"x-guidance": _ONE_LINE} | wanted.json_schema}
    if wanted.regex is not None:
        whole = re.sub(r"\A\^|(?<!\\)\$\Z", "", wanted.regex)  # it is anchored in any case
        no_call = f" & ~({literal(call_opening)} /(?s:.*)/)" if call_opening else ""
        terminal = f"/(?:{llguidance.regex_to_lark(whole, use_ascii='d')})/{no_call}"
        return {"lark_grammar": f"start: WHOLE\nWHOLE: {terminal}"}
    return {"lark_grammar": lark_of(wanted.grammar or "")}


class Grammars:
    """For one model. `warn` is told of each rule that is left out."""

    def __init__(self, tokenizer: Tokenizer, syntax: Syntax | None, warn: Callable[[str], None]) -> None:
        self._syntax, self._warn = syntax, warn
        tags = (*syntax.tags, *syntax.inner_tags) if syntax else ()
        self._compiler = Compiler(tokenizer, tags)
        self._compiled = self._compiler.compiled

    def warm_up(self) -> None:
        """Builds the vocabulary's tables."""
        self._compiler.vocabulary.tokenize_str("a")

    def _loosened(self, schema: Schema, owner: str) -> Schema:
        """Without the patterns that llguidance cannot compile, such as those with a look-ahead."""

        @functools.cache
        def is_unusable(pattern: str) -> bool:
            with contextlib.suppress(StrataError):
                self._compiled("a pattern", {"json_schema": {"type": "string", "pattern": pattern}})
                return False
            self._warn(f"the pattern {brief(pattern)} of {owner} cannot be enforced")
            return True

        return without_patterns(schema, is_unusable)

    def _format(self, wanted: ResponseFormat, call_opening: str | None) -> tuple[Grammar, Matcher]:
        """Its grammar, and the matcher of that alone."""
        assert wanted.name
        grammar = _of_format(wanted, call_opening) | {"name": "format"}
        try:
            return grammar, self._compiled(wanted.name, grammar)
        except StrataError:
            loose = wanted.json_schema and self._loosened(wanted.json_schema, wanted.name)
            if loose == wanted.json_schema:
                raise
        return self._format(ResponseFormat(json_schema=loose), call_opening)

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
            loose = self._loosened(tool.parameters, f"the tool {tool.name}")
            if loose != tool.parameters:
                return self._usable(tool._replace(parameters=loose))
            self._warn(f"the schema of the tool {tool.name} cannot be enforced, so any arguments pass")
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
                self._warn(f"the rule {rule} of the tool {tool.name} cannot be enforced")

    def _check_apart(self, alone: Matcher, call_opening: str) -> None:
        """An answer that began as a call would be read as one, though no tool's schema had held it."""
        tokens = self._compiler.vocabulary.tokenize_str(call_opening)
        if alone.validate_tokens(tokens) == len(tokens):
            raise StrataError(
                f"grammar cannot be used with tools: it allows {call_opening!r}, which opens a call"
            )

    def matcher(self, wanted: ResponseFormat, toolbox: Toolbox | None) -> Matcher | None:
        """With both a format and tools, the model either answers in the format or calls."""
        syntax, formats = self._syntax, []
        if wanted.name:
            call_opening = syntax.opening if syntax and toolbox and toolbox.tools else None
            grammar, alone = self._format(wanted, call_opening)
            if call_opening is None:
                is_framed = syntax and syntax.frames_answers
                return self._for_calls(wanted.name, Toolbox({}), grammar) if is_framed else alone
            self._check_apart(alone, call_opening)
            formats.append(grammar)
        if toolbox is None:
            return None
        self._check_relations(toolbox)
        with contextlib.suppress(StrataError):
            return self._noted(self._for_calls("tools", toolbox, *formats))
        usable = {name: self._usable(tool) for name, tool in toolbox.tools.items()}
        return self._noted(self._for_calls("tools", toolbox._replace(tools=usable), *formats))

    def _noted(self, matcher: Matcher) -> Matcher:
        for warning in matcher.get_grammar_warnings():
            self._warn(f"a rule of a tool cannot be enforced: {warning}")
        return matcher
