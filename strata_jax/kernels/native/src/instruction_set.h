// The library of one instruction set. Each is a shared object of its own, so that the linker can never
// give a plain CPU an inline function that was compiled with AVX-512.
#pragma once

#include "attention.h"
#include "block_scores.h"
#include "delta.h"
#include "sampling.h"
#include "types.h"

namespace strata {

// Both arrays must have room for n rounded up to kMostLanes.
inline void activate(Activation a, float* gate, const float* up, int64_t n) {
  auto capped = [&](Floats x) { return -max(-x, splat(-a.limit)); };
  for (int64_t i = 0; i < n; i += kLanes) {
    Floats g = capped(widen(gate + i)), u = max(capped(widen(up + i)), splat(-a.limit));
    store(gate + i, g / (1.f + exp<fused>(-g * (a.slope + a.cubic * g * g))) * (u + a.lift));
  }
}

inline void sigmoid(const float* x, float* out, int64_t n) {
  auto of = [&](Floats some) { return 1.f / (1.f + exp(-some)); };
  int64_t i = 0;
  for (; i + kLanes <= n; i += kLanes) store(out + i, of(widen(x + i)));
  if (i == n) return;
  Floats rest = {};
  std::memcpy(&rest, x + i, (n - i) * sizeof(float));
  rest = of(rest);
  std::memcpy(out + i, &rest, (n - i) * sizeof(float));
}

STRATA_EXPORT const Kernels* strata_kernels() {
  static constexpr Kernels kKernels = {
      .of_type = of_type,
      .activate = activate,
      .sigmoid = sigmoid,
      .attend = attend,
      .delta = delta,
      .score_blocks = score_blocks,
      .choose = sampling::choose,
      .log_sum_exp = sampling::log_sum_exp,
  };
  return &kKernels;
}

}  // namespace strata
