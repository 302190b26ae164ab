// Each block format to a tile, 32 weights at a time, in the compiler's generic vectors.
#pragma once

#include <array>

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

// Byte i is all ones if bit i is set.
STRATA_INLINE Run expand(uint32_t bits) {
#if defined(__AVX2__)
  Longs order = {0, kEachByte, 2 * kEachByte, 3 * kEachByte};
  Run bytes = Run(_mm256_shuffle_epi8(_mm256_set1_epi32(bits), __m256i(order)));
  Run each = Run(Longs{} + 0x8040201008040201);
  return Run((bytes & each) == each);
#else
  auto eight = [bits](int at) { return ((bits >> at & 255) * kEachByte & 0x8040201008040201) + 127 * kEachByte; };
  Longs top = Longs{eight(0), eight(8), eight(16), eight(24)} >> 7 & kEachByte;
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

STRATA_INLINE Run negate(Run q, uint32_t signs) {
  Run mask = expand(signs);
  return (q ^ mask) - mask;
}

// Four 7-bit sign fields, `stride` bits apart, to 32 signs.
STRATA_INLINE uint32_t sign_fields(uint64_t fields, int stride) {
  static constexpr auto table = [] {
    std::array<uint8_t, 128> t{};
    for (int i = 0; i < 128; ++i) t[i] = i | __builtin_parity(i) << 7;  // an even count of minus signs
    return t;
  }();
  uint32_t signs = 0;
  STRATA_UNROLL for (int i = 0; i < 4; ++i) signs |= uint32_t(table[fields >> stride * i & 127]) << 8 * i;
  return signs;
}

template <class Index>
STRATA_INLINE Run iq2_entries(int type, Index index) {
  auto at = [&](int i) { return load<uint64_t>(codebooks[type] + 8 * index(i)); };
  return Run(Longs{at(0), at(1), at(2), at(3)});
}

template <class Index>
STRATA_INLINE Run iq3_entries(int type, Index index) {
  auto at = [&](int i) { return load<uint32_t>(codebooks[type] + 4 * index(i)); };
  return Run(Words{at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7)});
}

STRATA_INLINE Run crumbs(const uint8_t* p, int s) { return field(p + s / 4 * 32, s % 4 * 2, 3); }

