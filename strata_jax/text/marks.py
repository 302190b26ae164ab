"""Keeping a user's text from becoming special tokens on its way through a chat template.

Each tag in the text is broken by a marker, which the template passes on and the tokenizer drops.
"""

from collections.abc import Callable, Mapping
from typing import Any

from strata_jax.base import pacing
from strata_jax.base.errors import StrataError
from strata_jax.text.messages import Message
from strata_jax.text.thinking import Tags, tags_of
from strata_jax.text.tokenizer import Tokenizer, has_tag, mark_tags

_MARKERS = [chr(code) for code in range(0xFDD0, 0xFDF0)]  # Unicode keeps these for a program's own use
_AS_A_NAME = str.maketrans("- ", "__", "$")  # what Qwen3-Coder's first template does to a key


def _with_strings(value: Any, change: Callable[[str], str], change_key: Callable[[str], str]) -> Any:
    """A copy in plain lists and dicts."""
    pacing.checkpoint()
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {
            change_key(key) if isinstance(key, str) else key: _with_strings(item, change, change_key)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_with_strings(item, change, change_key) for item in value]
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

    _with_strings(given, collect, collect)
    written = "".join(texts)
    for marker in _MARKERS:
        if marker not in written and _escaped(marker) not in written:
            return marker
    raise StrataError("the messages use all of U+FDD0 to U+FDEF, which are not characters")


class Marks:
    """For one prompt, of which `given` is all that the user wrote."""

    def __init__(self, tokenizer: Tokenizer, given: Any) -> None:
        self._tokenizer = tokenizer
        self.marker = _unused_marker(given)
        self.sentinel = 4 * self.marker  # no marking puts so many in a row

    def _text(self, text: str) -> str:
        return mark_tags(self._tokenizer, text, self.marker)

    def _tag_name(self, key: str) -> str:
        names = {key, key.translate(_AS_A_NAME)}
        if any(has_tag(self._tokenizer, f"<{name}></{name}>") for name in names):
            return self.marker.join(["", *key, ""])
        return self._text(key)

    def value(self, value: Any, *, keys_become_tags: bool = False) -> Any:
        """With `keys_become_tags`, the template writes a key such as `think` as `<think>`."""
        return _with_strings(value, self._text, self._tag_name if keys_become_tags else self._text)

    def has_thinking(self, message: Message) -> bool:
        """Whether an assistant's message has thinking, in its own key or at the start of its content."""
        tags = tags_of(self._tokenizer)
        opens_with_it = tags is not None and message["content"].lstrip().startswith(tags.open)
        return message["role"] == "assistant" and ("reasoning_content" in message or opens_with_it)

    def unfinished_thought(self, message: Message) -> Tags | None:
        """The vocabulary's tags, if an assistant's content opens thinking and does not close it."""
        tags = tags_of(self._tokenizer)
        is_open = tags and "reasoning_content" not in message and tags.close not in message["content"]
        return tags if is_open and self.has_thinking(message) else None

    def message(self, message: Message) -> Message:
        """The two tags round an assistant's opening thinking stay tokens."""
        tags = tags_of(self._tokenizer)
        if not (tags and self.has_thinking(message)) or "reasoning_content" in message:
            return self.value(message)
        space, opening, rest = message["content"].partition(tags.open)
        thought, closing, answer = rest.partition(tags.close)
        content = space + opening + self._text(thought) + closing + self._text(answer)
        return self.value({**message, "content": ""}) | {"content": content}

    def restored(self, rendered: str) -> str:
        """With the markers that the template has escaped."""
        return rendered.replace(_escaped(self.marker), self.marker)
