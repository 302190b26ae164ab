"""Choosing tokens from logits. The noise for a token depends on the seed and its position alone.

So a draft is accepted exactly when it is the token that serial decoding would draw. Every setting is
an operand: changing one compiles nothing.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float, Int, Int32

from strata_jax.ops.rows import WINDOW

Drawn = Float[Array, "2 W"]  # each row's token, or -1 if its logits are not finite, and its log-probability
Masks = Int32[Array | np.ndarray, "W V/32"]  # a row allows token t if bit t % 32 of its word t // 32 is set

# What a token adds to `Draw.seen`: once if the prompt has it, and for each time that the answer has it.
IN_PROMPT, IN_ANSWER = 1, 2

_WORD_BITS = 32
_TOP_BIT = 29  # of the float 1, the greatest chance


def open_masks(vocabulary: int) -> Int32[np.ndarray, "W V/32"]:
    """Masks that allow every token."""
    return np.full((WINDOW, -(-vocabulary // _WORD_BITS)), -1, np.int32)


class Settings(NamedTuple):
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


class _Fields(NamedTuple):
    seed: Array
    first: Array
    length: Array  # of the window
    start: Array
    is_masked: Array
    window: Int[Array, " W"]
    settings: Settings


class Draw(struct.PyTreeNode):
    """A request for the token after each of some consecutive rows of one sequence."""

    table: Int[Array | np.ndarray, " 21"]  # one array, for one transfer: `Draw` in sample.cc
    seen: Int[Array, " V"]  # see `IN_PROMPT`
    allowed: Masks  # for each of its own rows

    @classmethod
    def of(
        cls,
        settings: Settings,
        seen: Array,
        allowed: Masks,
        *,
        seed: int,
        first: int,
        start: int,
        window: Sequence[int],
        is_masked: bool = False,
    ) -> Self:
        """`window` has the tokens from position `start` on, whose logits begin at row `first`.

        `allowed` is read only if `is_masked`.
        """
        padded = [*window, *[0] * (WINDOW - len(window))]
        numbers = [*divmod(seed, 1 << 32), first, len(window), start, is_masked, *padded]
        parts = np.array(numbers, np.uint32), np.array(settings, np.float32)
        return cls(np.concatenate([part.view(np.int32) for part in parts]), seen, allowed)

    def fields(self) -> _Fields:
        """The inverse of `of`."""
        seed, scalars, window, floats = jnp.split(self.table, [2, 6, 6 + WINDOW])
        first, length, start, is_masked = scalars
        settings = Settings(*floats.view(jnp.float32))
        return _Fields(seed.view(jnp.uint32), first, length, start, is_masked != 0, window, settings)


def _floor(chances: Float[Array, " V"], weights: Float[Array, " V"], target: Array) -> Array:
    """The greatest chance such that the weights at or above it reach `target`.

    Bits of a positive float rise with its value, so thirty passes find it, where a sort would cost far more.
    """
    bits = lax.bitcast_convert_type(chances, jnp.int32)

    def refine(i: Array, floor: Array) -> Array:
        higher = floor | (1 << (_TOP_BIT - i))
        return jnp.where(jnp.where(bits >= higher, weights, 0).sum() >= target, higher, floor)

    floor = lax.fori_loop(0, _TOP_BIT + 1, refine, jnp.int32(0))
    return jnp.minimum(lax.bitcast_convert_type(floor, jnp.float32), 1)


def _argmax(x: Float[Array, " V"]) -> Int[Array, ""]:
    """The first greatest, or V if there is a NaN. Two plain reductions are faster than one over pairs."""
    return jnp.where(x == x.max(), jnp.arange(len(x)), len(x)).min()


def _noisy_argmax(logits: Float[Array, " V"], settings: Settings, key: Array) -> Int[Array, ""]:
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


def _penalize(
    logits: Float[Array, " V"], seen: Int[Array, " V"], drafts: Int[Array, " W"], settings: Settings
) -> Array:
    repetition = settings.repetition
    seen = seen.at[drafts].add(IN_ANSWER, mode="drop")
    logits = jnp.where(seen == 0, logits, jnp.where(logits > 0, logits / repetition, logits * repetition))
    # The shift leaves a token's count in the answer.
    return logits - settings.presence * (seen > IN_PROMPT) - settings.frequency * (seen >> 1)


def _mask(logits: Float[Array, " V"], words: Int32[Array, " V/32"]) -> Float[Array, " V"]:
    bits = (words[:, None] >> jnp.arange(_WORD_BITS)) & 1
    return jnp.where(bits.ravel()[: len(logits)], logits, -jnp.inf)


class _Progress(NamedTuple):
    done: Int[Array, ""]  # rows
    goes_on: Bool[Array, ""]  # the last token that was drawn is the next draft
    drawn: Drawn


def sample(raw: Float[Array, "W V"], logits: Float[Array, "W V"], draw: Draw) -> Drawn:
    """Row by row, up to the first choice that is not the next draft. Log-probabilities are of `raw`."""
    fields = draw.fields()
    first, window, settings = fields.first, fields.window, fields.settings
    vocabulary, rows = raw.shape[1], jnp.arange(WINDOW)

    def choose(before: _Progress) -> _Progress:
        i = before.done
        row = logits[first + i]
        drafts = jnp.where((rows > 0) & (rows <= i), window, vocabulary)
        row = lax.cond(settings.penalize, lambda: _penalize(row, draw.seen, drafts, settings), lambda: row)
        row = lax.cond(fields.is_masked, lambda: _mask(row, draw.allowed[i]), lambda: row)
        key = jax.random.wrap_key_data(fields.seed, impl="threefry2x32")
        token = lax.cond(
            settings.temperature > 0,
            lambda: _noisy_argmax(row, settings, jax.random.fold_in(key, fields.start + i + 1)),
            lambda: _argmax(row),
        )
        total = jax.nn.logsumexp(raw[first + i])
        token = jnp.where(jnp.isfinite(total) & (token < vocabulary) & jnp.isfinite(row[token]), token, -1)
        chosen = jnp.stack([token.astype(jnp.float32), raw[first + i, token] - total])  # V is under 2^24
        return _Progress(i + 1, token == window[i + 1], before.drawn.at[:, i].set(chosen))

    start = _Progress(jnp.int32(0), jnp.bool_(True), jnp.zeros((2, WINDOW), jnp.float32))
    return lax.while_loop(lambda now: (now.done < fields.length) & now.goes_on, choose, start).drawn
