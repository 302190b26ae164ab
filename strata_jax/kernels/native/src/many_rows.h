// A matrix of blocks times several rows: a band of panels is decoded into the first-level cache, some
// columns at a time, and multiplied by a tile of rows at once.
#pragma once

#include "few_rows.h"

namespace strata {

// A tile's sums take up to half of the registers. Where those are few, two rows by four panels is the faster
// shape, since a broadcast costs more than a load, but a crossed dot needs the registers that it leaves.
template <Arithmetic A>
constexpr int kTileRows = kRegisters < 32 && !Dot<A>::kCrosses ? 2 : 4;
template <Arithmetic A>
constexpr int kBandPanels = std::min<int>(kRowStep / kLanes, kRegisters / 2 / kTileRows<A>);

template <Arithmetic A>
struct DecodedGroup {
  typename Dot<A>::Quad quads[A.group / 4];
  Floats scale;
  Floats low[A.has_lows];
  Words own_term[Dot<A>::kCrosses];
};

// Asks for the next weights a few lines at a time, so that memory and arithmetic overlap. It asks again for
// lines that it has, since a branch would be mispredicted.
struct Prefetcher {
  static constexpr int kLines = (3 * kLanes + 7) / 8;  // enough for the widest type and the fewest rows

  const uint8_t* base;
  int64_t at, step;

  STRATA_INLINE void advance() { STRATA_UNROLL for (int i = 0; i < kLines; ++i) prefetch(base, at += step); }
};

template <Arithmetic A>
struct ToDecodedGroups {
  DecodedGroup<A>* next;  // a band's panels take turns
  Prefetcher ahead;

