"""Which rows meet which matrix of a stack. These are operands; inside a kernel, `each` runs a program's share.

Each kind has `programs` on the grid's first axis, and gives `outputs` rows. Dead rows are not written. An expert's sums
have one order. The others' follow from `busy`: how many programs have work when a chunk, or the narrowest window, is
full.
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
    """One program's work: its first `live` inputs go through `matrix`, each to its output."""

    matrix: Index
    input: Callable[[Index], Index]  # its row
    output: Callable[[Index], Index]
    live: Index
    size: int  # the most that can be live


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LiveRows:
    """The first `count` rows meet the only matrix."""

    count: Any  # (1,)
    outputs: int = static()
    busy: int = static(default=1)

    @property
    def programs(self) -> int:
        return pl.cdiv(self.outputs, GROUP)

    @property
    def onward(self) -> "LiveRows":
        """The work of a product that follows, on this one's outputs."""
        return self

    def each(self, program: Array, run: Callable[[Share], None]) -> None:
        first = program * GROUP
        run(
            Share(
                0, lambda i: first + i, lambda i: first + i, self.count[0] - first, min(GROUP, self.outputs)
            )
        )

    def each_row(self) -> Callable[[Callable[[Array], None]], None]:
        """Decorates a loop over the program's live rows. The interpreter knows the program only outside any branch."""
        first = pl.program_id(0) * GROUP
        return pl.loop(first, jnp.minimum(self.count[0], first + GROUP))


class SortedSlots(NamedTuple):
    """In group g, matrix `ids[g]` meets the `sizes[g]` slots of `order` from `starts[g]` on."""

    count: Any  # (2,): of the groups, and of the programs that take them in turn
    ids: Any  # (groups,)
    starts: Any
    sizes: Any
    order: Any  # slot s of row t is `t * used + s`


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Slots:
    """The slots of each expert meet it together. Each has an output row of its own."""

    sorted: SortedSlots
    outputs: int = static()
    used: int = static()  # slots that share an input row
    size: int = static()  # the most slots of a group
    programs: int = static()

    @property
    def onward(self) -> "Slots":
        return dataclasses.replace(self, used=1)

    def each(self, program: Array, run: Callable[[Share], None]) -> None:
        count, ids, starts, sizes, order = self.sorted

        def take(group: Array) -> Array:
            start = starts[group]

            def slot(i: Index) -> Array:
                return order[start + i]

            run(Share(ids[group], lambda i: lax.div(slot(i), self.used), slot, sizes[group], self.size))
            return group + count[1]

        lax.while_loop(lambda group: group < count[0], take, program)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Groups:
    """Matrix `ids[g]` meets the first `sizes[g]` rows of `members[g]`."""

    ids: Any  # (groups,)
    sizes: Any
    members: Any  # (groups, M)
    busy: int = static()

    @property
    def outputs(self) -> int:
        return self.programs * self.members.shape[1]

    @property
    def programs(self) -> int:
        return self.members.shape[0]

    def each(self, program: Array, run: Callable[[Share], None]) -> None:
        group, size = program, self.members.shape[1]
        run(
            Share(
                self.ids[group],
                lambda i: self.members[group, i],
                lambda i: group * size + i,
                self.sizes[group],
                size,
            )
        )


Work = LiveRows | Slots | Groups


def of_any_length(work: Work) -> Work:
    """Hide the number of rows from a work's static fields, so that one compiled kernel serves any number."""
    match work:
        case LiveRows():
            return LiveRows(work.count, min(work.outputs, GROUP))
        case Groups():
            return dataclasses.replace(work, busy=0)
        case Slots():
            return dataclasses.replace(work, outputs=0, programs=0)
