"""The fields that all the protocols take or refuse: their own common ones, llama.cpp's, vLLM's and agents'."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeGuard

import jax.numpy as jnp
import numpy as np
import pydantic
from pydantic import AliasChoices, Field, StrictBool, StrictInt

from strata_jax.api.options import SEEDS, LogitsProcessor
from strata_jax.base import pacing
from strata_jax.base.errors import StrataError, brief
from strata_jax.base.stored import Items
from strata_jax.server.exchange import Job, Json, Served
from strata_jax.text.calls.schemas import literal
from strata_jax.text.tokenizer import checked_ids

OFF: tuple[Any, ...] = (0, "", [], {})  # false equals 0
_SAMPLERS = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]

# The fields that are refused, each with the values that are still taken: its own server's default, and any that
# ask for what is done here.
_OF_OPENAI = {
    **dict.fromkeys(["audio", "moderation", "suffix", "functions"], OFF),
    "function_call": ("none", "auto"),
    "modalities": (["text"], []),
    "web_search_options": (),
}
_OF_ANTHROPIC = {**dict.fromkeys(["container", "mcp_servers", "thread"], OFF), "compaction": ()}
_OF_VLLM = {
    **dict.fromkeys(["use_beam_search", "include_stop_str_in_output", "truncate_prompt_tokens"], OFF),
    **dict.fromkeys(["allowed_token_ids", "bad_words", "logits_processors", "repetition_detection"], OFF),
    **dict.fromkeys(["chat_template", "prompt_embeds", "structural_tag", "guided_whitespace_pattern"], OFF),
    **dict.fromkeys(["logprob_token_ids", "return_token_ids", "return_tokens_as_token_ids"], OFF),
    **dict.fromkeys(["return_prompt_text", "watermarking", "vllm_xargs"], OFF),
    "prompt_logprobs": (),
    "length_penalty": (1,),
    "include_reasoning": (True,),
}
_OF_LLAMA_CPP = {
    **dict.fromkeys(["xtc_probability", "dynatemp_range", "dry_multiplier", "mirostat", "n_indent"], OFF),
    **dict.fromkeys(["n_probs", "post_sampling_probs", "return_tokens", "lora", "generation_prompt"], OFF),
    **dict.fromkeys(["grammar_lazy", "grammar_triggers", "reasoning_budget_message"], OFF),
    **dict.fromkeys(["typical_p", "typ_p", "tfs_z", "parse_tool_calls"], (1,)),
    **dict.fromkeys(["top_n_sigma", "t_max_predict_ms"], (-1, 0)),
    "adaptive_target": (-1,),
    "min_keep": (0, 1),
    "samplers": (_SAMPLERS,),
    "reasoning_format": ("auto", "deepseek"),
}
UNSUPPORTED: dict[str, tuple[Any, ...]] = _OF_OPENAI | _OF_ANTHROPIC | _OF_VLLM | _OF_LLAMA_CPP

STATEFUL = ("previous_response_id", "conversation", "prompt", "background")  # fields of /v1/responses
_ADVICE = {"functions": "send them as tools", "function_call": "send it as tool_choice"}
_ADVICE |= dict.fromkeys(STATEFUL, "nothing is stored, so send the whole input")

_MOST_TOKENS = 1 << 31
_MOST_BIASES = 1 << 18
_BARRED = -1e9  # finite, so that a constraint that allows nothing else still has a token

# Without these, Qwen3.6 and GLM drop a tool loop's thinking at the next question, and the whole loop is read again.
TEMPLATE_ARGS = {"preserve_thinking": True, "clear_thinking": False}

BETWEEN_PARTS = "\n\n"  # of one message, in Responses and Messages
Verbosity = Literal["low", "medium", "high"]

_WISHES = {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}


def unsupported(name: str, advice: str | None = None) -> StrataError:
    """The error for a field that would change the answer in a way that is not done here."""
    return StrataError(f"{name} is not supported; {advice or _ADVICE.get(name, 'leave it out')}")


def left_out(tool_type: str) -> str:
    """The warning for a tool that its provider would run. It is not refused, since agents list such tools always."""
    return f"the tool {brief(tool_type)} is not offered to the model, since this server runs no tools"


def without_nulls(*layers: Mapping[str, Any]) -> Json:
    """The values that are not None. Those of a later mapping replace those of an earlier one."""
    return {name: value for layer in layers for name, value in layer.items() if value is not None}


def tool_function(name: str, description: str, parameters: Json | None, *, strict: bool) -> Json:
    """A tool as the engine takes it."""
    schema = parameters or {"type": "object", "properties": {}}
    return without_nulls(
        {"name": name, "description": description, "parameters": schema, "strict": strict or None}
    )


def named(*names: str) -> Any:
    """An optional field that clients call by any of these names."""
    return Field(None, validation_alias=AliasChoices(*names))


class RequestModel(pydantic.BaseModel):
    """Part of a request. A null is as good as no field. Unknown ones are ignored, unless `unsupported`."""

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {}  # each with the values that change nothing

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_supported(cls, given: Any) -> Any:
        pacing.checkpoint()
        if not isinstance(given, dict):
            return given
        for name, harmless in cls.unsupported.items():
            if given.get(name) is not None and given[name] not in harmless:
                raise unsupported(name)
        return without_nulls(given)


def _as_pairs(bias: Any) -> Any:
    return list(bias.items()) if isinstance(bias, dict) else bias


# llama.cpp's clients send pairs, in which text stands for its tokens, and false bars them.
_Token = Annotated[int | Annotated[str, Field(max_length=64)], Field(union_mode="left_to_right")]
_Bias = Annotated[
    Items[tuple[_Token, StrictBool | Annotated[float, Field(ge=-100, le=100)]]],
    Field(max_length=_MOST_BIASES),
    pydantic.BeforeValidator(_as_pairs),
]


def _biased(bias: list[tuple[int | str, bool | float]], served: Served) -> LogitsProcessor:
    """The logits processor that applies a `logit_bias`."""
    tokenizer, added = served.tokenizer, np.zeros(served.vocabulary, np.float32)
    for token, amount in bias:
        pacing.checkpoint()
        ids = tokenizer.encode(token) if isinstance(token, str) else checked_ids([token], len(added))
        added[ids] += _BARRED if amount is False else amount
    return lambda _, logits: jnp.add(logits, added)


def _is_set(number: int | None) -> TypeGuard[int]:
    """Whether a number is given. Other servers write -1 for no limit, and for no seed."""
    return number is not None and number != -1


def schema_of(wanted: Json | None) -> Any:
    """The JSON schema, if any, in any protocol's description of an answer's format."""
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


class _Format(RequestModel):
    """The fields for an answer's format, in llama.cpp's words or in vLLM's earlier ones."""

    json_schema: Any = named("json_schema", "guided_json")
    regex: Any = named("regex", "guided_regex")
    grammar: Any = named("grammar", "guided_grammar")
    choice: Items[str] | None = named("guided_choice")

    def formats(self) -> list[tuple[str, Any]]:
        """The formats that are given, as options. Some clients always send these fields, and leave them empty."""
        given = [(name, getattr(self, name)) for name in ("json_schema", "regex", "grammar")]
        if self.choice:
            given.append(("grammar", "start: CHOICE\nCHOICE: " + " | ".join(map(literal, self.choice))))
        return [(name, value) for name, value in given if value not in (None, "")]


