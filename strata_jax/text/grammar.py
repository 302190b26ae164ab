"""What runs in a grammar's worker: compiling a format, tool calls or both with llguidance, and computing masks."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import llguidance
import numpy as np

from strata_jax.base.errors import StrataError, brief
from strata_jax.text.calls.schemas import literal
from strata_jax.text.calls.syntax import Syntax
from strata_jax.text.gbnf import lark_of
from strata_jax.text.messages import Schema, Tool, Toolbox
from strata_jax.text.tokenizer import Tokenizer
from strata_jax.text.worker import NICENESS

Matcher = llguidance.LLMatcher
Grammar = dict[str, Any]  # as llguidance lists them

_MAX_FORCED = 1 << 16  # bytes in a row that leave no choice. Each mask among them tokenizes all the rest
_MOST_MATCHERS = 32  # of answers that share a worker. One that is forgotten starts again
_MOST_DRAFTS = 16

_LIMITS = llguidance.LLParserLimits(
    # A step's fuel goes further where drafts have been before it, so the worker's own limits take its place.
    step_lexer_fuel=1 << 62,
    step_max_items=1 << 20,
    verbose_errors=False,  # or an error would quote the answer
)

# With no choice of white space, a model cannot pad, and more of its tokens are forced.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_DATA = {"const", "enum", "default", "examples"}  # keywords whose values are no schemas
_BY_NAME = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}


class ResponseFormat(NamedTuple):
    """The format that an answer must have. At most one field is given."""

    json_schema: Schema | None = None
    regex: str | None = None
    grammar: str | None = None

    @property
    def names(self) -> list[str]:
        """The names of the fields that are given."""
        return [name for name, value in self._asdict().items() if value is not None]

    @property
    def name(self) -> str | None:
        return next(iter(self.names), None)


class MaskRequest(NamedTuple):
    """Asks a worker which tokens may follow an answer's tokens so far."""

    answer: int  # equal for the requests of one answer
    tokens: bytes  # all that the grammar has taken, as int32


class NextTokens(NamedTuple):
    """The bitmask of what may follow some tokens, and any that must. Both are empty if the grammar rejects them."""

    mask: bytes = b""
    forced: tuple[int, ...] = ()


class _TokenizerAdapter:
    """A tokenizer as llguidance takes it. A grammar's text matches no control token but the `tags` of calls."""

    def __init__(self, tokenizer: Tokenizer, tags: tuple[str, ...]) -> None:
        self._tokenizer, self._tags = tokenizer, tags
        self.eos_token_id, self.bos_token_id = min(tokenizer.stop_ids), None
        self.tokens = list(map(tokenizer.codec.token_bytes, range(len(tokenizer))))
        special, control = tokenizer.vocabulary.special, tokenizer.vocabulary.control
        self.special_token_ids = sorted({special[text] for text in control - set(tags)} | tokenizer.stop_ids)

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.codec.encode_plain(text, but=self._tags)


def _cause(matcher: Matcher) -> str:
    return " ".join(matcher.get_error().split())


def _without_patterns(schema: Schema, is_unusable: Callable[[str], bool]) -> Schema:
    """Return a copy of a schema, in which any string passes where an unusable pattern would have judged it."""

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


def _of_format(wanted: ResponseFormat, call_opening: str | None = None) -> Grammar:
    """Return the grammar of a format. A regex does not match what begins with `call_opening`."""
    if wanted.json_schema is not None:
        return {"json_schema": {"x-guidance": _ONE_LINE} | wanted.json_schema}
    if wanted.regex is not None:
        whole = re.sub(r"\A\^|(?<!\\)\$\Z", "", wanted.regex)  # it is anchored in any case
        no_call = f" & ~({literal(call_opening)} /(?s:.*)/)" if call_opening else ""
        terminal = f"/(?:{llguidance.regex_to_lark(whole, use_ascii='d')})/{no_call}"
        return {"lark_grammar": f"start: WHOLE\nWHOLE: {terminal}"}
    return {"lark_grammar": lark_of(wanted.grammar or "")}


