"""The fields that all the protocols take: their own common ones, and those that llama.cpp and vLLM added."""

from typing import Annotated, Any, TypeGuard

import jax.numpy as jnp
import numpy as np
import pydantic
from pydantic import AliasChoices, Field

from strata_jax.api.options import SEEDS, LogitsProcessor
from strata_jax.base.errors import StrataError
from strata_jax.base.quoting import brief
from strata_jax.server.exchange import Job, Json, Served
from strata_jax.text.tokenizer import checked_ids

_MOST_TOKENS = 1 << 31
_AS_THEY_ARE = {
    "temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty",
    "ignore_eos", "stop_ids", "template_args", "thinking_budget", "json_schema", "regex", "grammar",
}  # fmt: skip


def named(*names: str) -> Any:
    """An optional field that clients call by any of these names."""
    return Field(None, validation_alias=AliasChoices(*names))


class Fields(pydantic.BaseModel):
    """Unknown fields are ignored, and a null is as good as no field."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}


def _biased(bias: dict[int, float], vocabulary: int) -> LogitsProcessor:
    added = np.zeros(vocabulary, np.float32)
    added[checked_ids(list(bias), vocabulary)] = list(bias.values())
    return lambda _, logits: jnp.add(logits, added)


def _is_set(number: int | None) -> TypeGuard[int]:
    """Other servers write -1 for no limit, and for no seed."""
    return number is not None and number != -1


def schema_of(wanted: Json | None) -> Any:
    """From any protocol's description of an answer's format."""
    match wanted:
        case None | {"type": "text"}:
            return None
        case {"type": "json_schema" | "json_object", "schema": schema}:
            return schema
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            return schema
        case {"type": "json_object"}:
            return {"type": "object"}
    raise StrataError(
        f"a format must be text, json_object, or json_schema with a schema, not {brief(wanted)}"
    )


class Sampled(Fields):
    """The engine checks the values that are passed on to it."""

    stream: bool = False
    max_tokens: Annotated[int, Field(ge=-1)] | None = named(
        "max_completion_tokens", "max_output_tokens", "max_tokens"
    )
    seed: int | None = None
    stop: str | list[str] | None = named("stop", "stop_sequences")
    top_k: int | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    cache_prompt: bool = True
    temperature: Any = None
    top_p: Any = None
    min_p: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    repetition_penalty: Any = named("repetition_penalty", "repeat_penalty")
    ignore_eos: Any = None
    stop_ids: Any = named("stop_ids", "stop_token_ids")
    template_args: Json | None = named("chat_template_kwargs", "template_args")
    thinking_budget: Any = None
    json_schema: Any = None
    regex: Any = None
    grammar: Any = None

    def job(self, prompts: list[Any], served: Served, **options: Any) -> Job:
        """With the protocol's own options, where they are not None."""
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        common = {name: getattr(self, name) for name in _AS_THEY_ARE} | {
            "max_tokens": min(self.max_tokens, _MOST_TOKENS) if _is_set(self.max_tokens) else None,
            "seed": self.seed % SEEDS if _is_set(self.seed) else None,
            "stop": None if stops is None else [stop for stop in stops if stop],
            "top_k": None if self.top_k is None else max(self.top_k, 0),
            "logits_processor": _biased(self.logit_bias, served.vocabulary) if self.logit_bias else None,
        }
        own = {name: value for name, value in options.items() if value is not None}
        return Job(prompts, common | own, stream=self.stream, uses_cache=self.cache_prompt)
