"""What an answer must match, compiled by llguidance."""

import contextlib
import functools
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from strata_jax.base.errors import StrataError
from strata_jax.text.calls import schemas
from strata_jax.text.calls.syntax import Syntax
from strata_jax.text.tokenizer import Tokenizer, control_ids, encode_plain, token_bytes
from strata_jax.text.tools import Schema, Tool, Toolbox

Matcher = llguidance.LLMatcher
_Grammar = dict[str, Any]  # as llguidance lists them

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)  # or an error would quote the answer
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


def _of_format(wanted: Format) -> _Grammar:
    if wanted.json_schema is not None:
        return {"json_schema": {"x-guidance": _ONE_LINE} | wanted.json_schema}
    if wanted.regex is not None:
        whole = re.sub(r"\A\^|(?<!\\)\$\Z", "", wanted.regex)  # it is anchored in any case
        return {"lark_grammar": f"start: /(?:{llguidance.regex_to_lark(whole)})/"}
    try:
        return {"lark_grammar": any_to_lark(wanted.grammar or "")}
    except Exception as error:  # the converter of GBNF raises plain Exception
        raise StrataError(f"grammar cannot be used: {error}") from None


def _of_calls(syntax: Syntax, toolbox: Toolbox, *, has_format: bool) -> _Grammar:
    tags = " | ".join(map(schemas.literal, syntax.tags))
    lines = ["TEXT: /(?s:.*)/", f"TAG: {tags}", f"LEAD: {schemas.literal(syntax.lead)}"]
    if not toolbox.tools:
        return {"lark_grammar": "\n".join(["start: PLAIN", "PLAIN: TEXT & ~(TEXT TAG TEXT)", *lines])}
    if toolbox.must_call or has_format:
        again = "(AGAIN call)*" if toolbox.parallel else ""
        start = f"{schemas.literal(syntax.opening)} call {again} {'' if toolbox.must_call else '| @format'}"
        lines.append(rf'AGAIN: "\n" {schemas.literal(syntax.opening)}')
    else:
        start = "(head call)* TEXT" if toolbox.parallel else "head call | TEXT"
        lines.append(r"head[lazy]: TEXT TAG /[ \t\r\n]*/ LEAD")
    return {"lark_grammar": "\n".join([f"start: {start}", *lines, syntax.rules(toolbox)])}


class _Vocabulary:
    """As `llguidance.TokenizerWrapper` wants it. A grammar's text never matches a control token but a call's tag."""

    def __init__(self, tokenizer: Tokenizer, tags: tuple[str, ...]) -> None:
        self._tokenizer, self._tags = tokenizer, tags
        self.eos_token_id, self.bos_token_id = min(tokenizer.stop_ids), None
        self.tokens = [token_bytes(tokenizer, token) for token in range(len(tokenizer))]
        self.special_token_ids = sorted(control_ids(tokenizer, but=tags) | tokenizer.stop_ids)

    def __call__(self, text: str) -> list[int]:
        return encode_plain(self._tokenizer, text, but=self._tags)


class Grammars:
    """For one model. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, syntax: Syntax | None, differs: Callable[[str], None]) -> None:
        self._tokenizer, self._syntax, self._differs = tokenizer, syntax, differs

    @functools.cached_property
    def _vocabulary(self) -> llguidance.LLTokenizer:
        if not self._tokenizer.stop_ids:
            raise StrataError("the model has no end token, so its answers cannot be constrained")
        wrapper = llguidance.TokenizerWrapper(_Vocabulary(self._tokenizer, getattr(self._syntax, "tags", ())))
        return llguidance.LLTokenizer(wrapper, eos_token=sorted(self._tokenizer.stop_ids))

    def _compiled(self, name: str, *grammars: _Grammar) -> Matcher:
        matcher = Matcher(self._vocabulary, json.dumps({"grammars": grammars}), log_level=0, limits=_LIMITS)
        if matcher.is_error():
            raise StrataError(f"{name} cannot be used: {' '.join(matcher.get_error().split())}")
        return matcher

    def _for_calls(self, name: str, toolbox: Toolbox, *formats: _Grammar) -> Matcher:
        assert self._syntax
        return self._compiled(name, _of_calls(self._syntax, toolbox, has_format=bool(formats)), *formats)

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

    def matcher(self, wanted: Format, toolbox: Toolbox | None) -> Matcher | None:
        """With both a format and tools, the model either answers in the format or calls."""
        formats = [_of_format(wanted) | {"name": "format"}] if wanted.names else []
        alone = self._compiled(wanted.names[0], *formats) if formats else None
        if toolbox is None or (alone and not toolbox.tools):
            return alone
        with contextlib.suppress(StrataError):
            return self._noted(self._for_calls("tools", toolbox, *formats))
        usable = {name: self._usable(tool) for name, tool in toolbox.tools.items()}
        return self._noted(self._for_calls("tools", toolbox._replace(tools=usable), *formats))

    def _noted(self, matcher: Matcher) -> Matcher:
        if matcher.get_grammar_warnings():
            self._differs(_LOOSE)
        return matcher