class GrammarCompiler:
    """The compiler of one model's grammars. `warnings` names each rule that it has left out."""

    def __init__(self, tokenizer: Tokenizer, syntax: Syntax | None) -> None:
        self._tokenizer, self._syntax = tokenizer, syntax
        self.warnings: list[str] = []

    @functools.cached_property
    def ll_tokenizer(self) -> llguidance.LLTokenizer:
        if not self._tokenizer.stop_ids:
            raise StrataError("the model has no end token, so its answers cannot be constrained")
        tags = (*self._syntax.tags, *self._syntax.inner_tags) if self._syntax else ()
        wrapper = llguidance.TokenizerWrapper(_TokenizerAdapter(self._tokenizer, tags))
        return llguidance.LLTokenizer(wrapper, eos_token=sorted(self._tokenizer.stop_ids))

    def _compiled(self, name: str, *grammars: Grammar) -> Matcher:
        """Return the matcher of the first grammar, which may refer to the others. Errors call them `name`."""
        matcher = Matcher(self.ll_tokenizer, json.dumps({"grammars": grammars}), log_level=0, limits=_LIMITS)
        if matcher.is_error():
            raise StrataError(f"{name} cannot be used: {_cause(matcher)}")
        return matcher

    def _loosened(self, schema: Schema, owner: str) -> Schema:
        """Return a schema without the patterns that llguidance cannot compile, such as those with a look-ahead."""

        @functools.cache
        def is_unusable(pattern: str) -> bool:
            with contextlib.suppress(StrataError):
                self._compiled("a pattern", {"json_schema": {"type": "string", "pattern": pattern}})
                return False
            self.warnings.append(f"the pattern {brief(pattern)} of {owner} cannot be enforced")
            return True

        return _without_patterns(schema, is_unusable)

    def _format(self, wanted: ResponseFormat, call_opening: str | None) -> tuple[Grammar, Matcher]:
        """Return a format's grammar, and the matcher of that alone."""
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
        """Loosen a tool's schema until it compiles: agents bring many tools, and an odd one must not stop them all."""
        try:
            self._for_calls(f"the schema of the tool {tool.name}", Toolbox({tool.name: tool}, must_call=True))
        except StrataError:
            if tool.is_strict:
                raise
            loose = self._loosened(tool.parameters, f"the tool {tool.name}")
            if loose != tool.parameters:
                return self._usable(tool._replace(parameters=loose))
            self.warnings.append(
                f"the schema of the tool {tool.name} cannot be enforced, so any arguments pass"
            )
            return tool._replace(parameters={})
        return tool

    def _check_keywords(self, toolbox: Toolbox) -> None:
        assert self._syntax
        for tool in toolbox.tools.values():
            rule = self._syntax.unenforced_keyword(tool)
            if rule and tool.is_strict:
                raise StrataError(
                    f"the schema of the tool {tool.name} cannot be used: {rule} cannot be enforced"
                )
            if rule:
                self.warnings.append(f"the rule {rule} of the tool {tool.name} cannot be enforced")

    def _check_apart(self, alone: Matcher, call_opening: str) -> None:
        """Refuse a format that can begin as a call: it would be read as one, though no tool's schema had held it."""
        tokens = self.ll_tokenizer.tokenize_str(call_opening)
        if alone.validate_tokens(tokens) == len(tokens):
            raise StrataError(
                f"grammar cannot be used with tools: it allows {call_opening!r}, which opens a call"
            )

    def matcher(self, wanted: ResponseFormat, toolbox: Toolbox | None) -> Matcher:
        """Compile a format, tools or both. With both, the model either answers in the format or calls."""
        syntax, formats = self._syntax, []
        if wanted.name:
            call_opening = syntax.opening if syntax and toolbox and toolbox.tools else None
            grammar, alone = self._format(wanted, call_opening)
            if call_opening is None:
                is_framed = syntax and syntax.frames_answers
                return self._for_calls(wanted.name, Toolbox({}), grammar) if is_framed else alone
            self._check_apart(alone, call_opening)
            formats.append(grammar)
        assert toolbox
        self._check_keywords(toolbox)
        try:
            matcher = self._for_calls("tools", toolbox, *formats)
        except StrataError:
            usable = {name: self._usable(tool) for name, tool in toolbox.tools.items()}
            matcher = self._for_calls("tools", toolbox._replace(tools=usable), *formats)
        self.warnings += [
            f"a rule of a tool cannot be enforced: {each}" for each in matcher.get_grammar_warnings()
        ]
        return matcher


def _next_tokens(matcher: Matcher) -> NextTokens:
    if len(matcher.compute_ff_bytes()) > _MAX_FORCED:
        raise StrataError(f"it leaves no choice for more than the limit of {_MAX_FORCED:,} bytes in a row")
    forced = tuple(matcher.compute_ff_tokens()[:_MOST_DRAFTS])
    mask = matcher.compute_bitmask()
    if matcher.is_error():
        raise StrataError(_cause(matcher))
    return NextTokens(mask, forced)


class _RollbackMatcher:
    """A matcher that rolls back to where each request's tokens part from the last's, as after a rejected draft."""

    def __init__(self, matcher: Matcher, tokenizer: Tokenizer) -> None:
        self._matcher, self._tokenizer = matcher, tokenizer
        self._taken = np.zeros(0, np.int32)

    def _takes(self, token: int) -> bool:
        is_known = token < len(self._tokenizer) and token not in self._tokenizer.stop_ids
        return is_known and bool(self._matcher.try_consume_tokens([token]))

    def after(self, tokens: np.ndarray) -> NextTokens:
        length = min(len(tokens), len(self._taken))
        length = int(np.flatnonzero(np.append(tokens[:length] != self._taken[:length], True))[0])
        if length < len(self._taken):
            self._matcher.rollback(len(self._taken) - length)
        while length < len(tokens) and self._takes(int(tokens[length])):
            length += 1
        self._taken = tokens[:length]
        return (
            _next_tokens(self._matcher) if length == len(tokens) or self._matcher.is_error() else NextTokens()
        )


GrammarSpec = tuple[ResponseFormat, Toolbox | None]


def prepare(tokenizer: Tokenizer, syntax: Syntax | None) -> Callable[[Any], list[str] | NextTokens]:
    """Build a model's tables in its fork server, and return the function with which a worker answers.

    A worker is first sent a `GrammarSpec`, and replies with its warnings. Then each `MaskRequest` gets `NextTokens`.
    """
    compiler = GrammarCompiler(tokenizer, syntax)
    with contextlib.suppress(StrataError):  # each worker reports that
        compiler.ll_tokenizer.tokenize_str("a")
    fresh: Matcher

    @functools.lru_cache(_MOST_MATCHERS)
    def matcher_of(answer: int) -> _RollbackMatcher:
        return _RollbackMatcher(fresh.deep_copy(), tokenizer)

    def reply(request: GrammarSpec | MaskRequest) -> list[str] | NextTokens:
        nonlocal fresh
        if isinstance(request, MaskRequest):
            return matcher_of(request.answer).after(np.frombuffer(request.tokens, np.int32))
        os.nice(NICENESS)
        wanted, toolbox = request
        fresh = compiler.matcher(wanted, toolbox)
        try:
            _next_tokens(fresh)  # every copy gains by this
        except StrataError as error:
            raise StrataError(f"{wanted.name or 'tools'} cannot be used: {error}") from None
        return compiler.warnings

    return reply
