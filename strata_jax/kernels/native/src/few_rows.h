// A matrix of blocks times one or two rows: each quad is multiplied as soon as it is decoded.
#pragma once

#include "activations.h"
#include "forms.h"

namespace strata {

// How far ahead of its use a line is asked for. The hardware stops at each page of a mapped file.
constexpr int64_t kPrefetchBytes = 4096;

// A prefetch cannot fault, and so may reach past a matrix, where a pointer may not.
STRATA_INLINE void prefetch(const void* p, int64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(p) + offset));
}

__attribute__((cold, noinline)) inline void write_some(float* out, Floats totals, int64_t count) {
  for (int lane = 0; lane < count; ++lane) out[lane] = totals[lane];
}

// The lanes of a panel that are rows of the matrix.
STRATA_INLINE void write_panel(const Product& p, int64_t panel, Floats totals, float* out) {
  int64_t row = panel * kLanes;
  if (row + kLanes <= p.last) return store(out + row, totals);
  write_some(out + row, totals, p.last - row);
}

// How far some outputs have come.
template <int N>
struct Progress {
  Floats totals[N];    // of the stretches that are done
  Floats partials[N];  // of the one that is not
  int left;            // its groups
};

template <class Decoder, int N>
struct FewRows : Progress<N> {
  using Progress<N>::totals, Progress<N>::partials, Progress<N>::left;

  static constexpr Arithmetic A = Decoder::kArithmetic;
  static constexpr int kQuads = Activations<A>::kQuads, kRun = Activations<A>::kRun;
  static constexpr int kGroupBytes = divide_up(kLanes * Decoder::kBytes * A.group, Decoder::kWeights);

  const Activations<A>* x[N];
  int stretch;  // in groups
  const uint8_t* panel;
  int64_t ahead;  // what to prefetch next, from the panel's start

  STRATA_INLINE void group(auto quad, Floats scale, Floats low = Floats{}) {
    STRATA_UNROLL for (int line = 0; line < kGroupBytes; line += kCacheLine) prefetch(panel, ahead + line);
    ahead += kGroupBytes;
    Words sums[N] = {};
    STRATA_UNROLL for (int first = 0; first < kQuads; first += kRun) {
      Words runs[N];
      STRATA_UNROLL for (int r = 0; r < N; ++r) runs[r] = x[r]->start(first);
      STRATA_UNROLL for (int i = first; i < first + kRun; ++i) {
        const auto w = Dot<A>::prepare(quad(i));
        STRATA_UNROLL for (int r = 0; r < N; ++r) runs[r] = Dot<A>::add(runs[r], w, x[r]->values + 4 * i);
      }
      STRATA_UNROLL for (int r = 0; r < N; ++r) sums[r] += Dot<A>::finish(runs[r]);
    }
    STRATA_UNROLL for (int r = 0; r < N; ++r) partials[r] = x[r]++->add_to(partials[r], sums[r], scale, low);
    if (--left == 0) {
      STRATA_UNROLL for (int r = 0; r < N; ++r) totals[r] += std::exchange(partials[r], Floats{});
      left = stretch;
    }
#if defined(__AVX2__)
    // Or the compiler would gather a block's prefetches into a burst, of which the processor drops a part.
    asm("" : "+r"(ahead) : "v"(sums[0]));
#endif
  }
};

// The panels are cut into `streams` shares, which take turns of a few columns each.
template <int N, class Form>
void multiply_few_rows(const Form& w, const Product& p) {
  using Decoder = typename Form::Decoder;
  constexpr Arithmetic A = Decoder::kArithmetic;
  constexpr int kMostStreams = 8;
  constexpr int kTurn = 256;  // columns: a whole number of blocks of any type
  const int64_t first = p.first / kLanes, last = divide_up(p.last, kLanes);
  const int64_t blocks = p.w.cols / Decoder::kWeights;
  const int64_t streams = std::min(p.streams, kMostStreams), share = divide_up(last - first, streams);
  const int64_t turn = streams > 1 ? kTurn / Decoder::kWeights : blocks;
  const int64_t lead = std::max(w.lead_bytes() + kPrefetchBytes / 4, kPrefetchBytes / streams);
  const int stretch = A.stretch(p.w.cols, p.stretches);
  for (int64_t panel = first; panel < last; panel += share) {
    for (int64_t at = 0; at < std::min(lead, kPrefetchBytes); at += kCacheLine) prefetch(w.start(panel), at);
  }

  for (int64_t leader = first; leader < first + share; ++leader) {
    Progress<N> paused[kMostStreams];
    for (int64_t begin = 0; begin < blocks; begin += turn) {
      const int64_t end = std::min(blocks, begin + turn);
      for (int64_t stream = 0, panel = leader; panel < last; ++stream, panel += share) {
        FewRows<Decoder, N> rows = {begin ? paused[stream] : Progress<N>{.left = stretch}};
        rows.stretch = stretch;
        rows.panel = w.start(panel);
        rows.ahead = lead + begin * kLanes * Decoder::kBytes;
        STRATA_UNROLL for (int r = 0; r < N; ++r) {
          rows.x[r] = static_cast<const Activations<A>*>(p.x[r]) + begin * (Decoder::kWeights / A.group);
        }
        for (int64_t index = begin; index < end; ++index) Decoder::decode(w.block(rows.panel, index), rows);
        if (end < blocks) {
          paused[stream] = rows;
          continue;
        }
        STRATA_UNROLL for (int r = 0; r < N; ++r)
            write_panel(p, panel, rows.totals[r] + rows.partials[r], p.out[r]);
      }
    }
  }
}

}  // namespace strata
