"""An answer as blocks that open, grow and close, which is how Anthropic's Messages and OpenAI's Responses tell it."""

import abc
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from strata_jax.api.generation import Ending
from strata_jax.api.result import Result, Step
from strata_jax.server.exchange import Event, Exchange, Served
from strata_jax.text.calls.cursor import Kind
from strata_jax.text.calls.syntax import whole_arguments


@dataclasses.dataclass
class ContentBlock:
    index: int
    kind: Kind  # thinking, answer or call
    name: str = ""  # of a call, whose text is its arguments
    id: str = ""
    pieces: list[str] = dataclasses.field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def arguments(self) -> Any:
        return whole_arguments(self.text)

    @property
    def is_cut_short(self) -> bool:
        return self.kind == "call" and self.arguments is None


class Blocks(Exchange):
    result: Result
    stop_string: str | None

    def __init__(self, body: str, served: Served, key: str) -> None:
        super().__init__(body, served, key)
        self.blocks: list[ContentBlock] = []
        self.thinking_tokens = 0

    @abc.abstractmethod
    def on_open(self, block: ContentBlock) -> Iterable[Event]: ...

    @abc.abstractmethod
    def on_piece(self, block: ContentBlock, text: str) -> Iterable[Event]: ...

    @abc.abstractmethod
    def on_close(self, block: ContentBlock) -> Iterable[Event]: ...

    def _close_last(self) -> Iterable[Event]:
        return self.on_close(self.blocks[-1]) if self.blocks else ()

    def _opens_a_block(self, kind: Kind) -> bool:
        if kind == "arguments":
            return False
        return kind == "call" or not self.blocks or self.blocks[-1].kind != kind

    def on_step(self, index: int, step: Step, ending: Ending) -> Iterator[Event]:
        if step.thinking:
            self.thinking_tokens += 1
        for kind, text, call_id in step.parts:
            if self._opens_a_block(kind):
                yield from self._close_last()
                name = text if kind == "call" else ""
                self.blocks.append(ContentBlock(len(self.blocks), kind, name, call_id))
                yield from self.on_open(self.blocks[-1])
            if kind != "call":
                self.blocks[-1].pieces.append(text)
                yield from self.on_piece(self.blocks[-1], text)
        if step.result:
            self.result, self.stop_string = step.result, ending.stop_string
            yield from self._close_last()
