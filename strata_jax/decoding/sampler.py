"""Choosing tokens on the device. The noise for a token depends on the seed and its position alone.

So a draft is accepted exactly when it is the token that serial decoding would draw. Every setting is
an operand: changing one compiles nothing.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int, UInt32

from strata_jax import _values as values
from strata_jax._errors import StrataError
from strata_jax.decoding.stage import first_copy
from strata_jax.ops.rows import WINDOW

_MAX_STOPS = 64


def _stops(value: Any) -> tuple[str, ...]:
    stops = tuple(value or ()) if isinstance(value, list | tuple | None) else (value,)
    if len(stops) > _MAX_STOPS or not all(isinstance(stop, str) and stop for stop in stops):
        raise ValueError(f"a string that is not empty, or a list of up to {_MAX_STOPS}")
    return stops


def _function(value: Any) -> Any:
    if value is not None and not callable(value):
        raise ValueError("a function of (token_ids, logits)")
    return value


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(values.Validated):
    """The keywords of one request."""

    _KIND: ClassVar[str] = "option"

    max_tokens: int = values.key(256, values.integer(0, 1 << 31), "most tokens to generate")
    temperature: float = values.key(0.0, values.number(0, 1000), "0 is greedy")
    top_k: int = values.key(0, values.integer(0, 1 << 24), "keep the k likeliest tokens; 0 keeps all")
    top_p: float = values.key(1.0, values.number(0, 1), "keep the likeliest tokens up to this total")
    min_p: float = values.key(0.0, values.number(0, 1), "drop tokens below this share of the likeliest")
    seed: int = values.key(0, values.integer(0, (1 << 64) - 1), "of the sampling noise")
    repetition_penalty: float = values.key(
        1.0, values.number(0.01, 100), "on tokens of the prompt and the answer"
    )
    presence_penalty: float = values.key(0.0, values.number(-100, 100), "on tokens that the answer has")
    frequency_penalty: float = values.key(
        0.0, values.number(-100, 100), "for each time the answer has a token"
    )
    stop: tuple[str, ...] = values.key((), _stops, "end the answer before this text; may be repeated")
    raw: bool = values.key(False, values.boolean, "skip the chat template")
    thinking: bool | None = values.key(
        None, values.optional(values.boolean), "tell the template whether to think"
    )
    ignore_eos: bool = values.key(False, values.boolean, "go on after an end token")
    logits_processor: Callable[[list[int], Array], Array] | None = values.key(None, _function, "")


def _floor(chances: Float[Array, " V"], weights: Float[Array, " V"], target: Array) -> Array:
    """The greatest chance such that the weights at or above it reach `target`.

    Bits of a positive float rise with its value, so thirty passes find it, where a sort would cost far more.
    """
    bits = lax.bitcast_convert_type(chances, jnp.int32)

    def refine(i: Array, floor: Array) -> Array:
        higher = floor | (1 << (29 - i))
        return jnp.where(jnp.where(bits >= higher, weights, 0).sum() >= target, higher, floor)

    return jnp.minimum(lax.bitcast_convert_type(lax.fori_loop(0, 30, refine, jnp.int32(0)), jnp.float32), 1)


def _argmax(x: Float[Array, " V"]) -> Int[Array, ""]:
    """The first greatest, or V if there is a NaN. Two plain reductions are faster than one over pairs."""
    return jnp.where(x == x.max(), jnp.arange(len(x)), len(x)).min()


def _draw(logits: Float[Array, " V"], settings: Float[Array, " 7"], key: Array) -> Int[Array, ""]:
    temperature, top_k, top_p, min_p = settings[:4]
    scaled = (logits - logits.max()) / temperature
    chances = jnp.exp(scaled)
    floor = lax.cond(
        top_k > 0, lambda: _floor(chances, jnp.ones_like(chances), top_k), lambda: jnp.float32(0)
    )
    kept = jnp.where(chances >= floor, chances, 0)
    floor = lax.cond(
        top_p < 1, lambda: jnp.maximum(floor, _floor(chances, kept, top_p * kept.sum())), lambda: floor
    )
    noisy = scaled + jax.random.gumbel(key, logits.shape, jnp.float32)
    return _argmax(jnp.where(chances < jnp.maximum(floor, min_p), -jnp.inf, noisy))


def _penalize(
    logits: Float[Array, " V"], seen: Int[Array, " V"], drafts: Int[Array, " W"], settings: Array
) -> Array:
    repetition, presence, frequency = settings[4:]
    seen = seen.at[drafts].add(2, mode="drop")
    logits = jnp.where(seen == 0, logits, jnp.where(logits > 0, logits / repetition, logits * repetition))
    return logits - presence * (seen > 1) - frequency * (seen >> 1)


@jax.jit
def _sample(
    raw: Float[Array, "W V"],
    logits: Float[Array, "W V"],
    seen: Int[Array, " V"],
    settings: Array,
    numbers: UInt32[Array, " 14"],
) -> Float[Array, "2 W"]:
    """Row by row, up to the first choice that is not the next draft. Returns tokens and log-probabilities."""
    seed, window = numbers[:2], numbers[6:].astype(jnp.int32)
    first, count, start, penalized = numbers[2:6].astype(jnp.int32)
    vocabulary, rows = raw.shape[1], jnp.arange(WINDOW)

    def choose(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        i, _, out = carry
        row, drafts = logits[first + i], jnp.where((rows > 0) & (rows <= i), window, vocabulary)
        row = lax.cond(penalized > 0, lambda: _penalize(row, seen, drafts, settings), lambda: row)
        key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        token = lax.cond(
            settings[0] > 0,
            lambda: _draw(row, settings, jax.random.fold_in(key, start + i + 1)),
            lambda: _argmax(row),
        )
        total = jax.nn.logsumexp(raw[first + i])
        token = jnp.where(jnp.isfinite(total) & (token < vocabulary) & jnp.isfinite(row[token]), token, -1)
        chosen = jnp.stack([token.astype(jnp.float32), raw[first + i, token] - total])  # V is under 2^24
        return i + 1, token == window[i + 1], out.at[:, i].set(chosen)

    start_carry = jnp.int32(0), jnp.bool_(True), jnp.zeros((2, WINDOW), jnp.float32)
    return lax.while_loop(lambda carry: (carry[0] < count) & carry[1], choose, start_carry)[2]


class Sampler:
    """The sampling state of one sequence."""

    def __init__(self, options: Options, prompt: Int[np.ndarray, " length"], vocabulary: int) -> None:
        self._options = o = options
        penalties = o.repetition_penalty, o.presence_penalty, o.frequency_penalty
        temperature = o.temperature and max(o.temperature, 1e-6)
        self._settings = np.array([temperature, o.top_k, o.top_p, o.min_p, *penalties], np.float32)
        self._penalized = penalties != (1, 0, 0)
        # Twice the count in the answer, plus one if in the prompt.
        self._seen = np.zeros(vocabulary, np.int32)
        self._seen[prompt] = 1
        self._placed: Any = None

    def record(self, token: int) -> None:
        self._seen[token] += 2

    def __call__(
        self, logits: Float[Array, "W V"] | None, first: int, tokens: Int[np.ndarray, " length"], count: int
    ) -> np.ndarray:
        """Choose after each of the last `count` of `tokens`, whose logits begin at row `first`."""
        assert logits is not None, "a prefill chunk has no logits"
        raw = logits = first_copy(logits)
        start, seed = len(tokens) - count, self._options.seed
        if self._options.logits_processor:
            for i in range(count):
                logits = logits.at[first + i].set(
                    self._process(tokens[: start + i + 1].tolist(), raw[first + i])
                )
        if self._placed is None or self._penalized:
            self._placed = jax.device_put((self._seen.copy(), self._settings), raw.sharding)
        numbers = np.zeros(6 + WINDOW, np.uint32)
        numbers[:6] = *divmod(seed, 1 << 32), first, count, start, self._penalized
        numbers[6 : 6 + count] = tokens[start:]
        return np.asarray(_sample(raw, logits, *self._placed, numbers))

    def _process(self, tokens: list[int], logits: Float[Array, " V"]) -> Array:
        assert self._options.logits_processor
        changed = self._options.logits_processor(tokens, logits)
        if getattr(changed, "shape", None) != logits.shape:
            raise StrataError(
                f"logits_processor must return an array of shape {logits.shape}, not {changed!r:.60}"
            )
        return changed


def checked(token: int, position: int) -> int:
    if token < 0:
        raise StrataError(
            f"the logits for position {position} are not finite: the model file may hold a NaN, "
            "or a logits_processor left no token"
        )
    return token
