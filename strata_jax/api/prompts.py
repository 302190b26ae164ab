"""From what a user gives as a prompt to token ids."""

import itertools
from collections.abc import Iterable, Mapping, Sized
from typing import Any

from strata_jax.api.options import Options
from strata_jax.api.runtime import Runtime
from strata_jax.base.errors import StrataError
from strata_jax.text.template import check_size, with_bos
from strata_jax.text.tokenizer import checked_ids, encode_marked, too_long


def text_ids(runtime: Runtime, text: str, context: int | None = None) -> list[int]:
    """Of text with no template."""
    tokenizer = runtime.tokenizer
    return with_bos(tokenizer, encode_marked(tokenizer, text, marker="", context=context)) if text else []


def _given_ids(runtime: Runtime, ids: Any) -> list[int]:
    """No more of them are read than can fit."""
    context = runtime.context
    if isinstance(ids, bytes | bytearray | Mapping):
        raise StrataError(
            f"a prompt is text, a list of messages or a list of token ids, not {type(ids).__name__}"
        )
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


def prompt_ids(runtime: Runtime, prompt: Any, options: Options) -> list[int]:
    """They fit the context."""
    if isinstance(prompt, str) and not options.raw:
        if not prompt.strip():
            raise StrataError("the prompt is empty")
        if not runtime.template.source:
            runtime.notes.differs("the model has no chat template, so prompts are used as they are")
            return plain_ids(runtime, prompt)
        prompt = [{"role": "user", "content": prompt}]
    if not (isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)):
        return plain_ids(runtime, prompt)
    if options.raw:
        raise StrataError("messages need the chat template, so raw must be off")
    ids = runtime.template.encode(prompt, thinking=options.thinking, context=runtime.context)
    runtime.check_length(ids)
    return ids
