"""The fields of other servers that would change an answer, and that are not honoured here."""

from collections.abc import Mapping
from typing import Any

from strata_jax.base.errors import StrataError
from strata_jax.base.quoting import brief

_OFF: tuple[Any, ...] = (0, "", [], {})  # false equals 0
_SAMPLERS = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]

# Each has the values that are taken: its own server's default, and any that ask for what is done here.
_OF_OPENAI = {
    **dict.fromkeys(["audio", "moderation", "suffix", "functions"], _OFF),
    "function_call": ("none", "auto"),
    "modalities": (["text"], []),
    "web_search_options": (),
}
_OF_ANTHROPIC = {**dict.fromkeys(["container", "mcp_servers", "thread"], _OFF), "compaction": ()}
_OF_VLLM = {
    **dict.fromkeys(["use_beam_search", "include_stop_str_in_output", "truncate_prompt_tokens"], _OFF),
    **dict.fromkeys(["allowed_token_ids", "bad_words", "logits_processors", "repetition_detection"], _OFF),
    **dict.fromkeys(["chat_template", "prompt_embeds", "structural_tag", "guided_whitespace_pattern"], _OFF),
    **dict.fromkeys(["logprob_token_ids", "return_token_ids", "return_tokens_as_token_ids"], _OFF),
    **dict.fromkeys(["return_prompt_text", "watermarking", "vllm_xargs"], _OFF),
    "prompt_logprobs": (),
    "length_penalty": (1,),
    "include_reasoning": (True,),
}
_OF_LLAMA_CPP = {
    **dict.fromkeys(["xtc_probability", "dynatemp_range", "dry_multiplier", "mirostat", "n_indent"], _OFF),
    **dict.fromkeys(["n_probs", "post_sampling_probs", "return_tokens", "lora", "generation_prompt"], _OFF),
    **dict.fromkeys(["grammar_lazy", "grammar_triggers", "reasoning_budget_message"], _OFF),
    **dict.fromkeys(["typical_p", "typ_p", "tfs_z", "parse_tool_calls"], (1,)),
    **dict.fromkeys(["top_n_sigma", "t_max_predict_ms"], (-1, 0)),
    "adaptive_target": (-1,),
    "min_keep": (0, 1),
    "samplers": (_SAMPLERS,),
    "reasoning_format": ("auto", "deepseek"),
}
UNSUPPORTED: Mapping[str, tuple[Any, ...]] = _OF_OPENAI | _OF_ANTHROPIC | _OF_VLLM | _OF_LLAMA_CPP

_ADVICE = {"functions": "send them as tools", "function_call": "send it as tool_choice"}


def unsupported(name: str, advice: str | None = None) -> StrataError:
    return StrataError(f"{name} is not supported; {advice or _ADVICE.get(name, 'leave it out')}")


def left_out(tool_type: str) -> str:
    """Agents list such tools whatever the server, so they get a warning and no refusal."""
    return f"the tool {brief(tool_type)} is not offered to the model, since this server runs no tools"


def check(given: Mapping[str, Any], table: Mapping[str, tuple[Any, ...]]) -> None:
    for name, harmless in table.items():
        if given.get(name) is not None and given[name] not in harmless:
            raise unsupported(name)
