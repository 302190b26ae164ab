"""The options of a request."""

import copy
import dataclasses
import datetime
import functools
import hashlib
from collections.abc import Callable
from typing import Annotated, Any, Self

import pydantic
from jax import Array
from pydantic import BeforeValidator, Field, InstanceOf, StrictStr

from strata_jax.api.interventions import Ablate, Steer
from strata_jax.base.errors import StrataError, brief
from strata_jax.base.settings import (
    MAX_ITEMS,
    Boolean,
    Choice,
    Listed,
    Maybe,
    MaybeBoolean,
    between,
    by_field,
    expecting,
    key,
    validated,
    word,
)
from strata_jax.text import messages
from strata_jax.text.dialect import Effort
from strata_jax.text.grammar import ResponseFormat
from strata_jax.text.json_values import as_json, as_object

LogitsProcessor = Callable[[list[int], Array], Array]

_MAX_STOPS = 64
_MAX_STOP_LENGTH = 4096
_MAX_GRAMMAR = 1 << 20  # characters
_OUR_VARIABLES = {"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"}
MAX_COUNT = 1 << 31
MAX_TOP_LOGPROBS = 100
SEEDS = 1 << 64


def _as_list(value: Any) -> Any:
    """Take one item for a list of one. A comma may be part of a stop string, so text is never split."""
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


def _fresh(seed: Any) -> Any:
    return None if word(seed) == "-1" else seed


def _schema(schema: Any) -> dict[str, Any]:
    is_model = isinstance(schema, type) and issubclass(schema, pydantic.BaseModel)
    return as_object(schema.model_json_schema() if is_model else schema, "json_schema")


def _tool_choice(choice: Any) -> Any:
    is_name = isinstance(choice, str) and not choice.startswith("{")
    return choice if is_name else as_json(choice, "tool_choice")


def _template_args(given: Any) -> dict[str, Any]:
    variables = as_object(given, "template_args")
    if taken := _OUR_VARIABLES & variables.keys():
        raise StrataError(f"template_args cannot set {min(taken)}")
    try:
        datetime.datetime.fromisoformat(variables.get("date", "2000-01-01"))
    except (TypeError, ValueError):
        date = brief(variables["date"])
        raise StrataError(f"template_args has the date {date}; write it as 2026-01-31") from None
    return variables


_Stops = Annotated[
    tuple[Annotated[StrictStr, Field(min_length=1, max_length=_MAX_STOP_LENGTH)], ...],
    Field(max_length=_MAX_STOPS),
    BeforeValidator(_as_list),
    expecting(
        f"a string that is not empty, of up to {_MAX_STOP_LENGTH} characters, or a list of up to {_MAX_STOPS}"
    ),
]
_Interventions = Annotated[
    tuple[InstanceOf[Steer] | InstanceOf[Ablate], ...],
    Field(max_length=MAX_ITEMS),
    BeforeValidator(_as_list),
    expecting(f"a list of up to {MAX_ITEMS:,} of strata_jax.Steer and strata_jax.Ablate"),
]
_Share = Annotated[float, between(0, 1)]
_Penalty = Annotated[float, between(-100, 100)]
_Count = Annotated[int, between(0, MAX_COUNT)]
_Seed = Annotated[Maybe[Annotated[int, between(0, SEEDS - 1)]], BeforeValidator(_fresh)]
_Source = Annotated[
    Annotated[StrictStr, Field(max_length=_MAX_GRAMMAR)] | None,
    expecting(f"text of up to {_MAX_GRAMMAR:,} characters"),
]

# These are copied into plain JSON data, by functions that word their own errors.
_COPIERS = {
    "tools": messages.definitions,
    "tool_choice": _tool_choice,
    "json_schema": _schema,
    "template_args": _template_args,
}


