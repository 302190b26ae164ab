// A matrix of floats times some rows, in F32.
//
// The columns are cut into stretches, so that four rows of activations stay in the first-level cache. In
// each, an output is kMostLanes partial sums on any processor, added to in column order and then by halves.
#pragma once

#include <algorithm>

#include "few_rows.h"
#include "kernels.h"

namespace strata {

inline size_t padded_bytes(int64_t cols) { return round_up(cols, kLanes) * sizeof(float); }

inline void pad(const float* x, int64_t cols, void* packed) {
  float* out = static_cast<float*>(packed);
  std::fill(std::copy_n(x, cols, out), out + round_up(cols, kLanes), 0.f);
}

constexpr int kParts = kMostLanes / kLanes;  // the vectors that hold an output's partial sums

// M rows of weights times N of activations. Row r's partial sums go to partial[r * kLanes] and on.
template <class Item, int M, int N>
STRATA_INLINE void multiply_tile(const Item* const* w, const float* const* x, int64_t cols, int64_t ahead,
                                 Floats* partial) {
  constexpr int kLine = kCacheLine / sizeof(Item);
  // Parts that the registers do not hold wait for another pass over the columns.
  constexpr int kTogether = std::bit_floor<unsigned>(std::clamp(kRegisters / 2 / (M * N), 1, kParts));
  constexpr int kPasses = kParts / kTogether;
  Floats parts[kParts][N][M];
  STRATA_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
    Floats totals[kTogether][N][M] = {};
    auto add = [&](int part, int64_t c, auto weights_of) STRATA_INLINED {
      Floats weights[M];
      STRATA_UNROLL for (int i = 0; i < M; ++i) weights[i] = weights_of(w[i] + c);
      STRATA_UNROLL for (int r = 0; r < N; ++r) {
        Floats values = in_register(widen(x[r] + c));
        STRATA_UNROLL for (int i = 0; i < M; ++i) totals[part][r][i] =
            fused(weights[i], values, totals[part][r][i]);
      }
    };
    const int first = pass * kTogether * kLanes;
    int64_t c = 0;
    for (; c + kLine <= cols; c += kLine) {
      // Each pass asks for its share of the lines, so that memory is never idle.
      STRATA_UNROLL for (int i = 0; i < M; ++i) prefetch(w[i] + (pass * cols + c) / kPasses, ahead);
      STRATA_UNROLL for (int j = 0; j < kLine; j += kMostLanes) {
        STRATA_UNROLL for (int part = 0; part < kTogether; ++part) {
          add(part, c + j + first + part * kLanes,
              [](const Item* items) STRATA_INLINED { return widen(items); });
        }
      }
    }
    for (c += first; c < cols; c += kMostLanes) {
      STRATA_UNROLL for (int part = 0; part < kTogether; ++part) {
        const int64_t at = c + part * kLanes;
        if (at >= cols) break;
        add(part, at, [&](const Item* items) STRATA_INLINED {
          Item padded[kLanes] = {};
          std::memcpy(padded, items, std::min<int64_t>(kLanes, cols - at) * sizeof(Item));
          return widen(padded);
        });
      }
    }
    STRATA_UNROLL for (int i = 0; i < kTogether * N * M; ++i) {
      parts[pass * kTogether + i / (N * M)][i / M % N][i % M] = totals[i / (N * M)][i / M % N][i % M];
    }
  }
  STRATA_UNROLL for (int i = 0; i < N * M; ++i) {
    STRATA_UNROLL for (int half = kParts / 2; half > 0; half /= 2) {
      STRATA_UNROLL for (int part = 0; part < half; ++part) parts[part][i / M][i % M] +=
          parts[part + half][i / M][i % M];
    }
    partial[i / M * kLanes + i % M] = parts[0][i / M][i % M];
  }
}