class _Structured(_Format):
    """vLLM's `structured_outputs`."""

    unsupported: ClassVar = dict.fromkeys(
        ["structural_tag", "whitespace_pattern", "disable_additional_properties"], (False,)
    )
    json_schema: Any = named("json")
    choice: Items[str] | None = None
    json_object: bool = False

    def formats(self) -> list[tuple[str, Any]]:
        return super().formats() + [("json_schema", {"type": "object"})] * self.json_object


class _PlainOptions(RequestModel):
    """The fields that become the engine's options as they are. It checks their values."""

    temperature: Any = None
    top_p: Any = None
    min_p: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    repetition_penalty: Any = named("repetition_penalty", "repeat_penalty")
    ignore_eos: Any = None
    stop_ids: Any = named("stop_ids", "stop_token_ids")
    min_tokens: Any = None
    continue_final_message: Any = None


class GenerationRequest(_Format, _PlainOptions):
    """The fields of every request that generates."""

    unsupported: ClassVar = UNSUPPORTED
    stream: bool = False
    max_tokens: Annotated[int, Field(ge=-1)] | None = named(
        "max_completion_tokens", "max_output_tokens", "n_predict", "max_tokens"
    )
    seed: int | None = None
    stop: str | Items[str] | None = named("stop", "stop_sequences")
    top_k: int | None = None
    logit_bias: _Bias | None = None
    repeat_last_n: StrictInt = -1
    template_args: Json | None = named("chat_template_kwargs", "template_args")
    documents: Items[Json] | None = None
    add_generation_prompt: bool = True
    add_special_tokens: bool | None = None
    thinking_budget: Any = named(
        "thinking_budget", "thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens"
    )
    structured_outputs: _Structured = _Structured()
    cache_prompt: bool = True
    cache_salt: Any = None
    user: Any = None
    safety_identifier: Any = None
    metadata: Any = None

    def _check(self, served: Served, *, is_raw: bool) -> None:
        """Refuses the fields whose effect depends on others."""
        penalizes = (
            self.repetition_penalty not in (None, 1) or self.presence_penalty or self.frequency_penalty
        )
        if self.repeat_last_n not in ((-1,) if penalizes else (-1, 0, 64)):
            raise unsupported("repeat_last_n", "penalties count every token, so send -1")
        if not (self.add_generation_prompt or self.continue_final_message):
            raise unsupported("add_generation_prompt: false", "send continue_final_message with it")
        if is_raw and self.documents:
            raise unsupported("documents", "only a chat template can show them")
        if served.tokenizer.adds_bos and is_raw and self.add_special_tokens is False:
            raise unsupported("add_special_tokens: false", "send token ids, which get no BOS")

    def _tenant(self) -> str:
        """All that says on whose behalf the request is made."""
        user_id = self.metadata.get("user_id") if isinstance(self.metadata, dict) else None
        return json.dumps([self.cache_salt, self.user, self.safety_identifier, user_id])

    def job(self, prompts: list[Any], served: Served, schema: Any = None, **options: Any) -> Job:
        """The job of these fields, with a protocol's own JSON schema and options, where those are not None."""
        self._check(served, is_raw=bool(options.get("raw")))
        formats = self.formats() + self.structured_outputs.formats()
        formats += [] if schema is None else [("json_schema", schema)]
        if any(other != formats[0] for other in formats[1:]):
            raise StrataError(f"give only one format, not {' and '.join(name for name, _ in formats)}")
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        documents = {"documents": self.documents} if self.documents else {}
        common = {name: getattr(self, name) for name in _PlainOptions.model_fields} | {
            "max_tokens": min(self.max_tokens, _MOST_TOKENS) if _is_set(self.max_tokens) else None,
            "thinking_budget": self.thinking_budget if _is_set(self.thinking_budget) else None,
            "seed": self.seed % SEEDS if _is_set(self.seed) else None,
            "stop": None if stops is None else [stop for stop in stops if stop],
            "top_k": None if self.top_k is None else max(self.top_k, 0),
            "logits_processor": _biased(self.logit_bias, served) if self.logit_bias else None,
            "template_args": (self.template_args or {}) | documents,
        }
        given = without_nulls(common, dict(formats), options)
        return Job(prompts, given, stream=self.stream, uses_cache=self.cache_prompt, tenant=self._tenant())


