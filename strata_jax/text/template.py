"""The chat template of a GGUF file, rendered in a sandbox."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jinja2

from strata_jax.base.errors import StrataError
from strata_jax.base.quoting import brief
from strata_jax.text import sandbox
from strata_jax.text.budget import size_of
from strata_jax.text.tokenizer import Tokenizer, encode_marked, file_name, mark_controls

Message = Mapping[str, Any]

MAX_PROMPT = 1 << 24  # characters of text, or of all the messages
_LONGEST_CAUSE = 1000
_MARKERS = [chr(code) for code in range(0xFDD0, 0xFDF0)]  # Unicode keeps these for a program's own use


def check_size(size: int) -> None:
    if size > MAX_PROMPT:
        raise StrataError(f"the prompt has more than the limit of {MAX_PROMPT:,} characters; shorten it")


def _checked_size(messages: Sequence[Message]) -> int:
    try:
        size = size_of(messages, MAX_PROMPT)
    except (ValueError, RecursionError) as error:  # also from the `repr` of some other object
        raise StrataError(f"the messages cannot be used: {error}") from None
    check_size(size)
    for message in messages:
        if not (
            isinstance(message, Mapping) and isinstance(message.get("role"), str) and "content" in message
        ):
            raise StrataError(f"a message needs a role and content, but one is {brief(message)}")
    return size


def _with_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of plain lists and dicts."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {
            change(key) if isinstance(key, str) else key: _with_strings(item, change)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_with_strings(item, change) for item in value]
    if isinstance(value, bytes | bytearray | memoryview):
        raise StrataError(f"a message holds text, not {type(value).__name__}; decode it first")
    return value


def _unused_marker(messages: Sequence[Message]) -> str:
    texts: list[str] = []

    def collect(text: str) -> str:
        texts.append(text)
        return text

    _with_strings(messages, collect)
    written = "".join(texts)
    for marker in _MARKERS:
        if marker not in written:
            return marker
    raise StrataError("the messages use all of U+FDD0 to U+FDEF, which are not characters")


class ChatTemplate:
    """Compiled at first use, so that a broken template does not stop raw prompts."""

    def __init__(self, source: str | None, tokenizer: Tokenizer) -> None:
        self.source = source
        self._tokenizer = tokenizer

    @functools.cached_property
    def _template(self) -> jinja2.Template:
        return sandbox.compiled(self.source or "")

    def render(self, messages: Sequence[Message], *, thinking: bool | None = None, reply: bool = True) -> str:
        return self._render(messages, _checked_size(messages), thinking=thinking, reply=reply)

    def _render(self, messages: Sequence[Message], size: int, *, thinking: bool | None, reply: bool) -> str:
        if not self.source:
            raise StrataError("the model has no chat template; give plain text with --raw (raw=True)")
        tokenizer = self._tokenizer
        names: dict[str, Any] = {"messages": messages, "add_generation_prompt": reply}
        names |= {} if thinking is None else {"enable_thinking": thinking}
        for name, token in [("bos_token", tokenizer.bos_id), ("eos_token", tokenizer.eos_id)]:
            names[name] = "" if token is None else tokenizer.decode([token])
        try:
            return sandbox.rendered(self._template, names, size)
        except Exception as error:  # a template is a program, and can raise anything
            cause = " ".join(str(error)[:_LONGEST_CAUSE].split()) or type(error).__name__
            raise StrataError(
                f"{file_name(tokenizer)}'s chat template failed: {cause}; --raw (raw=True) skips it"
            ) from None

    def encode(
        self,
        messages: Sequence[Message],
        *,
        thinking: bool | None = None,
        reply: bool = True,
        context: int | None = None,
    ) -> list[int]:
        """Only the template writes control tokens: in a message, `<|im_end|>` is plain text."""
        tokenizer, size = self._tokenizer, _checked_size(messages)
        messages = list(messages)
        marker = _unused_marker(messages)
        marked = _with_strings(messages, lambda text: mark_controls(tokenizer, text, marker))
        text = self._render(marked, size, thinking=thinking, reply=reply)
        return with_bos(tokenizer, encode_marked(tokenizer, text, marker, context))


def with_bos(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    """Exactly one BOS for a model that wants it, whether or not the text had one."""
    if tokenizer.adds_bos and tokenizer.bos_id is not None and ids[:1] != [tokenizer.bos_id]:
        return [tokenizer.bos_id, *ids]
    return ids
