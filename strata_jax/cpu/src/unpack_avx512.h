// Each block format to a tile, in AVX-512 registers. Codebooks are searched with permutes, since a
// gather from memory costs several times as much. Loads may reach 64 bytes past the tile.
//
// In BYTES, n is a byte of a plane (weights 4n to 4n + 3); in LANES, i is a group.
#pragma once

#include <algorithm>
#include <set>

#include "tile_avx512.h"

namespace strata {

// Codebook entries with each level replaced by its rank, and the map from a signed rank to 128 + level.
struct alignas(64) Codebook {
  uint8_t level[64];    // repeats, so that the bits above a nibble do not matter
  uint8_t ranks[2048];  // IQ2: a word of eight ranks an entry; IQ3: all first pairs, then all second
};
inline Codebook codebooks[kIQ4_XS + 1];

inline void set_codebook(int type, const int8_t* levels, int64_t count) {
  Codebook& book = codebooks[type] = {};
  std::set<int> distinct(levels, levels + count);
  bool iq3 = type == kIQ3_XXS || type == kIQ3_S;
  for (size_t i = 0; i < 64; ++i) {
    size_t rank = i % (count == 16 ? 16 : 8);
    int sign = count > 16 && i & 8 ? -1 : 1;
    if (rank < distinct.size()) book.level[i] = 128 + sign * *std::next(distinct.begin(), rank);
  }
  for (int64_t i = 0; i < count && count > 16; ++i) {
    int rank = std::distance(distinct.begin(), distinct.find(levels[i]));
    if (iq3) book.ranks[i / 4 + (i % 4 / 2) * count / 4] |= rank << 4 * (i % 2);
    else book.ranks[i / 4] |= rank << (4 * (i % 2) + 2 * (i % 4 / 2));
  }
}

namespace detail {

using Vec = __m512i;

STRATA_INLINE Vec vec(const uint8_t* p) { return load<Vec>(p); }
STRATA_INLINE Vec all(int byte) { return _mm512_set1_epi8(byte); }
STRATA_INLINE Vec plus(Vec index, int j) { return _mm512_add_epi8(index, all(j)); }
STRATA_INLINE Vec pick(Vec index, Vec from) { return _mm512_permutexvar_epi8(index, from); }
STRATA_INLINE Vec pick(Vec index, Vec a, Vec b) { return _mm512_permutex2var_epi8(a, index, b); }
STRATA_INLINE Vec merge(Vec a, Vec b, int mask) { return _mm512_ternarylogic_epi32(a, b, all(mask), 0xf8); }
STRATA_INLINE Floats half_all(const uint8_t* p) { return _mm512_cvtph_ps(_mm256_set1_epi16(load<int16_t>(p))); }

// One byte of `from` in each lane.
STRATA_INLINE Ints spread(Vec index, Vec from) {
  return Ints(_mm512_maskz_permutexvar_epi8(0x1111111111111111, index, from));
}

// The F16 field at the start of each of eight small blocks, for its two groups.
template <int Stride>
STRATA_INLINE Floats halves(const uint8_t* p) {
  Vec index = WORDS(n / 2 * Stride / 2);
  if constexpr (Stride > 18) {
    Vec local = WORDS(n / 2 % 4 * Stride / 2);
    index = _mm512_mask_blend_epi16(0xff00, _mm512_permutex2var_epi16(vec(p), local, vec(p + 64)),
                                    _mm512_permutex2var_epi16(vec(p + 4 * Stride), local, vec(p + 4 * Stride + 64)));
  } else {
    index = _mm512_permutex2var_epi16(vec(p), index, vec(p + 64));
  }
  return _mm512_cvtph_ps(_mm512_castsi512_si256(index));
}

// Eight runs of 16 bytes, Stride apart, each with 32 weights: low nibbles first. High bits are left set.
template <int Stride>
STRATA_INLINE void nibbles(const uint8_t* p, Vec* plane) {
  Vec a = vec(p), b = vec(p + 4 * Stride);
  if constexpr (Stride != 16) {
    Vec index = WORDS(n / 8 * Stride / 2 + n % 8);
    a = _mm512_permutex2var_epi16(a, index, vec(p + 64));
    b = _mm512_permutex2var_epi16(b, index, vec(p + 4 * Stride + 64));
  }
  STRATA_UNROLL for (int j = 0; j < 4; ++j) {
    plane[j] = _mm512_srlv_epi32(pick(plus(BYTES(n / 8 * 16 + n % 4 * 4), j), a, b), LANES(i % 2 * 4));
  }
}

template <int Stride>
STRATA_INLINE void five_bits(const uint8_t* p, Vec* plane) {
  nibbles<Stride>(p + 4, plane);
  Vec index = BYTES(n / 8 % 4 * Stride + n % 4);
  Vec high = _mm512_mask_blend_epi64(0xf0, pick(index, vec(p), vec(p + 64)),
                                     pick(index, vec(p + 4 * Stride), vec(p + 4 * Stride + 64)));
  STRATA_UNROLL for (int j = 0; j < 4; ++j) {
    plane[j] = merge(plane[j] & all(15), _mm512_multishift_epi64_epi8(plus(BYTES(60 + n % 8 * 4), j), high), 16);
  }
}

// Plane j of the two-bit fields of a K-quant, moved up to bit To. Other bits are left set.
template <int To>
STRATA_INLINE Vec crumbs(const uint8_t* p, int j) {
  return _mm512_rolv_epi32(pick(plus(BYTES(n / 32 * 32 + n % 8 * 4), j), vec(p)), LANES(32 + To - i / 2 % 4 * 2));
}

// The same for its one-bit fields.
template <int To>
STRATA_INLINE Vec high_bits(const uint8_t* p, int j) {
  return _mm512_rolv_epi32(pick(plus(BYTES(n % 8 * 4), j), vec(p)), LANES(32 + To - i / 2));
}

STRATA_INLINE void k_nibbles(const uint8_t* p, const uint8_t* codes, Tile& t) {
  STRATA_UNROLL for (int j = 0; j < 4; ++j) {
    Vec bytes = pick(plus(BYTES(n / 16 * 32 + n % 8 * 4), j), vec(codes), vec(codes + 64));
    t.plane[j] = _mm512_srlv_epi32(bytes, LANES(i / 2 % 2 * 4)) & all(15);
  }
  auto [scales, minima] = k_scales(p + 4);
  Vec both = _mm512_castsi128_si512(_mm_set_epi64x(minima, scales));
  t.scale = half_all(p) * to_floats(spread(LANES(i / 2), both));
  t.low = -half_all(p + 2) * to_floats(spread(LANES(8 + i / 2), both));
}

// Looks up each word in a table of Vectors * 64 bytes. `bits[b]` is bit 6 + b of the indices.
template <int Vectors>
STRATA_INLINE Vec search_words(const uint8_t* table, Vec index, const __mmask32* bits) {
  if constexpr (Vectors == 2) {
    return _mm512_permutex2var_epi16(vec(table), index, vec(table + 64));
  } else {
    return _mm512_mask_blend_epi16(bits[__builtin_ctz(Vectors) - 2], search_words<Vectors / 2>(table, index, bits),
                                   search_words<Vectors / 2>(table + 32 * Vectors, index, bits));
  }
}

// Looks up each byte in a table of 256. On Intel, four masked permutes cost less than two of two sources.
STRATA_INLINE Vec search_bytes(const uint8_t* table, Vec index) {
  __mmask64 above[] = {_mm512_test_epi8_mask(index, all(64)), _mm512_movepi8_mask(index),
                       _mm512_cmpge_epu8_mask(index, all(192))};
  Vec found = pick(index, vec(table));
  STRATA_UNROLL for (int i = 0; i < 3; ++i) found = _mm512_mask_permutexvar_epi8(found, above[i], index, vec(table + 64 * (i + 1)));
  return found;
}

// The GF(2) matrix that moves four signs of a byte, `from` on, to the bits 3, 7, 2 and 6. With parity, the
// eighth sign is not stored, but makes the count of minus signs even.
constexpr uint64_t sign_matrix(bool parity, int from) {
  uint64_t matrix = 0;
  for (int to : {3, 7, 2, 6}) matrix |= uint64_t(parity && from == 7 ? 127 : 1 << from) << 8 * (7 - to), ++from;
  return matrix;
}

// Each nibble of `pairs` is a rank, and gets its sign as a fourth bit. Byte n of `signs` is for weights
// 8 * (n / 2) and on.
template <bool Parity>
STRATA_INLINE void signed_levels(const Codebook& book, const Vec* pairs, Vec signs, Tile& t) {
  constexpr uint64_t kEven = sign_matrix(Parity, 0), kOdd = sign_matrix(Parity, 4);
  Vec own = _mm512_gf2p8affine_epi64_epi8(signs, _mm512_set1_epi64(kEven), 0);
  own = _mm512_mask_gf2p8affine_epi64_epi8(own, 0xaaaaaaaaaaaaaaaa, signs, _mm512_set1_epi64(kOdd), 0);
  STRATA_UNROLL for (int j = 0; j < 2; ++j) {
    Vec pair = merge(pairs[j], j ? _mm512_add_epi8(own, own) : own, 0x88);
    t.plane[2 * j] = pick(pair, vec(book.level));
    t.plane[2 * j + 1] = pick(_mm512_srli_epi16(pair, 4), vec(book.level));
  }
}

// From 64-bit lanes with four 7-bit fields, starting at bit At.
template <int At>
STRATA_INLINE Vec packed_signs(Vec extra) {
  return _mm512_multishift_epi64_epi8(BYTES(At + n % 8 / 2 * 7), extra);
}

// By the low four bits of `step`.
STRATA_INLINE Floats step_scale(Ints step, float first, float each) {
  return _mm512_permutexvar_ps(Vec(step), first + each * Floats{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15});
}

template <int Entries, bool Parity>
STRATA_INLINE void iq2(int type, const uint8_t* p, Vec index, Vec signs, Ints step, Tile& t) {
  __mmask32 bits[4];
  STRATA_UNROLL for (int b = 0; b < 4; ++b) bits[b] = _mm512_test_epi16_mask(index, _mm512_set1_epi16(64 << b));
  Vec ranks = search_words<Entries / 32>(codebooks[type].ranks, index, bits);
  Vec pairs[] = {ranks & all(0x33), _mm512_srli_epi16(ranks, 2) & all(0x33)};
  signed_levels<Parity>(codebooks[type], pairs, signs, t);
  t.scale = half_all(p) * step_scale(step, 0.125f, 0.25f);
}

STRATA_INLINE Ints iq2_steps(const uint8_t* p) { return spread(LANES(i / 2), vec(p)) >> Ints(LANES(i % 2 * 4)); }

template <int Entries, bool Parity>
STRATA_INLINE void iq3(int type, Vec index, __mmask64 ninth, Vec signs, Tile& t) {
  Vec pairs[2];
  STRATA_UNROLL for (int j = 0; j < 2; ++j) {
    const uint8_t* table = codebooks[type].ranks + j * Entries;
    pairs[j] = search_bytes(table, index);
    if (Entries > 256) pairs[j] = _mm512_mask_blend_epi8(ninth, pairs[j], search_bytes(table + 256, index));
  }
  signed_levels<Parity>(codebooks[type], pairs, signs, t);
}

}  // namespace detail

template <int T>
STRATA_INLINE void unpack(const uint8_t* p, Tile& t) {
  using namespace detail;
  if constexpr (T == kQ2_0) {
    Vec a = vec(p), b = vec(p + 64), codes = _mm512_permutex2var_epi16(a, WORDS(n / 8 * 9 + 1 + n % 8), b);
    STRATA_UNROLL for (int j = 0; j < 4; ++j) t.plane[j] = _mm512_srli_epi16(codes, 2 * j) & all(3);
    t.scale = _mm512_cvtph_ps(_mm512_castsi512_si256(_mm512_permutexvar_epi16(WORDS(n / 4 * 9), a)));
  } else if constexpr (T == kQ4_0 || T == kQ4_1) {
    constexpr int kStride = T == kQ4_0 ? 18 : 20;
    nibbles<kStride>(p + kStride - 16, t.plane);
    STRATA_UNROLL for (Vec& plane : t.plane) plane &= all(15);
    t.scale = halves<kStride>(p);
    if (T == kQ4_1) t.low = halves<kStride>(p + 2);
  } else if constexpr (T == kQ5_0 || T == kQ5_1) {
    constexpr int kStride = T == kQ5_0 ? 22 : 24;
    five_bits<kStride>(p + kStride - 20, t.plane);
    t.scale = halves<kStride>(p);
    if (T == kQ5_1) t.low = halves<kStride>(p + 2);
  } else if constexpr (T == kQ8_0) {
    Vec pairs[4];
    STRATA_UNROLL for (int j = 0; j < 4; ++j) {
      pairs[j] = _mm512_inserti64x4(vec(p + 68 * j + 2), load<__m256i>(p + 68 * j + 36), 1) ^ all(128);
    }
    deal(pairs, t.plane);
    t.scale = halves<34>(p);
  } else if constexpr (T == kQ2_K) {
    STRATA_UNROLL for (int j = 0; j < 4; ++j) t.plane[j] = crumbs<0>(p + 16, j) & all(3);
    Ints packed = Ints(_mm512_cvtepu8_epi32(load<__m128i>(p)));
    t.scale = half_all(p + 80) * to_floats(packed & 15);
    t.low = -half_all(p + 82) * to_floats(packed >> 4);
  } else if constexpr (T == kQ3_K) {
    STRATA_UNROLL for (int j = 0; j < 4; ++j) t.plane[j] = merge(crumbs<0>(p + 32, j) & all(3), high_bits<2>(p, j), 4);
    __m128i scales = _mm_set_epi64x(q3_k_scales(p + 96, 1), q3_k_scales(p + 96, 0));
    t.scale = half_all(p + 108) * to_floats(Ints(_mm512_cvtepu8_epi32(scales)) - 32);
  } else if constexpr (T == kQ4_K) {
    k_nibbles(p, p + 16, t);
  } else if constexpr (T == kQ5_K) {
    k_nibbles(p, p + 48, t);
    STRATA_UNROLL for (int j = 0; j < 4; ++j) t.plane[j] = merge(t.plane[j], high_bits<4>(p + 16, j), 16);
  } else if constexpr (T == kQ6_K) {
    STRATA_UNROLL for (int j = 0; j < 4; ++j) {
      Vec bytes = pick(plus(BYTES(n / 32 * 64 + n % 16 * 4), j), vec(p), vec(p + 64));
      t.plane[j] = merge(_mm512_srlv_epi32(bytes, LANES(i / 4 % 2 * 4)) & all(15), crumbs<4>(p + 128, j), 48);
    }
    t.scale = half_all(p + 208) * widen(reinterpret_cast<const int8_t*>(p + 192));
  } else if constexpr (T == kIQ2_XXS) {
    Vec codes = vec(p + 2);
    Vec index = _mm512_maskz_permutexvar_epi8(0x5555555555555555, BYTES(n / 8 * 8 + n % 8 / 2), codes);
    iq2<256, true>(T, p, index, packed_signs<32>(codes), spread(LANES(i / 2 * 8 + 7), codes) >> 4, t);
  } else if constexpr (T == kIQ2_XS) {
    Vec codes = vec(p + 2);
    Vec signs = _mm512_multishift_epi64_epi8(BYTES(n % 8 / 2 * 16 + 9), codes);
    iq2<512, true>(T, p, codes, signs, iq2_steps(p + 66), t);
  } else if constexpr (T == kIQ2_S) {
    Vec codes = vec(p + 2);
    Vec high = _mm512_multishift_epi64_epi8(BYTES(n / 2 * 2), _mm512_set1_epi64(load<int64_t>(p + 66)));
    Vec index = _mm512_mask_permutexvar_epi8(high, 0x5555555555555555, BYTES(n / 2), codes);
    iq2<1024, false>(T, p, index, pick(BYTES(32 + n / 2), codes), iq2_steps(p + 74), t);
  } else if constexpr (T == kIQ3_XXS) {
    Vec extra = pick(BYTES(n / 8 * 4 + n % 4), vec(p + 66));
    iq3<256, true>(T, vec(p + 2), 0, packed_signs<0>(extra), t);
    t.scale = half_all(p) * step_scale(Ints(_mm512_srli_epi32(extra, 28)), 0.25f, 0.5f);
  } else if constexpr (T == kIQ3_S) {
    Vec rest = vec(p + 74);
    iq3<512, false>(T, vec(p + 2), load<uint64_t>(p + 66), pick(BYTES(n / 2), rest), t);
    Ints step = spread(LANES(32 + i / 4), rest) >> Ints(LANES(i / 2 % 2 * 4));
    t.scale = half_all(p) * step_scale(step, 1.f, 2.f);
  } else if constexpr (T == kIQ4_NL) {
    nibbles<18>(p + 2, t.plane);
    STRATA_UNROLL for (Vec& plane : t.plane) plane = pick(plane, vec(codebooks[T].level));
    t.scale = halves<18>(p);
  } else {
    static_assert(T == kIQ4_XS);
    nibbles<16>(p + 8, t.plane);
    STRATA_UNROLL for (Vec& plane : t.plane) plane = pick(plane, vec(codebooks[T].level));
    Ints low = Ints(_mm512_set1_epi32(load<int32_t>(p + 4))) >> Ints(LANES(i / 2 * 4));
    Ints high = Ints(_mm512_set1_epi32(load<int32_t>(p))) >> Ints(LANES(12 + i / 2 * 2));
    t.scale = half_all(p) * to_floats(((low & 15) | (high & 48)) - 32);
  }
}

}  // namespace strata
