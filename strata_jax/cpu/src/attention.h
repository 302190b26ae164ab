// Attention over the filled part of the cache, and the scores that choose its blocks.
//
// Positions are taken in fixed spans with a running softmax. A span is widened to floats once, for
// all the queries of the call. Widths are multiples of 16.
#pragma once

#include <algorithm>

#include "kernels.h"
#include "scratch.h"
#include "simd.h"

namespace strata {

constexpr int kSpan = 32;

// For int8, Step values share a scale.
template <class Item, int Step>
void widen_span(const Attention& a, const void* items, const float* scales, int64_t first, int64_t count,
                float* __restrict out) {
  const int64_t width = a.width, steps = width / Step, last = a.visible - 1;
  const int32_t* positions = a.positions;
  for (int64_t t = first; t < first + count; ++t) {
    int64_t position = positions ? positions[t] : t, ahead = positions ? positions[std::min(t + 8, last)] : t + 2 * kSpan;
    const Item* row = static_cast<const Item*>(items) + position * width;
    if (sizeof(Item) == 1) __builtin_prefetch(scales + ahead * steps);
    for (int64_t s = 0; s < steps; ++s, row += Step, out += Step) {
      __builtin_prefetch(row + (ahead - position) * width);
      Floats scale = splat(sizeof(Item) == 1 ? scales[position * steps + s] : 1.f);
      STRATA_UNROLL for (int c = 0; c < Step; c += kLanes) store(out + c, widen(row + c) * scale);
    }
  }
  std::fill_n(out, (kSpan - count) * width, 0.f);
}

// The dot products of q with kLanes rows, `stride` apart.
STRATA_INLINE Floats dot_rows(const float* q, const float* rows, int64_t width, int64_t stride) {
  Floats partial[kLanes] = {};
  for (int64_t c = 0; c < width; c += kLanes) {
    Floats x = widen(q + c);
    STRATA_UNROLL for (int t = 0; t < kLanes; ++t) partial[t] = fma(x, widen(rows + t * stride + c), partial[t]);
  }
  return sum_each(partial);
}

// out = out * keep + weights . values, over N vectors of columns.
template <int N>
STRATA_INLINE void mix_columns(float* out, Floats keep, const float* weights, const float* values, int64_t width) {
  Floats even[N], odd[N] = {};  // two chains hide the latency of the additions
  STRATA_UNROLL for (int j = 0; j < N; ++j) even[j] = widen(out + j * kLanes) * keep;
  for (int t = 0; t < kSpan; t += 2, values += 2 * width) {
    STRATA_UNROLL for (int j = 0; j < N; ++j) {
      even[j] = fma(splat(weights[t]), widen(values + j * kLanes), even[j]);
      odd[j] = fma(splat(weights[t + 1]), widen(values + width + j * kLanes), odd[j]);
    }
  }
  STRATA_UNROLL for (int j = 0; j < N; ++j) store(out + j * kLanes, even[j] + odd[j]);
}

struct Softmax {
  Floats peak, total;  // `peak` is the same in every lane; the lanes of `total` add up to the divisor
};

STRATA_INLINE void attend_span(const float* q, const float* keys, const float* values, int64_t width,
                               int64_t count, Softmax& softmax, float* out) {
  constexpr int kVectors = kSpan / kLanes;
  static constexpr float kIota[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Floats scores[kVectors], peak = softmax.peak;
  STRATA_UNROLL for (int j = 0; j < kVectors; ++j) {
    Floats dots = dot_rows(q, keys + j * kLanes * width, width, width);
    scores[j] = widen(kIota) < float(count - j * kLanes) ? dots : splat(-INFINITY);
    peak = max(peak, scores[j]);
  }
  peak = across(peak, [](Floats a, Floats b) { return max(a, b); });
  Floats keep = exp(softmax.peak - peak), total = softmax.total * keep;
  alignas(64) float weights[kSpan];
  STRATA_UNROLL for (int j = 0; j < kVectors; ++j) {
    Floats weight = exp(scores[j] - peak);
    store(weights + j * kLanes, weight);
    total += weight;
  }
  softmax = {peak, total};
  for (int64_t c = 0; c < width; c += 4 * kLanes) {
    up_to_four((width - c) / kLanes, [&](auto n) { mix_columns<n>(out + c, keep, weights, values + c, width); });
  }
}

inline void attend(const Attention& a) {
  thread_local Scratch spans, sums;
  float *keys = spans.get<float>(2 * kSpan * a.width), *values = keys + kSpan * a.width;
  Softmax* softmax = sums.get<Softmax>(a.rows * a.heads);
  std::fill_n(softmax, a.rows * a.heads, Softmax{splat(-INFINITY), Floats{}});
  for (int64_t r = 0; r < a.rows; ++r) std::fill_n(a.out + r * a.row_stride, a.heads * a.width, 0.f);

  auto widen_items = a.item_bytes == 4   ? widen_span<float, 16>
                     : a.item_bytes == 2 ? widen_span<Half, 16>
                     : a.group == 32     ? widen_span<int8_t, 32>
                                         : widen_span<int8_t, 16>;
  for (int64_t first = 0, end = a.visible + a.rows - 1; first < end; first += kSpan) {
    int64_t filled = std::min<int64_t>(kSpan, end - first);
    widen_items(a, a.keys, a.key_scales, first, filled, keys);
    // A row's values are widened only once it can see them: zero times a later row's NaN is not zero.
    int64_t widened = 0;
    for (int64_t r = 0; r < a.rows; ++r) {
      int64_t count = std::min<int64_t>(kSpan, a.visible + r - first);
      if (count <= 0) continue;
      if (count > widened) widen_items(a, a.values, a.value_scales, first, widened = count, values);
      for (int64_t h = 0; h < a.heads; ++h) {
        int64_t at = r * a.row_stride + h * a.width;
        attend_span(a.q + at, keys, values, a.width, count, softmax[r * a.heads + h], a.out + at);
      }
    }
  }
  for (int64_t i = 0; i < a.rows * a.heads; ++i) {
    Floats total = across(softmax[i].total, [](Floats x, Floats y) { return x + y; });
    float* out = a.out + i / a.heads * a.row_stride + i % a.heads * a.width;
    for (int64_t c = 0; c < a.width; c += kLanes) store(out + c, widen(out + c) / total);
  }
}

inline void score_blocks(const float* q, int64_t heads, int64_t width, const float* keys, int64_t blocks,
                         float* scores) {
  auto score = [&](int64_t block, int64_t stride) {
    Floats total = {};
    for (int64_t h = 0; h < heads; ++h) total += max(dot_rows(q + h * width, keys + block * width, width, stride), Floats{});
    return total;
  };
  int64_t b = 0;
  for (; b + kLanes <= blocks; b += kLanes) store(scores + b, score(b, width));
  for (; b < blocks; ++b) scores[b] = score(b, 0)[0];
}

}  // namespace strata
