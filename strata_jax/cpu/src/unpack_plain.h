// Each block format to a tile, 32 weights at a time, in the compiler's generic vectors.
#pragma once

#include "tile_plain.h"

namespace strata {

alignas(64) inline int8_t codebooks[kIQ4_XS + 1][8192];

inline void set_codebook(int type, const int8_t* levels, int64_t count) {
  std::memcpy(codebooks[type], levels, count);
}

namespace detail {

using Run = uint8_t __attribute__((vector_size(32)));
using Words = uint32_t __attribute__((vector_size(32)));
using Longs = uint64_t __attribute__((vector_size(32)));
using Signed = int32_t __attribute__((vector_size(32)));
using Eight = float __attribute__((vector_size(32)));

template <class F>
STRATA_INLINE Words each(F f) { return Words{f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)}; }

// The lowest bit fields of a word, each in `repeat` lanes.
STRATA_INLINE Words fields(uint32_t word, uint32_t bits, uint32_t repeat) {
  return (Words{} + word) >> each([=](uint32_t i) { return i / repeat * bits; }) & ((1 << bits) - 1);
}

STRATA_INLINE Words bytes(const void* p) {
#if defined(__AVX2__)
  return Words(_mm256_cvtepu8_epi32(_mm_loadu_si64(p)));
#else
  return each([p](int i) -> uint32_t { return static_cast<const uint8_t*>(p)[i]; });
#endif
}

// F16 fields that lie `stride` apart, each in `repeat` lanes.
STRATA_INLINE Eight halves(const uint8_t* p, int stride, int repeat) {
  auto at = [=](int i) { return p + i / repeat * stride; };
#if defined(__AVX2__)
  auto all = [=](int i) { return _mm_set1_epi16(load<int16_t>(at(i))); };
  return _mm256_cvtph_ps(_mm_blend_epi32(_mm_blend_epi32(all(0), all(2), 2), _mm_blend_epi32(all(4), all(6), 8), 12));
#else
  return Eight{half(at(0)), half(at(1)), half(at(2)), half(at(3)), half(at(4)), half(at(5)), half(at(6)), half(at(7))};
#endif
}

STRATA_INLINE Run field(const uint8_t* p, int shift, uint8_t mask) { return Run(load<Words>(p) >> shift) & mask; }

STRATA_INLINE Run nibbles(const uint8_t* p) {
#if defined(__AVX2__)
  __m128i bytes = load<__m128i>(p);
  return Run(_mm256_set_m128i(_mm_srli_epi16(bytes, 4), bytes)) & 15;
#else
  uint64_t a = load<uint64_t>(p), b = load<uint64_t>(p + 8);
  return Run(Longs{a, b, a >> 4, b >> 4}) & 15;
#endif
}

// Byte i is all ones if bit i is set, of four bytes that lie Step apart.
template <int Step = 1>
STRATA_INLINE Run expand(const uint8_t* p) {
#if defined(__AVX2__)
  Longs order = {0, kEachByte, 2 * kEachByte, 3 * kEachByte};
  __m256i bits = Step == 1 ? _mm256_set1_epi32(load<int32_t>(p)) : _mm256_set1_epi64x(load<int64_t>(p));
  Run own = Run(Longs{} + 0x8040201008040201);
  return Run((Run(_mm256_shuffle_epi8(bits, __m256i(Step * order))) & own) == own);
#else
  auto eight = [p](int i) { return (p[Step * i] * kEachByte & 0x8040201008040201) + 127 * kEachByte; };
  Longs top = Longs{eight(0), eight(1), eight(2), eight(3)} >> 7 & kEachByte;
  return Run((top << 8) - top);
#endif
}

STRATA_INLINE Run levels(const int8_t* table, Run codes) {
#if defined(__AVX2__)
  return Run(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(codes)));
#else
  uint8_t out[32];
  for (int i = 0; i < 32; ++i) out[i] = table[codes[i]];
  return load<Run>(out);
#endif
}

template <int Step = 1>
STRATA_INLINE Run negate(Run q, const uint8_t* signs) {
  Run mask = expand<Step>(signs);
  return (q ^ mask) - mask;
}

// Seven signs in each byte get an eighth, which makes the count of minus signs even.
STRATA_INLINE Words with_parity(Words signs) {
  Words folded = signs ^ signs << 4;
  folded ^= folded << 2;
  return signs | ((folded ^ folded << 1) & 0x80808080);
}

// What the codebook types store in pieces, put together for the whole tile at once.
struct Fields {
  Words signs[2];  // IQ2_XS has them in every other byte, and IQ2_XXS takes the tile's halves in turn
  Words indices[8];
};