// Unpacks run s of the tile: its integers are returned, and its two groups' scales and lows are set.
template <int T>
STRATA_INLINE Run unpack_run(const uint8_t* p, int s, float* scale, float* low) {
  auto both = [](float* pair, float value) { pair[0] = pair[1] = value; };
  auto iq2_scales = [&](int first, int second) {
    scale[0] = half(p) * (0.125f + 0.25f * first), scale[1] = half(p) * (0.125f + 0.25f * second);
  };
  if constexpr (T == kQ2_0) {
    p += s / 2 * 18;
    both(scale, half(p));
    const uint8_t* c = p + 2 + s % 2 * 8;
    Words codes = {c[0], c[1], c[2], c[3], c[4], c[5], c[6], c[7]};
    codes |= codes << 12;
    return (Run(codes | codes << 6) & 3) - 1;
  } else if constexpr (T == kQ4_0 || T == kIQ4_NL) {
    both(scale, half(p += 18 * s));
    return T == kQ4_0 ? nibbles(p + 2) - 8 : levels(codebooks[kIQ4_NL], nibbles(p + 2));
  } else if constexpr (T == kQ4_1) {
    both(scale, half(p += 20 * s)), both(low, half(p + 2));
    return nibbles(p + 4);
  } else if constexpr (T == kQ5_0) {
    both(scale, half(p += 22 * s));
    return (nibbles(p + 6) | (expand(load<uint32_t>(p + 2)) & 16)) - 16;
  } else if constexpr (T == kQ5_1) {
    both(scale, half(p += 24 * s)), both(low, half(p + 2));
    return nibbles(p + 8) | (expand(load<uint32_t>(p + 4)) & 16);
  } else if constexpr (T == kQ8_0) {
    both(scale, half(p += 34 * s));
    return load<Run>(p + 2);
  } else if constexpr (T == kQ2_K) {
    for (int g = 0; g < 2; ++g) {
      scale[g] = half(p + 80) * (p[2 * s + g] & 15), low[g] = -half(p + 82) * (p[2 * s + g] >> 4);
    }
    return crumbs(p + 16, s);
  } else if constexpr (T == kQ3_K) {
    uint64_t scales = q3_k_scales(p + 96, s / 4) >> s % 4 * 16;
    for (int g = 0; g < 2; ++g) scale[g] = half(p + 108) * (int(scales >> 8 * g & 63) - 32);
    return (crumbs(p + 32, s) | Run(Words(field(p, s, 1)) << 2)) - 4;
  } else if constexpr (T == kQ4_K || T == kQ5_K) {
    auto [scales, minima] = k_scales(p + 4);
    both(scale, half(p) * int(scales >> 8 * s & 63)), both(low, -half(p + 2) * int(minima >> 8 * s & 63));
    Run q = field(p + (T == kQ4_K ? 16 : 48) + s / 2 * 32, s % 2 * 4, 15);
    return T == kQ4_K ? q : q | Run(Words(field(p + 16, s, 1)) << 4);
  } else if constexpr (T == kQ6_K) {
    for (int g = 0; g < 2; ++g) scale[g] = half(p + 208) * int8_t(p[192 + 2 * s + g]);
    return (field(p + s / 4 * 64 + s % 2 * 32, s / 2 % 2 * 4, 15) | Run(Words(crumbs(p + 128, s)) << 4)) - 32;
  } else if constexpr (T == kIQ2_XXS) {
    uint32_t extra = load<uint32_t>(p + 6 + 8 * s);
    iq2_scales(extra >> 28, extra >> 28);
    return negate(iq2_entries(T, [&](int i) { return p[2 + 8 * s + i]; }), sign_fields(extra, 7));
  } else if constexpr (T == kIQ2_XS) {
    uint64_t codes = load<uint64_t>(p + 2 + 8 * s);
    iq2_scales(p[66 + s] & 15, p[66 + s] >> 4);
    return negate(iq2_entries(T, [&](int i) { return codes >> 16 * i & 511; }), sign_fields(codes >> 9, 16));
  } else if constexpr (T == kIQ2_S) {
    iq2_scales(p[74 + s] & 15, p[74 + s] >> 4);
    auto index = [&](int i) { return p[2 + 4 * s + i] | (p[66 + s] >> 2 * i & 3) << 8; };
    return negate(iq2_entries(T, index), load<uint32_t>(p + 34 + 4 * s));
  } else if constexpr (T == kIQ3_XXS) {
    uint32_t extra = load<uint32_t>(p + 66 + 4 * s);
    both(scale, half(p) * (0.25f + 0.5f * int(extra >> 28)));
    return negate(iq3_entries(T, [&](int i) { return p[2 + 8 * s + i]; }), sign_fields(extra, 7));
  } else if constexpr (T == kIQ3_S) {
    both(scale, half(p) * (1 + 2 * (p[106 + s / 2] >> s % 2 * 4 & 15)));
    auto index = [&](int i) { return p[2 + 8 * s + i] | (p[66 + s] >> i & 1) << 8; };
    return negate(iq3_entries(T, index), load<uint32_t>(p + 74 + 4 * s));
  } else {
    static_assert(T == kIQ4_XS);
    int step = (p[4 + s / 2] >> s % 2 * 4 & 15) | (load<uint16_t>(p + 2) >> 2 * s & 3) << 4;
    both(scale, half(p) * (step - 32));
    return levels(codebooks[T], nibbles(p + 8 + 16 * s));
  }
}

}  // namespace detail

template <int T>
STRATA_INLINE void unpack(const uint8_t* __restrict p, Tile& __restrict t) {
  STRATA_UNROLL for (int s = 0; s < 8; ++s) {
    store(t.q + 32 * s, detail::unpack_run<T>(p, s, t.scale + 2 * s, t.low + 2 * s));
  }
}

}  // namespace strata
