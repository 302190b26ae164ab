// A matrix of blocks times one row: each quad is multiplied as soon as it is decoded.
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

// The lanes of a panel that are rows of the matrix.
STRATA_INLINE void write_panel(const Product& p, int64_t panel, Floats totals, float* out) {
  int64_t row = panel * kLanes;
  if (row + kLanes <= p.last) return store(out + row, totals);
  for (int lane = 0; row + lane < p.last; ++lane) out[row + lane] = totals[lane];
}

template <class Decoder>
struct OneRow {
  static constexpr Arithmetic A = Decoder::kArithmetic;
  static constexpr int kQuads = Activations<A>::kQuads, kRun = Activations<A>::kRun;
  static constexpr int kGroupBytes = divide_up(kLanes * Decoder::kBytes * A.group, Decoder::kWeights);

  const Activations<A>* x;
  Floats total;
  const uint8_t* panel;
  int64_t ahead;  // what to prefetch next, from the panel's start

  STRATA_INLINE void group(auto quad, Floats scale, Floats low = Floats{}) {
    STRATA_UNROLL for (int line = 0; line < kGroupBytes; line += kCacheLine) prefetch(panel, ahead + line);
    ahead += kGroupBytes;
    Words sums = {};
    STRATA_UNROLL for (int first = 0; first < kQuads; first += kRun) {
      Words run = x->start(first);
      STRATA_UNROLL for (int i = first; i < first + kRun; ++i) {
        run = Dot<A>::add(run, Dot<A>::prepare(quad(i)), x->values + 4 * i);
      }
      sums += Dot<A>::finish(run);
    }
    total = x->add_to(total, sums, scale, low);
    ++x;
#if defined(__AVX2__)
    // Or the compiler would gather a block's prefetches into a burst, of which the processor drops a part.
    asm("" : "+r"(ahead) : "v"(sums));
#endif
  }
};

// The panels are cut into `streams` stretches, which take turns of a few columns each.
template <class Form>
void multiply_one_row(const Form& w, const Product& p) {
  using Decoder = typename Form::Decoder;
  constexpr Arithmetic A = Decoder::kArithmetic;
  constexpr int kMostStreams = 8;
  constexpr int kTurn = 256;  // columns: a whole number of blocks of any type
  const int64_t first = p.first / kLanes, last = divide_up(p.last, kLanes);
  const int64_t blocks = p.w.cols / Decoder::kWeights;
  const int64_t streams = std::min(p.streams, kMostStreams), stretch = divide_up(last - first, streams);
  const int64_t turn = streams > 1 ? kTurn / Decoder::kWeights : blocks;
  const int64_t lead = std::max(w.lead_bytes() + kPrefetchBytes / 4, kPrefetchBytes / streams);
  for (int64_t panel = first; panel < last; panel += stretch) {
    for (int64_t at = 0; at < std::min(lead, kPrefetchBytes); at += kCacheLine) prefetch(w.start(panel), at);
  }

  for (int64_t leader = first; leader < first + stretch; ++leader) {
    Floats totals[kMostStreams];
    for (int64_t begin = 0; begin < blocks; begin += turn) {
      const int64_t end = std::min(blocks, begin + turn);
      for (int64_t stream = 0, panel = leader; panel < last; ++stream, panel += stretch) {
        OneRow<Decoder> row = {
            .x = static_cast<const Activations<A>*>(p.x[0]) + begin * (Decoder::kWeights / A.group),
            .total = begin ? totals[stream] : Floats{},
            .panel = w.start(panel),
            .ahead = lead + begin * kLanes * Decoder::kBytes,
        };
        for (int64_t index = begin; index < end; ++index) Decoder::decode(w.block(row.panel, index), row);
        totals[stream] = row.total;
        if (end == blocks) write_panel(p, panel, row.total, p.out[0]);
      }
    }
  }
}

}  // namespace strata
