// The arithmetic of the block types, which is the same for any rows and for either form of a matrix.
//
//   weight = factor * scale * (code - bias) + low
//
// A code is an unsigned byte, and a quad is four of them. A group of weights has one scale and one low, and
// meets int8 activations that have one scale too. Within a group the sum is an exact integer, whatever its
// order. An output then adds each group's low and its scaled sum, in column order.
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
};

// A dot multiplies a quad of each lane by four activations. It adds a run of quads into one sum, which
// starts at the activations' total times minus the bias, and which `finish` makes a 32-bit integer.

// What the dots that add in 32 bits have in common.
struct LongSums {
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

#else

// Each lane's two 16-bit products, added.
STRATA_INLINE Words multiply_pairs(Words a, Words b) {
#if defined(__AVX2__)
  return Words(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(__SSE2__)
  return Words(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  return Words((Ints(a << 16) >> 16) * (Ints(b << 16) >> 16) + (Ints(a) >> 16) * (Ints(b) >> 16));
#endif
}

// Codes and activations as 16-bit numbers: for any codes, on any processor.
struct WideDot : LongSums {
  struct Quad {
    Words even, odd;
  };
  using Input = int16_t;  // in the order 0, 2, 1, 3

  static STRATA_INLINE Quad prepare(Words codes) {
    return {.even = codes & 0x00ff00ff, .odd = Words(Vector<uint16_t, 2 * kLanes>(codes) >> 8)};
  }
  static STRATA_INLINE Words add(Words sum, Quad w, const Input* x) {
    sum = in_register(sum + multiply_pairs(w.even, Words{} + load<uint32_t>(x)));
    return in_register(sum + multiply_pairs(w.odd, Words{} + load<uint32_t>(x + 2)));
  }
};

#if defined(__AVX2__)

// Twice as fast as WideDot, since it adds in two 16-bit halves. They may wrap on the way: only the end of a
// run must fit, and by then the bias has cancelled.
struct NarrowDot {
  using Quad = Words;
  using Input = int8_t;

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
    return in_register(Words(_mm256_add_epi16(__m256i(sum), products)));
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
