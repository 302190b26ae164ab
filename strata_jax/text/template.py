"""The chat template of a GGUF file, rendered so that a user's text never becomes special tokens."""

import datetime
import functools
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import pydantic

from strata_jax.base import pacing
from strata_jax.base.errors import StrataError, TemplateError
from strata_jax.text.dialect import Dialect
from strata_jax.text.json_values import checked_size
from strata_jax.text.messages import Message, normalized
from strata_jax.text.thinking import Tags, tags_of
from strata_jax.text.tokenizer import Tokenizer, too_long
from strata_jax.text.vocabulary import TEMPLATE_KEY, TOOL_TEMPLATE_KEY
from strata_jax.text.worker import MAX_BYTES, WorkerDied, WorkerPool

# A render's CPU time. Real templates search a conversation for each message, so a long one earns more.
_LEAST_SECONDS, _MOST_SECONDS = 2, 60
_CHARACTERS_PER_SECOND = 25_000

_MARKERS = [chr(code) for code in range(0xFDD0, 0xFDF0)]  # Unicode keeps these for a program's own use
_AS_A_NAME = str.maketrans("- ", "__", "$")  # what Qwen3-Coder's first template does to a key

_Render = Callable[..., str]  # of marked messages, and any variables that differ from the prompt's


def _with_strings(value: Any, change: Callable[[str], str], change_key: Callable[[str], str]) -> Any:
    """Return a copy with its strings changed, in plain types that a worker can be sent. Other objects become text."""
    pacing.checkpoint()
    if isinstance(value, str):
        return change(str.__str__(value))
    if isinstance(value, Mapping | pydantic.BaseModel):
        pairs = ((key if isinstance(key, str | int) else str(key), item) for key, item in dict(value).items())
        return {
            _with_strings(key, change_key, change_key): _with_strings(item, change, change_key)
            for key, item in pairs
        }
    if isinstance(value, list | tuple):
        return [_with_strings(item, change, change_key) for item in value]
    if isinstance(value, bytes | bytearray | memoryview):
        raise StrataError(f"a message holds text, not {type(value).__name__}; decode it first")
    if isinstance(value, bool | None):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return change(str(value))


def _escaped(marker: str) -> str:
    """Return a marker as `repr` writes it, and JSON in ASCII."""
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


def _inline_thinking(message: Message, tokenizer: Tokenizer) -> Tags | None:
    """Return the thinking tags if an assistant's content opens with one, and it has no `reasoning_content`."""
    tags, may_have = tags_of(tokenizer), message["role"] == "assistant" and "reasoning_content" not in message
    return tags if tags and may_have and message["content"].lstrip().startswith(tags.open) else None


class Marks:
    """Keeps the user's text in one prompt from becoming special tokens. `given` is all that the user wrote.

    Each tag in the text is broken by a marker, which the template passes on and the tokenizer drops.
    """

    def __init__(self, tokenizer: Tokenizer, given: Any) -> None:
        self._tokenizer = tokenizer
        self.marker = _unused_marker(given)
        self.sentinel = 4 * self.marker  # no marking puts so many in a row

    def _text(self, text: str) -> str:
        return self._tokenizer.codec.mark_tags(text, self.marker)

    def _tag_name(self, key: str) -> str:
        names = {key, key.translate(_AS_A_NAME)}
        if any(self._tokenizer.codec.has_tag(f"<{name}></{name}>") for name in names):
            return self.marker.join(["", *key, ""])
        return self._text(key)

    def value(self, value: Any, *, keys_become_tags: bool = False) -> Any:
        """Return a marked copy. With `keys_become_tags`, the template writes a key such as `think` as `<think>`."""
        return _with_strings(value, self._text, self._tag_name if keys_become_tags else self._text)

    def message(self, message: Message) -> Message:
        """Return a marked copy, in which the two tags round an assistant's opening thinking stay tokens."""
        if not (tags := _inline_thinking(message, self._tokenizer)):
            return self.value(message)
        space, opening, rest = message["content"].partition(tags.open)
        thought, closing, answer = rest.partition(tags.close)
        content = space + opening + self._text(thought) + closing + self._text(answer)
        return self.value({**message, "content": ""}) | {"content": content}

    def restored(self, rendered: str) -> str:
        """Put back the markers that the template has escaped."""
        return rendered.replace(_escaped(self.marker), self.marker)


@functools.cache
def _renderers(pid: int) -> WorkerPool:
    """Return the workers that all templates share. They go by process id, so that a forked process has its own."""
    return WorkerPool("strata_jax.text.sandbox")


def _error(owner: str, trouble: str, advice: str) -> TemplateError:
    error = TemplateError(f"{owner}{trouble}; {advice}")
    error.cause = f"the model{trouble}"
    return error


