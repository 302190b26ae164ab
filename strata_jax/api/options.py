"""The options of a request."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, Self

from jax import Array
from pydantic import BeforeValidator, Field, StrictStr

from strata_jax.base.settings import (
    Boolean,
    MaybeBoolean,
    between,
    by_field,
    expecting,
    key,
    validated,
)

LogitsProcessor = Callable[[list[int], Array], Array]

_MAX_STOPS = 64
_MAX_STOP_LENGTH = 4096


def _as_list(value: Any) -> Any:
    """A comma may be part of a stop string, so text is never split."""
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


_Stops = Annotated[
    tuple[Annotated[StrictStr, Field(min_length=1, max_length=_MAX_STOP_LENGTH)], ...],
    Field(max_length=_MAX_STOPS),
    BeforeValidator(_as_list),
    expecting(
        f"a string that is not empty, of up to {_MAX_STOP_LENGTH} characters, or a list of up to {_MAX_STOPS}"
    ),
]
_Share = Annotated[float, between(0, 1)]
_Penalty = Annotated[float, between(-100, 100)]


@validated
class Options:
    """The keywords of one request."""

    max_tokens: Annotated[int, between(0, 1 << 31)] = key(256, "most tokens to generate")
    temperature: Annotated[float, between(0, 1000)] = key(0.0, "0 is greedy")
    top_k: Annotated[int, between(0, 1 << 24)] = key(0, "keep the k likeliest tokens; 0 keeps all")
    top_p: _Share = key(1.0, "keep the likeliest tokens up to this total")
    min_p: _Share = key(0.0, "drop tokens below this share of the likeliest")
    seed: Annotated[int, between(0, (1 << 64) - 1)] = key(0, "of the sampling noise")
    repetition_penalty: Annotated[float, between(0.01, 100)] = key(
        1.0, "on tokens of the prompt and the answer"
    )
    presence_penalty: _Penalty = key(0.0, "on tokens that the answer has")
    frequency_penalty: _Penalty = key(0.0, "for each time the answer has a token")
    stop: _Stops = key((), "end the answer before this text; may be repeated")
    raw: Boolean = key(False, "skip the chat template")
    thinking: MaybeBoolean = key(None, "tell the template whether to think")
    ignore_eos: Boolean = key(False, "go on after an end token")
    logits_processor: Annotated[LogitsProcessor | None, expecting("a function of (token_ids, logits)")] = None

    def replace(self, /, **keywords: Any) -> Self:
        """A copy with a user's keywords, in any of their spellings."""
        return dataclasses.replace(self, **by_field(self, keywords, "option"))
