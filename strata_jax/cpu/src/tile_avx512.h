// Tiles for AVX-512 (VNNI, VBMI and GFNI): the layout, the activations and the dot product.
//
// Plane j holds every fourth weight, starting at j. The 32-bit lane i of each plane thus belongs to
// group i, and four vpdpbusd leave one exact sum for each group.
#pragma once

#include "blocks.h"

namespace strata {

// weight = scale * (plane - 2^bias_log2), or scale * plane + low for the types that have it.
struct Tile {
  __m512i plane[4];
  Floats scale, low;
};

constexpr int bias_log2(int type) {
  switch (type) {
    case kQ2_0: return 0;
    case kQ3_K: return 2;
    case kQ4_0: return 3;
    case kQ5_0: return 4;
    case kQ6_K: return 5;
    default: return 7;
  }
}

struct Activations {
  __m512i plane[4];
  Floats scale;
  Ints minus_sum;  // of each group's integers
  Floats sum;      // of each group's values
};

// A constant vector, from a function of the index.
template <class T, class F>
STRATA_INLINE __m512i constant(F f) {
  struct Table {
    alignas(64) T items[64 / sizeof(T)];
  };
  static constexpr Table table = [] {
    Table t{};
    for (int i = 0; i < int(64 / sizeof(T)); ++i) t.items[i] = T(F{}(i));
    return t;
  }();
  return load<__m512i>(table.items);
}

#define BYTES(expr) constant<uint8_t>([](int n) { return (expr); })
#define WORDS(expr) constant<uint16_t>([](int n) { return (expr); })
#define LANES(expr) constant<int32_t>([](int i) { return (expr); })

// Deals 256 consecutive bytes into the four planes.
STRATA_INLINE void deal(const __m512i* in, __m512i* plane) {
  __m512i even = BYTES(2 * n), odd = BYTES(2 * n + 1);
  STRATA_UNROLL for (int j = 0; j < 2; ++j) {
    __m512i a = _mm512_permutex2var_epi8(in[0], j ? odd : even, in[1]);
    __m512i b = _mm512_permutex2var_epi8(in[2], j ? odd : even, in[3]);
    plane[j] = _mm512_permutex2var_epi8(a, even, b);
    plane[j + 2] = _mm512_permutex2var_epi8(a, odd, b);
  }
}

inline void quantize(const float* x, Activations& out) {
  Floats peak[kGroups];
  for (int g = 0; g < kGroups; ++g) peak[g] = Floats(Ints(widen(x + kGroup * g)) & 0x7fffffff);
  // Compared as integers, a NaN is the largest value, so it reaches the scale.
  STRATA_UNROLL for (int n = kGroups / 2; n > 0; n /= 2) {
    STRATA_UNROLL for (int i = 0; i < n; ++i) {
      Floats a = peak[2 * i], b = peak[2 * i + 1];
      peak[i] = Floats(_mm512_max_epi32(__m512i(alternate<0>(a, b)), __m512i(alternate<1>(a, b))));
    }
  }
  out.scale = peak[0] / 127.f;
  Floats inverse = peak[0] > 1e-30f ? 127.f / peak[0] : Floats{};
  alignas(64) __m128i bytes[kGroups];
  for (int g = 0; g < kGroups; ++g) {
    bytes[g] = _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(widen(x + kGroup * g) * inverse[g]));
  }
  deal(reinterpret_cast<const __m512i*>(bytes), out.plane);
  __m512i sum = _mm512_setzero_si512();
  for (__m512i plane : out.plane) sum = _mm512_dpbusd_epi32(sum, _mm512_set1_epi8(1), plane);
  out.minus_sum = -Ints(sum);
  out.sum = to_floats(Ints(sum)) * out.scale;
}

// Left to itself, the compiler would load them again for each row of weights.
STRATA_INLINE Activations in_registers(const Activations& x) {
  Activations held = x;
  asm("" : "+v"(held.plane[0]), "+v"(held.plane[1]), "+v"(held.plane[2]), "+v"(held.plane[3]), "+v"(held.scale));
  return held;
}

template <bool HasLow>
STRATA_INLINE Floats accumulate(Floats total, const Tile& w, const Activations& x, int bias_log2) {
  __m512i sum = HasLow ? _mm512_setzero_si512()
                       : _mm512_sllv_epi32(__m512i(x.minus_sum), _mm512_set1_epi32(bias_log2));
  STRATA_UNROLL for (int j = 0; j < 4; ++j) sum = _mm512_dpbusd_epi32(sum, w.plane[j], x.plane[j]);
  if (HasLow) total = fma(w.low, x.sum, total);
  return fma(to_floats(Ints(sum)), w.scale * x.scale, total);
}

}  // namespace strata