class ChatTemplate:
    """Turns messages into token ids. It is compiled at first use, so a broken template does not stop raw prompts."""

    def __init__(
        self, source: str | None, tokenizer: Tokenizer, mention: Callable[[str], None] = lambda _: None
    ) -> None:
        self.source = source
        self._tokenizer, self._mention = tokenizer, mention
        self.dialect = Dialect(source or "", self._probe)
        self.for_tools = self  # the one for prompts with tools

    @classmethod
    def of(cls, metadata: Mapping[str, Any], tokenizer: Tokenizer, mention: Callable[[str], None]) -> Self:
        """Return a file's template, with the second one that some files have for tools."""
        for_tools = metadata.get(TOOL_TEMPLATE_KEY)
        template = cls(metadata.get(TEMPLATE_KEY) or for_tools, tokenizer, mention)
        if for_tools:
            template.for_tools = cls(for_tools, tokenizer, mention)
        if template.source:
            _renderers(os.getpid()).server.warm_up()  # which gets ready while the weights load
        return template

    def _failure(self, cause: str) -> TemplateError:
        owner = self._tokenizer.vocabulary.file_name
        return _error(owner, f"'s chat template failed: {cause}", "--raw (raw=True) skips it")

    def _run(self, messages: Sequence[Message], variables: Mapping[str, Any], size: int) -> tuple[str, str]:
        """Return the text of plain messages of about `size` characters, and the cause if the template refuses them."""
        if not self.source:
            raise _error("the model", " has no chat template", "give plain text with --raw (raw=True)")
        tokenizer = self._tokenizer
        names: dict[str, Any] = {"messages": messages, "add_generation_prompt": True}
        for name, token in [("bos_token", tokenizer.bos_id), ("eos_token", tokenizer.eos_id)]:
            names[name] = "" if token is None else tokenizer.decode([token])
        names |= variables
        date = names.pop("date", None)
        now = datetime.datetime.fromisoformat(date) if date else datetime.datetime.now()
        seconds = min(_LEAST_SECONDS + size // _CHARACTERS_PER_SECOND, _MOST_SECONDS)
        try:
            return _renderers(os.getpid()).ask((self.source, names, now), seconds)
        except WorkerDied:
            cause = f"it needs more than the limit of {seconds} seconds or {MAX_BYTES >> 20} MiB"
            raise self._failure(cause) from None

    def _probe(self, *messages: Message, **variables: Any) -> str | None:
        """Return the text of a trial conversation, or None if the template refuses it."""
        text, refusal = self._run(messages, variables, size=0)
        return None if refusal else text

    def render(self, messages: Sequence[Message], size: int = 0, /, **variables: Any) -> str:
        """Return the text of plain messages, taken as they are. With their `size`, long ones get more time."""
        text, refusal = self._run(messages, variables, size)
        if refusal:
            raise self._failure(refusal)
        return text

    def encode(
        self,
        messages: Sequence[Any],
        variables: Mapping[str, Any] = {},
        *,
        context: int | None = None,
        continues: bool = False,
    ) -> list[int]:
        """Return a prompt's ids. Only the template and past calls write special tokens; a user's `<think>` is text.

        With `continues`, the prompt ends where the text of the last message does.
        """
        tokenizer, dialect = self._tokenizer, self.dialect
        plain = dialect.with_systems_placed(normalized(messages))
        if context is not None and len(plain) > context:  # each has a token at least
            raise too_long(f"more than {context}", context)
        fitted = dialect.quirks.fitted_messages(plain)
        size = checked_size((fitted, variables), "the messages")
        self._check(fitted, variables)
        marks = Marks(tokenizer, (fitted, variables))
        marked = [dialect.with_calls_written(marks.message(message)) for message in fitted]
        keys_become_tags = bool(variables.get("tools")) and dialect.writes_keys_as_tags
        marked_variables = {
            name: marks.value(value, keys_become_tags=keys_become_tags) for name, value in variables.items()
        }

        def render(some: Sequence[Message], **others: Any) -> str:
            return marks.restored(self.render(some, size, **marked_variables | others))

        if not continues:
            wants_reply = variables.get("add_generation_prompt", True)
            text = self._opened(marked, render) if wants_reply else render(marked)
        elif len(plain) < 2 or plain[-1]["role"] != "assistant" or "tool_calls" in plain[-1]:
            raise StrataError("continue_final_message needs a last message of the assistant's, with no calls")
        else:
            may_think = variables.get("enable_thinking") is not False or "reasoning_content" in plain[-1]
            text = self._continued(marked, render, marks.sentinel, may_think=may_think)
        return with_bos(tokenizer, tokenizer.codec.encode(text, marks.marker, context))

    def _check(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> None:
        dialect = self.dialect
        dialect.check_roles(messages)
        if variables.get("tools"):
            dialect.check_tools()
        if variables.get("documents") and not dialect.uses("documents"):
            raise StrataError(
                "documents cannot be used with this model: its chat template does not show them"
            )
        has_thinking = any("reasoning_content" in message for message in messages)
        if has_thinking and not dialect.uses("reasoning_content"):
            self._mention("the chat template leaves out the thinking of earlier answers")

    def _opened(self, messages: Sequence[Message], render: _Render) -> str:
        """Return the text of the messages, with the start of the assistant's turn."""
        question = [{"role": "user", "content": "?"}]
        return self.dialect.quirks.with_turn_opened(render(messages), lambda: render(question))

    def _continued(
        self, messages: Sequence[Message], render: _Render, sentinel: str, *, may_think: bool
    ) -> str:
        """Return the text of the messages, up to the end of the last one's content."""
        *before, last = messages
        content, tags = last["content"], _inline_thinking(last, self._tokenizer)
        if not (may_think or tags):
            return self._opened(before, render) + self.dialect.quirks.answer_opening + content
        if tags and tags.close not in content:
            return tags.without_opening(self._opened(before, render)) + content.lstrip()
        whole = render([*before, {**last, "content": content + sentinel}], add_generation_prompt=False)
        text, found, _ = whole.partition(sentinel)
        if not found:
            raise StrataError("continue_final_message cannot be used: the chat template leaves that text out")
        return text


def with_bos(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    """Return ids with exactly one BOS for a model that wants it, whether or not the text had one."""
    if tokenizer.adds_bos and tokenizer.bos_id is not None and ids[:1] != [tokenizer.bos_id]:
        return [tokenizer.bos_id, *ids]
    return ids
