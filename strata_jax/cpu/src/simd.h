// Float vectors of the widest size that this translation unit is compiled for.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <type_traits>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define STRATA_INLINE inline __attribute__((always_inline))
#define STRATA_UNROLL _Pragma("GCC unroll 16")

namespace strata {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));

template <class T>
STRATA_INLINE T load(const void* p) {
  T value;
  std::memcpy(&value, p, sizeof value);
  return value;
}

template <class T>
STRATA_INLINE void store(void* p, T value) {
  std::memcpy(p, &value, sizeof value);
}

STRATA_INLINE Floats splat(float x) { return x - Floats{}; }
STRATA_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
STRATA_INLINE Floats max(Floats a, Floats b) { return a < b ? b : a; }  // a NaN in `a` stays

// The build turns contraction off: were it left to the compiler, two instances of one template could
// round differently.
STRATA_INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

struct Half {
  uint16_t bits;
};
struct BFloat {
  uint16_t bits;
};

STRATA_INLINE float half(const void* p) {
  uint32_t bits = load<uint16_t>(p);
#if defined(__F16C__)
  return _cvtsh_ss(bits);
#else
  uint32_t rest = bits & 0x7fff, wide = (rest << 13) + ((rest >= 0x7c00 ? 224u : 112u) << 23);
  float magnitude = rest < 0x400 ? float(rest) * 0x1p-24f : load<float>(&wide);
  return bits >> 15 ? -magnitude : magnitude;
#endif
}

STRATA_INLINE Floats widen(const float* p) { return load<Floats>(p); }

#if defined(__AVX512F__)
STRATA_INLINE Floats widen(const Half* p) { return _mm512_cvtph_ps(load<__m256i>(p)); }
STRATA_INLINE Floats widen(const BFloat* p) {
  Ints bytes = Ints{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x02020000 + 0x01000000;
  return Floats(_mm512_maskz_permutexvar_epi8(0xcccccccccccccccc, __m512i(bytes), _mm512_castsi256_si512(load<__m256i>(p))));
}
STRATA_INLINE Floats widen(const int8_t* p) { return to_floats(Ints(_mm512_cvtepi8_epi32(load<__m128i>(p)))); }
#elif defined(__AVX2__)
STRATA_INLINE Floats widen(const Half* p) { return _mm256_cvtph_ps(load<__m128i>(p)); }
STRATA_INLINE Floats widen(const BFloat* p) { return Floats(Ints(_mm256_cvtepu16_epi32(load<__m128i>(p))) << 16); }
STRATA_INLINE Floats widen(const int8_t* p) { return to_floats(Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(p)))); }
#else
STRATA_INLINE Floats widen(const Half* p) { return Floats{half(p), half(p + 1), half(p + 2), half(p + 3)}; }
STRATA_INLINE Floats widen(const BFloat* p) { return Floats(Ints{p[0].bits, p[1].bits, p[2].bits, p[3].bits} << 16); }
STRATA_INLINE Floats widen(const int8_t* p) { return to_floats(Ints{p[0], p[1], p[2], p[3]}); }
#endif

// The even or the odd lanes of a, then those of b.
template <int Odd>
STRATA_INLINE Floats alternate(Floats a, Floats b) {
#if defined(__clang__)
#define STRATA_SHUFFLE(...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define STRATA_SHUFFLE(...) __builtin_shuffle(a, b, Ints{__VA_ARGS__})
#endif
#define STRATA_FOUR(at) at + Odd, at + 2 + Odd, at + 4 + Odd, at + 6 + Odd
#if defined(__AVX512F__)
  return STRATA_SHUFFLE(STRATA_FOUR(0), STRATA_FOUR(8), STRATA_FOUR(16), STRATA_FOUR(24));
#elif defined(__AVX2__)
  return STRATA_SHUFFLE(STRATA_FOUR(0), STRATA_FOUR(8));
#else
  return STRATA_SHUFFLE(STRATA_FOUR(0));
#endif
#undef STRATA_FOUR
#undef STRATA_SHUFFLE
}

// Lane i of the result is the sum of the lanes of v[i]; every lane is added in the same order.
template <int N = kLanes>
STRATA_INLINE Floats sum_each(const Floats* v) {
  if constexpr (N == 1) {
    return *v;
  } else {
    Floats a = sum_each<N / 2>(v), b = sum_each<N / 2>(v + N / 2);
    return alternate<0>(a, b) + alternate<1>(a, b);
  }
}

// Every lane of the result is `combine` folded over the lanes of v.
template <class Combine>
STRATA_INLINE Floats across(Floats v, Combine combine) {
  STRATA_UNROLL for (int n = kLanes; n > 1; n /= 2) v = combine(alternate<0>(v, v), alternate<1>(v, v));
  return v;
}

// Relative error below 3e-7; zero below -87; a NaN stays.
STRATA_INLINE Floats exp(Floats x) {
  constexpr float kRound = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  Floats clamped = -max(-max(x, splat(-87.f)), splat(-88.f));
  Floats shifted = fma(clamped, splat(1.44269504f), splat(kRound)), n = shifted - kRound;
  Floats r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), clamped));
  Floats p = splat(1.f / 720);
  for (float c : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) p = fma(p, r, splat(c));
  return x < -87.f ? Floats{} : p * Floats((Ints(shifted) + 127) << 23);
}

// Calls f with min(n, 4) as a compile-time constant.
template <class F>
STRATA_INLINE void up_to_four(int64_t n, F f) {
  switch (n) {
    case 1: return f(std::integral_constant<int, 1>{});
    case 2: return f(std::integral_constant<int, 2>{});
    case 3: return f(std::integral_constant<int, 3>{});
    default: return f(std::integral_constant<int, 4>{});
  }
}

}  // namespace strata
