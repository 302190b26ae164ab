"""The parts of an answer, as they come and then all together: thinking, the answer proper, and tool calls."""

import hashlib
import itertools

from strata_jax.api.answer import Texts
from strata_jax.api.result import Record
from strata_jax.text.calls.cursor import Fragment, Kind
from strata_jax.text.calls.syntax import CallReader, whole_arguments


class Transcript:
    def __init__(self, reader: CallReader | None, prompt: bytes) -> None:
        """A call's id follows from the prompt, so it is new in each turn and the same in each run."""
        self._reader = reader
        digest = hashlib.blake2b(prompt, digest_size=10).hexdigest() if reader else ""
        self._ids = (f"call_{digest}{number:04x}" for number in itertools.count())
        self._texts: list[str] = []
        self._parts: list[Fragment] = []
        self._newlines = (
            ""  # at the end of the thinking so far. If it ends there, they belong to the template
        )

    def add(self, texts: Texts, *, is_last: bool = False) -> tuple[Fragment, ...]:
        pending = self._newlines + texts.thinking
        thought = pending.rstrip("\n")
        self._newlines = pending[len(thought) :]
        rest = (
            self._reader.feed(texts.rest, is_last=is_last)
            if self._reader
            else [Fragment("answer", texts.rest)]
        )
        named = (part._replace(id=next(self._ids)) if part.kind == "call" else part for part in rest)
        parts = tuple(part for part in (Fragment("thinking", thought), *named) if part.text)
        self._texts.append(texts.text)
        self._parts += parts
        return parts

    @property
    def text(self) -> str:
        return "".join(self._texts)

    def joined(self, kind: Kind) -> str:
        return "".join(part.text for part in self._parts if part.kind == kind)

    def calls(self) -> list[Record]:
        """Those that are whole."""
        begun: list[tuple[Fragment, list[str]]] = []
        for part in self._parts:
            if part.kind == "call":
                begun.append((part, []))
            elif part.kind == "arguments":
                begun[-1][1].append(part.text)
        parsed = ((call, whole_arguments("".join(pieces))) for call, pieces in begun)
        return [
            Record(id=call.id, name=call.text, arguments=given) for call, given in parsed if given is not None
        ]
