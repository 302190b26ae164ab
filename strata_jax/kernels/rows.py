"""Which rows a program runs on, and where their keys and values lie."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int

from strata_jax.base import struct

# The narrowest decode window, and so the most rows that one sequence has in any. A window has a count of live rows.
WINDOW = 8
# A page holds a multiple of this many positions: a delta net's chunk, so a prefill can resume at any page.
PAGE = 64

_POSITION_LINE, _SLOT_LINE = 0, 2  # of a packed `RowLayout`

PageTable = Int[Array | np.ndarray, "B pages"]


class Run(NamedTuple):
    """Consecutive positions of the sequence in one slot. Those before `settled` will never be rolled back."""

    start: int
    length: int
    settled: int
    sequence: int = 0  # its slot, which is all that a program knows of a sequence
    rotary_shift: int = 0  # from its positions in the cache to those by which RoPE turns it


@dataclasses.dataclass
class RowLayout:
    """The numbers that describe rows. They travel as one array, for one transfer."""

    position: Any  # (T,)
    rotary: Any  # (T,)
    sequence: Any  # (T,)
    settled: Any  # (T,)
    count: Any  # of live rows
    read: Any  # how many rows' last residual somebody reads

    def pack(self) -> Int[np.ndarray, "6 T"]:
        counts = ([count] * len(self.position) for count in (self.count, self.read))
        return np.array([self.position, self.rotary, self.sequence, self.settled, *counts], np.int32)

    @classmethod
    def unpack(cls, table: Int[Array | np.ndarray, "6 T"]) -> Self:
        return cls(table[0], table[1], table[2], table[3], count=table[4, 0], read=table[5, 0])


class Rows(struct.PyTreeNode):
    """The token rows of one program. Live rows come first, run by run. A prefill chunk is one run, and is final."""

    table: Int[Array | np.ndarray, "6 T"]
    page_table: PageTable | None
    prefill: bool = struct.field(pytree_node=False)
    only_write: bool = struct.field(default=False, pytree_node=False)  # no result but the state is used

    @classmethod
    def of(
        cls,
        runs: Sequence[Run],
        width: int = WINDOW,
        *,
        prefill: bool = False,
        pages: PageTable | None = None,
        is_read: bool = True,
    ) -> Self:
        """Lay out runs in `width` rows. `pages[run.sequence, position // page]` is the KV page of a position.

        Entries past a run's end may name other sequences' pages. Callers that touch no cache give no table.
        It is not copied, so it must not change while these rows are in use.
        Unless `is_read`, the rows are run only for the state that they leave.
        """
        count = sum(run.length for run in runs)
        layout, runs = RowLayout([], [], [], [], count, count * is_read), runs or [Run(0, 0, 0)]
        for index, (start, length, settled, sequence, shift) in enumerate(runs, 1):
            length += width - count if index == len(runs) else 0  # dead rows go on from the last run
            layout.position.extend(range(start, start + length))
            layout.rotary.extend(range(start + shift, start + shift + length))
            layout.sequence.extend([sequence] * length)
            layout.settled.extend([settled] * length)
        if isinstance(pages, np.ndarray):
            pages = pages.astype(np.int32, copy=False)
        return cls(layout.pack(), pages, prefill)

    @property
    def width(self) -> int:
        return self.table.shape[1]

    @property
    def on_host(self) -> RowLayout:
        """The rows' numbers as NumPy values, for use outside a program."""
        return RowLayout.unpack(np.asarray(self.table))

    @property
    def runs(self) -> list[Run]:
        """The runs that have live rows, for use outside a program."""
        fields, runs, row = self.on_host, [], 0
        for slot, own in itertools.groupby(fields.sequence[: fields.count].tolist()):
            start, length = int(fields.position[row]), len(list(own))
            runs.append(Run(start, length, int(fields.settled[row]), slot, int(fields.rotary[row]) - start))
            row += length
        return runs

    @property
    def _fields(self) -> RowLayout:
        return RowLayout.unpack(jnp.asarray(self.table))

    @property
    def position(self) -> Int[Array, " T"]:
        """Each row's index in its sequence, which is its address in the cache."""
        return self._fields.position

    @property
    def rotary(self) -> Int[Array, " T"]:
        """Each row's position for RoPE. It falls behind `position` after a segment that takes fewer than its rows."""
        return self._fields.rotary

    @property
    def sequence(self) -> Int[Array, " T"]:
        """Each row's slot."""
        return self._fields.sequence

    @property
    def settled(self) -> Int[Array, " T"]:
        return self._fields.settled

    @property
    def count(self) -> Int[Array, ""]:
        return self._fields.count

    @property
    def pages(self) -> Int[Array, "B pages"]:
        assert self.page_table is not None, "rows that touch a cache need a page table"
        return jnp.asarray(self.page_table)

    @property
    def live(self) -> Bool[Array, " T"]:
        return jnp.arange(self.width) < self.count

    @property
    def length(self) -> Int[Array, " T"]:
        """How many positions each row can see: none for a dead row."""
        return jnp.where(self.live, self.position + 1, 0)

    def row(self, index: int) -> Self:
        """One of these rows by itself. It is dead if it is dead here."""
        fields = self._fields
        one = (
            line[index : index + 1]
            for line in (fields.position, fields.rotary, fields.sequence, fields.settled)
        )
        count = self.live[index : index + 1].astype(jnp.int32)
        return self.replace(table=jnp.stack([*one, count, count]))

    def those_read(self) -> Self:
        """The same rows, of which those are live whose last residual somebody reads."""
        fields = self._fields
        read = jnp.full(self.width, fields.read)
        lines = fields.position, fields.rotary, fields.sequence, fields.settled, read, read
        return self.replace(table=jnp.stack(lines))

    def readdressed(self, slots: Int[Array, " T"], pages: PageTable | None) -> Self:
        """The same rows in other slots, with the page table of those."""
        lines = list(jnp.unstack(jnp.asarray(self.table)))
        lines[_SLOT_LINE] = slots
        return self.replace(table=jnp.stack(lines), page_table=pages)

    def in_one_page(self) -> Self:
        """The same rows, which write side by side to a pool of one page that is as long as they are."""
        zeros = jnp.zeros(self.width, jnp.int32)
        moved = self.readdressed(zeros, zeros[:1, None])
        return moved.replace(table=jnp.asarray(moved.table).at[_POSITION_LINE].set(jnp.arange(self.width)))

    def own_pages(self) -> tuple[Int[Array, " T"], Int[Array, "lines pages"]]:
        """Each row's line in a page table of these rows alone, and that table. The rows of a run have one line."""
        slots = self.sequence[:1] if self.prefill else self.sequence
        return jnp.argmax(self.sequence[:, None] == slots, axis=1).astype(jnp.int32), self.pages[slots]

    def place(self, page: int) -> tuple[Int[Array, " T"], Int[Array, " T"]]:
        """Each row's page and offset. A row that is dead or past the table gets an offset past the page."""
        index = self.position // page
        inside = self.live & (index < self.pages.shape[1])
        pages = self.pages.at[self.sequence, index].get(mode="clip")
        offsets = jnp.where(inside, self.position % page, page)
        return pages, offsets
