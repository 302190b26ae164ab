"""The sampling state of a sequence."""

from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from strata_jax.api.options import Options
from strata_jax.base.errors import StrataError
from strata_jax.decoding.stage import Stage, first_copy
from strata_jax.models.model import Output
from strata_jax.ops.sampling import Draw, Settings

Tokens = Int[np.ndarray, " length"]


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