@validated
class Options:
    """The keywords of one request."""

    max_tokens: _Count = key(256, "most tokens to generate")
    min_tokens: _Count = key(0, "no end token or stop string counts before so many")
    temperature: Annotated[float, between(0, 1000)] = key(0.0, "0 is greedy")
    top_k: Annotated[int, between(0, 1 << 24)] = key(0, "keep the k likeliest tokens; 0 keeps all")
    top_p: _Share = key(1.0, "keep the likeliest tokens up to this total")
    min_p: _Share = key(0.0, "drop tokens below this share of the likeliest")
    seed: _Seed = key(0, "of the sampling noise; -1 draws a fresh one")
    repetition_penalty: Annotated[float, between(0.01, 100)] = key(
        1.0, "on tokens of the prompt and the answer"
    )
    presence_penalty: _Penalty = key(0.0, "on tokens that the answer has")
    frequency_penalty: _Penalty = key(0.0, "for each time the answer has a token")
    stop: _Stops = key((), "end the answer before this text; may be repeated")
    stop_ids: Maybe[Listed[_Count]] = key(None, "more end tokens, such as 1,2")
    raw: Boolean = key(False, "skip the chat template")
    continue_final_message: Boolean = key(False, "go on with the last message, which is the assistant's")
    thinking: MaybeBoolean = key(None, "tell the template whether to think")
    reasoning_effort: Choice[Effort] | None = key(None, "none, minimal, low, medium, high, xhigh or max")
    thinking_budget: Maybe[_Count] = key(None, "most tokens of thinking")
    template_args: Any = key(None, "a JSON object of more variables for the template")
    tools: Any = key(None, "a JSON list of functions that the model may call")
    tool_choice: Any = key("auto", "auto, none, required or a tool's name")
    parallel_tool_calls: Boolean = key(True, "allow several calls in one answer")
    json_schema: Any = key(None, "hold the answer to this JSON schema")
    regex: _Source = key(None, "hold the answer to this regular expression")
    grammar: _Source = key(None, "hold the answer to this grammar, in GBNF or Lark")
    top_logprobs: Annotated[int, between(0, MAX_TOP_LOGPROBS)] = key(0, "give the likeliest at each step")
    ignore_eos: Boolean = key(False, "go on after an end token")
    logits_processor: Annotated[LogitsProcessor | None, expecting("a function of (token_ids, logits)")] = None
    intervene: _Interventions = ()

    def __post_init__(self) -> None:
        for name, copied in _COPIERS.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, copied(value))
        formats, toolbox = self.response_format.names, self.toolbox
        if len(formats) > 1:
            raise StrataError(f"give only one of {' and '.join(formats)}")
        if self.ignore_eos and (formats or toolbox):
            constraint = formats[0] if formats else "tools"
            raise StrataError(f"ignore_eos excludes {constraint}, since a grammar ends the answer")
        if self.continue_final_message and self.has_set_start:
            raise StrataError(
                "a last message of the assistant's cannot be continued under a format or a forced tool"
            )

    @property
    def response_format(self) -> ResponseFormat:
        return ResponseFormat(self.json_schema, self.regex, self.grammar)

    @functools.cached_property
    def toolbox(self) -> messages.Toolbox | None:
        """The tools that may be called, and whether one must be; None if there are no tools."""
        choice = "auto" if self.tool_choice is None else self.tool_choice
        return messages.toolbox_of(self.tools or (), choice, parallel=self.parallel_tool_calls)

    @property
    def has_set_start(self) -> bool:
        """Whether a grammar says how the answer begins."""
        return bool(self.response_format.names or (self.toolbox and self.toolbox.must_call))

    @property
    def wants_thinking(self) -> Any:
        """Whether thinking is turned on or off. None leaves it to the template."""
        if self.thinking is not None:
            return self.thinking
        if "enable_thinking" in (self.template_args or {}):
            return self.template_args["enable_thinking"]
        return False if self.reasoning_effort == "none" else None

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the options, without the seed and any code. It is cached, since tools can be megabytes."""
        return hashlib.sha256(ascii(plain_data(self) | {"seed": None}).encode()).hexdigest()

    def replace(self, /, **keywords: Any) -> Self:
        """A copy with a user's keywords, in any of their spellings."""
        return dataclasses.replace(self, **by_field(self, keywords, "option"))


def plain_data(options: Options) -> dict[str, Any]:
    """The options as a dict, without those that hold code or arrays, which are neither saved nor printed."""
    names = (field.name for field in dataclasses.fields(options))
    return {name: getattr(options, name) for name in names if name not in ("logits_processor", "intervene")}


def with_seed(options: Options, seed: int) -> Options:
    """A copy with another seed. Unlike `replace`, it neither checks nor copies the rest again."""
    other = copy.copy(options)
    vars(other).update(seed=seed % SEEDS, digest=options.digest)
    return other
