"""The options of a request, and the sampling state of its sequence."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from strata_jax.base import settings as values
from strata_jax.base.errors import StrataError
from strata_jax.decoding.stage import Stage, first_copy
from strata_jax.models.model import Output
from strata_jax.ops.sampling import Draw, Settings

Tokens = Int[np.ndarray, " length"]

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


class Sampler:
    """The sampling state of one sequence."""

    def __init__(self, options: Options, prompt: Int[np.ndarray, " length"], vocabulary: int) -> None:
        self._options = options
        self._settings = Settings(
            temperature=options.temperature and max(options.temperature, 1e-6),
            top_k=options.top_k,
            top_p=options.top_p,
            min_p=options.min_p,
            repetition=options.repetition_penalty,
            presence=options.presence_penalty,
            frequency=options.frequency_penalty,
        )
        self._seen = np.zeros(vocabulary, np.int32)
        self._seen[prompt] = 1
        self._placed: Any = None

    def record(self, token: int) -> None:
        self._seen[token] += 2

    def _draw(self, stage: Stage, first: int, tokens: Tokens, count: int) -> Draw:
        if self._placed is None or self._settings.penalize:
            self._placed = jax.device_put(self._seen.copy(), stage.device)
        start = len(tokens) - count
        window = tokens[start:].tolist()
        return Draw.of(
            self._settings, self._placed, seed=self._options.seed, first=first, start=start, window=window
        )

    def draw(self, stage: Stage, tokens: Tokens, count: int) -> Draw | None:
        """What lets a stage's own program choose after each of the last `count` of `tokens`, if it can."""
        if self._options.logits_processor or not stage.samples:
            return None
        return self._draw(stage, 0, tokens, count)

    def __call__(self, stage: Stage, output: Output, first: int, tokens: Tokens, count: int) -> np.ndarray:
        """Choose after each of the last `count` of `tokens`, whose logits begin at row `first`."""
        if output.choices is not None:
            return np.asarray(output.choices)
        assert output.logits is not None, "a prefill chunk has no logits"
        raw = logits = first_copy(output.logits)
        for i in range(count if self._options.logits_processor else 0):
            so_far = tokens[: len(tokens) - count + i + 1].tolist()
            logits = logits.at[first + i].set(self._process(so_far, raw[first + i]))
        return np.asarray(stage.sample(raw, logits, self._draw(stage, first, tokens, count)))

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