template <int T>
STRATA_INLINE void unpack_fields(const uint8_t* p, Fields& out) {
  auto& [signs, indices] = out;
  if constexpr (T == kIQ2_XS) {
    for (int i = 0; i < 2; ++i) signs[i] = with_parity(load<Words>(p + 2 + 32 * i) >> 9 & 0x007f007f);
  } else if constexpr (T == kIQ2_XXS || T == kIQ3_XXS) {
    Words w = T == kIQ3_XXS ? load<Words>(p + 66) : Words(load<Longs>(p + 2) >> 32 | load<Longs>(p + 38) << 32);
    signs[0] = with_parity((w & 0x7f) | (w << 1 & 0x7f00) | (w << 2 & 0x7f0000) | (w << 3 & 0x7f000000));
  } else if constexpr (T == kIQ2_S || T == kIQ3_S) {
    constexpr int kBits = T == kIQ2_S ? 2 : 1;
    STRATA_UNROLL for (int i = 0; i < 8 / kBits; ++i) {
      indices[i] = bytes(p + 2 + 8 * i) | fields(load<uint32_t>(p + 66 + kBits * i), kBits, 1) << 8;
    }
  }
  asm("" : "+m"(out));  // a load costs less than taking a lane from a register
}

template <class Index>
STRATA_INLINE Run iq2_entries(int type, Index index) {
  auto at = [&](int i) { return load<uint64_t>(codebooks[type] + 8 * size_t(index(i))); };
#if defined(__AVX2__)
  auto two = [&](int i) { return _mm256_blend_epi32(_mm256_set1_epi64x(at(i)), _mm256_set1_epi64x(at(i + 1)), 0xcc); };
  return Run(_mm256_blend_epi32(two(0), two(2), 0xf0));
#else
  return Run(Longs{at(0), at(1), at(2), at(3)});
#endif
}

template <class Index>
STRATA_INLINE Run iq3_entries(int type, Index index) {
  auto at = [&](int i) { return load<uint32_t>(codebooks[type] + 4 * size_t(index(i))); };
#if defined(__AVX2__)
  // A broadcast from memory and a blend cost less than an insert, and far less than a gather.
  auto two = [&](int i) { return _mm256_blend_epi32(_mm256_set1_epi32(at(i)), _mm256_set1_epi32(at(i + 1)), 0xaa); };
  return Run(_mm256_blend_epi32(_mm256_blend_epi32(two(0), two(2), 0xcc), _mm256_blend_epi32(two(4), two(6), 0xcc), 0xf0));
#else
  return Run(each(at));
#endif
}

STRATA_INLINE Run crumbs(const uint8_t* p, int s) { return field(p + s / 4 * 32, s % 4 * 2, 3); }

// The integers of run s of the tile.
template <int T>
STRATA_INLINE Run unpack_run(const uint8_t* p, int s, const Fields& fields) {
  [[maybe_unused]] const auto* signs = reinterpret_cast<const uint8_t*>(fields.signs);
  if constexpr (T == kQ2_0) {
    Words codes = bytes(p + s / 2 * 18 + 2 + s % 2 * 8);
    codes |= codes << 12;
    return (Run(codes | codes << 6) & 3) - 1;
  } else if constexpr (T == kQ4_0) {
    return nibbles(p + 18 * s + 2) - 8;
  } else if constexpr (T == kQ4_1) {
    return nibbles(p + 20 * s + 4);
  } else if constexpr (T == kQ5_0) {
    return (nibbles(p + 22 * s + 6) | (expand(p + 22 * s + 2) & 16)) - 16;
  } else if constexpr (T == kQ5_1) {
    return nibbles(p + 24 * s + 8) | (expand(p + 24 * s + 4) & 16);
  } else if constexpr (T == kQ8_0) {
    return load<Run>(p + 34 * s + 2);
  } else if constexpr (T == kQ2_K) {
    return crumbs(p + 16, s);
  } else if constexpr (T == kQ3_K) {
    return (crumbs(p + 32, s) | Run(Words(field(p, s, 1)) << 2)) - 4;
  } else if constexpr (T == kQ4_K || T == kQ5_K) {
    Run q = field(p + (T == kQ4_K ? 16 : 48) + s / 2 * 32, s % 2 * 4, 15);
    return T == kQ4_K ? q : q | Run(Words(field(p + 16, s, 1)) << 4);
  } else if constexpr (T == kQ6_K) {
    return (field(p + s / 4 * 64 + s % 2 * 32, s / 2 % 2 * 4, 15) | Run(Words(crumbs(p + 128, s)) << 4)) - 32;
  } else if constexpr (T == kIQ2_XXS) {
    return negate(iq2_entries(T, [&](int i) { return p[2 + 8 * s + i]; }), signs + s % 4 * 8 + s / 4 * 4);
  } else if constexpr (T == kIQ2_XS) {
    return negate<2>(iq2_entries(T, [&](int i) { return load<uint16_t>(p + 2 + 8 * s + 2 * i) & 511; }), signs + 8 * s);
  } else if constexpr (T == kIQ2_S) {
    return negate(iq2_entries(T, [&](int i) { return fields.indices[s / 2][s % 2 * 4 + i]; }), p + 34 + 4 * s);
  } else if constexpr (T == kIQ3_XXS) {
    return negate(iq3_entries(T, [&](int i) { return p[2 + 8 * s + i]; }), signs + 4 * s);
  } else if constexpr (T == kIQ3_S) {
    return negate(iq3_entries(T, [&](int i) { return fields.indices[s][i]; }), p + 74 + 4 * s);
  } else {
    static_assert(T == kIQ4_NL || T == kIQ4_XS);
    return levels(codebooks[T], nibbles(T == kIQ4_NL ? p + 18 * s + 2 : p + 8 + 16 * s));
  }
}