// Adds a stretch of a panel, times rows r to r + N, to the outputs. `ahead` is the way to the next weights.
template <class Item, int N>
void multiply_stretch(const Product& p, int64_t panel, int64_t begin, int64_t r, int64_t ahead) {
  constexpr int kHeight = (N <= 2 ? 2 : 1) * kLanes / 4;  // what the registers hold
  const int64_t row = panel * kLanes, live = std::min<int64_t>(kLanes, p.last - row);
  const Item* w[kLanes];
  const float* x[N];
  for (int lane = 0; lane < kLanes; ++lane) {
    const uint8_t* start = p.w.data + (row + std::min<int64_t>(lane, live - 1)) * p.w.row_bytes;
    w[lane] = reinterpret_cast<const Item*>(start) + begin;
  }
  for (int i = 0; i < N; ++i) x[i] = static_cast<const float*>(p.x[r + i]) + begin;
  Floats partial[N * kLanes];
  if (live < kLanes) std::fill_n(partial, N * kLanes, Floats{});
  STRATA_ROLLED for (int i = 0; i < live; i += kHeight) {
    multiply_tile<Item, kHeight, N>(w + i, x, std::min(kStretch, p.w.cols - begin), ahead, partial + i);
  }
  for (int i = 0; i < N; ++i) {
    Floats totals = sum_by_halves(partial + i * kLanes);
    Floats earlier = {};
    if (begin && live == kLanes) earlier = widen(p.out[r + i] + row);
    if (begin && live < kLanes) std::memcpy(&earlier, p.out[r + i] + row, live * sizeof(float));
    write_panel(p, panel, earlier + totals, p.out[r + i]);
  }
}

// One row of activations, with the weights read nearly from front to back. One sum alone would wait for
// itself, so two rows of weights take turns.
template <class Item>
void multiply_in_one_stream(const Product& p) {
  const int64_t stretches = divide_up(p.w.cols, kStretch), row_bytes = p.w.row_bytes;
  thread_local Scratch scratch;
  Floats* partial = scratch.get<Floats>(stretches * kLanes);
  const float* x = static_cast<const float*>(p.x[0]);
  for (int64_t row = p.first; row < p.last; row += kLanes) {
    const int64_t live = std::min<int64_t>(kLanes, p.last - row);
    if (live < kLanes) std::fill_n(partial, stretches * kLanes, Floats{});
    for (int lane = 0; lane < live; lane += 2) {
      const Item* upper = reinterpret_cast<const Item*>(p.w.data + (row + lane) * row_bytes);
      const Item* lower = lane + 1 < live ? upper + p.w.cols : upper;
      for (int64_t s = 0, begin = 0; s < stretches; ++s, begin += kStretch) {
        const Item* w[] = {upper + begin, lower + begin};
        const float* values = x + begin;
        // The next stretch of the pair, or the first of a later pair.
        const int64_t ahead = s + 1 < stretches
                                  ? kStretch * sizeof(Item)
                                  : round_up(kPrefetchBytes, 2 * row_bytes) - begin * sizeof(Item);
        multiply_tile<Item, 2, 1>(w, &values, std::min(kStretch, p.w.cols - begin), ahead,
                                  partial + s * kLanes + lane);
      }
    }
    Floats totals = {};
    for (int64_t s = 0; s < stretches; ++s) totals += sum_by_halves(partial + s * kLanes);
    write_panel(p, row / kLanes, totals, p.out[0]);
  }
}

template <class Item>
void multiply_floats(const Product& p) {
  const int64_t first = p.first / kLanes, last = divide_up(p.last, kLanes);
  const int64_t panel_bytes = kLanes * p.w.row_bytes;
  if (p.count == 1 && (p.streams == 1 || p.w.cols <= kStretch)) return multiply_in_one_stream<Item>(p);
  if (p.count <= 4) {
    up_to<4>(p.count, [&](auto n) {
      for (int64_t panel = first; panel < last; ++panel) {
        for (int64_t begin = 0; begin < p.w.cols; begin += kStretch) {
          bool ends_row = begin + kStretch >= p.w.cols;
          int64_t ahead = ends_row ? panel_bytes - begin * sizeof(Item) : kStretch * sizeof(Item);
          multiply_stretch<Item, n>(p, panel, begin, 0, ahead);
        }
      }
    });
    return;
  }
  // These many panels of a stretch stay in the second-level cache while all the rows pass.
  constexpr int64_t kCacheBytes = 128 << 10;
  constexpr int64_t kPanels = kCacheBytes / (kLanes * kStretch * sizeof(Item));
  constexpr int64_t kNearBytes = 4 * kCacheLine;  // enough of a lead once the weights are in that cache
  for (int64_t from = first; from < last; from += kPanels) {
    for (int64_t begin = 0; begin < p.w.cols; begin += kStretch) {
      for (int64_t r = 0; r < p.count; r += 4) {
        up_to<4>(p.count - r, [&](auto n) {
          for (int64_t panel = from; panel < std::min(last, from + kPanels); ++panel) {
            multiply_stretch<Item, n>(p, panel, begin, r, r ? kNearBytes : panel_bytes);
          }
        });
      }
    }
  }
}

}  // namespace strata
