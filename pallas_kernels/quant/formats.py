"""The table of GGUF storage types: sizes, decoders and codebooks."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import gguf.quants
import numpy as np
from jaxtyping import Int32

from pallas_kernels.quant import decoders

_LEVELS = 16  # in a codebook whose entries are single weights


@dataclasses.dataclass(frozen=True)
class Format:
    """One storage type. A row of a tensor is a whole number of its blocks."""

    name: str
    type_id: int
    block_size: int
    block_bytes: int
    decode: Callable[..., Any] = dataclasses.field(repr=False)

    @property
    def word(self) -> np.dtype:
        """The widest integer on whose boundaries every block starts, up to the GGUF's usual 16 bits."""
        return np.dtype(np.uint8 if self.block_bytes % 2 else np.uint16)

    @property
    def is_float(self) -> bool:
        return self.block_size == 1

    @property
    def has_grid(self) -> bool:
        """Whether an entry of its codebook is several weights, which makes it slow to decode."""
        return len(self.codebook) > _LEVELS

    @property
    def group(self) -> int:
        """How many weights share a scale. As many of the activations that they meet share one too."""
        if self.name == "Q2_0":
            return 64
        return 16 if self.name in ("Q2_K", "Q3_K", "Q6_K", "IQ1_M", "IQ2_XS", "IQ2_S", "NVFP4") else 32

    @property
    def loose(self) -> slice:
        """The bytes of a block's scale, where they keep its size from being a whole number of words."""
        count = self.block_bytes % 4
        start = self.block_bytes - count if self.name in ("Q3_K", "Q6_K") else 0
        return slice(start, start + count)

    @property
    def body(self) -> slice:
        """The other bytes of a block."""
        return slice(0, self.loose.start) if self.loose.start else slice(self.loose.stop, self.block_bytes)

    def row_bytes(self, width: int) -> int:
        return width // self.block_size * self.block_bytes

    @functools.cached_property
    def codebook(self) -> Int32[np.ndarray, " entries"]:
        """A level in each word or, for a grid, four levels as bytes."""
        source = getattr(gguf.quants, self.name, None)
        if source is gguf.quants.IQ4_XS:
            source = gguf.quants.IQ4_NL
        if source is not None and hasattr(source, "kvalues"):
            return np.array(source.kvalues, np.int32)
        if source is not None and source.grid_hex:
            source.init_grid()
            # IQ3_XXS's levels are all even. At half their size, twice as many products fit in AVX2's 16-bit sums.
            levels = source.grid / 2 if self.name == "IQ3_XXS" else source.grid
            return levels.astype(np.int8).ravel().view(np.int32)
        return np.zeros(1, np.int32)


FORMATS = {
    name: Format(name, type_id, size, nbytes, getattr(decoders, name.lower()))
    for name, type_id, size, nbytes in [
        ("F32", 0, 1, 4),
        ("F16", 1, 1, 2),
        ("BF16", 30, 1, 2),
        ("F8_E4M3", 43, 1, 1),
        ("Q2_0", 42, 64, 18),
        ("Q4_0", 2, 32, 18),
        ("Q4_1", 3, 32, 20),
        ("Q5_0", 6, 32, 22),
        ("Q5_1", 7, 32, 24),
        ("Q8_0", 8, 32, 34),
        ("Q2_K", 10, 256, 84),
        ("Q3_K", 11, 256, 110),
        ("Q4_K", 12, 256, 144),
        ("Q5_K", 13, 256, 176),
        ("Q6_K", 14, 256, 210),
        ("IQ1_S", 19, 256, 50),
        ("IQ1_M", 29, 256, 56),
        ("IQ2_XXS", 16, 256, 66),
        ("IQ2_XS", 17, 256, 74),
        ("IQ2_S", 22, 256, 82),
        ("IQ3_XXS", 18, 256, 98),
        ("IQ3_S", 21, 256, 110),
        ("IQ4_NL", 20, 32, 18),
        ("IQ4_XS", 23, 256, 136),
        ("MXFP4", 39, 32, 17),
        ("NVFP4", 40, 64, 36),
    ]
}
FORMATS_BY_ID = {format.type_id: format for format in FORMATS.values()}
