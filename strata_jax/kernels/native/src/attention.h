// Attention over the filled part of the cache, and the scores that choose its blocks.
//
// Positions are taken in fixed spans with a running softmax. For many queries a span is widened to floats
// once; a few widen it as they read, which gives the same floats. Widths are multiples of 16.
#pragma once

#include <algorithm>

#include "kernels.h"
#include "scratch.h"
#include "simd.h"

namespace strata {

constexpr int kSpan = 32;  // it divides a page, so a span's rows lie together

// How far ahead to prefetch: far enough to hide the memory's latency behind the work in between.
constexpr int kSpansAhead = 2, kChosenAhead = 8;

// The pool row at which the span from `first` on begins. Past the last span, that one's.
inline int64_t span_row(const Attention& a, int64_t first) {
  const int64_t last = a.visible + a.rows - 2;
  return a.pages.row_of(std::min(first, last / kSpan * kSpan));
}

// For int8, Step values share a scale.
template <class Item, int Step>
void widen_rows(const Attention& a, const Cached& cached, int64_t first, int64_t begin, int64_t end,
                float* __restrict span, int64_t stride) {
  const int64_t width = cached.width, steps = width / Step, last = a.visible - 1;
  const float* scales = cached.scales;
  const int32_t* chosen = a.chosen;
  const int64_t here = chosen ? 0 : span_row(a, first);
  const int64_t later = chosen ? 0 : span_row(a, first + kSpansAhead * kSpan);
  for (int64_t t = begin; t < end; ++t) {
    const int64_t at = chosen ? chosen[first + t] : here + t;
    const int64_t ahead = chosen ? chosen[std::min(first + t + kChosenAhead, last)] : later + t;
    const Item* row = static_cast<const Item*>(cached.items) + at * width;
    float* out = span + t * stride;
    if (sizeof(Item) == 1) __builtin_prefetch(scales + ahead * steps);
    for (int64_t s = 0; s < steps; ++s, row += Step, out += Step) {
      __builtin_prefetch(row + (ahead - at) * width);
      Floats scale = splat(sizeof(Item) == 1 ? scales[at * steps + s] : 1.f);
      STRATA_UNROLL for (int c = 0; c < Step; c += kLanes) store(out + c, widen(row + c) * scale);
    }
  }
}

// Rows `begin` to `end` of the span from `first` on, and zeros for the others, which may hold anything.
inline void widen_span(const Attention& a, const Cached& cached, int64_t first, int64_t begin, int64_t end,
                       float* span, int64_t stride) {
  auto widen_items = cached.item_bytes == 4   ? widen_rows<float, 16>
                     : cached.item_bytes == 2 ? widen_rows<Half, 16>
                     : cached.group == 32     ? widen_rows<int8_t, 32>
                                              : widen_rows<int8_t, 16>;
  widen_items(a, cached, first, begin, end, span, stride);
  for (int64_t t = 0; t < begin; ++t) std::fill_n(span + t * stride, cached.width, 0.f);
  for (int64_t t = end; t < kSpan; ++t) std::fill_n(span + t * stride, cached.width, 0.f);
}

// The rows of a span, to be read kStep columns at a time.
struct FloatRows {
  static constexpr int kStep = 16;
  const float* items;
  int64_t stride;

  STRATA_INLINE Floats at(int t, int64_t c, int i) const { return widen(items + t * stride + c + i); }
  STRATA_INLINE void prefetch(int, int64_t) const {}
};

struct Int8Rows {
  static constexpr int kStep = 32;             // they share a scale
  static constexpr int kRowsPerScaleLine = 4;  // or more, up to a width of 128
  const int8_t* items;
  const float* scales;
  int64_t width;
  int64_t ahead;  // items from this span to the next, which may be in any page

  STRATA_INLINE Floats at(int t, int64_t c, int i) const {
    return widen(items + t * width + c + i) * scales[size_t(t * width + c) / kStep];
  }
  STRATA_INLINE void prefetch(int t, int64_t c) const {
    __builtin_prefetch(items + t * width + c + ahead);
    if (t % kRowsPerScaleLine == 0)
      __builtin_prefetch(scales + size_t(t * width + c) / kStep + ahead / kStep);
  }
};

// Rows that lie anywhere. The kLanes after them are read next.
struct ScatteredRows {
  static constexpr int kStep = 16;
  const float* const* rows;

