"""The text side of a loaded model, and turning what a user gives as a prompt into token ids."""

import itertools
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import jax
import numpy as np

from strata_jax.api.options import Options
from strata_jax.base.errors import StrataError, brief
from strata_jax.base.notices import Notices
from strata_jax.base.settings import MAX_ITEMS
from strata_jax.text.constraints import Constraints
from strata_jax.text.json_values import check_size
from strata_jax.text.messages import is_message
from strata_jax.text.template import ChatTemplate, with_bos
from strata_jax.text.tokenizer import Tokenizer, checked_ids, too_long

_TRACED = "an engine's calls cannot be traced; `strata_jax.forward(engine.params, token_ids)` can"


class TextSide(NamedTuple):
    """All that prompts and the rules of answers need of a model. It has no weights, devices or loop."""

    tokenizer: Tokenizer
    template: ChatTemplate
    constraints: Constraints
    notes: Notices
    vocabulary: int  # rows of the embedding, which may be more than the tokenizer's tokens
    context: int


def check_length(text: TextSide, ids: Sequence[int]) -> None:
    if not ids:
        raise StrataError("the prompt is empty")
    if len(ids) > text.context:
        raise too_long(len(ids), text.context)


def text_ids(text: TextSide, string: str, context: int | None = None) -> list[int]:
    """Encode a string with no template, and with a BOS if the tokenizer adds one."""
    if not string:
        return []
    return with_bos(text.tokenizer, text.tokenizer.codec.encode(string, context=context))


def _given_ids(text: TextSide, ids: Any) -> list[int]:
    """Check a user's token ids, reading no more of them than can fit."""
    context = text.context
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
    return checked_ids(ids.tolist() if hasattr(ids, "tolist") else ids, text.vocabulary)


def plain_ids(text: TextSide, prompt: Any) -> list[int]:
    """The ids of a prompt that is a string or ids, with no template. They fit the context."""
    if isinstance(prompt, str):
        check_size(len(prompt))
        ids = text_ids(text, prompt, text.context)
    else:
        ids = _given_ids(text, prompt)
    check_length(text, ids)
    return ids


def continuation_ids(text: TextSide, continuation: Any) -> list[int]:
    """The ids of a continuation that is a string, which gets no BOS, or ids."""
    if not isinstance(continuation, str):
        return _given_ids(text, continuation)
    check_size(len(continuation))
    return text.tokenizer.codec.encode(continuation, context=text.context)


def listed(several: Any, what: str, most: int = MAX_ITEMS) -> list[Any]:
    """A user's iterable as a list. No more items are read than are allowed."""
    is_one = isinstance(several, str | bytes | Mapping) or getattr(several, "ndim", 1) == 0
    if is_one or not isinstance(several, Iterable):
        raise StrataError(f"{what} must be a list, not {brief(several)}")
    if isinstance(several, jax.core.Tracer):
        raise StrataError(_TRACED)
    with jax.transfer_guard("allow"):  # in one piece, since taking each row of a JAX array runs a program
        several = np.asarray(several) if isinstance(several, jax.Array) else several
    items = list(itertools.islice(several, most + 1))
    if len(items) > most:
        raise StrataError(f"one call takes up to {most:,} {what}")
    return items


def are_messages(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and is_message(prompt[0])


def template_for(text: TextSide, options: Options) -> ChatTemplate:
    return text.template.for_tools if options.tools else text.template


def _variables(text: TextSide, options: Options) -> dict[str, Any]:
    """The variables that the options give to the chat template."""
    dialect, variables = template_for(text, options).dialect, dict(options.template_args or {})
    if (thinking := options.wants_thinking) is not None:
        variables["enable_thinking"] = thinking
    if options.reasoning_effort not in (None, "none"):
        if not dialect.uses("reasoning_effort"):
            text.notes.mention("the chat template has no use for reasoning_effort")
        variables["reasoning_effort"] = dialect.effort(options.reasoning_effort)
    if options.tools:
        variables["tools"] = dialect.quirks.fitted_tools(options.tools)
    return variables


def message_ids(
    text: TextSide,
    messages: Sequence[Any],
    options: Options,
    *,
    reply: bool = True,
    limit: int | None = None,
) -> list[int]:
    """Render and encode messages. With `reply`, the ids end with the start of the assistant's turn.

    Messages far longer than `limit` tokens, which by default is the context, are refused before they are all encoded.
    """
    variables = _variables(text, options) | {"add_generation_prompt": reply}
    return template_for(text, options).encode(
        messages, variables, context=limit or text.context, continues=options.continue_final_message
    )


def prompt_ids(text: TextSide, prompt: Any, options: Options) -> list[int]:
    """The ids that `generate` reads for a prompt of any kind. They fit the context."""
    if isinstance(prompt, str) and not options.raw:
        if not prompt.strip():
            raise StrataError("the prompt is empty")
        if not (text.template.source or options.tools):
            text.notes.differs("the model has no chat template, so prompts are used as they are")
            return plain_ids(text, prompt)
        prompt = [{"role": "user", "content": prompt}]
    if not are_messages(prompt):
        if options.continue_final_message:
            raise StrataError("continue_final_message needs messages, and the chat template")
        return plain_ids(text, prompt)
    if options.raw:
        raise StrataError("messages need the chat template, so raw must be off")
    ids = message_ids(text, prompt, options)
    check_length(text, ids)
    return ids
