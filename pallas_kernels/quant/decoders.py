"""GGUF storage types as integer arithmetic, shared by the XLA reference and the Pallas kernels.

A block type's decoder gives one group of a run of 32 weights: all of the run or, where each 16 have a scale, that
`half`. Quad j of a run is the weights from `4 * j` on, as four signed bytes in a word, which is what `dp4a`
multiplies. A float type's decoder gives the weights in a word.

Decoders read memory only through `BlockReader`, and use only operations that the back end takes: no slicing, stacking
or gathers from values, and no bitcast that changes width.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

RUN = 32  # weights that share a scale of the activations
QUADS = RUN // 4

Index = Any  # an int, or an integer array
Codes = Callable[[Index], Array]  # of a quad, counted from the start of its run


@dataclasses.dataclass(frozen=True)
class BlockReader:
    """Reads one block: its whole words, and the one or two bytes of scale that some types have beside them."""

    word: Callable[[Index], Array]
    loose: Callable[[], Array]
    grid: Callable[[Array], Array]  # four levels of the codebook
    levels: Callable[[Array, Index], Array]  # for the low (0) or high (1) nibbles of a word

    def u8(self, index: Index) -> Array:
        return _byte(self.word(index >> 2), index & 3)

    def u16(self, index: Index) -> Array:
        return _half(self.word(index >> 1), index & 1)

    @property
    def d(self) -> Array:
        return _from_f16(self.loose())


class Group(NamedTuple):
    """Each weight is `scale * code + offset`."""

    codes: Codes
    scale: Array
    offset: Array | None = None

    def floats(self, j: Index) -> list[Array]:
        codes = self.codes(j)
        scaled = [self.scale * _float((codes << shift) >> 24) for shift in (24, 16, 8, 0)]
        return scaled if self.offset is None else [value + self.offset for value in scaled]


def each_byte(value: int) -> int:
    return int(np.uint32(value * 0x01010101).view(np.int32))


def _float(x: Array) -> Array:
    return x.astype(jnp.float32)


def _byte(word: Array, index: Index) -> Array:
    return (word >> (8 * index)) & 255


def _half(word: Array, index: Index) -> Array:
    return (word >> (16 * index)) & 65535


def _fields(word: Array, shift: Index, mask: int) -> Array:
    """Extract the same bit field from each byte of a word."""
    return (word >> shift) & each_byte(mask)


def _spread(bits: Array) -> Array:
    """Spread the four lowest bits over the four bytes of a word."""
    return ((bits & 15) * 0x00204081) & each_byte(1)


def _minus(codes: Codes, centre: int) -> Codes:
    """Subtract `centre` from each code. A byte is lent its top bit, so that none borrows from its neighbour."""
    return lambda j: (codes(j) + each_byte(128 - centre)) ^ each_byte(128)


def _negated(levels: Array, signs: Array) -> Array:
    """Negate the bytes whose sign bit is set. No level is zero, so nothing carries into the next byte."""
    ones = _spread(signs)
    return (levels ^ (ones * 255)) + ones


def _with_parity(field: Array) -> Array:
    """Seven stored sign bits; the eighth makes the count of minus signs even. Higher bits are left over."""
    signs = field & 127
    return signs | (lax.population_count(signs) << 7)


def _from_f16(bits: Array) -> Array:
    return _float(lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.float16))


def _from_bits(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _from_e4m3(byte: Array) -> Array:
    """The magnitude of a float with four exponent and three mantissa bits."""
    normal = _from_bits(((byte & 127) << 20) + (120 << 23))
    return jnp.where(byte & 120 == 0, _float(byte & 7) * 2.0**-9, normal)


def _nibbles(block: BlockReader, at: int) -> Codes:
    """Of 32 weights in four words, the low nibbles come first."""
    return lambda j: _fields(block.word(at + (j & 3)), 4 * (j >> 2), 15)


def _levels(block: BlockReader, at: Index) -> Codes:
    """Read codes as `_nibbles` does, and look them up in the codebook."""
    return lambda j: block.levels(block.word(at + (j & 3)), j >> 2)


def _columns(block: BlockReader, at: Index, shift: Index, mask: int) -> Codes:
    """Read codes from eight words that several runs share, each having its own bits of every byte."""
    return lambda j: _fields(block.word(at + j), shift, mask)


def _crumbs(block: BlockReader, at: int, run: Index) -> Codes:
    return _columns(block, at + 8 * (run >> 2), 2 * (run & 3), 3)


def _joined(low: Codes, high: Codes, shift: int) -> Codes:
    return lambda j: low(j) | (high(j) << shift)


def _with_fifth_bit(block: BlockReader, at: int) -> Codes:
    bits = block.word(at)
    return _joined(_nibbles(block, at + 1), lambda j: _spread(bits >> (4 * j)), 4)


def _two_words(block: BlockReader, at: Index) -> Codes:
    """Read two words that have a byte for each quad."""
    return lambda j: _byte(block.word(at + (j >> 2)), j & 3)


def f32(word: Array) -> list[Array]:
    return [_from_bits(word)]


def f16(word: Array) -> list[Array]:
    return [_from_f16(word), _from_f16(word >> 16)]


def bf16(word: Array) -> list[Array]:
    return [_from_bits(word << 16), _from_bits(word & -65536)]


def f8_e4m3(word: Array) -> list[Array]:
    def value(byte: Array) -> Array:
        magnitude = jnp.where(byte & 127 == 127, jnp.nan, _from_e4m3(byte))
        return jnp.where(byte > 127, -magnitude, magnitude)

    return [value(_byte(word, i)) for i in range(4)]


def q2_0(block: BlockReader, run: Index, half: Index) -> Group:
    crumbs = _two_words(block, 2 * run)

    def codes(j: Index) -> Array:
        pairs = crumbs(j) * 0x1001
        return (pairs | (pairs << 6)) & each_byte(3)

    return Group(_minus(codes, 1), block.d)


def q4_0(block: BlockReader, run: Index, half: Index) -> Group:
    return Group(_minus(_nibbles(block, 0), 8), block.d)


def q4_1(block: BlockReader, run: Index, half: Index) -> Group:
    return Group(_nibbles(block, 1), *f16(block.word(0)))


def q5_0(block: BlockReader, run: Index, half: Index) -> Group:
    return Group(_minus(_with_fifth_bit(block, 0), 16), block.d)


def q5_1(block: BlockReader, run: Index, half: Index) -> Group:
    return Group(_with_fifth_bit(block, 1), *f16(block.word(0)))


def q8_0(block: BlockReader, run: Index, half: Index) -> Group:
    return Group(block.word, block.d)


def q2_k(block: BlockReader, run: Index, half: Index) -> Group:
    packed = _byte(block.u16(run), half)
    d, least = f16(block.word(20))
    return Group(_crumbs(block, 4, run), d * _float(packed & 15), -least * _float(packed >> 4))


def q3_k(block: BlockReader, run: Index, half: Index) -> Group:
    low = (_byte(block.u16(48 + (run & 3)), half) >> (run & 4)) & 15
    high = (_byte(block.u16(52 + (run & 1)), half) >> (run & 6)) & 3
    codes = _joined(_crumbs(block, 8, run), _columns(block, 0, run, 1), 2)
    return Group(_minus(codes, 4), block.d * _float((low | (high << 4)) - 32))


def _k_group(block: BlockReader, run: Index, codes: Codes) -> Group:
    scale, low, rest = (_byte(block.word(at), run & 3) for at in (1, 2, 3))
    scale = jnp.where(run < 4, scale & 63, (rest & 15) | (scale >> 6 << 4))
    low = jnp.where(run < 4, low & 63, (rest >> 4) | (low >> 6 << 4))
    d, least = f16(block.word(0))
    return Group(codes, d * _float(scale), -least * _float(low))


def _k_nibbles(block: BlockReader, at: int, run: Index) -> Codes:
    return _columns(block, at + 8 * (run >> 1), 4 * (run & 1), 15)


def q4_k(block: BlockReader, run: Index, half: Index) -> Group:
    return _k_group(block, run, _k_nibbles(block, 4, run))


def q5_k(block: BlockReader, run: Index, half: Index) -> Group:
    return _k_group(block, run, _joined(_k_nibbles(block, 12, run), _columns(block, 4, run, 1), 4))


def q6_k(block: BlockReader, run: Index, half: Index) -> Group:
    step = (_byte(block.u16(96 + run), half) << 24) >> 24
    low = _columns(block, 16 * (run >> 2) + 8 * (run & 1), 2 * (run & 2), 15)
    return Group(_minus(_joined(low, _crumbs(block, 32, run), 4), 32), block.d * _float(step))


def _iq1(block: BlockReader, run: Index, high: Codes, negative: Codes, scale: Array) -> Group:
    """A weight is -1, 0 or 1, moved up or down by an eighth. The codes count eighths."""
    low = block.word(run)

    def codes(j: Index) -> Array:
        entry = _byte(low, j >> 1) | ((high(j) & 7) << 8)
        raised = ((block.grid(2 * entry + (j & 1)) << 3) & each_byte(0xF8)) ^ each_byte(0x81)
        return (raised - (negative(j) & 1) * each_byte(2)) ^ each_byte(128)

    return Group(codes, scale * 0.125)


def iq1_s(block: BlockReader, run: Index, half: Index) -> Group:
    extra = block.u16(16 + run)
    scale = block.d * _float(2 * ((extra >> 12) & 7) + 1)
    return _iq1(block, run, lambda j: extra >> (3 * (j >> 1)), lambda j: extra >> 15, scale)


def iq1_m(block: BlockReader, run: Index, half: Index) -> Group:
    a, b, c, d = (block.u16(24 + i) >> 12 for i in range(4))
    step = (block.u16(24 + (run >> 1)) >> (6 * (run & 1) + 3 * half)) & 7
    extra = block.u16(16 + run)
    scale = _from_f16(a | (b << 4) | (c << 8) | (d << 12)) * _float(2 * step + 1)
    return _iq1(block, run, lambda j: extra >> (2 * (j & 6)), lambda j: extra >> (2 * (j & 6) + 3), scale)


def _iq2(block: BlockReader, entry: Codes, signs: Codes, step: Array) -> Group:
    """`entry` and `signs` are of eight weights, so they count pairs of quads."""

    def codes(j: Index) -> Array:
        return _negated(block.grid(2 * entry(j >> 1) + (j & 1)), signs(j >> 1) >> (4 * (j & 1)))

    return Group(codes, block.d * (0.125 + 0.25 * _float(step & 15)))


def iq2_xxs(block: BlockReader, run: Index, half: Index) -> Group:
    entries, extra = block.word(2 * run), block.word(2 * run + 1)
    return _iq2(block, lambda i: _byte(entries, i), lambda i: _with_parity(extra >> (7 * i)), extra >> 28)


def iq2_xs(block: BlockReader, run: Index, half: Index) -> Group:
    pair, step = block.word(2 * run + half), block.u8(64 + run) >> (4 * half)
    return _iq2(
        block, lambda i: _half(pair, i & 1) & 511, lambda i: _with_parity(_half(pair, i & 1) >> 9), step
    )


def iq2_s(block: BlockReader, run: Index, half: Index) -> Group:
    low, high, signs = block.word(run), block.u8(64 + run), block.word(8 + run)

    def entry(i: Index) -> Array:
        return _byte(low, i) | (((high >> (2 * i)) & 3) << 8)

    return _iq2(block, entry, lambda i: signs >> (8 * i), block.u8(72 + run) >> (4 * half))


def iq3_xxs(block: BlockReader, run: Index, half: Index) -> Group:
    entry, extra = _two_words(block, 2 * run), block.word(16 + run)

    def codes(j: Index) -> Array:
        return _negated(block.grid(entry(j)), _with_parity(extra >> (7 * (j >> 1))) >> (4 * (j & 1)))

    return Group(codes, block.d * (0.5 + _float((extra >> 28) & 15)))


def iq3_s(block: BlockReader, run: Index, half: Index) -> Group:
    low, high, signs = _two_words(block, 2 * run), block.u8(64 + run), block.word(18 + run)

    def codes(j: Index) -> Array:
        return _negated(block.grid(low(j) | ((high << (8 - j)) & 256)), signs >> (4 * j))

    return Group(codes, block.d * _float(2 * ((block.word(26) >> (4 * run)) & 15) + 1))


def iq4_nl(block: BlockReader, run: Index, half: Index) -> Group:
    return Group(_levels(block, 0), block.d)


def iq4_xs(block: BlockReader, run: Index, half: Index) -> Group:
    head = block.word(0)
    low, high = (block.word(1) >> (4 * run)) & 15, (head >> (16 + 2 * run)) & 3
    return Group(_levels(block, 2 + 4 * run), _from_f16(head) * _float((low | (high << 4)) - 32))


def mxfp4(block: BlockReader, run: Index, half: Index) -> Group:
    exponent = block.loose() & 255
    scale = _from_bits(jnp.where(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23))
    return Group(_levels(block, 0), scale)


def nvfp4(block: BlockReader, run: Index, half: Index) -> Group:
    byte, at = _byte(block.word(0), 2 * run + half), 1 + 4 * run + 2 * half
    scale = jnp.where(byte == 127, 0.0, 0.5 * _from_e4m3(byte))
    return Group(lambda j: block.levels(block.word(at + (j & 1)), (j >> 1) & 1), scale)
