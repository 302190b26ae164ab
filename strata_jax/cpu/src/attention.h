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

constexpr int kHeld = kLanes / 4;  // with four queries, this many vectors of sums fit the registers

// For each of Q queries, its dot products with kLanes rows, `stride` apart.
template <int Q>
STRATA_INLINE void dot_rows(const float* const* q, const float* rows, int64_t width, int64_t stride, Floats* dots) {
  Floats partial[Q][kLanes];
  STRATA_UNROLL for (int first = 0; first < kLanes; first += kHeld) {
    Floats total[Q][kHeld] = {};
    for (int64_t c = 0; c < width; c += kLanes) {
      STRATA_UNROLL for (int t = 0; t < kHeld; ++t) {
        Floats row = widen(rows + (first + t) * stride + c);
        STRATA_UNROLL for (int i = 0; i < Q; ++i) total[i][t] = fma(widen(q[i] + c), row, total[i][t]);
      }
    }
    STRATA_UNROLL for (int i = 0; i < Q; ++i) {
      STRATA_UNROLL for (int t = 0; t < kHeld; ++t) partial[i][first + t] = total[i][t];
    }
  }
  STRATA_UNROLL for (int i = 0; i < Q; ++i) dots[i] = sum_each(partial[i]);
}

struct Query {
  Floats peak, total;  // `peak` is the same in every lane; the lanes of `total` add up to the divisor
  const float* q;
  float* out;
};

// out = out * keep + weights . values, over N vectors of columns from c on.
template <int Q, int N>
STRATA_INLINE void mix_columns(const Query* queries, const Floats* keep, const float (*weights)[kSpan],
                               const float* values, int64_t width, int64_t c) {
  Floats total[Q][N];
  STRATA_UNROLL for (int k = 0; k < Q * N; ++k) total[k / N][k % N] = widen(queries[k / N].out + c + k % N * kLanes) * keep[k / N];
  _Pragma("GCC unroll 2") for (int t = 0; t < kSpan; ++t, values += width) {
    STRATA_UNROLL for (int j = 0; j < N; ++j) {
      Floats value = widen(values + c + j * kLanes);
      STRATA_UNROLL for (int i = 0; i < Q; ++i) total[i][j] = fma(splat(weights[i][t]), value, total[i][j]);
    }
  }
  STRATA_UNROLL for (int k = 0; k < Q * N; ++k) store(queries[k / N].out + c + k % N * kLanes, total[k / N][k % N]);
}

// The queries share only loads, so each gets the bits that it would alone.
template <int Q>
void attend_span(Query* queries, const float* keys, const float* values, int64_t width, int64_t count) {
  constexpr int kVectors = kSpan / kLanes;
  static constexpr float kIota[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const float* q[Q];
  Floats scores[kVectors][Q], keep[Q];
  alignas(64) float weights[Q][kSpan];
  for (int i = 0; i < Q; ++i) q[i] = queries[i].q;
  for (int j = 0; j < kVectors; ++j) dot_rows<Q>(q, keys + j * kLanes * width, width, width, scores[j]);
  STRATA_UNROLL for (int i = 0; i < Q; ++i) {
    Floats peak = queries[i].peak;
    STRATA_UNROLL for (int j = 0; j < kVectors; ++j) {
      scores[j][i] = widen(kIota) < float(count - j * kLanes) ? scores[j][i] : splat(-INFINITY);
      peak = max(peak, scores[j][i]);
    }
    peak = across(peak, [](Floats a, Floats b) { return max(a, b); });
    keep[i] = exp(queries[i].peak - peak);
    queries[i].peak = peak, queries[i].total *= keep[i];
    STRATA_UNROLL for (int j = 0; j < kVectors; ++j) {
      Floats weight = exp(scores[j][i] - peak);
      store(weights[i] + j * kLanes, weight);
      queries[i].total += weight;
    }
  }
  int64_t c = 0;
  for (; c + kHeld * kLanes <= width; c += kHeld * kLanes) mix_columns<Q, kHeld>(queries, keep, weights, values, width, c);
  for (; c < width; c += kLanes) mix_columns<Q, 1>(queries, keep, weights, values, width, c);
}

inline void attend(const Attention& a) {
  thread_local Scratch spans, sums;
  float *keys = spans.get<float>(2 * kSpan * a.width), *values = keys + kSpan * a.width;
  const int64_t all = a.rows * a.heads;
  Query* queries = sums.get<Query>(all);
  for (int64_t i = 0; i < all; ++i) {
    int64_t at = i / a.heads * a.row_stride + i % a.heads * a.width;
    queries[i] = {splat(-INFINITY), Floats{}, a.q + at, a.out + at};
    std::fill_n(a.out + at, a.width, 0.f);
  }

  auto widen_items = a.item_bytes == 4   ? widen_span<float, 16>
                     : a.item_bytes == 2 ? widen_span<Half, 16>
                     : a.group == 32     ? widen_span<int8_t, 32>
                                         : widen_span<int8_t, 16>;
  for (int64_t first = 0, end = a.visible + a.rows - 1; first < end; first += kSpan) {
    int64_t filled = std::min<int64_t>(kSpan, end - first);
    widen_items(a, a.keys, a.key_scales, first, filled, keys);
    // A row's values are widened only once it can see them: zero times a later row's NaN is not zero.
    for (int64_t r = std::max<int64_t>(0, first + 1 - a.visible), next; r < a.rows; r = next) {
      int64_t count = std::min<int64_t>(kSpan, a.visible + r - first);
      next = count == kSpan ? a.rows : r + 1;
      widen_items(a, a.values, a.value_scales, first, count, values);
      for (int64_t i = r * a.heads; i < next * a.heads; i += 4) {
        up_to_four(next * a.heads - i, [&](auto n) { attend_span<n>(queries + i, keys, values, a.width, count); });
      }
    }
  }
  for (int64_t i = 0; i < all; ++i) {
    Floats total = across(queries[i].total, [](Floats x, Floats y) { return x + y; });
    float* out = queries[i].out;
    for (int64_t c = 0; c < a.width; c += kLanes) store(out + c, widen(out + c) / total);
  }
}

inline void score_blocks(const float* q, int64_t heads, int64_t width, const float* keys, int64_t blocks,
                         float* scores) {
  auto score = [&](int64_t block, int64_t stride) {
    Floats total = {};
    for (const float* head = q; head < q + heads * width; head += width) {
      Floats dots;
      dot_rows<1>(&head, keys + block * width, width, stride, &dots);
      total += max(dots, Floats{});
    }
    return total;
  };
  int64_t b = 0;
  for (; b + kLanes <= blocks; b += kLanes) store(scores + b, score(b, width));
  for (; b < blocks; ++b) scores[b] = score(b, 0)[0];
}

}  // namespace strata
