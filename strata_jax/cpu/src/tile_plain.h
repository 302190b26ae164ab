// Tiles in natural order, for AVX2 and for portable C++: the layout, the activations and the dot product.
#pragma once

#include <algorithm>

#include "blocks.h"

namespace strata {

struct alignas(64) Tile {
  int8_t q[kTile];
  float scale[kGroups], low[kGroups];
};

struct alignas(64) Activations {
  int8_t q[kTile];
  float scale[kGroups], sum[kGroups];
};

constexpr int bias_log2(int) { return 0; }  // these tiles are signed

inline void quantize(const float* x, Activations& out) {
  for (int g = 0; g < kGroups; ++g, x += kGroup) {
    int32_t bits = 0, sum = 0;  // compared as integers, a NaN is the largest value, so it reaches the scale
    for (int i = 0; i < kGroup; ++i) bits = std::max(bits, load<int32_t>(x + i) & 0x7fffffff);
    float peak = load<float>(&bits), inverse = peak > 1e-30f ? 127.f / peak : 0.f;
    for (int i = 0; i < kGroup; ++i) {
      float rounded = x[i] * inverse + 0x1.8p23f;  // the nearest integer is now in the low bits
      sum += out.q[kGroup * g + i] = int8_t(load<int32_t>(&rounded));
    }
    out.scale[g] = peak / 127.f;
    out.sum[g] = sum * out.scale[g];
  }
}

// The exact dot products of kLanes groups. Small weights are from 0 to 31, so that eight products fit 16 bits.
template <bool Small>
STRATA_INLINE Ints group_sums(const int8_t* w, const int8_t* x) {
#if defined(__AVX2__)
  __m256i s[4], ones = _mm256_set1_epi16(1);
  STRATA_UNROLL for (int j = 0; j < 4; ++j) {
    __m256i a = load<__m256i>(w + 32 * j), b = load<__m256i>(x + 32 * j);
    __m256i pairs = Small ? _mm256_maddubs_epi16(a, b) : _mm256_maddubs_epi16(_mm256_abs_epi8(a), _mm256_sign_epi8(b, a));
    s[j] = _mm256_madd_epi16(pairs, ones);
  }
  auto fold = [ones](__m256i a, __m256i b) {  // as hadd, which is slower
    if (Small) return _mm256_madd_epi16(_mm256_packs_epi32(a, b), ones);
    return __m256i(Ints(_mm256_shuffle_ps(__m256(a), __m256(b), 0x88)) + Ints(_mm256_shuffle_ps(__m256(a), __m256(b), 0xdd)));
  };
  __m256i sums = fold(fold(s[0], s[1]), fold(s[2], s[3]));
  return Ints(_mm256_permutevar8x32_epi32(sums, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
#else
  int32_t sums[kLanes] = {};
  for (int g = 0; g < kLanes; ++g) {
    _Pragma("GCC unroll 1") for (int i = 0; i < kGroup; ++i) sums[g] += w[kGroup * g + i] * x[kGroup * g + i];
  }
  return load<Ints>(sums);
#endif
}

STRATA_INLINE const Activations& in_registers(const Activations& x) { return x; }  // there are too few

template <bool HasLow>
STRATA_INLINE Floats accumulate(Floats total, const Tile& w, const Activations& x, int) {
  STRATA_UNROLL for (int g = 0; g < kGroups; g += kLanes) {
    if (HasLow) total = fma(widen(w.low + g), widen(x.sum + g), total);
    Floats sums = to_floats(group_sums<HasLow>(w.q + kGroup * g, x.q + kGroup * g));  // those types are small
    total = fma(sums, widen(w.scale + g) * widen(x.scale + g), total);
  }
  return total;
}

}  // namespace strata
