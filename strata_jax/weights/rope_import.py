"""How a Transformers config turns queries and keys, and the GGUF keys that say the same."""

import math
from typing import Annotated, Literal

import gguf
import numpy as np
from jaxtyping import Float
from pydantic import Field

from strata_jax.weights.json_import import LARGEST_SIZE, Positive, Record, Size

_One = Annotated[float, Field(ge=1, le=1)]
_Stretch = Annotated[float, Field(ge=1, le=1e30)]
_FAST_TURNS, _SLOW_TURNS = 32, 1  # over the original context; YaRN blends the pairs between


class Rope(Record, extra="forbid"):
    rope_theta: Positive
    partial_rotary_factor: _One | None = None
    factor: _One | None = None
    original_max_position_embeddings: Size | None = None

    def flaw(self, width: int) -> str | None:
        """What GGUF cannot express, beyond what the fields' types refuse."""
        return None

    def context(self, stated: int) -> int:
        return stated

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        writer.add_rope_freq_base(self.rope_theta)


class Llama3Rope(Rope):
    """GGUF has it as a tensor of divisors."""

    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_max_position_embeddings: Size

    def flaw(self, width: int) -> str | None:
        is_reversed = self.high_freq_factor < self.low_freq_factor
        return "a high_freq_factor below low_freq_factor" if is_reversed else None

    def divisors(self, width: int) -> Float[np.ndarray, " pairs"]:
        """Slow rotations are divided by `factor`, fast ones kept, and those between blended."""
        frequencies = self.rope_theta ** (-np.arange(0, width, 2) / width)
        turns = self.original_max_position_embeddings * frequencies / math.tau
        kept = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [0, 1])
        return 1 / ((1 - kept) / self.factor + kept)


class LinearRope(Rope):
    factor: _Stretch

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        super().add_to(writer)
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(self.factor)


class YarnRope(Rope):
    """GGUF's readers take the blend's limits as fixed, and round them to whole pairs."""

    rope_theta: Annotated[float, Field(gt=1, le=1e30)]
    factor: _Stretch
    original_max_position_embeddings: Size
    beta_fast: Annotated[float, Field(ge=_FAST_TURNS, le=_FAST_TURNS)] | None = None
    beta_slow: Annotated[float, Field(ge=_SLOW_TURNS, le=_SLOW_TURNS)] | None = None
    truncate: Literal[True] = True
    attention_factor: Annotated[float, Field(ge=1e-3, le=1e3)] | None = None
    mscale: Annotated[float, Field(ge=0, le=1e3)] | None = None
    mscale_all_dim: Annotated[float, Field(ge=0, le=1e3)] | None = None

    def flaw(self, width: int) -> str | None:
        """Where the limits cross, Transformers blends backwards and GGUF's readers do not."""
        first = max(math.floor(self._pair(_FAST_TURNS, width)), 0)
        last = min(math.ceil(self._pair(_SLOW_TURNS, width)), width - 1)
        if last < first:
            return f"YaRN over {self.original_max_position_embeddings} positions with rope_theta {self.rope_theta}"
        return None

    def context(self, stated: int) -> int:
        """Qwen's configs turn YaRN on without raising `max_position_embeddings`."""
        return max(stated, min(int(self.factor * self.original_max_position_embeddings), LARGEST_SIZE))

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        super().add_to(writer)
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(self.factor)
        writer.add_rope_scaling_orig_ctx_len(self.original_max_position_embeddings)
        correction = self._magnitude() / self._usual_magnitude()
        if correction != 1:
            writer.add_rope_scaling_attn_factors(correction)

    def _pair(self, turns: int, width: int) -> float:
        """The pair of channels that turns so often over the original context."""
        wavelength = self.original_max_position_embeddings / turns
        return width / 2 * math.log(wavelength / math.tau, self.rope_theta)

    def _magnitude(self) -> float:
        """What Transformers multiplies the cosines and sines by."""
        if self.attention_factor:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self._usual_magnitude(self.mscale) / self._usual_magnitude(self.mscale_all_dim)
        return self._usual_magnitude()

    def _usual_magnitude(self, weight: float = 1) -> float:
        return 1 + 0.1 * weight * math.log(self.factor)


ROPES: dict[str, type[Rope]] = {"default": Rope, "linear": LinearRope, "llama3": Llama3Rope, "yarn": YarnRope}
