"""From what a user gives as a prompt to token ids."""

from collections.abc import Mapping
from typing import Any

from strata_jax.api.options import Options
from strata_jax.api.runtime import Runtime
from strata_jax.base.errors import StrataError
from strata_jax.text.template import with_bos
from strata_jax.text.tokenizer import checked_ids


def text_ids(runtime: Runtime, text: Any) -> list[int]:
    """Of text with no template, or of ids."""
    if isinstance(text, str):
        return with_bos(runtime.tokenizer, runtime.tokenizer.encode(text)) if text else []
    if isinstance(text, bytes | Mapping):
        raise StrataError(
            f"a prompt is text, a list of messages or a list of token ids, not {type(text).__name__}"
        )
    return checked_ids(text.tolist() if hasattr(text, "tolist") else text, runtime.vocabulary)


def prompt_ids(runtime: Runtime, prompt: Any, options: Options) -> list[int]:
    if isinstance(prompt, str) and not options.raw:
        if not prompt.strip():
            raise StrataError("the prompt is empty")
        if not runtime.template.source:
            runtime.notes.differs("the model has no chat template, so prompts are used as they are")
            return text_ids(runtime, prompt)
        prompt = [{"role": "user", "content": prompt}]
    if not (isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)):
        return text_ids(runtime, prompt)
    if options.raw:
        raise StrataError("messages need the chat template, so raw must be off")
    return runtime.template.encode(prompt, thinking=options.thinking)
