"""What the scheduler gives to the runner, and what it gets back. All of it is plain data."""

import bisect
import dataclasses
import enum
import hashlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from strata_jax.drafting.policy import Tokens

PageTable = Int[np.ndarray, "slots pages"]
TopLogprobs = tuple[tuple[int, float], ...]  # tokens with their log-probabilities, the likeliest first

NO_SEQUENCE = -1  # in place of a sequence's number


class Programs(NamedTuple):
    """What the scheduler must know of the stages' programs."""

    depth: int  # batches that they work on at one time
    windows: tuple[int, ...]  # the widths of decode windows, rising. One sequence's rows fit in the first
    lengths: tuple[int, ...]  # rising to a whole chunk's. Chunks round alike if no length here lies between
    grain: int  # cutting a chunk at a multiple of this changes no bit
    expert_chance: float = 1.0  # that a row chooses any one expert

    @property
    def chunk(self) -> int:
        return self.lengths[-1]

    def window_for(self, rows: int) -> int:
        """The narrowest window that holds so many rows."""
        return self.windows[bisect.bisect_left(self.windows, rows)]

    def kind(self, length: int) -> int:
        """A number that is equal for the lengths of chunks that round alike."""
        return bisect.bisect_left(self.lengths, length)


class Edits(NamedTuple):
    """What a request's interventions change in the model."""

    digest: str  # equal for those that change the model alike, in any process
    steered: Sequence[int]  # the layers that have a shift. Only those travel with each batch
    shifts: Float[np.ndarray, "steered *C d"]
    muted: Bool[np.ndarray, "layers E"]

    @classmethod
    def of(
        cls,
        shifts: Mapping[int, Float[np.ndarray, "*C d"]],
        muted: Bool[np.ndarray, "layers E"],
        residual: tuple[int, ...],
    ) -> Self:
        """Make edits from steering vectors by layer, each of the shape `residual`, and a mask of ablated experts."""
        steered = sorted(shifts)
        stacked = np.array([shifts[layer] for layer in steered], np.float32).reshape(-1, *residual)
        digest = hashlib.sha256(repr(steered).encode() + stacked.tobytes() + muted.tobytes()).hexdigest()
        return cls(digest, steered, stacked, muted)

    def for_layers(self, layers: range) -> tuple[Float[np.ndarray, "L *C d"], Bool[np.ndarray, "L E"]]:
        """A shift and a mask for every layer, so that a program's operands do not show which are named."""
        shifts = np.zeros((len(self.muted), *self.shifts.shape[1:]), np.float32)
        shifts[list(self.steered)] = self.shifts
        return shifts[layers], self.muted[layers]


class Readout(NamedTuple):
    """Something to give back for every row. Only `features`, the output matrix's input, can be had from windows."""

    kind: Literal["logits", "logprobs", "hidden", "routing", "features"]
    layers: tuple[int, ...] = ()  # of the hidden states
    top: int = 0  # how many of the likeliest tokens go with the log-probabilities


class Entry(NamedTuple):
    """One sequence's rows in a batch: `length` consecutive positions from `start`."""

    sequence: int
    slot: int
    start: int
    length: int
    committed: int  # positions before this will never be rolled back
    tokens: Tokens  # the sequence's, at least to the end of these rows
    samples: bool = False  # whether the token after each row is wanted
    readout: Readout | None = None
    rotary_shift: int = 0  # from its positions to those by which RoPE turns them
    embeddings: Float[np.ndarray, "length *C d"] | None = None  # in place of its tokens'

    @classmethod
    def empty(cls, slot: int = 0) -> Self:
        """An entry with no rows, to compile a program with."""
        return cls(NO_SEQUENCE, slot, start=0, length=0, committed=0, tokens=np.zeros(0, np.int32))

    @property
    def stop(self) -> int:
        return self.start + self.length


class Action(enum.IntEnum):
    SAVE = enum.auto()  # from the device to the host cache
    LOAD = enum.auto()
    FORGET = enum.auto()
    EXPORT = enum.auto()  # from the device to the caller
    IMPORT = enum.auto()
    RESET = enum.auto()  # empty the host cache, and replace state that is lost


class Move(NamedTuple):
    """A copy of some pages, of a slot as it stands at `length`, or of both."""

    action: Action
    sequence: int = NO_SEQUENCE  # that it is made for
    name: int = -1  # in the host cache
    pages: Sequence[int] = ()
    slot: int | None = None
    length: int = 0
    saved: dict[str, np.ndarray] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Batch:
    """Some moves, a decode window of rows from any sequences, or rows of one sequence's prefill chunk."""

    number: int
    pages: PageTable
    moves: tuple[Move, ...] = ()
    entries: tuple[Entry, ...] = ()
    chunk: int = 0  # the length of the whole chunk, which picks the program; 0 for a window
    edits: Edits | None = None  # of all its rows


class DraftEntry(NamedTuple):
    """One sequence's wish for up to `limit` drafts after `tokens`."""

    sequence: int
    slot: int
    tokens: Tokens
    committed: int  # how many of them the model has run for good
    limit: int
    rotary_shift: int = 0


class DraftBatch(NamedTuple):
    """What the sequences of the next window want of one drafter."""

    source: str
    entries: tuple[DraftEntry, ...]
    pages: PageTable


class WantedMasks(NamedTuple):
    """A sequence's grammar should work out what may follow each of the last `rows` of `tokens`."""

    sequence: int
    tokens: Tokens
    rows: int
    blocks: bool  # the sequence has no window until the scheduler hears that this mask has come


class Texts(NamedTuple):
    """What a token adds to an answer."""

    text: str = ""
    thinking: str = ""
    rest: str = ""  # all but the thinking and its tags and headers, so with any calls


class Finish(NamedTuple):
    """How an answer ends."""

    reason: str
    stop_string: str | None
    held_back: Texts


class Token(NamedTuple):
    id: int
    logprob: float
    top_logprobs: TopLogprobs = ()
    texts: Texts | None = None  # None for an end token
    finish: Finish | None = None  # of the last token
    drafted: bool = False


class Sampled(NamedTuple):
    """The tokens that follow an entry's rows. They end with a rejected draft's row, a late mask or the answer."""

    tokens: Sequence[Token]
    error: BaseException | None = None  # why the next could not be chosen


class Stats(NamedTuple):
    """What some stages have counted of one batch."""

    busy_s: float = 0.0
    chosen: int = 0  # experts, by each row
    misses: Sequence[int] = ()  # those of each row that were not resident. It is empty if all experts are
    swaps: int = 0
    disk_s: float = 0.0  # as much of the busy time as was spent waiting for experts to be read

    def plus(self, other: "Stats") -> "Stats":
        misses = [a + b for a, b in itertools.zip_longest(self.misses, other.misses, fillvalue=0)]
        return Stats(
            self.busy_s + other.busy_s,
            self.chosen + other.chosen,
            misses,
            self.swaps + other.swaps,
            self.disk_s + other.disk_s,
        )


class Outcome(NamedTuple):
    """The results of a batch. The mappings are by sequence."""

    stats: Stats
    sampled: Mapping[int, Sampled] = {}
    readouts: Mapping[int, Any] = {}
    exports: Mapping[int, dict[str, np.ndarray]] = {}
