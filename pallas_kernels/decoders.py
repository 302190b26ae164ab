"""GGUF block formats as integer arithmetic, shared by the XLA reference and the Pallas kernels.

A decoder maps a block and a lane to the eight weights `8 * lane` to `8 * lane + 7`. It reads memory
only through `Block`, and uses only operations that Triton compiles: no slicing, stacking or gathers
from values, and no bitcast that changes width.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

LANE = 8  # weights that one decoder call gives for each lane

Index = Any  # an int, or an integer array that broadcasts against the lanes


@dataclasses.dataclass(frozen=True)
class Block:
    """Reads one block. Offsets are in bytes; integers come back as int32."""

    word: Callable[[Index], Array]
    word_bytes: int
    codebook: Callable[[Array], Array]

    def u8(self, at: Index) -> Array:
        if self.word_bytes == 1:
            return self.word(at)
        return (self.word(at >> 1) >> (8 * (at & 1))) & 255

    def u16(self, at: Index) -> Array:
        return self.word(at >> 1)

    def u32(self, at: Index) -> Array:
        return self.u16(at) | (self.u16(at + 2) << 16)

    def f16(self, at: Index) -> Array:
        return _from_f16(self.u16(at))

    def bits(self, at: Index, shift: Index = 0, mask: int = 255) -> list[Array]:
        """One bit field from each of the eight bytes that start at `at`."""
        if self.word_bytes == 1:
            return [(self.word(at + j) >> shift) & mask for j in range(LANE)]
        words = [self.u16(at + j) for j in range(0, LANE, 2)]
        return [(word >> (shift + byte)) & mask for word in words for byte in (0, 8)]

    def entries(self, *indices: Array) -> list[Array]:
        """The four signed bytes of each codebook word."""
        words = [self.codebook(index) for index in indices]
        return [_float(_signed(word >> (8 * j))) for word in words for j in range(4)]


def _float(x: Array) -> Array:
    return x.astype(jnp.float32)


def _signed(byte: Array) -> Array:
    return (byte << 24) >> 24


def _from_f16(bits: Array) -> Array:
    return _float(lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.float16))


def _from_bits(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _from_e4m3(byte: Array) -> Array:
    """The magnitude of a float with four exponent and three mantissa bits."""
    normal = _from_bits(((byte & 127) << 20) + (120 << 23))
    return jnp.where(byte & 120 == 0, _float(byte & 7) * 2.0**-9, normal)


def _nibbles(block: Block, at: Index, lane: Index) -> list[Array]:
    """Of 32 weights in 16 bytes, the low nibbles come first."""
    return block.bits(at + 8 * (lane & 1), 4 * ((lane >> 1) & 1), 15)


def _with_fifth_bit(block: Block, at: int, lane: Index) -> list[Array]:
    high = block.u8(at + lane)
    return [q | (((high >> j) & 1) << 4) for j, q in enumerate(_nibbles(block, at + 4, lane))]


def _crumbs(block: Block, at: int, lane: Index) -> list[Array]:
    """Of 128 weights in 32 bytes, each run of 32 has its own two bits."""
    return block.bits(at + 32 * (lane >> 4) + 8 * (lane & 3), 2 * ((lane >> 2) & 3), 3)


def _apply_signs(scale: Array, values: list[Array], signs: Array) -> list[Array]:
    return [jnp.where((signs >> j) & 1 == 1, -scale, scale) * value for j, value in enumerate(values)]


def _with_parity(field: Array) -> Array:
    """Seven stored sign bits; the eighth makes the count of minus signs even."""
    signs = field & 127
    return signs | ((lax.population_count(signs) & 1) << 7)


def f32(block: Block, lane: Index) -> list[Array]:
    return [_from_bits(block.u32(32 * lane + 4 * j)) for j in range(LANE)]


def f16(block: Block, lane: Index) -> list[Array]:
    return [block.f16(16 * lane + 2 * j) for j in range(LANE)]


def bf16(block: Block, lane: Index) -> list[Array]:
    return [_from_bits(block.u16(16 * lane + 2 * j) << 16) for j in range(LANE)]


def f8_e4m3(block: Block, lane: Index) -> list[Array]:
    def value(byte: Array) -> Array:
        magnitude = jnp.where(byte & 127 == 127, jnp.nan, _from_e4m3(byte))
        return jnp.where(byte > 127, -magnitude, magnitude)

    return [value(byte) for byte in block.bits(8 * lane)]


def q2_0(block: Block, lane: Index) -> list[Array]:
    scale, codes = block.f16(0), block.u16(2 + 2 * lane)
    return [scale * _float(((codes >> (2 * j)) & 3) - 1) for j in range(LANE)]


def q4_0(block: Block, lane: Index) -> list[Array]:
    scale = block.f16(0)
    return [scale * _float(q - 8) for q in _nibbles(block, 2, lane)]


def q4_1(block: Block, lane: Index) -> list[Array]:
    scale, low = block.f16(0), block.f16(2)
    return [scale * _float(q) + low for q in _nibbles(block, 4, lane)]


def q5_0(block: Block, lane: Index) -> list[Array]:
    scale = block.f16(0)
    return [scale * _float(q - 16) for q in _with_fifth_bit(block, 2, lane)]


def q5_1(block: Block, lane: Index) -> list[Array]:
    scale, low = block.f16(0), block.f16(2)
    return [scale * _float(q) + low for q in _with_fifth_bit(block, 4, lane)]


def q8_0(block: Block, lane: Index) -> list[Array]:
    scale = block.f16(0)
    return [scale * _float(_signed(q)) for q in block.bits(2 + 8 * lane)]


def q2_k(block: Block, lane: Index) -> list[Array]:
    packed = block.u8(lane >> 1)
    scale, low = block.f16(80) * _float(packed & 15), block.f16(82) * _float(packed >> 4)
    return [scale * _float(q) - low for q in _crumbs(block, 16, lane)]


def q3_k(block: Block, lane: Index) -> list[Array]:
    group = lane >> 1
    low = (block.u8(96 + (group & 7)) >> (4 * (group >> 3))) & 15
    high = (block.u8(104 + (group & 3)) >> (2 * (group >> 2))) & 3
    scale = block.f16(108) * _float((low | (high << 4)) - 32)
    thirds = block.bits(8 * (lane & 3), lane >> 2, 1)
    return [scale * _float((q | (h << 2)) - 4) for q, h in zip(_crumbs(block, 32, lane), thirds, strict=True)]


def _k_scale_and_low(block: Block, lane: Index) -> tuple[Array, Array]:
    group = lane >> 2
    scale, low, rest = (block.u8(at + (group & 3)) for at in (4, 8, 12))
    scale = jnp.where(group < 4, scale & 63, (rest & 15) | (scale >> 6 << 4))
    low = jnp.where(group < 4, low & 63, (rest >> 4) | (low >> 6 << 4))
    return block.f16(0) * _float(scale), block.f16(2) * _float(low)


def _k_nibbles(block: Block, at: int, lane: Index) -> list[Array]:
    return block.bits(at + 32 * (lane >> 3) + 8 * (lane & 3), 4 * ((lane >> 2) & 1), 15)


def q4_k(block: Block, lane: Index) -> list[Array]:
    scale, low = _k_scale_and_low(block, lane)
    return [scale * _float(q) - low for q in _k_nibbles(block, 16, lane)]


def q5_k(block: Block, lane: Index) -> list[Array]:
    scale, low = _k_scale_and_low(block, lane)
    parts = zip(_k_nibbles(block, 48, lane), block.bits(16 + 8 * (lane & 3), lane >> 2, 1), strict=True)
    return [scale * _float(q | (h << 4)) - low for q, h in parts]


def q6_k(block: Block, lane: Index) -> list[Array]:
    scale = block.f16(208) * _float(_signed(block.u8(192 + (lane >> 1))))
    lows = block.bits(64 * (lane >> 4) + 8 * (lane & 7), 4 * ((lane >> 3) & 1), 15)
    return [scale * _float((q | (h << 4)) - 32) for q, h in zip(lows, _crumbs(block, 128, lane), strict=True)]


def _iq1(block: Block, scale: Array, index: Array, negative: Array) -> list[Array]:
    shift = 0.125 - 0.25 * _float(jnp.minimum(negative, 1))
    return [scale * (value + shift) for value in block.entries(2 * index, 2 * index + 1)]


def iq1_s(block: Block, lane: Index) -> list[Array]:
    high = block.u16(34 + 2 * (lane >> 2))
    index = block.u8(2 + lane) | (((high >> (3 * (lane & 3))) & 7) << 8)
    return _iq1(block, block.f16(0) * _float(2 * ((high >> 12) & 7) + 1), index, high >> 15)


def iq1_m(block: Block, lane: Index) -> list[Array]:
    a, b, c, d = (block.u16(48 + 2 * i) >> 12 for i in range(4))
    step = (block.u16(48 + 2 * (lane >> 3)) >> (3 * ((lane >> 1) & 3))) & 7
    scale = _from_f16(a | (b << 4) | (c << 8) | (d << 12)) * _float(2 * step + 1)
    high = block.u8(32 + (lane >> 1)) >> (4 * (lane & 1))
    return _iq1(block, scale, block.u8(lane) | ((high & 7) << 8), high & 8)


def _iq2(block: Block, index: Array, step: Array, signs: Array) -> list[Array]:
    scale = block.f16(0) * (0.125 + 0.25 * _float(step & 15))
    return _apply_signs(scale, block.entries(2 * index, 2 * index + 1), signs)


def iq2_xxs(block: Block, lane: Index) -> list[Array]:
    at = 2 + 8 * (lane >> 2)
    extra = block.u32(at + 4)
    return _iq2(block, block.u8(at + (lane & 3)), extra >> 28, _with_parity(extra >> (7 * (lane & 3))))


def iq2_xs(block: Block, lane: Index) -> list[Array]:
    code = block.u16(2 + 2 * lane)
    step = block.u8(66 + (lane >> 2)) >> (2 * (lane & 2))
    return _iq2(block, code & 511, step, _with_parity(code >> 9))


def iq2_s(block: Block, lane: Index) -> list[Array]:
    high = (block.u8(66 + (lane >> 2)) >> (2 * (lane & 3))) & 3
    step = block.u8(74 + (lane >> 2)) >> (2 * (lane & 2))
    return _iq2(block, block.u8(2 + lane) | (high << 8), step, block.u8(34 + lane))


def iq3_xxs(block: Block, lane: Index) -> list[Array]:
    pair, extra = block.u16(2 + 2 * lane), block.u32(66 + 4 * (lane >> 2))
    scale = block.f16(0) * (0.25 + 0.5 * _float((extra >> 28) & 15))
    return _apply_signs(scale, block.entries(pair & 255, pair >> 8), _with_parity(extra >> (7 * (lane & 3))))


def iq3_s(block: Block, lane: Index) -> list[Array]:
    pair, high = block.u16(2 + 2 * lane), block.u8(66 + (lane >> 2)) >> (2 * (lane & 3))
    step = (block.u8(106 + (lane >> 3)) >> (lane & 4)) & 15
    values = block.entries((pair & 255) | ((high & 1) << 8), (pair >> 8) | ((high & 2) << 7))
    return _apply_signs(block.f16(0) * _float(2 * step + 1), values, block.u8(74 + lane))


def _levels(block: Block, scale: Array, codes: list[Array]) -> list[Array]:
    return [scale * _float(block.codebook(code)) for code in codes]


def iq4_nl(block: Block, lane: Index) -> list[Array]:
    return _levels(block, block.f16(0), _nibbles(block, 2, lane))


def iq4_xs(block: Block, lane: Index) -> list[Array]:
    group = lane >> 2
    low = (block.u8(4 + (group >> 1)) >> (4 * (group & 1))) & 15
    high = (block.u16(2) >> (2 * group)) & 3
    scale = block.f16(0) * _float((low | (high << 4)) - 32)
    return _levels(block, scale, _nibbles(block, 8 + 16 * group, lane))


def mxfp4(block: Block, lane: Index) -> list[Array]:
    exponent = block.u8(0)
    scale = _from_bits(jnp.where(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23))
    return _levels(block, scale, _nibbles(block, 1, lane))


def nvfp4(block: Block, lane: Index) -> list[Array]:
    byte = block.u8(lane >> 1)
    scale = jnp.where(byte == 127, 0.0, 0.5 * _from_e4m3(byte))
    return _levels(block, scale, block.bits(4 + 8 * (lane >> 1), 4 * (lane & 1), 15))
