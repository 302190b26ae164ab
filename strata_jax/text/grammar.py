"""What an answer must match (a format, tool calls, or either), compiled by llguidance."""

import contextlib
import functools
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import llguidance

from strata_jax.base.errors import StrataError, brief
from strata_jax.text.calls.schemas import literal
from strata_jax.text.calls.syntax import Syntax
from strata_jax.text.gbnf import lark_of
from strata_jax.text.messages import Schema, Tool, Toolbox
from strata_jax.text.tokenizer import Tokenizer

Matcher = llguidance.LLMatcher
Grammar = dict[str, Any]  # as llguidance lists them

_LIMITS = llguidance.LLParserLimits(
    # A step's fuel goes further where drafts have been before it, so the worker's own limits take its place.
    step_lexer_fuel=1 << 62,
    step_max_items=1 << 20,
    verbose_errors=False,  # or an error would quote the answer
)


class _Vocabulary:
    """As `llguidance.TokenizerWrapper` wants it. A grammar's text never matches a control token but a call's tag."""

    def __init__(self, tokenizer: Tokenizer, tags: tuple[str, ...]) -> None:
        self._tokenizer, self._tags = tokenizer, tags
        self.eos_token_id, self.bos_token_id = min(tokenizer.stop_ids), None
        self.tokens = list(map(tokenizer.codec.token_bytes, range(len(tokenizer))))
        special, control = tokenizer.vocabulary.special, tokenizer.vocabulary.control
        self.special_token_ids = sorted({special[text] for text in control - set(tags)} | tokenizer.stop_ids)

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.codec.encode_plain(text, but=self._tags)


def cause(matcher: Matcher) -> str:
    return " ".join(matcher.get_error().split())


class Compiler:
    def __init__(self, tokenizer: Tokenizer, tags: tuple[str, ...]) -> None:
        self._tokenizer, self._tags = tokenizer, tags

    @functools.cached_property
    def vocabulary(self) -> llguidance.LLTokenizer:
        if not self._tokenizer.stop_ids:
            raise StrataError("the model has no end token, so its answers cannot be constrained")
        wrapper = llguidance.TokenizerWrapper(_Vocabulary(self._tokenizer, self._tags))
        return llguidance.LLTokenizer(wrapper, eos_token=sorted(self._tokenizer.stop_ids))

    def compiled(self, name: str, *grammars: Grammar) -> Matcher:
        """The first grammar may refer to the others. Errors call them `name`."""
        source = json.dumps({"grammars": grammars})
        matcher = Matcher(self.vocabulary, source, log_level=0, limits=_LIMITS)
        if matcher.is_error():
            raise StrataError(f"{name} cannot be used: {cause(matcher)}")
        return matcher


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
