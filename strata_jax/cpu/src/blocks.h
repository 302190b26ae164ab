// What all instruction sets know of the block formats.
//
// A tile is 256 weights: one K-quant or I-quant block, or several small blocks. It is 16 groups of 16
// weights, and within a group weight = scale * integer + low.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace strata {

constexpr int kTile = 256, kGroup = 16, kGroups = kTile / kGroup;

// X(type, bytes in a tile, whether it has `low`)
#define STRATA_BLOCK_TYPES(X)                                                                          \
  X(kQ2_0, 72, false) X(kQ4_0, 144, false) X(kQ4_1, 160, true) X(kQ5_0, 176, false) X(kQ5_1, 192, true) \
  X(kQ8_0, 272, false) X(kQ2_K, 84, true) X(kQ3_K, 110, false) X(kQ4_K, 144, true) X(kQ5_K, 176, true)  \
  X(kQ6_K, 210, false) X(kIQ2_XXS, 66, false) X(kIQ2_XS, 74, false) X(kIQ2_S, 82, false)                \
  X(kIQ3_XXS, 98, false) X(kIQ3_S, 110, false) X(kIQ4_NL, 144, false) X(kIQ4_XS, 136, false)

constexpr uint64_t kEachByte = 0x0101010101010101;

// Eight 6-bit scales and eight minima of Q4_K and Q5_K, one to a byte.
struct ScalesAndMinima {
  uint64_t scales, minima;
};

STRATA_INLINE ScalesAndMinima k_scales(const uint8_t* p) {
  uint32_t s = load<uint32_t>(p), m = load<uint32_t>(p + 4), rest = load<uint32_t>(p + 8);
  auto join = [](uint32_t first, uint32_t low) {
    return (first & 0x3f3f3f3f) | uint64_t((low & 0x0f0f0f0f) | ((first >> 2) & 0x30303030)) << 32;
  };
  return {join(s, rest), join(m, rest >> 4)};
}

// Eight of Q3_K's sixteen 6-bit scales, one to a byte; 32 stands for zero.
STRATA_INLINE uint64_t q3_k_scales(const uint8_t* p, int second) {
  uint64_t low = load<uint64_t>(p) >> 4 * second, high = load<uint32_t>(p + 8) >> 4 * second;
  return (low & 15 * kEachByte) | ((high | (high >> 2) << 32) & 3 * kEachByte) << 4;
}

}  // namespace strata
