// A matrix of blocks times several rows: a pair of panels is decoded into the first-level cache, a stretch of
// columns at a time, and multiplied by four rows at once.
#pragma once

#include "one_row.h"

namespace strata {

constexpr int kPair = 2;
static_assert(kRowStep % (kPair * kLanes) == 0);

template <Arithmetic A>
struct DecodedGroup {
  typename Dot<A>::Quad quads[A.group / 4][kPair];
  Floats scale[kPair];
  Floats low[A.has_lows ? kPair : 0];
};

// Asks for the next weights a few lines at a time, so that memory and arithmetic overlap.
struct Prefetcher {
  uintptr_t line, due, step;

  STRATA_INLINE void advance() {
    due += step;
    STRATA_ROLLED for (; line < due; line += kCacheLine)
        __builtin_prefetch(reinterpret_cast<const void*>(line));
  }
};

template <Arithmetic A>
struct ToDecodedGroups {
  DecodedGroup<A>* next;
  int side;  // of the pair
  Prefetcher ahead;

  STRATA_INLINE void group(auto quad, Floats scale, Floats low = Floats{}) {
    ahead.advance();
    STRATA_UNROLL for (int i = 0; i < A.group / 4; ++i) next->quads[i][side] = Dot<A>::prepare(quad(i));
    next->scale[side] = scale;
    if constexpr (A.has_lows) next->low[side] = low;
    ++next;
  }
};

using PairTotals = Floats[kPair];

// Adds `count` decoded groups, times groups `first` and on of N rows, to their totals.
template <Arithmetic A, int N>
__attribute__((noinline)) void multiply_groups(const DecodedGroup<A>* w, int64_t first, int64_t count,
                                               const void* const* rows, PairTotals* __restrict totals,
                                               Prefetcher& shared) {
  constexpr int kQuads = Activations<A>::kQuads, kRun = Activations<A>::kRun;
  auto each = [](auto visit) STRATA_INLINED {
    STRATA_UNROLL for (int r = 0; r < N; ++r) {
      STRATA_UNROLL for (int side = 0; side < kPair; ++side) visit(r, side);
    }
  };
  Prefetcher ahead = shared;
  const Activations<A>* x[N];
  STRATA_UNROLL for (int r = 0; r < N; ++r) x[r] = static_cast<const Activations<A>*>(rows[r]) + first;
  for (int64_t g = 0; g < count; ++g) {
    ahead.advance();
    Words sums[N][kPair] = {};
    STRATA_UNROLL for (int start = 0; start < kQuads; start += kRun) {
      Words runs[N][kPair];
      each([&](int r, int side) STRATA_INLINED { runs[r][side] = x[r][g].start(start); });
      STRATA_UNROLL for (int i = start; i < start + kRun; ++i) {
        each([&](int r, int side) STRATA_INLINED {
          runs[r][side] = Dot<A>::add(runs[r][side], w[g].quads[i][side], x[r][g].values + 4 * i);
        });
      }
      each([&](int r, int side) STRATA_INLINED { sums[r][side] += Dot<A>::finish(runs[r][side]); });
    }
    each([&](int r, int side) STRATA_INLINED {
      Floats low = A.has_lows ? w[g].low[side] : Floats{};
      totals[r][side] = x[r][g].add_to(totals[r][side], sums[r][side], w[g].scale[side], low);
    });
  }
  shared = ahead;
}

template <class Form>
void multiply_many_rows(const Form& w, const Product& p) {
  using Decoder = typename Form::Decoder;
  constexpr Arithmetic A = Decoder::kArithmetic;
  constexpr int64_t kCacheBytes = 20 << 10;  // leaves the rest of 32 KiB to activations and totals
  constexpr int64_t kBlockGroups = Decoder::kWeights / A.group;
  constexpr int64_t kBlocks = std::max<int64_t>(1, kCacheBytes / (kBlockGroups * sizeof(DecodedGroup<A>)));
  thread_local Scratch group_scratch, total_scratch;
  auto* groups = group_scratch.get<DecodedGroup<A>>(kBlocks * kBlockGroups);
  auto* totals = total_scratch.get<PairTotals>(p.count);
  const int64_t last = divide_up(p.last, kLanes), blocks = p.w.cols / Decoder::kWeights;
  const int64_t advances = (kPair + divide_up(p.count, 4)) * (p.w.cols / A.group);
  const int64_t pair_bytes = kPair * w.panel_bytes();

  for (int64_t panel = p.first / kLanes; panel < last; panel += kPair) {
    uintptr_t next = reinterpret_cast<uintptr_t>(w.start(panel)) + pair_bytes;
    Prefetcher ahead = {.line = next, .due = next, .step = uintptr_t(divide_up(pair_bytes, advances))};
    std::fill_n(totals[0], kPair * p.count, Floats{});
    for (int64_t begin = 0; begin < blocks; begin += kBlocks) {
      const int64_t end = std::min(blocks, begin + kBlocks);
      STRATA_ROLLED for (int side = 0; side < kPair; ++side) {
        ToDecodedGroups<A> decoded = {.next = groups, .side = side, .ahead = ahead};
        const uint8_t* start = w.start(std::min(panel + side, last - 1));  // a lone panel is its own pair
        for (int64_t index = begin; index < end; ++index) Decoder::decode(w.block(start, index), decoded);
        ahead = decoded.ahead;
      }
      for (int64_t r = 0; r < p.count; r += 4) {
        up_to_four(p.count - r, [&](auto n) {
          if (end == blocks) {  // or the stores would stall
            for (int i = 0; i < n; ++i) __builtin_prefetch(p.out[r + i] + panel * kLanes, 1);
          }
          multiply_groups<A, n>(groups, begin * kBlockGroups, (end - begin) * kBlockGroups, p.x + r,
                                totals + r, ahead);
          if (end < blocks) return;
          for (int i = 0; i < n * kPair; ++i) {
            write_panel(p, panel + i % kPair, totals[r + i / kPair][i % kPair], p.out[r + i / kPair]);
          }
        });
      }
    }
  }
}

}  // namespace strata
