"""The card's side of the mailbox: host memory through which a running window has the CPU compute its misses.

A kernel posts the rows and the missed experts, a thread of the host answers (`mailbox.cc`), and a later kernel waits
for that. So a window is one CUDA graph, and a layer with no miss touches neither the bus nor the host.
"""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Bool, Float, Int

from pallas_kernels.backend.host import InHostMemory
from pallas_kernels.stack import static
from pallas_kernels.work import rows_of

LINE = 4  # words that a thread stores at once
_POSTED, _ANSWERED = 1, 2  # the first word
_HEADER, _NUMBERS = 8, 16  # the lines at which they begin, apart from the word that both sides poll
_COPIED = 512  # lines in one step


class Layout(NamedTuple):
    """Where a layer's request and its answer lie. It is `Header` in mailbox.cc, but for the live rows."""

    used: int  # slots of a row
    width: int
    numbers: int  # this and the next two are lines
    inputs: int
    outputs: int
    lines: int

    @classmethod
    def of(cls, rows: int, used: int, width: int) -> Self:
        inputs = _NUMBERS + pl.cdiv(pl.next_power_of_2(rows * used), LINE)
        outputs = inputs + rows * width // LINE
        return cls(used, width, _NUMBERS, inputs, outputs, outputs + rows * used * width // LINE)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mailbox:
    """An operand. Inside a kernel, its methods read and write the host's memory."""

    memory: Any  # (lines, LINE)
    door: Any  # (3,): the memory's address, low word first, and the most polls of one wait, or -1
    first: Any  # (1,): the number by which the host knows the layer's expert 0
    layout: Layout = static()

    @classmethod
    def at(cls, door: Int[Array, " 3"], first: Int[Array, ""], layout: Layout) -> Self:
        return cls(InHostMemory(door, (layout.lines, LINE), is_shared=True), door, first[None], layout)

    def _store(self, line: int, words: Int[Array, " n"]) -> None:
        place = lax.iota(jnp.int32, len(words))
        self.memory.ref[line + (place >> 2), place & 3] = words

    def post(self, x: Any, missed: Int[Array, " slots"], rows: Array) -> None:
        """Ask for the experts in `missed` that are not negative. `x` is a ref of the rows, as lines."""
        layout, place = self.layout, lax.iota(jnp.int32, 2 * LINE)
        header = jnp.broadcast_to(rows, place.shape)
        for i, field in enumerate(layout, 1):
            header = jnp.where(place == i, field, header)
        self._store(_HEADER, header)
        self._store(layout.numbers, jnp.where(missed < 0, -1, self.first[0] + missed))
        lines, word = rows * (layout.width // LINE), lax.iota(jnp.int32, LINE)[None]

        @pl.loop(0, lax.div(lines + _COPIED - 1, _COPIED))
        def _(step: Array) -> None:
            line = rows_of(step, _COPIED)[:, None]
            words = lax.bitcast_convert_type(x[jnp.minimum(line, lines - 1), word], jnp.int32)
            self.memory.ref[jnp.where(line < lines, layout.inputs + line, layout.lines), word] = words

        self.memory.ref[0, 0] = jnp.int32(_POSTED)

    def wait(self) -> Bool[Array, ""]:
        """Poll, and return whether the answer has come. Use that, or JAX will drop the loop."""

        def poll(before: tuple[Array, Array]) -> tuple[Array, Array]:
            return self.memory.ref[0, 0] == _ANSWERED, jnp.maximum(before[1] - 1, -1)

        return lax.while_loop(lambda now: ~now[0] & (now[1] != 0), poll, (jnp.bool_(False), self.door[2]))[0]

    def answer(self, slot: Array, column: Int[Array, " n"]) -> Float[Array, " n"]:
        at = slot * self.layout.width + column
        return lax.bitcast_convert_type(self.memory.ref[self.layout.outputs + (at >> 2), at & 3], jnp.float32)
