// Activations as the block types multiply them: int8, with a scale for each group.
#pragma once

#include "dot.h"
#include "kernels.h"

namespace strata {

template <Arithmetic A>
struct Activations {
  static constexpr int kQuads = A.group / 4, kRun = Dot<A>::run(A);

  typename Dot<A>::Input values[A.group];
  float scale;
  // The start of each run's sum where there is a bias, and the values' total where there are lows.
  uint32_t starts[A.bias ? kQuads / kRun : 0];
  float total[A.has_lows];
  uint32_t crossed_start[Dot<A>::kCrosses];  // the start, less these values' own term in a crossed dot

  STRATA_INLINE Words start(int quad) const {
    if constexpr (A.bias) return Words{} + starts[quad / kRun];
    return Words{};
  }

  // Adds a group of weights to its outputs, given their integer sums with these values.
  STRATA_INLINE Floats add_to(Floats outputs, Words sums, Floats weight_scale, Floats low) const {
    if constexpr (A.has_lows) outputs = fused(low, splat(total[0]), outputs);
    return fused(to_floats(Ints(sums)), weight_scale * scale, outputs);
  }
};

// The greatest magnitude in each of up to kLanes groups. Compared as integers, a NaN is the greatest.
template <int Group>
STRATA_INLINE Floats peaks_of(const float* x, int64_t groups) {
  auto larger = [](Ints a, Ints b) STRATA_INLINED { return a < b ? b : a; };
  Ints peaks[kLanes];
  STRATA_UNROLL for (int g = 0; g < kLanes; ++g) {
    const float* own = x + std::min<int64_t>(g, groups - 1) * Group;
    peaks[g] = load<Ints>(own) & kMagnitudeBits;
    STRATA_UNROLL for (int i = kLanes; i < Group; i += kLanes) peaks[g] =
        larger(peaks[g], load<Ints>(own + i) & kMagnitudeBits);
  }
  return Floats(fold_each(peaks, larger));
}

using QuadSums = Vector<int32_t, 4>;  // one for each place in a quad

template <int Quads>
STRATA_INLINE QuadSums add_quads(const int32_t* values) {
  QuadSums sums = {};
  STRATA_UNROLL for (int i = 0; i < Quads; ++i) sums += load<QuadSums>(values + 4 * i);
  return sums;
}

constexpr int evens_first(int lane) { return lane / 4 * 4 + lane % 2 * 2 + lane % 4 / 2; }

// Rounds a group's values to whole multiples of `scale`.
template <Arithmetic A>
STRATA_INLINE void pack_group(const float* x, float scale, float inverse, Activations<A>& out) {
  constexpr int kQuads = Activations<A>::kQuads, kRun = Activations<A>::kRun;
  int32_t natural[A.group], dealt[A.group];
  STRATA_UNROLL for (int i = 0; i < A.group; i += kLanes) {
    store(natural + i, Ints(Words(widen(x + i) * inverse + kRounder) << 24) >> 24);
  }
  out.scale = scale * (A.eighths / 8.f);

  if constexpr (A.dealt) {
    for (int at = 0; at < A.group; at += 16) {
      STRATA_UNROLL for (int i = 0; i < 16; ++i) dealt[at + i] = natural[at + i % 4 * 4 + i / 4];
    }
  }
  const int32_t* values = A.dealt ? dealt : natural;
  if constexpr (sizeof(typename Dot<A>::Input) == 2) {
    STRATA_UNROLL for (int i = 0; i < A.group; i += kLanes) {
      const Words some = load<Words>(values + i);
      store(out.values + i, low_halves(shuffle<evens_first>(some, some)));
    }
  } else {
    STRATA_UNROLL for (int i = 0; i < A.group; i += kLanes)
        store(out.values + i, low_bytes(load<Words>(values + i)));
  }

  if constexpr (A.bias != 0) {
    for (int first = 0; first < kQuads; first += kRun) {
      QuadSums sums = add_quads<kRun>(values + 4 * first);
      out.starts[first / kRun] = Dot<A>::start(-A.bias * (sums[0] + sums[1]), -A.bias * (sums[2] + sums[3]));
    }
  }
  if constexpr (Dot<A>::kCrosses) {
    uint32_t own_term = 0;
    for (int at = 0; at < A.group; at += 2) own_term += values[at] * values[at + 1];
    out.crossed_start[0] = out.start(0)[0] - own_term;
  }
  if constexpr (A.has_lows) {
    QuadSums sums = add_quads<kQuads>(values);
    out.total[0] = scale * float(sums[0] + sums[1] + sums[2] + sums[3]);
  }
}

template <Arithmetic A>
size_t packed_bytes(int64_t cols) {
  return cols / A.group * sizeof(Activations<A>);
}

template <Arithmetic A>
void pack(const float* x, int64_t cols, void* packed) {
  auto* groups = static_cast<Activations<A>*>(packed);
  for (int64_t left = cols / A.group; left > 0; left -= kLanes) {
    const Floats peaks = peaks_of<A.group>(x, left);
    const Floats scales = peaks < INFINITY ? peaks / INT8_MAX : splat(NAN);
    const Floats inverses = peaks > kTiny ? INT8_MAX / peaks : Floats{};
    for (int g = 0; g < std::min<int64_t>(kLanes, left); ++g, x += A.group)
      pack_group<A>(x, scales[g], inverses[g], *groups++);
  }
}

}  // namespace strata
