// Lets an AVX2 processor run the kernels of the wider instruction sets, slowly: each instruction that they
// use is a loop here. Compile with -mavx2 -mfma -mf16c -include emulated.h, and -DEMULATE_AVX512 or without.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <set>
#include <vector>

namespace emulated {

template <class T, class V>
T item(const V& vector, int i) {
  T value;
  std::memcpy(&value, reinterpret_cast<const char*>(&vector) + i * sizeof(T), sizeof(T));
  return value;
}

template <class T, class V = __m512i, class F>
V each(F f) {
  std::array<T, sizeof(V) / sizeof(T)> items;
  for (size_t i = 0; i < items.size(); ++i) items[i] = T(f(i));
  return std::bit_cast<V>(items);
}

#define INSTRUCTION __attribute__((noinline)) inline

template <class V>
INSTRUCTION V dpbusd(V sum, V u, V s) {
  return each<uint32_t, V>([&](int i) {
    uint32_t total = item<uint32_t>(sum, i);
    for (int j = 4 * i; j < 4 * i + 4; ++j) total += item<uint8_t>(u, j) * item<int8_t>(s, j);
    return total;
  });
}
INSTRUCTION __m512 fmadd(__m512 a, __m512 b, __m512 c) {
  return each<float, __m512>([&](int i) { return std::fma(a[i], b[i], c[i]); });
}
INSTRUCTION __m512 cvtph(__m256i x) {
  return each<float, __m512>([&](int i) { return _cvtsh_ss(item<uint16_t>(x, i)); });
}
template <class T, class V>
INSTRUCTION __m512i extend(V x) {
  return each<int32_t>([&](int i) { return item<T>(x, i); });
}
INSTRUCTION __m512i shuffle(__m512i table, __m512i index) {
  return each<uint8_t>([&](int i) {
    int byte = item<uint8_t>(index, i);
    return byte & 128 ? 0 : item<uint8_t>(table, i / 16 * 16 + byte % 16);
  });
}
INSTRUCTION __m512i insert(__m512i whole, __m128i part, int at) {
  return each<int64_t>([&](int i) { return i / 2 == at ? part[i % 2] : whole[i]; });
}
INSTRUCTION __m512i permute(__m512i a, __m512i index, __m512i b) {
  return each<uint16_t>([&](int i) {
    int word = item<uint16_t>(index, i);
    return item<uint16_t>(word & 32 ? b : a, word % 32);
  });
}
INSTRUCTION uint32_t test(__m512i a, __m512i b) {
  uint32_t mask = 0;
  for (int i = 0; i < 32; ++i) mask |= uint32_t((item<uint16_t>(a, i) & item<uint16_t>(b, i)) != 0) << i;
  return mask;
}
INSTRUCTION __m512i blend(uint32_t mask, __m512i a, __m512i b) {
  return each<uint16_t>([&](int i) { return item<uint16_t>(mask >> i & 1 ? b : a, i); });
}
INSTRUCTION __m512i repeat(int word) {
  return each<uint16_t>([&](int) { return word; });
}

}  // namespace emulated

#if defined(EMULATE_AVX512)
#define __AVX512F__ 1
#define __AVX512VNNI__ 1
#define asm(...)  // no register holds 64 bytes
#undef _mm512_inserti32x4
#undef _mm512_mask_blend_epi16
#define _mm512_castsi128_si512(x) emulated::insert(emulated::repeat(-1), x, 0)
#define _mm512_cvtepi8_epi32 emulated::extend<int8_t>
#define _mm512_cvtepu16_epi32 emulated::extend<uint16_t>
#define _mm512_cvtph_ps emulated::cvtph
#define _mm512_dpbusd_epi32 emulated::dpbusd
#define _mm512_fmadd_ps emulated::fmadd
#define _mm512_inserti32x4 emulated::insert
#define _mm512_mask_blend_epi16 emulated::blend
#define _mm512_permutex2var_epi16 emulated::permute
#define _mm512_set1_epi16 emulated::repeat
#define _mm512_shuffle_epi8 emulated::shuffle
#define _mm512_test_epi16_mask emulated::test
#else
#define __AVXVNNI__ 1
#define _mm256_dpbusd_avx_epi32 emulated::dpbusd
#endif
