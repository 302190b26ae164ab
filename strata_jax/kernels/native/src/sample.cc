// The sampler's handler. XLA takes longer over one row's noise than the products take over a small model.
#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

#include "bindings.h"

namespace strata {
namespace {

constexpr int kWindow = 8;  // WINDOW in kernels/rows.py
constexpr int kWordBits = 32;

// Draw.table in reference/sampling.py.
struct Draw {
  uint32_t seed[2];
  int32_t first, count, start, is_masked;
  int32_t window[kWindow];
  Filters filters;
  float repetition, presence, frequency;

  bool penalizes() const { return repetition != 1 || presence != 0 || frequency != 0; }
};

// `seen` is twice a token's count in the answer, plus one if the prompt has it.
float penalize(float logit, int32_t seen, const Draw& draw) {
  if (!seen) return logit;
  logit = logit > 0 ? logit / draw.repetition : logit * draw.repetition;
  return logit - draw.presence * (seen > 1) - draw.frequency * (seen >> 1);
}

// Row i of the window, which has seen its first i drafts too.
const float* penalized(const float* logits, const int32_t* seen, int64_t size, const Draw& draw, int i) {
  thread_local std::vector<float> row;
  row.resize(size);
  for (int64_t token = 0; token < size; ++token) row[token] = penalize(logits[token], seen[token], draw);
  std::span drafts(draw.window + 1, i);
  for (int32_t token : drafts) {
    row[token] = penalize(logits[token], seen[token] + 2 * std::ranges::count(drafts, token), draw);
  }
  return row.data();
}

// Token t is allowed if bit t % 32 of word t / 32 is set.
const float* masked(const float* logits, const int32_t* allowed, int64_t size) {
  thread_local std::vector<float> row;
  row.assign(size, -INFINITY);
  for (int64_t first = 0; first < size; first += kWordBits) {
    const uint32_t word = allowed[first / kWordBits];
    if (!word) continue;
    const int count = std::min<int64_t>(kWordBits, size - first);
    std::copy_n(logits + first, count, row.begin() + first);
    for (uint32_t barred = ~word; std::countr_zero(barred) < count; barred &= barred - 1) {
      row[first + std::countr_zero(barred)] = -INFINITY;
    }
  }
  return row.data();
}

ffi::Error Sample(Numbers how, F32 raw, F32 logits, S32 table, S32 seen, S32 allowed, ffi::Result<F32> out) {
  const Kernels& kernels = begin(kSample, how).kernels;
  const Draw& draw = *reinterpret_cast<const Draw*>(table.typed_data());
  const int64_t size = raw.dimensions()[1];
  float *tokens = out->typed_data(), *logprobs = tokens + kWindow;
  std::fill_n(tokens, 2 * kWindow, 0.f);
  for (int i = 0; i < draw.count; ++i) {
    const float* own = raw.typed_data() + (draw.first + i) * size;
    const float* row = logits.typed_data() + (draw.first + i) * size;
    if (draw.penalizes()) row = penalized(row, seen.typed_data(), size, draw, i);
    if (draw.is_masked) row = masked(row, allowed.typed_data() + i * allowed.dimensions()[1], size);
    const float total = kernels.log_sum_exp(own, size);
    const int64_t token =
        std::isfinite(total) ? kernels.choose(row, size, draw.filters, draw.seed, draw.start + i + 1) : -1;
    tokens[i] = token;
    logprobs[i] = token < 0 ? NAN : own[token] - total;
    if (i + 1 < draw.count && token != draw.window[i + 1]) break;
  }
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(strata_sample, Sample,
                              bind().Arg<F32>().Arg<F32>().Arg<S32>().Arg<S32>().Arg<S32>().Ret<F32>());
#pragma GCC visibility pop

}  // namespace strata