  STRATA_INLINE Floats at(int t, int64_t c, int i) const { return widen(rows[t] + c + i); }
  STRATA_INLINE void prefetch(int t, int64_t c) const { __builtin_prefetch(rows[kLanes + t] + c); }
};

// For Q queries, this many vectors of sums each fit the registers.
template <int Q>
constexpr int kHeld = Q <= 2 ? 4 : std::max(2, kLanes / 4);

// For each of Q queries, its dot products with the kLanes rows from `first` on.
template <int Q, class Rows>
STRATA_INLINE void dot_rows(const float* const* q, Rows rows, int first, int64_t width, Floats* dots) {
  Floats partial[Q][kLanes];
  STRATA_ROLLED for (int lane = 0; lane < kLanes; lane += kHeld<Q>) {
    Floats total[Q][kHeld<Q>] = {};
    for (int64_t c = 0; c < width; c += Rows::kStep) {
      STRATA_UNROLL for (int t = 0; t < kHeld<Q>; ++t) rows.prefetch(first + lane + t, c);
      STRATA_UNROLL for (int j = 0; j < Rows::kStep; j += kLanes) {
        STRATA_UNROLL for (int t = 0; t < kHeld<Q>; ++t) {
          Floats row = in_register(rows.at(first + lane + t, c, j));
          STRATA_UNROLL for (int i = 0; i < Q; ++i) total[i][t] = fma(widen(q[i] + c + j), row, total[i][t]);
        }
      }
    }
    STRATA_UNROLL for (int i = 0; i < Q; ++i) {
      STRATA_UNROLL for (int t = 0; t < kHeld<Q>; ++t) partial[i][lane + t] = total[i][t];
    }
  }
  STRATA_UNROLL for (int i = 0; i < Q; ++i) dots[i] = sum_each(partial[i]);
}

struct Query {
  Floats peak, total;  // `peak` is the same in every lane; the lanes of `total` add up to the divisor
  const float* q;
  float* out;
  int64_t oldest;  // the first position that it sees
};

// out = out * keep + weights . values, over N vectors of columns from c on.
template <int Q, int N, class Rows>
STRATA_INLINE void mix_columns(const Query* queries, const Floats* keep, const float (*weights)[kSpan],
                               Rows values, int64_t c) {
  Floats total[Q][N];
  auto each_total = [&](auto visit) STRATA_INLINED {
    STRATA_UNROLL for (int i = 0; i < Q; ++i) {
      STRATA_UNROLL for (int j = 0; j < N; ++j) visit(i, total[i][j], queries[i].out + c + j * kLanes);
    }
  };
  each_total([&](int i, Floats& sum, float* out) STRATA_INLINED { sum = widen(out) * keep[i]; });
  _Pragma("GCC unroll 4") for (int t = 0; t < kSpan; ++t) {
    values.prefetch(t, c);
    STRATA_UNROLL for (int j = 0; j < N; ++j) {
      const int within = j * kLanes % Rows::kStep;
      Floats value = in_register(values.at(t, c + j * kLanes - within, within));
      STRATA_UNROLL for (int i = 0; i < Q; ++i) total[i][j] = fma(splat(weights[i][t]), value, total[i][j]);
    }
  }
  each_total([](int, Floats& sum, float* out) STRATA_INLINED { store(out, sum); });
}

// The queries share only loads, so each gets the bits that it would alone.
template <int Q, class Rows>
void attend_span(const Attention& a, Query* queries, const Rows& keys, const Rows& values, int64_t first,
                 int64_t count) {
  constexpr int kVectors = kSpan / kLanes;
  const Floats iota = generate<Floats>([](int lane) { return lane; });
  const float* q[Q];
  Floats scores[kVectors][Q], keep[Q];
  alignas(kCacheLine) float weights[Q][kSpan];
  for (int i = 0; i < Q; ++i) q[i] = queries[i].q;
  STRATA_ROLLED for (int j = 0; j < kVectors; ++j)
      dot_rows<Q>(q, keys, j * kLanes, a.query_width(), scores[j]);
  STRATA_UNROLL for (int i = 0; i < Q; ++i) {
    Floats peak = queries[i].peak;
    STRATA_UNROLL for (int j = 0; j < kVectors; ++j) {
      const Floats place = iota + float(j * kLanes);
      const Ints seen = (place >= float(queries[i].oldest - first)) & (place < float(count));
      scores[j][i] = seen ? scores[j][i] : splat(-INFINITY);
      peak = max(peak, scores[j][i]);
    }
    peak = across(peak, [](Floats a, Floats b) { return max(a, b); });
    keep[i] = exp(queries[i].peak - peak);
    queries[i].peak = peak;
    queries[i].total *= keep[i];
    STRATA_UNROLL for (int j = 0; j < kVectors; ++j) {
      Floats weight = exp(scores[j][i] - peak);
      store(weights[i] + j * kLanes, weight);
      queries[i].total += weight;
    }
  }
  const int64_t width = a.values.width;
  int64_t c = 0;
  for (; c + kHeld<Q> * kLanes <= width; c += kHeld<Q> * kLanes) {
    mix_columns<Q, kHeld<Q>>(queries, keep, weights, values, c);
  }
  for (; c < width; c += kLanes) mix_columns<Q, 1>(queries, keep, weights, values, c);
}

// A whole span, for one or two queries that read it as it lies.
inline void attend_in_place(const Attention& a, Query* queries, int64_t first) {
  const int64_t here = span_row(a, first), next = span_row(a, first + kSpan);
  auto rows = [&](const Cached& cached) {
    return Int8Rows{
        .items = static_cast<const int8_t*>(cached.items) + here * cached.width,
        .scales = cached.scales + here * cached.width / Int8Rows::kStep,
        .width = cached.width,
        .ahead = (next - here) * cached.width,
    };
  };
  auto attend_some = a.rows * a.heads == 1 ? attend_span<1, Int8Rows> : attend_span<2, Int8Rows>;
  attend_some(a, queries, rows(a.keys), rows(a.values), first, kSpan);
}

inline void attend_widened(const Attention& a, Query* queries, int64_t first, float* buffer) {
  const int64_t stride = a.query_width();
  float* keys = buffer;
  float* values = buffer + (a.latent ? a.keys.width : kSpan * stride);
  const FloatRows key_rows = {.items = keys, .stride = stride};
  const FloatRows value_rows = {.items = values, .stride = stride};
  // Only these rows see any of the span.
  const int64_t begin = std::max<int64_t>(0, first + 1 - a.visible);
  const int64_t end = std::min(a.rows, first + kSpan + a.window - a.visible);
  const int64_t unseen = std::max<int64_t>(0, queries[0].oldest - first);
  auto reached = [&](int64_t row) { return std::min<int64_t>(kSpan, a.visible + row - first); };

  widen_span(a, a.keys, first, unseen, reached(a.rows - 1), keys, stride);
  // A row's values are widened only once it can see them: zero times a later row's NaN is not zero.
  for (int64_t r = begin, next; r < end; r = next) {
    const int64_t count = reached(r);
    next = count == kSpan ? end : r + 1;
    widen_span(a, a.values, first, unseen, count, values, stride);
    for (int64_t i = r * a.heads; i < next * a.heads; i += 4) {
      up_to_four(next * a.heads - i,
                 [&](auto n) { attend_span<n>(a, queries + i, key_rows, value_rows, first, count); });
    }
  }
}

inline Query start_query(const Attention& a, int64_t row, int64_t head) {
  const int64_t at = row * a.all_heads + head;
  Query query = {
      .peak = splat(a.sinks ? a.sinks[head] : -INFINITY),
      .total = Floats{a.sinks ? 1.f : 0.f},  // in the first lane alone
      .q = a.q + at * a.query_width(),
      .out = a.out + at * a.values.width,
      .oldest = std::max<int64_t>(0, a.visible + row - a.window),
  };
  std::fill_n(query.out, a.values.width, 0.f);
  return query;
}

inline void attend(const Attention& a) {
  thread_local Scratch spans, sums;
  float* buffer = spans.get<float>(kSpan * (a.keys.width + a.values.width));
  const int64_t all = a.rows * a.heads, end = a.visible + a.rows - 1;
  Query* queries = sums.get<Query>(all);
  for (int64_t i = 0; i < all; ++i) queries[i] = start_query(a, i / a.heads, i % a.heads);

  const bool is_int8 = a.keys.item_bytes == 1 && a.keys.group == Int8Rows::kStep;
  const bool reads_in_place = is_int8 && all <= 2 && !a.chosen && !a.latent;
  for (int64_t first = queries[0].oldest / kSpan * kSpan; first < end; first += kSpan) {
    if (reads_in_place && first >= queries[all - 1].oldest && first + kSpan <= a.visible) {
      attend_in_place(a, queries, first);
    } else {
      attend_widened(a, queries, first, buffer);
    }
  }
  for (int64_t i = 0; i < all; ++i) {
    Floats total = across(queries[i].total, [](Floats x, Floats y) { return x + y; });
    float* out = queries[i].out;
    for (int64_t c = 0; c < a.values.width; c += kLanes) store(out + c, widen(out + c) / total);
  }
}

inline void score_blocks(const BlockScores& s) {
  const float* rows[2 * kLanes];              // of these blocks, and of the next ones
  int64_t located = 0, page = 0, within = 0;  // counted, since a division would cost as much as a block
  auto advance = [&] {
    std::copy_n(rows + kLanes, kLanes, rows);
    for (int t = 0; t < kLanes && located < s.blocks; ++t, ++located) {
      rows[kLanes + t] = s.keys + (s.pages.table[page] * s.pages.stride + within) * s.width;
      if (++within == s.pages.size) {
        within = 0;
        ++page;
      }
    }
  };
  std::fill_n(rows, 2 * kLanes, s.keys);  // lanes past the last block read some row, and are not stored
  advance();
  for (int64_t first = 0; first < s.blocks; first += kLanes) {
    const int64_t count = std::min<int64_t>(kLanes, s.blocks - first);
    advance();
    Floats total = {};
    for (const float* head = s.q; head < s.q + s.heads * s.width; head += s.width) {
      Floats dots;
      dot_rows<1>(&head, ScatteredRows{.rows = rows}, 0, s.width, &dots);
      total += max(dots, Floats{});
    }
    for (int64_t t = 0; t < count; ++t) s.scores[first + t] = total[t];
  }
}

}  // namespace strata
