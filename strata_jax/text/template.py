"""The chat template of a GGUF file, rendered in a sandbox."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from strata_jax.base.errors import StrataError
from strata_jax.text.tokenizer import Tokenizer, encode_marked, mark_controls

Message = Mapping[str, Any]

_MARKERS = [chr(code) for code in range(0xFDD0, 0xFDF0)]  # Unicode keeps these for a program's own use


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training; here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own filter escapes HTML


class ChatTemplate:
    """Compiled at first use, so that a broken template does not stop raw prompts."""

    def __init__(self, source: str | None, tokenizer: Tokenizer) -> None:
        self.source = source
        self._tokenizer = tokenizer

    @functools.cached_property
    def _template(self) -> jinja2.Template:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise
        environment.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
        return environment.from_string(self.source or "")

    def render(self, messages: Sequence[Message], *, thinking: bool | None = None, reply: bool = True) -> str:
        if not self.source:
            raise StrataError("the model has no chat template; give plain text with --raw (raw=True)")
        tokenizer = self._tokenizer
        names: dict[str, Any] = {} if thinking is None else {"enable_thinking": thinking}
        for name, token in [("bos_token", tokenizer.bos_id), ("eos_token", tokenizer.eos_id)]:
            names[name] = "" if token is None else tokenizer.decode([token])
        try:
            return self._template.render(messages=messages, add_generation_prompt=reply, **names)
        except Exception as error:  # a template is a program, and can raise anything
            cause = " ".join(str(error).split())
            raise StrataError(
                f"the model's chat template failed: {cause}; --raw (raw=True) skips it"
            ) from None

    def encode(
        self, messages: Sequence[Message], *, thinking: bool | None = None, reply: bool = True
    ) -> list[int]:
        """Only the template writes control tokens: in a message, `<|im_end|>` is plain text."""
        for message in messages:
            if (
                not isinstance(message, Mapping)
                or not isinstance(message.get("role"), str)
                or "content" not in message
            ):
                raise StrataError(f"a message needs a role and content, but one is {message!r:.80}")
        written = json.dumps([dict(message) for message in messages], ensure_ascii=False, default=str)
        marker = next((marker for marker in _MARKERS if marker not in written), None)
        if marker is None:
            raise StrataError("the messages use all of U+FDD0 to U+FDEF, which are not characters")

        def mark(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {mark(key): mark(item) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return [mark(item) for item in value]
            return mark_controls(self._tokenizer, value, marker) if isinstance(value, str) else value

        text = self.render(mark(list(messages)), thinking=thinking, reply=reply)
        return with_bos(self._tokenizer, encode_marked(self._tokenizer, text, marker))


def with_bos(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    """Exactly one BOS for a model that wants it, whether or not the text had one."""
    if tokenizer.adds_bos and tokenizer.bos_id is not None and ids[:1] != [tokenizer.bos_id]:
        return [tokenizer.bos_id, *ids]
    return ids
