"""Choosing tokens from logits. The noise for a token depends on the seed and its position alone.

So a draft is accepted exactly when it is the token that serial decoding would draw. Every setting is
an operand: changing one compiles nothing.
"""

import itertools
from collections.abc import Sequence
from struct import Struct
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int, Int32

from strata_jax.base import struct
from strata_jax.kernels.rows import WINDOW

Drawn = Float[Array, "2 W"]  # each row's token, or -1 if its logits are not finite, and its log-probability
Masks = Int32[Array | np.ndarray, "W words"]  # a row allows token t if bit t % 32 of its word t // 32 is set

# What a token adds to `Draw.seen`: once if the prompt has it, and for each time that the answer has it.
IN_PROMPT, IN_ANSWER = 1, 2

_WORD_BITS = 32
_TOP_BIT = 29  # of the float 1, the greatest chance


def open_masks(vocabulary: int) -> Int32[np.ndarray, "W words"]:
    """Return masks that allow every token."""
    return np.full((WINDOW, -(-vocabulary // _WORD_BITS)), -1, np.int32)


class SamplerSettings(NamedTuple):
    temperature: Any = 0.0
    top_k: Any = 0
    top_p: Any = 1.0
    min_p: Any = 0.0
    repetition: Any = 1.0
    presence: Any = 0.0
    frequency: Any = 0.0

    @property
    def penalize(self) -> Any:
        return (self.repetition != 1) | (self.presence != 0) | (self.frequency != 0)


# The layout of `Draw.table`, which is `Draw` in sample.cc, in the codes of `struct`. Every item is a word.
_TABLE = {
    "seed": "II",
    "first": "i",  # the row of the logits at which the draw begins
    "length": "i",  # of `window`, without its padding
    "start": "i",  # the position of its first token
    "is_masked": "i",
    "window": "i" * WINDOW,
    "settings": "f" * len(SamplerSettings._fields),
}
_AT = dict(zip(_TABLE, itertools.accumulate(map(len, _TABLE.values()), initial=0), strict=False))  # in words
_PACKING = Struct("".join(_TABLE.values()))


def draw_table(
    settings: SamplerSettings,
    *,
    seed: int,
    first: int,
    start: int,
    window: Sequence[int],
    is_masked: bool = False,
) -> Int32[np.ndarray, " fields"]:
    """Pack a draw's numbers. `window` has the tokens from position `start` on, whose logits begin at row `first`."""
    padded = [*window, *[0] * (WINDOW - len(window))]
    packed = _PACKING.pack(*divmod(seed, 1 << 32), first, len(window), start, is_masked, *padded, *settings)
    return np.frombuffer(packed, np.int32)


class _Fields(NamedTuple):
    seed: tuple[Array, Array]
    first: Array
    length: Array
    start: Array
    is_masked: Array
    settings: SamplerSettings


def _penalize(logits: Array, seen: Array, settings: SamplerSettings) -> Array:
    repetition = settings.repetition
    logits = jnp.where(seen == 0, logits, jnp.where(logits > 0, logits / repetition, logits * repetition))
    # The shift leaves a token's count in the answer.
    return logits - jnp.where(seen > IN_PROMPT, settings.presence, 0) - settings.frequency * (seen >> 1)


class Draw(struct.PyTreeNode):
    """A request for the token after each of some consecutive rows of one sequence.

    Its methods serve XLA, and a Pallas kernel, in which its arrays are refs.
    """

    table: Int[Array | np.ndarray, " fields"]  # see `_TABLE`: one array, for one transfer
    seen: Int[Array | np.ndarray, " V"]  # see `IN_PROMPT`
    allowed: Masks  # for each of its own rows
    index: tuple[Array, ...] = ()  # where the arrays are those of stacked draws: which this is

    @classmethod
    def of(
        cls, settings: SamplerSettings, seen: Int[Array | np.ndarray, " V"], allowed: Masks, **numbers: Any
    ) -> Self:
        """Make a draw from the arguments of `draw_table`. `allowed` is read only if `is_masked`."""
        return cls(draw_table(settings, **numbers), seen, allowed)

    @classmethod
    def of_no_row(cls, vocabulary: int) -> Self:
        seen, allowed = np.zeros(vocabulary, np.int32), open_masks(vocabulary)
        return cls.of(SamplerSettings(), seen, allowed, seed=0, first=0, start=0, window=())

    def __len__(self) -> int:
        """Count stacked draws."""
        return self.table.shape[0]

    def at(self, index: Array) -> Self:
        """Pick among stacked draws without reading them, since a kernel cannot take a view of a ref."""
        return self.replace(index=(index,))

    def _word(self, place: Array | int) -> Array:
        return self.table[*self.index, place]

    def fields(self) -> _Fields:
        """Read back what `draw_table` put in the table."""
        high, low = self._word(_AT["seed"]), self._word(_AT["seed"] + 1)
        first, length, start, is_masked = (
            self._word(_AT[name]) for name in ("first", "length", "start", "is_masked")
        )
        floats = map(self._word, range(_AT["settings"], self.table.shape[-1]))
        settings = SamplerSettings(*(lax.bitcast_convert_type(bits, jnp.float32) for bits in floats))
        return _Fields((high, low), first, length, start, is_masked != 0, settings)

    def draft(self, row: Array | int) -> Array:
        """Return the token that a row was run on."""
        return self._word(_AT["window"] + jnp.minimum(row, WINDOW - 1))

    def adjust(self, logits: Float[Array, "*tokens"], token: Int[Array, "*tokens"], row: Array) -> Array:
        """Apply the penalties, which count the drafts up to this row, and the row's mask to these tokens' logits."""
        fields = self.fields()

        def penalized(logits: Array) -> Array:
            drafted = (
                jnp.where((i <= row) & (token == self.draft(i)), IN_ANSWER, 0) for i in range(1, WINDOW)
            )
            return _penalize(logits, sum(drafted, self.seen[*self.index, token]), fields.settings)

        def masked(logits: Array) -> Array:
            word = self.allowed[*self.index, row, lax.div(token, _WORD_BITS)]
            return jnp.where((word >> lax.rem(token, _WORD_BITS)) & 1 == 1, logits, -jnp.inf)

        logits = lax.cond(fields.settings.penalize, penalized, lambda same: same, logits)
        return lax.cond(fields.is_masked, masked, lambda same: same, logits)


def _floor(chances: Float[Array, " V"], weights: Float[Array, " V"], target: Array) -> Array:
    """Find the greatest chance such that the weights at or above it reach `target`.

    Bits of a positive float rise with its value, so thirty passes find it, where a sort would cost far more.
    """
    bits = lax.bitcast_convert_type(chances, jnp.int32)

    def refine(i: Array, floor: Array) -> Array:
        higher = floor | (1 << (_TOP_BIT - i))
        return jnp.where(jnp.where(bits >= higher, weights, 0).sum() >= target, higher, floor)

    floor = lax.fori_loop(0, _TOP_BIT + 1, refine, jnp.int32(0))
    return jnp.minimum(lax.bitcast_convert_type(floor, jnp.float32), 1)


def _argmax(x: Float[Array, " V"]) -> Int[Array, ""]:
    """Return the first maximum's index, or V for a NaN. Two plain reductions are faster than one over pairs."""
    return jnp.where(x == x.max(), jnp.arange(len(x)), len(x)).min()


def _noisy_argmax(logits: Float[Array, " V"], settings: SamplerSettings, key: Array) -> Int[Array, ""]:
    top_k, top_p = settings.top_k, settings.top_p
    scaled = (logits - logits.max()) / settings.temperature
    chances = jnp.exp(scaled)
    floor = lax.cond(
        top_k > 0, lambda: _floor(chances, jnp.ones_like(chances), top_k), lambda: jnp.float32(0)
    )
    kept = jnp.where(chances >= floor, chances, 0)
    floor = lax.cond(
        top_p < 1, lambda: jnp.maximum(floor, _floor(chances, kept, top_p * kept.sum())), lambda: floor
    )
    noisy = scaled + jax.random.gumbel(key, logits.shape, jnp.float32)
    return _argmax(jnp.where(chances < jnp.maximum(floor, settings.min_p), -jnp.inf, noisy))


class _Progress(NamedTuple):
    done: Int[Array, ""]  # rows
    goes_on: Bool[Array, ""]  # the last token that was drawn is the next draft
    drawn: Drawn


def sample(raw: Float[Array, "W V"], logits: Float[Array, "W V"], draw: Draw) -> Drawn:
    """Sample row by row, up to the first choice that is not the next draft. Log-probabilities are of `raw`."""
    draw = jax.tree.map(jnp.asarray, draw)
    fields = draw.fields()
    first, settings, vocabulary = fields.first, fields.settings, raw.shape[1]
    key = jax.random.wrap_key_data(jnp.stack(fields.seed).view(jnp.uint32), impl="threefry2x32")

    def choose(before: _Progress) -> _Progress:
        i = before.done
        row = draw.adjust(logits[first + i], jnp.arange(vocabulary), i)
        token = lax.cond(
            settings.temperature > 0,
            lambda: _noisy_argmax(row, settings, jax.random.fold_in(key, fields.start + i + 1)),
            lambda: _argmax(row),
        )
        total = jax.nn.logsumexp(raw[first + i])
        token = jnp.where(jnp.isfinite(total) & (token < vocabulary) & jnp.isfinite(row[token]), token, -1)
        chosen = jnp.stack([token.astype(jnp.float32), raw[first + i, token] - total])  # V is under 2^24
        return _Progress(i + 1, token == draw.draft(i + 1), before.drawn.at[:, i].set(chosen))

    start = _Progress(jnp.int32(0), jnp.bool_(True), jnp.zeros((2, WINDOW), jnp.float32))
    return lax.while_loop(lambda now: (now.done < fields.length) & now.goes_on, choose, start).drawn