class ReasoningField(RequestModel):
    """OpenAI's `reasoning`, with OpenRouter's switch and budget."""

    unsupported: ClassVar = {"mode": ("standard",), "experimental": ({},)}
    effort: str | None = None
    enabled: bool | None = None
    max_tokens: int | None = None
    context: Literal["auto", "current_turn", "all_turns"] = "auto"

    def options(self) -> dict[str, Any]:
        return {"reasoning_effort": self.effort, "thinking": self.enabled, "thinking_budget": self.max_tokens}


class ThinkingField(RequestModel):
    """Anthropic's `thinking`."""

    type: Literal["enabled", "adaptive", "disabled"] | None = None
    budget_tokens: int | None = None

    def options(self) -> dict[str, Any]:
        is_on = None if self.type is None else self.type != "disabled"
        return {"thinking": is_on, "thinking_budget": self.budget_tokens}


def with_verbosity(messages: list[Json], verbosity: Verbosity) -> list[Json]:
    """End the system prompt with the wish for a verbosity, since no template has a place for it."""
    if verbosity == "medium":
        return messages
    first = next((i for i, each in enumerate(messages) if each.get("role") not in ("system", "developer")), 0)
    return [*messages[:first], {"role": "system", "content": _WISHES[verbosity]}, *messages[first:]]


def without_thinking(messages: list[Json], *, but: int) -> list[Json]:
    """Drop the thinking of all but so many last turns. A turn begins at a user's message."""
    starts = [i for i, message in enumerate(messages) if message["role"] == "user"]
    kept = starts[-but] if len(starts) >= but else 0
    return [message | {"reasoning_content": ""} for message in messages[:kept]] + messages[kept:]