  STRATA_INLINE void group(auto quad, Floats scale, Floats low = Floats{}) {
    ahead.advance();
    Words own_term = {};
    STRATA_UNROLL for (int i = 0; i < A.group / 4; ++i) {
      const auto w = next->quads[i] = Dot<A>::prepare(quad(i));
      if constexpr (Dot<A>::kCrosses) own_term = Dot<A>::add_own_term(own_term, w);
    }
    next->scale = scale;
    if constexpr (A.has_lows) next->low[0] = low;
    if constexpr (Dot<A>::kCrosses) next->own_term[0] = own_term;
    next += kBandPanels<A>;
  }
};

// One row's outputs in a band.
template <Arithmetic A>
struct BandSums {
  Floats totals[kBandPanels<A>];    // of the stretches that are done
  Floats partials[kBandPanels<A>];  // of the one that is not
};

// Some consecutive groups of a row.
struct Groups {
  int64_t first, count;
  int left;     // before the next stretch begins
  int stretch;  // the groups of each
};

// Adds decoded groups of a band, times those of N rows, to their outputs.
template <Arithmetic A, int N>
__attribute__((noinline)) void multiply_groups(const DecodedGroup<A>* w, const Groups& groups,
                                               const void* const* rows, BandSums<A>* out,
                                               Prefetcher& shared) {
  constexpr int kQuads = Activations<A>::kQuads, kRun = Activations<A>::kRun, kBand = kBandPanels<A>;
  // The shorter side of the tile goes round fastest, so that its operands can stay in registers.
  auto each = [](auto visit) STRATA_INLINED {
    STRATA_UNROLL for (int i = 0; i < N * kBand; ++i) N < kBand ? visit(i % N, i / N)
                                                                : visit(i / kBand, i % kBand);
  };
  Prefetcher ahead = shared;
  const Activations<A>* x[N];
  STRATA_UNROLL for (int r = 0; r < N; ++r) x[r] = static_cast<const Activations<A>*>(rows[r]) + groups.first;
  for (int64_t g = 0, count = groups.count, next = groups.left; g < count; ++g, w += kBand) {
    if (g == next) {
      next += groups.stretch;
      each([&](int r, int panel)
               STRATA_INLINED { out[r].totals[panel] += std::exchange(out[r].partials[panel], Floats{}); });
    }
    ahead.advance();
    Words sums[N][kBand] = {};
    STRATA_UNROLL for (int start = 0; start < kQuads; start += kRun) {
      Words runs[N][kBand];
      each([&](int r, int panel) STRATA_INLINED {
        if constexpr (Dot<A>::kCrosses) {
          runs[r][panel] = x[r][g].crossed_start[0] - w[panel].own_term[0];
        } else {
          runs[r][panel] = x[r][g].start(start);
        }
      });
      STRATA_UNROLL for (int i = start; i < start + kRun; ++i) {
        each([&](int r, int panel) STRATA_INLINED {
          if constexpr (Dot<A>::kCrosses) {
            runs[r][panel] = Dot<A>::add_crossed(runs[r][panel], w[panel].quads[i], x[r][g].values + 4 * i);
          } else {
            runs[r][panel] = Dot<A>::add(runs[r][panel], w[panel].quads[i], x[r][g].values + 4 * i);
          }
        });
      }
      each([&](int r, int panel) STRATA_INLINED { sums[r][panel] += Dot<A>::finish(runs[r][panel]); });
    }
    Floats added[N][kBand];
    each([&](int r, int panel) STRATA_INLINED {
      const Floats low = A.has_lows ? w[panel].low[0] : Floats{};
      added[r][panel] =
          in_register(x[r][g].add_to(out[r].partials[panel], sums[r][panel], w[panel].scale, low));
    });
    each([&](int r, int panel) STRATA_INLINED { out[r].partials[panel] = added[r][panel]; });
    asm("" ::: "memory");  // no registers are left for the totals, and GCC would keep a second copy of them
  }
  shared = ahead;
}

template <class Form>
void multiply_many_rows(const Form w, const Product& p) {
  using Decoder = typename Form::Decoder;
  constexpr Arithmetic A = Decoder::kArithmetic;
  constexpr int kBand = kBandPanels<A>, kRows = kTileRows<A>;
  constexpr int64_t kCacheBytes = 20 << 10;  // leaves the rest of 32 KiB to activations and totals
  constexpr int64_t kBlockGroups = Decoder::kWeights / A.group;
  constexpr int64_t kBlocks =
      std::max<int64_t>(1, kCacheBytes / (kBand * kBlockGroups * sizeof(DecodedGroup<A>)));
  thread_local Scratch group_scratch, total_scratch;
  auto* groups = group_scratch.get<DecodedGroup<A>>(kBand * kBlocks * kBlockGroups);
  auto* sums = total_scratch.get<BandSums<A>>(p.count);
  const int stretch = A.stretch(p.w.cols, p.stretches);
  const int64_t last = divide_up(p.last, kLanes), blocks = p.w.cols / Decoder::kWeights;
  const int64_t advances = (kBand + divide_up(p.count, kRows)) * (p.w.cols / A.group);
  const int64_t band_bytes = kBand * w.panel_bytes();
  const int64_t step = divide_up(band_bytes, advances * Prefetcher::kLines);

  for (int64_t band = p.first / kLanes; band < last; band += kBand) {
    Prefetcher ahead = {.base = w.start(band), .at = band_bytes, .step = step};
    for (int64_t begin = 0; begin < blocks; begin += kBlocks) {
      const int64_t end = std::min(blocks, begin + kBlocks);
      STRATA_ROLLED for (int panel = 0; panel < kBand; ++panel) {
        ToDecodedGroups<A> decoded = {.next = groups + panel, .ahead = ahead};
        const uint8_t* start = w.start(std::min(band + panel, last - 1));  // a short band repeats its last
        for (int64_t index = begin; index < end; ++index) Decoder::decode(w.block(start, index), decoded);
        ahead = decoded.ahead;
      }
      const int first = begin * kBlockGroups;
      const Groups some = {.first = first,
                           .count = (end - begin) * kBlockGroups,
                           .left = int(std::max<int64_t>(round_up(first, stretch), stretch)) - first,
                           .stretch = stretch};
      for (int64_t r = 0; r < p.count; r += kRows) {
        up_to<kRows>(p.count - r, [&](auto n) {
          constexpr int kSums = decltype(n)::value * kBand;
          STRATA_UNROLL for (int i = 0; i < kSums; ++i) {
            BandSums<A>& own = sums[r + i / kBand];
            if (!begin) own.totals[i % kBand] = own.partials[i % kBand] = in_register(Floats{});
            // Or the stores would stall.
            if (end == blocks) __builtin_prefetch(p.out[r + i / kBand] + (band + i % kBand) * kLanes, 1);
          }
          multiply_groups<A, n>(groups, some, p.x + r, sums + r, ahead);
          if (end < blocks) return;
          STRATA_UNROLL for (int i = 0; i < kSums; ++i) {
            const BandSums<A>& own = sums[r + i / kBand];
            write_panel(p, band + i % kBand, own.totals[i % kBand] + own.partials[i % kBand],
                        p.out[r + i / kBand]);
          }
        });
      }
    }
  }
}

}  // namespace strata
