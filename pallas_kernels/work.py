"""Which rows meet which matrix of a stack. These are operands; inside a kernel, `each` runs a program's share.

Each kind has `programs` on the grid's first axis, and gives `outputs` rows. Dead rows are not written. Tiles, and so
the order of sums, follow from `busy`: how many of the programs have work when all rows are live.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.quant.decoders import Index
from pallas_kernels.stack import static

GROUP = 8  # rows that share one decoding of the weights


def rows_of(block: Index, size: int) -> Array:
    return block * size + lax.iota(jnp.int32, size)


class Share(NamedTuple):
    """One program's work: its first `live` inputs go through `matrix`, to the output rows from `output` on."""

    matrix: Index  # negative: the outputs are zero
    input: Callable[[Index], Index]  # its row
    output: Index
    live: Index
    size: int  # the most that can be live


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LiveRows:
    """The first `count` rows meet the only matrix."""

    count: Any  # (1,)
    outputs: int = static()

    @property
    def programs(self) -> int:
        return pl.cdiv(self.outputs, GROUP)

    busy = programs

    @property
    def onward(self) -> "LiveRows":
        """The work of a product that follows, on this one's outputs."""
        return self

    def each(self, program: Array, run: Callable[[Share], None]) -> None:
        first = program * GROUP
        run(Share(0, lambda i: first + i, first, self.count[0] - first, min(GROUP, self.outputs)))

    def each_row(self) -> Callable[[Callable[[Array], None]], None]:
        """Decorates a loop over the program's live rows. The interpreter knows the program only outside any branch."""
        first = pl.program_id(0) * GROUP
        return pl.loop(first, jnp.minimum(self.count[0], first + GROUP))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Slots:
    """Slot s of row t meets matrix `ids[t, s]`. A program takes one slot of every live row, so none is idle."""

    count: Any  # (1,)
    ids: Any  # (T, k)
    input_for_each: bool = static(default=False)  # else a row's slots share one

    @property
    def outputs(self) -> int:
        return self.ids.shape[0] * self.programs

    @property
    def programs(self) -> int:
        return self.ids.shape[1]

    busy = programs

    @property
    def onward(self) -> "Slots":
        return dataclasses.replace(self, input_for_each=True)

    def each(self, program: Array, run: Callable[[Share], None]) -> None:
        @pl.loop(0, self.count[0])
        def _(row: Array) -> None:
            output = row * self.programs + program
            own = output if self.input_for_each else row
            run(Share(self.ids[row, program], lambda _: own, output, live=1, size=1))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Groups:
    """Matrix `ids[g]` meets the first `sizes[g]` rows of `members[g]`."""

    ids: Any  # (groups,)
    sizes: Any
    members: Any  # (groups, M)
    busy: int = static()  # not `programs`, which would tie the rounding to the number of experts on this card

    @property
    def outputs(self) -> int:
        return self.programs * self.members.shape[1]

    @property
    def programs(self) -> int:
        return self.members.shape[0]

    @property
    def onward(self) -> "Groups":
        return dataclasses.replace(self, members=jnp.arange(self.outputs).reshape(self.members.shape))

    def each(self, program: Array, run: Callable[[Share], None]) -> None:
        group, size = program, self.members.shape[1]
        run(Share(self.ids[group], lambda i: self.members[group, i], group * size, self.sizes[group], size))


Work = LiveRows | Slots | Groups


def of_any_length(work: Work) -> Work:
    """Hide the number of rows from a work's static fields, so that one compiled kernel serves any number."""
    match work:
        case LiveRows():
            return LiveRows(work.count, min(work.outputs, GROUP))
        case Groups():
            return dataclasses.replace(work, busy=0)
    return work
