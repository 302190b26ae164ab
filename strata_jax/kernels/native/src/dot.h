// The arithmetic of the block types, which is the same for any rows and for either form of a matrix.
//
//   weight = factor * scale * (code - bias) + low
//
// A code is an unsigned byte, and a quad is four of them. A group of weights has one scale and one low, and
// meets int8 activations that have one scale too. Within a group the sum is an exact integer, whatever its
// order. A stretch adds each group's low and its scaled sum, and an output its stretches, in column order.
// docs/exactness.md has every step.
#pragma once

#include <algorithm>
#include <bit>

#include "bytes.h"

namespace strata {

struct Arithmetic {
  int group;  // in weights
  int bias = 0;
  int largest;  // of |code - bias|
  bool has_lows = false;
  int eighths = 8;     // the factor
  bool dealt = false;  // quad j of each 16 weights has every fourth of them, from j on

  // The groups of each stretch of a row but the last. A stretch has whole runs of 32.
  constexpr int stretch(int64_t cols, int stretches) const {
    const int unit = std::max(group, 32);
    return divide_up(cols / unit, stretches) * (unit / group);
  }
};

// A dot multiplies a quad of each lane by four activations. It adds a run of quads into one sum, which
// starts at the activations' total times minus the bias, and which `finish` makes a 32-bit integer.

// What the dots that add in 32 bits have in common.
struct LongSums {
  static constexpr bool kCrosses = false;

  static constexpr int run(Arithmetic a) { return a.group / 4; }
  static STRATA_INLINE uint32_t start(int first_pairs, int second_pairs) {
    return first_pairs + second_pairs;
  }
  static STRATA_INLINE Words finish(Words sum) { return sum; }
};

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)

struct VnniDot : LongSums {
  using Quad = Words;
  using Input = int8_t;

  static STRATA_INLINE Quad prepare(Words codes) { return codes; }
  static STRATA_INLINE Words add(Words sum, Quad w, const Input* x) {
    Words four = Words{} + load<uint32_t>(x);
#if defined(__AVX512F__)
    return Words(_mm512_dpbusd_epi32(__m512i(sum), __m512i(w), __m512i(four)));
#else
    return Words(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(w), __m256i(four)));
#endif
  }
};

template <Arithmetic>
using Dot = VnniDot;

#elif defined(__ARM_FEATURE_DOTPROD)

// Arm's dot takes signed codes, so the bias comes off each code, and a sum starts at zero.
template <int Bias>
struct SignedDot : LongSums {
  using Quad = int8x16_t;
  using Input = int8_t;

  static STRATA_INLINE uint32_t start(int, int) { return 0; }
  static STRATA_INLINE Quad prepare(Words codes) { return Quad(uint8x16_t(codes) - uint8_t(Bias)); }
  static STRATA_INLINE Words add(Words sum, Quad w, const Input* x) {
    return Words(vdotq_s32(int32x4_t(sum), w, int8x16_t(Words{} + load<uint32_t>(x))));
  }
};

template <Arithmetic A>
using Dot = SignedDot<A.bias>;

#else

using Shorts = Vector<uint16_t, 2 * kLanes>;

// Each lane's two 16-bit products, added.
STRATA_INLINE Words multiply_pairs(Words a, Words b) {
#if defined(__AVX2__)
  return Words(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(__SSE2__)
  return Words(_mm_madd_epi16(__m128i(a), __m128i(b)));
#elif defined(__aarch64__)
  const int16x8_t x = int16x8_t(a), y = int16x8_t(b);
  return Words(vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
#else
  return Words((Ints(a << 16) >> 16) * (Ints(b << 16) >> 16) + (Ints(a) >> 16) * (Ints(b) >> 16));
#endif
}

STRATA_INLINE bool is_known_zero(Words sum) { return __builtin_constant_p(sum[0]) && sum[0] == 0; }

// sum + multiply_pairs(a, b). The addition is spelled out, since GCC would regroup a long sum and hold every
// term of it at once, or move each sum from register to register.
STRATA_INLINE Words add_pairs(Words sum, Words a, Words b) {
#if defined(__AVX2__)
  if (is_known_zero(sum)) return multiply_pairs(a, b);
  asm("vpaddd %1, %0, %0" : "+x"(sum) : "x"(multiply_pairs(a, b)));
  return sum;
#else
  return sum + multiply_pairs(a, b);
#endif
}

// Codes and activations as 16-bit numbers: for any codes, on any processor.
struct WideDot : LongSums {
  struct Quad {
    Words even, odd;
  };
  using Input = int16_t;  // in the order 0, 2, 1, 3

  static STRATA_INLINE Quad prepare(Words codes) {
    return {.even = codes & 0x00ff00ff, .odd = Words(Shorts(codes) >> 8)};
  }
  static STRATA_INLINE Words add(Words sum, Quad w, const Input* x) {
    sum = add_pairs(sum, w.even, Words{} + load<uint32_t>(x));
    return add_pairs(sum, w.odd, Words{} + load<uint32_t>(x + 2));
  }

  // Winograd's inner product trades a multiplication for an addition, which more of a core's units can do:
  // (a + y)(b + x) = ax + by + ab + xy. It pays where several rows share the weights' own term, ab.
  static constexpr bool kCrosses = true;
  static STRATA_INLINE Words add_own_term(Words sum, Quad w) { return add_pairs(sum, w.even, w.odd); }
  static STRATA_INLINE Words add_crossed(Words sum, Quad w, const Input* x) {
    auto plus = [](Words codes, const Input* two)
                    STRATA_INLINED { return Words(Shorts(codes) + Shorts(Words{} + load<uint32_t>(two))); };
    return add_pairs(sum, plus(w.even, x + 2), plus(w.odd, x));
  }
};

#if defined(__AVX2__)

// Twice as fast as WideDot, since it adds in two 16-bit halves. They may wrap on the way: only the end of a
// run must fit, and by then the bias has cancelled.
struct NarrowDot {
  using Quad = Words;
  using Input = int8_t;

  static constexpr bool kCrosses = false;
  static constexpr int kRoom = INT16_MAX / (2 * INT8_MAX);  // for the codes that meet in one half
  static constexpr bool suits(Arithmetic a) { return a.bias + a.largest <= kRoom; }
  static constexpr int run(Arithmetic a) {
    return std::min<int>(a.group / 4, std::bit_floor<unsigned>(kRoom / a.largest));
  }
  static STRATA_INLINE uint32_t start(int first_pairs, int second_pairs) {
    return uint16_t(first_pairs) | uint32_t(second_pairs) << 16;
  }
  static STRATA_INLINE Quad prepare(Words codes) { return codes; }
  static STRATA_INLINE Words add(Words sum, Quad w, const Input* x) {
    __m256i products = _mm256_maddubs_epi16(__m256i(w), _mm256_set1_epi32(load<int32_t>(x)));
    if (is_known_zero(sum)) return Words(products);
    asm("vpaddw %1, %0, %0" : "+x"(sum) : "x"(products));  // see `add_pairs`
    return sum;
  }
  static STRATA_INLINE Words finish(Words sum) { return multiply_pairs(sum, Words{} + 0x00010001); }
};

template <Arithmetic A>
using Dot = std::conditional_t<NarrowDot::suits(A), NarrowDot, WideDot>;

#else

template <Arithmetic>
using Dot = WideDot;

#endif
#endif

}  // namespace strata