// The scales and lows of the eight groups in half h of the tile.
template <int T>
STRATA_INLINE void unpack_scales(const uint8_t* p, int h, float* scale, float* low) {
  auto put = [](float* out, float factor, Words steps) { store(out, factor * __builtin_convertvector(Signed(steps), Eight)); };
  auto of_blocks = [&](float* out, int stride, int at, int groups = 2) {
    store(out, halves(p + h * 8 / groups * stride + at, stride, groups));
  };
  if constexpr (T == kQ2_0) {
    of_blocks(scale, 18, 0, 4);
  } else if constexpr (T == kQ4_0 || T == kIQ4_NL || T == kQ5_0 || T == kQ8_0) {
    of_blocks(scale, T == kQ8_0 ? 34 : T == kQ5_0 ? 22 : 18, 0);
  } else if constexpr (T == kQ4_1 || T == kQ5_1) {
    of_blocks(scale, T == kQ4_1 ? 20 : 24, 0), of_blocks(low, T == kQ4_1 ? 20 : 24, 2);
  } else if constexpr (T == kQ2_K) {
    put(scale, half(p + 80), bytes(p + 8 * h) & 15), put(low, -half(p + 82), bytes(p + 8 * h) >> 4);
  } else if constexpr (T == kQ3_K) {
    uint64_t steps = q3_k_scales(p + 96, h);
    put(scale, half(p + 108), bytes(&steps) - 32);
  } else if constexpr (T == kQ4_K || T == kQ5_K) {
    auto [scales, minima] = k_scales(p + 4);
    put(scale, half(p), fields(scales >> 32 * h, 8, 2)), put(low, -half(p + 2), fields(minima >> 32 * h, 8, 2));
  } else if constexpr (T == kQ6_K) {
    put(scale, half(p + 208), (bytes(p + 192 + 8 * h) ^ 128) - 128);
  } else if constexpr (T == kIQ2_XS || T == kIQ2_S) {
    put(scale, half(p) / 8, 2 * fields(load<uint32_t>(p + (T == kIQ2_S ? 74 : 66) + 4 * h), 4, 1) + 1);
  } else if constexpr (T == kIQ2_XXS || T == kIQ3_XXS) {
    auto at = [&](int i) { return load<uint32_t>(p + 66 + 16 * h + 4 * i); };
    Longs top = T == kIQ2_XXS ? load<Longs>(p + 2 + 32 * h) >> 60 : Longs{at(0), at(1), at(2), at(3)} >> 28;
    put(scale, half(p) / (T == kIQ2_XXS ? 8 : 4), 2 * Words(top | top << 32) + 1);
  } else if constexpr (T == kIQ3_S) {
    put(scale, half(p), 2 * fields(load<uint16_t>(p + 106 + 2 * h), 4, 2) + 1);
  } else {
    static_assert(T == kIQ4_XS);
    put(scale, half(p), (fields(load<uint16_t>(p + 4 + 2 * h), 4, 2) | fields(p[2 + h], 2, 2) << 4) - 32);
  }
}

}  // namespace detail

template <int T>
STRATA_INLINE void unpack(const uint8_t* __restrict p, Tile& __restrict t) {
  detail::Fields fields;
  detail::unpack_fields<T>(p, fields);
  STRATA_UNROLL for (int h = 0; h < 2; ++h) detail::unpack_scales<T>(p, h, t.scale + 8 * h, t.low + 8 * h);
  STRATA_UNROLL for (int s = 0; s < 8; ++s) store(t.q + 32 * s, detail::unpack_run<T>(p, s, fields));
}

}  // namespace strata
