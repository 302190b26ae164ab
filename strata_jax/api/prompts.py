"""From what a user gives as a prompt to token ids."""

import itertools
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any

import jax
import numpy as np

from strata_jax.api.options import Options, wants_thinking
from strata_jax.api.runtime import Runtime
from strata_jax.base.errors import StrataError, brief
from strata_jax.base.settings import MAX_ITEMS
from strata_jax.text import sandbox
from strata_jax.text.json_values import check_size
from strata_jax.text.messages import is_message
from strata_jax.text.template import ChatTemplate, with_bos
from strata_jax.text.tokenizer import checked_ids, encode_marked, too_long

_TRACED = "an engine's calls cannot be traced; `strata_jax.forward(engine.params, token_ids)` can"


def text_ids(runtime: Runtime, text: str, context: int | None = None) -> list[int]:
    """Of text with no template."""
    if not text:
        return []
    tokenizer = runtime.tokenizer
    return with_bos(tokenizer, encode_marked(tokenizer, text, marker="", context=context))


def _given_ids(runtime: Runtime, ids: Any) -> list[int]:
    """No more of them are read than can fit."""
    context = runtime.context
    if isinstance(ids, bytes | bytearray | Mapping):
        raise StrataError(
            f"a prompt is text, a list of messages or a list of token ids, not {type(ids).__name__}"
        )
    if isinstance(ids, jax.core.Tracer):
        raise StrataError(_TRACED)
    if getattr(ids, "ndim", 1) != 1:
        raise StrataError(f"token ids must be a flat list of integers, not an array of shape {ids.shape}")
    has_length = isinstance(ids, Sized) and not isinstance(ids, range)  # whose length may overflow
    if has_length and len(ids) > context:
        raise too_long(len(ids), context)
    if not has_length and isinstance(ids, Iterable):
        ids = list(itertools.islice(ids, context + 1))
        if len(ids) > context:
            raise too_long(f"more than {context}", context)
    return checked_ids(ids.tolist() if hasattr(ids, "tolist") else ids, runtime.vocabulary)


def plain_ids(runtime: Runtime, prompt: Any) -> list[int]:
    """Of text with no template, or of ids. They fit the context."""
    if isinstance(prompt, str):
        check_size(len(prompt))
        ids = text_ids(runtime, prompt, runtime.context)
    else:
        ids = _given_ids(runtime, prompt)
    runtime.check_length(ids)
    return ids


def continuation_ids(runtime: Runtime, continuation: Any) -> list[int]:
    """Of text, which gets no BOS, or of ids."""
    if not isinstance(continuation, str):
        return _given_ids(runtime, continuation)
    check_size(len(continuation))
    return encode_marked(runtime.tokenizer, continuation, marker="", context=runtime.context)


def listed(several: Any, what: str) -> list[Any]:
    """No more of them are read than are allowed."""
    is_one = isinstance(several, str | bytes | Mapping) or getattr(several, "ndim", 1) == 0
    if is_one or not isinstance(several, Iterable):
        raise StrataError(f"{what} must be a list, not {brief(several)}")
    if isinstance(several, jax.core.Tracer):
        raise StrataError(_TRACED)
    with jax.transfer_guard("allow"):  # in one piece, since taking each row of a JAX array runs a program
        several = np.asarray(several) if isinstance(several, jax.Array) else several
    items = list(itertools.islice(several, MAX_ITEMS + 1))
    if len(items) > MAX_ITEMS:
        raise StrataError(f"one call takes up to {MAX_ITEMS:,} {what}")
    return items


def are_messages(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and is_message(prompt[0])


def template_for(runtime: Runtime, options: Options) -> ChatTemplate:
    return runtime.template.for_tools if options.tools else runtime.template


def _variables(runtime: Runtime, options: Options) -> dict[str, Any]:
    """For the template."""
    dialect, variables = template_for(runtime, options).dialect, dict(options.template_args or {})
    if "date" in variables:
        variables[sandbox.DATE] = variables.pop("date")
    if (thinking := wants_thinking(options)) is not None:
        variables["enable_thinking"] = thinking
    if options.reasoning_effort not in (None, "none"):
        if not dialect.uses("reasoning_effort"):
            runtime.notes.mention("the chat template has no use for reasoning_effort")
        variables["reasoning_effort"] = dialect.effort(options.reasoning_effort)
    if options.tools:
        variables["tools"] = dialect.habits.fitted_tools(options.tools)
    return variables


def message_ids(
    runtime: Runtime,
    messages: Sequence[Any],
    options: Options,
    *,
    reply: bool = True,
    limit: int | None = None,
) -> list[int]:
    """With `reply`, they end with the start of the assistant's turn.

    Messages far longer than `limit` tokens, which by default is the context, are refused before they are all encoded.
    """
    variables = _variables(runtime, options) | {"add_generation_prompt": reply}
    return template_for(runtime, options).encode(
        messages, variables, context=limit or runtime.context, continues=options.continue_final_message
    )


def prompt_ids(runtime: Runtime, prompt: Any, options: Options) -> list[int]:
    """They fit the context."""
    if isinstance(prompt, str) and not options.raw:
        if not prompt.strip():
            raise StrataError("the prompt is empty")
        if not (runtime.template.source or options.tools):
            runtime.notes.differs("the model has no chat template, so prompts are used as they are")
            return plain_ids(runtime, prompt)
        prompt = [{"role": "user", "content": prompt}]
    if not are_messages(prompt):
        if options.continue_final_message:
            raise StrataError("continue_final_message needs messages, and the chat template")
        return plain_ids(runtime, prompt)
    if options.raw:
        raise StrataError("messages need the chat template, so raw must be off")
    ids = message_ids(runtime, prompt, options)
    runtime.check_length(ids)
    return ids
