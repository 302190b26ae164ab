"""Compiling grammars for one vocabulary with llguidance."""

import functools
import json
from typing import Any

import llguidance

from strata_jax.base.errors import StrataError
from strata_jax.text.tokenizer import Tokenizer, control_ids, encode_plain, token_bytes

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
        self.tokens = [token_bytes(tokenizer, token) for token in range(len(tokenizer))]
        self.special_token_ids = sorted(control_ids(tokenizer, but=tags) | tokenizer.stop_ids)

    def __call__(self, text: str) -> list[int]:
        return encode_plain(self._tokenizer, text, but=self._tags)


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
