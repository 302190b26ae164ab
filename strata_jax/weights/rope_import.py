"""How a Transformers config turns queries and keys, and the GGUF keys that say the same."""

import math
from typing import Annotated

import gguf
import numpy as np
from jaxtyping import Float
from pydantic import Field

from strata_jax.weights.json_import import LARGEST_SIZE, JsonObject, Positive, Size

_One = Annotated[float, Field(ge=1, le=1)]
_Stretch = Annotated[float, Field(ge=1, le=1e30)]
# The usual turns within the original context: YaRN leaves a faster pair alone, and slows a slower one in full.
FAST_TURNS, SLOW_TURNS = 32, 1


class Rope(JsonObject, extra="forbid"):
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
    rope_theta: Annotated[float, Field(gt=1, le=1e30)]
    factor: _Stretch
    original_max_position_embeddings: Size
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    truncate: bool = True
    attention_factor: Annotated[float, Field(ge=1e-3, le=1e3)] | None = None
    mscale: Annotated[float, Field(ge=0, le=1e3)] | None = None
    mscale_all_dim: Annotated[float, Field(ge=0, le=1e3)] | None = None

    def flaw(self, width: int) -> str | None:
        """Where the limits cross, Transformers blends backwards and GGUF's readers do not."""
        first = self._pair(self.beta_fast or FAST_TURNS, width)
        last = self._pair(self.beta_slow or SLOW_TURNS, width)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        if min(last, width - 1) < max(first, 0):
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
        if self.beta_fast and self.beta_fast != FAST_TURNS:
            writer.add_rope_scaling_yarn_beta_fast(self.beta_fast)
        if self.beta_slow and self.beta_slow != SLOW_TURNS:
            writer.add_rope_scaling_yarn_beta_slow(self.beta_slow)
        if not self.truncate:
            writer.add_bool(f"{writer.arch}.rope.scaling.yarn_truncate", val=False)
        correction = self._magnitude() / self._usual_magnitude()
        if correction != 1:
            writer.add_rope_scaling_attn_factors(correction)

    def _pair(self, turns: float, width: int) -> float:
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
