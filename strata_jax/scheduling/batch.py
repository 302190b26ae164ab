"""What the scheduler gives to the runner, and what it gets back."""

import bisect
import dataclasses
import enum
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from strata_jax.kernels.reference.sampling import SamplerSettings
from strata_jax.kernels.rows import Run
from strata_jax.models.layers.block import LayerEdit
from strata_jax.models.state import Saved
from strata_jax.text.guide import Guide


class Edits(NamedTuple):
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
        """`shifts` is by layer, and `residual` is the shape of each."""
        steered = sorted(shifts)
        stacked = np.array([shifts[layer] for layer in steered], np.float32).reshape(-1, *residual)
        digest = hashlib.sha256(repr(steered).encode() + stacked.tobytes() + muted.tobytes()).hexdigest()
        return cls(digest, steered, stacked, muted)

    def for_layers(self, layers: range) -> LayerEdit:
        """One for every layer, stacked, so that a program's operands do not show which layers are named."""
        shifts = np.zeros((len(self.muted), *self.shifts.shape[1:]), np.float32)
        shifts[list(self.steered)] = self.shifts
        return LayerEdit(shifts[layers], self.muted[layers])


Tokens = Int[np.ndarray, " length"]
TopLogprobs = tuple[tuple[int, float], ...]  # tokens with their log-probabilities, the likeliest first

NO_SEQUENCE = -1  # in place of a sequence's number


class Programs(NamedTuple):
    """What the scheduler must know of the stages."""

    depth: int  # batches that they work on at one time
    lengths: tuple[int, ...]  # rising to a whole chunk's. Chunks round alike if no length here lies between
    grain: int  # cutting a chunk at a multiple of this changes no bit

    @property
    def chunk(self) -> int:
        return self.lengths[-1]

    def kind(self, length: int) -> int:
        """Equal for chunks that round alike."""
        return bisect.bisect_left(self.lengths, length)


class Sampling(NamedTuple):
    settings: SamplerSettings
    seed: int
    prompt_length: int
    processor: Callable[[list[int], Array], Array] | None = None
    guide: Guide | None = None
    top: int = 0  # how many of the likeliest tokens to give at each step


class Readout(NamedTuple):
    """Something to give back for every row of a prompt."""

    kind: Literal["logits", "logprobs", "hidden", "routing"]
    layers: tuple[int, ...] = ()  # of the hidden states
    top: int = 0  # how many of the likeliest tokens go with the log-probabilities


class Entry(NamedTuple):
    """One sequence's rows in a batch."""

    sequence: int
    run: Run
    tokens: Tokens  # the sequence's, at least to the end of the run
    sampling: Sampling | None = None  # if the token after each row is wanted


class Action(enum.IntEnum):
    SAVE = enum.auto()  # from the device to the shelf
    LOAD = enum.auto()
    FORGET = enum.auto()
    EXPORT = enum.auto()  # from the device to the caller
    IMPORT = enum.auto()
    RESET = enum.auto()  # empty the shelf, and replace state that is lost


class Move(NamedTuple):
    """A copy of some pages, of a slot as it stands at `length`, or of both."""

    action: Action
    sequence: int = NO_SEQUENCE  # that it is made for
    name: int = -1  # on the shelf
    pages: Sequence[int] = ()
    slot: int | None = None
    length: int = 0
    saved: Saved | None = None


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Batch:
    """Some moves, a window of rows from any sequences, or rows of one sequence's chunk."""

    number: int
    pages: Int[np.ndarray, "slots pages"]
    moves: tuple[Move, ...] = ()
    entries: tuple[Entry, ...] = ()
    chunk: int = 0  # the length of the whole chunk, which picks the program; 0 for a window
    readout: Readout | None = None
    edits: Edits | None = None  # of all its rows


class SampledTokens(NamedTuple):
    """After each row of an entry, up to the first that is not the next draft, or whose mask is late. -1 is no token."""

    tokens: list[int]
    logprobs: list[float]
    error: BaseException | None = None  # why the last is -1, if it was the logits processor or the grammar
    likeliest: Sequence[TopLogprobs] = ()  # if they were asked for


class Outcome(NamedTuple):
    busy_s: float  # of all the stages together
    hits: Int[np.ndarray, " rows"]
    misses: Int[np.ndarray, " rows"]
    swaps: int = 0
    choices: Mapping[int, SampledTokens] = {}  # by sequence
    arrays: Sequence[Any] = ()  # of the readout
    exports: Mapping[int, Saved] = {}
