// Vectors of the widest size that this translation unit is compiled for.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <type_traits>
#include <utility>

#include "kernels.h"

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if defined(STRATA_QUICK_BUILD)  // for the tests' own builds: the same results, with far less code
#define STRATA_INLINED
#define STRATA_UNROLL
#else
#define STRATA_INLINED __attribute__((always_inline))
#define STRATA_UNROLL _Pragma("GCC unroll 32")
#endif
#define STRATA_INLINE inline STRATA_INLINED
#define STRATA_ROLLED _Pragma("GCC unroll 1")

namespace strata {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N = kLanes>
using Vector = typename VectorOf<T, N>::type;

using Floats = Vector<float>;
using Ints = Vector<int32_t>;
using Words = Vector<uint32_t>;
using Halves = Vector<uint16_t>;  // the bits of one F16 for each lane

// The vector whose item i is item(i).
template <class V, class Item>
STRATA_INLINE constexpr V generate(Item item) {
  using T = std::remove_cvref_t<decltype(V{}[0])>;
  return [&]<int... I>(std::integer_sequence<int, I...>) STRATA_INLINED {
    return V{T(item(I))...};
  }(std::make_integer_sequence<int, sizeof(V) / sizeof(T)>{});
}

// Lane i of the result is lane From(i) of a followed by b.
template <auto From, class V>
STRATA_INLINE V shuffle(V a, V b) {
#if defined(__clang__)
  return [&]<int... I>(std::integer_sequence<int, I...>) STRATA_INLINED {
    return __builtin_shufflevector(a, b, From(I)...);
  }(std::make_integer_sequence<int, kLanes>{});
#else
  constexpr Ints kFrom = generate<Ints>(From);
  return __builtin_shuffle(a, b, kFrom);
#endif
}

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

// Fixes a value in a register. The compiler would otherwise load it again for each use, or regroup a long sum
// and hold every term of it at once.
template <class V>
STRATA_INLINE V in_register(V value) {
#if defined(__AVX2__)
  asm("" : "+v"(value));
#elif defined(__aarch64__)
  asm("" : "+w"(value));
#endif
  return value;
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
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

#if defined(__AVX2__) || defined(__aarch64__)
STRATA_INLINE Floats fused(Floats a, Floats b, Floats c) { return fma(a, b, c); }
#else
__attribute__((cold, noinline)) inline Floats fused_by_lane(Floats a, Floats b, Floats c) {
  return generate<Floats>([&](int i) { return std::fma(a[i], b[i], c[i]); });
}

// `fma` with one rounding on every processor. A double holds the product exactly. To round the sum twice does
// harm only if the first time leaves it halfway between two floats, or among the denormal ones.
STRATA_INLINE Floats fused(Floats a, Floats b, Floats c) {
  auto wide = [](Floats x) STRATA_INLINED { return __builtin_convertvector(x, Vector<double>); };
  const Vector<double> sum = wide(a) * wide(b) + wide(c);
  const Floats rounded = __builtin_convertvector(sum, Floats);
  const Words dropped = __builtin_convertvector(Vector<uint64_t>(sum), Words) << 3;
  const Words size = Words(rounded) & kMagnitudeBits;
  const auto doubtful = Vector<uint64_t, 2>((dropped == 1u << 31) | (size - 1 < 1u << 23));
  return doubtful[0] | doubtful[1] ? fused_by_lane(a, b, c) : rounded;
}
#endif

struct Half {
  uint16_t bits;
};
struct BFloat {
  uint16_t bits;
};
struct Float8 {  // E4M3
  uint8_t bits;
};

// GCC would split a plain conversion into two halves.
#if defined(__AVX512F__)
STRATA_INLINE Words extend(Halves x) { return Words(_mm512_cvtepu16_epi32(__m256i(x))); }
STRATA_INLINE Ints extend(const int8_t* p) { return Ints(_mm512_cvtepi8_epi32(load<__m128i>(p))); }
STRATA_INLINE Floats to_floats(Halves x) { return _mm512_cvtph_ps(__m256i(x)); }
#elif defined(__AVX2__)
STRATA_INLINE Words extend(Halves x) { return Words(_mm256_cvtepu16_epi32(__m128i(x))); }
STRATA_INLINE Ints extend(const int8_t* p) { return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(p))); }
STRATA_INLINE Floats to_floats(Halves x) { return _mm256_cvtph_ps(__m128i(x)); }
#elif defined(__aarch64__)
STRATA_INLINE Words extend(Halves x) { return Words(vmovl_u16(uint16x4_t(x))); }
STRATA_INLINE Ints extend(const int8_t* p) {
  return Ints(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(p))))));
}
STRATA_INLINE Floats to_floats(Halves x) { return vcvt_f32_f16(float16x4_t(x)); }
#else
STRATA_INLINE Words extend(Halves x) { return __builtin_convertvector(x, Words); }
STRATA_INLINE Ints extend(const int8_t* p) { return Ints{p[0], p[1], p[2], p[3]}; }
STRATA_INLINE Floats to_floats(Halves x) {
  Words bits = extend(x), rest = bits & 0x7fff;
  Words rebiased = (rest << 13) + (rest >= 0x7c00 ? Words{} + (224 << 23) : Words{} + (112 << 23));
  Floats magnitude = rest < 0x400 ? to_floats(Ints(rest)) * 0x1p-24f : Floats(rebiased);
  return Floats(Words(magnitude) | bits >> 15 << 31);
}
#endif

