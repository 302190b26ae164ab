"""The chat template of a GGUF file, rendered in a sandbox."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jinja2

from strata_jax.base.errors import StrataError
from strata_jax.text import sandbox
from strata_jax.text.dialect import Dialect
from strata_jax.text.messages import Message, normalized
from strata_jax.text.plain import checked_size
from strata_jax.text.tokenizer import Tokenizer, encode_marked, file_name, mark_controls

_LONGEST_CAUSE = 1000
_MARKERS = [chr(code) for code in range(0xFDD0, 0xFDF0)]  # Unicode keeps these for a program's own use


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


def _escaped(marker: str) -> str:
    """As `repr` writes it, and JSON in ASCII."""
    return ascii(marker)[1:-1]


def _unused_marker(given: Any) -> str:
    texts: list[str] = []

    def collect(text: str) -> str:
        texts.append(text)
        return text

    _with_strings(given, collect)
    written = "".join(texts)
    for marker in _MARKERS:
        if marker not in written and _escaped(marker) not in written:
            return marker
    raise StrataError("the messages use all of U+FDD0 to U+FDEF, which are not characters")


class ChatTemplate:
    """Compiled at first use, so that a broken template does not stop raw prompts."""

    def __init__(
        self, source: str | None, tokenizer: Tokenizer, mention: Callable[[str], None] = lambda _: None
    ) -> None:
        self.source = source
        self._tokenizer, self._mention = tokenizer, mention
        self.dialect = Dialect(source or "", self.render)

    @functools.cached_property
    def _template(self) -> jinja2.Template:
        return sandbox.compiled(self.source or "")

    def render(self, messages: Sequence[Message], /, **variables: Any) -> str:
        """Of messages that are taken as they are."""
        return self._render(messages, variables, checked_size([messages, variables], "the messages"))

    def _render(self, messages: Sequence[Message], variables: Mapping[str, Any], size: int) -> str:
        if not self.source:
            raise StrataError("the model has no chat template; give plain text with --raw (raw=True)")
        tokenizer = self._tokenizer
        names: dict[str, Any] = {"messages": messages, "add_generation_prompt": True}
        for name, token in [("bos_token", tokenizer.bos_id), ("eos_token", tokenizer.eos_id)]:
            names[name] = "" if token is None else tokenizer.decode([token])
        try:
            return sandbox.rendered(self._template, names | dict(variables), size)
        except Exception as error:  # a template is a program, and can raise anything
            cause = " ".join(str(error)[:_LONGEST_CAUSE].split()) or type(error).__name__
            raise StrataError(
                f"{file_name(tokenizer)}'s chat template failed: {cause}; --raw (raw=True) skips it"
            ) from None

    def encode(
        self, messages: Sequence[Any], variables: Mapping[str, Any] = {}, *, context: int | None = None
    ) -> list[int]:
        """Only the template and the model's own calls write control tokens: in a message, `<|im_end|>` is text."""
        tokenizer, dialect = self._tokenizer, self.dialect
        fitted = dialect.habits.fitted_messages(dialect.with_systems_placed(normalized(messages)))
        given = (fitted, variables)
        size = checked_size(given, "the messages")
        dialect.check_roles(fitted)
        if variables.get("tools"):
            dialect.check_tools()
        has_thinking = any("reasoning_content" in message for message in fitted)
        if has_thinking and not dialect.uses("reasoning_content"):
            self._mention("the chat template leaves out the thinking of earlier answers")
        marker = _unused_marker(given)
        marked, marked_variables = _with_strings(given, lambda text: mark_controls(tokenizer, text, marker))
        text = self._render(list(map(dialect.with_calls_written, marked)), marked_variables, size)
        if variables.get("add_generation_prompt", True):
            question = [{"role": "user", "content": "?"}]
            text = dialect.habits.with_turn_opened(
                text, lambda: self._render(question, marked_variables, size)
            )
        text = text.replace(_escaped(marker), marker)
        return with_bos(tokenizer, encode_marked(tokenizer, text, marker, context))


def with_bos(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    """Exactly one BOS for a model that wants it, whether or not the text had one."""
    if tokenizer.adds_bos and tokenizer.bos_id is not None and ids[:1] != [tokenizer.bos_id]:
        return [tokenizer.bos_id, *ids]
    return ids