// The magnitude of the E4M3 float in each lane's low byte, with no regard for its NaN.
STRATA_INLINE Floats e4m3_magnitude(Words bits) {
  Words rest = bits & 127;
  return rest < 8 ? to_floats(Ints(rest)) * 0x1p-9f : Floats((rest << 20) + (120 << 23));
}

STRATA_INLINE Floats widen(const float* p) { return load<Floats>(p); }
STRATA_INLINE Floats widen(const Half* p) { return to_floats(load<Halves>(p)); }
STRATA_INLINE Floats widen(const BFloat* p) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // One shuffle in place of an extension and a shift. An index with its top bit set gives zero.
  constexpr Words kOrder = generate<Words>([](uint32_t lane) { return 0x01008080 + lane * 0x02020000; });
  return Floats(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(p)), __m256i(kOrder)));
#else
  return Floats(extend(load<Halves>(p)) << 16);
#endif
}
STRATA_INLINE Floats widen(const int8_t* p) { return to_floats(extend(p)); }
STRATA_INLINE Floats widen(const Float8* p) {
  Words bits = Words(extend(reinterpret_cast<const int8_t*>(p)));
  return (bits & 127) == 127 ? splat(NAN) : Floats(Words(e4m3_magnitude(bits)) | (bits & 0x80000000));
}

// The even or the odd lanes of a, then those of b.
template <int Odd>
constexpr int every_other(int lane) {
  return 2 * lane + Odd;
}
template <int Odd, class V>
STRATA_INLINE V alternate(V a, V b) {
  return shuffle<every_other<Odd>>(a, b);
}

// Lane i of the result is `combine` folded over the lanes of v[i]; every lane is folded in the same order.
template <int N = kLanes, class V>
STRATA_INLINE V fold_each(const V* v, auto combine) {
  if constexpr (N == 1) {
    return *v;
  } else {
    V a = fold_each<N / 2>(v, combine), b = fold_each<N / 2>(v + N / 2, combine);
    return combine(alternate<0>(a, b), alternate<1>(a, b));
  }
}

STRATA_INLINE Floats sum_each(const Floats* v) {
  return fold_each(v, [](Floats a, Floats b) STRATA_INLINED { return a + b; });
}

// Of each 2 * Size lanes of a and then of b, the first or the second half.
template <int Size, int Second>
constexpr int each_half(int lane) {
  return lane / Size * 2 * Size + Second * Size + lane % Size;
}

// Lane i of the result is the sum of v[i], whose upper half is added to its lower until one lane is left.
// Unlike that of `sum_each`, this order goes on from a sum of several vectors as from one wide vector.
template <int N = kLanes>
STRATA_INLINE Floats sum_by_halves(const Floats* v) {
  if constexpr (N == 1) {
    return *v;
  } else {
    const Floats a = sum_by_halves<N / 2>(v), b = sum_by_halves<N / 2>(v + N / 2);
    return shuffle<each_half<kLanes / N, 0>>(a, b) + shuffle<each_half<kLanes / N, 1>>(a, b);
  }
}

// Every lane of the result is `combine` folded over the lanes of v.
template <class V, class Combine>
STRATA_INLINE V across(V v, Combine combine) {
  STRATA_UNROLL for (int n = kLanes; n > 1; n /= 2) v = combine(alternate<0>(v, v), alternate<1>(v, v));
  return v;
}

STRATA_INLINE bool any(Ints mask) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return _mm256_movemask_ps(__m256(mask));
#else
  return across(mask, [](Ints a, Ints b) { return a | b; })[0];
#endif
}

// Relative error below 3e-7; zero below -87; a NaN stays.
template <auto Fma = fma>
STRATA_INLINE Floats exp(Floats x) {
  constexpr float kLeast = -87.f, kMost = 88.f;  // between them the result is a normal float
  constexpr float kLog2E = 1.44269504f;
  constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;  // n times the first is exact
  Floats clamped = -max(-max(x, splat(kLeast)), splat(-kMost));
  Floats shifted = Fma(clamped, splat(kLog2E), splat(kRounder));
  Floats n = shifted - kRounder;
  Floats r = Fma(n, splat(-kLn2Low), Fma(n, splat(-kLn2High), clamped));
  Floats p = splat(1.f / 720);
  for (float c : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) p = Fma(p, r, splat(c));
  return x < kLeast ? Floats{} : p * Floats((Ints(shifted) + 127) << 23);
}

// Calls f with min(n, Most) as a compile-time constant. n is at least 1.
template <int Most, class F>
STRATA_INLINE void up_to(int64_t n, F f) {
  if constexpr (Most > 1) {
    if (n < Most) return up_to<Most - 1>(n, f);
  }
  f(std::integral_constant<int, Most>{});
}

}  // namespace strata
