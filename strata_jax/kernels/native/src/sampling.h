// Choosing a token from a row of logits, by the rules and with the noise of reference/sampling.py.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <limits>

#include "kernels.h"
#include "scratch.h"
#include "simd.h"

namespace strata {

// The vocabulary as whole vectors, four at a time.
class Row {
 public:
  Row(Scratch& scratch, const float* values, int64_t size)
      : vectors_(round_up(divide_up(size, kLanes), 4)), data_(scratch.get<Floats>(vectors_)) {
    std::fill(std::copy_n(values, size, items()), items() + vectors_ * kLanes, -INFINITY);
  }

  int64_t vectors() const { return vectors_; }
  float* items() const { return reinterpret_cast<float*>(data_); }
  Floats& operator[](int64_t i) const { return data_[i]; }

  // NaN if any item is.
  float peak() const {
    Floats peaks = splat(-INFINITY);
    Ints ordered = peaks == peaks;
    for (int64_t i = 0; i < vectors_; ++i) {
      peaks = max(peaks, data_[i]);
      ordered &= data_[i] == data_[i];
    }
    return across(ordered ? peaks : splat(NAN), [](Floats a, Floats b) { return b == b ? max(a, b) : b; })[0];
  }

  // Short stretches are added in floats, and their sums in a double.
  template <class Term>
  double sum(Term term) const {
    constexpr int64_t kVectorsPerSum = 128;
    double total = 0;
    for (int64_t first = 0; first < vectors_; first += kVectorsPerSum) {
      Floats sums[4] = {};
      for (int64_t i = first; i < std::min(vectors_, first + kVectorsPerSum); i += 4) {
        STRATA_UNROLL for (int j = 0; j < 4; ++j) sums[j] += term(data_[i + j]);
      }
      total += across(sums[0] + sums[1] + sums[2] + sums[3], [](Floats a, Floats b) { return a + b; })[0];
    }
    return total;
  }

 private:
  int64_t vectors_;
  Floats* data_;
};

// Threefry-2x32, JAX's generator, on the counter (0, count): for one count, or for one in each lane.
template <class Word>
STRATA_INLINE std::array<Word, 2> threefry(std::array<uint32_t, 2> key, Word count) {
  constexpr int kRotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  constexpr uint32_t kParity = 0x1bd11bda;
  const uint32_t keys[] = {key[0], key[1], key[0] ^ key[1] ^ kParity};
  Word a = Word{} + keys[0], b = count + keys[1];
  STRATA_UNROLL for (uint32_t round = 1; round <= 5; ++round) {
    STRATA_UNROLL for (int bits : kRotations[(round - 1) % 2]) {
      a += b;
      b = (b << bits | b >> (32 - bits)) ^ a;
    }
    a += keys[round % 3];
    b += keys[(round + 1) % 3] + round;
  }
  return {a, b};
}

// The greatest chance such that the weights of the chances at or above it reach `target`.
template <class Weight>
float floor_of(const Row& chances, double target, Weight weight) {
  int32_t floor = 0;
  constexpr int kTopBit = 29;  // of 1.f, the greatest chance
  for (int bit = kTopBit; bit >= 0; --bit) {
    const int32_t higher = floor | 1 << bit;
    double reached =
        chances.sum([&](Floats chance) { return Ints(chance) >= higher ? weight(chance) : Floats{}; });
    if (reached >= target) floor = higher;
  }
  return std::min(std::bit_cast<float>(floor), 1.f);
}

inline float least_chance(const Row& chances, const Filters& filters) {
  float floor = 0;
  if (filters.top_k > 0) floor = floor_of(chances, filters.top_k, [](Floats) { return splat(1); });
  if (filters.top_p < 1) {
    auto kept = [floor](Floats chance) { return chance >= floor ? chance : Floats{}; };
    floor = std::max(floor, floor_of(chances, filters.top_p * chances.sum(kept), kept));
  }
  return std::max(floor, filters.min_p);
}

// The token whose scaled logit plus Gumbel noise is greatest. The noise of a uniform u is -log(-log(u)),
// which is below -log(1 - u), so all but a few tokens are seen to lose without a logarithm.
inline int64_t draw(const float* logits, Row& chances, float peak, const Filters& filters,
                    std::array<uint32_t, 2> key) {
  constexpr float kHopeless = 1e-10f;  // the likeliest token's noise is above -5, and no noise is above 16
  constexpr float kMargin = 0.99f;     // so that rounding never bars a winner
  constexpr uint32_t kOne = std::bit_cast<uint32_t>(1.f);
  constexpr int kSpareBits = 32 - 23;  // of a word, beyond a float's fraction
  for (int64_t i = 0; i < chances.vectors(); ++i) chances[i] = exp((chances[i] - peak) / filters.temperature);
  const float floor = std::max(least_chance(chances, filters), kHopeless);
  auto any = [](Ints mask) { return across(mask, [](Ints a, Ints b) { return a | b; })[0] != 0; };
  int64_t winner = -1;
  float best = -INFINITY, bar = 0;  // the bar is a little under exp(best)
  for (int64_t i = 0; i < chances.vectors(); ++i) {
    if (!any(chances[i] >= floor)) continue;
    auto [a, b] = threefry(key, generate<Words>([](int lane) { return lane; }) + uint32_t(i * kLanes));
    Floats uniform =
        max(Floats((a ^ b) >> kSpareBits | kOne) - 1.f, splat(std::numeric_limits<float>::min()));
    Ints hopeful = (chances[i] >= floor) & (chances[i] >= bar * (1.f - uniform));
    if (!any(hopeful)) continue;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (!hopeful[lane]) continue;
      const int64_t token = i * kLanes + lane;
      float score = (logits[token] - peak) / filters.temperature - std::log(-std::log(uniform[lane]));
      if (score > best) {
        winner = token;
        best = score;
        bar = kMargin * std::exp(score);
      }
    }
  }
  return winner;
}

inline int64_t choose(const float* logits, int64_t size, const Filters& filters, const uint32_t* seed,
                      uint32_t position) {
  thread_local Scratch scratch;
  Row row(scratch, logits, size);
  const float peak = row.peak();
  if (!std::isfinite(peak)) return -1;
  if (filters.temperature == 0) return std::find(logits, logits + size, peak) - logits;
  return draw(logits, row, peak, filters, threefry({seed[0], seed[1]}, position));
}

inline float log_sum_exp(const float* logits, int64_t size) {
  thread_local Scratch scratch;
  Row row(scratch, logits, size);
  const float peak = row.peak();
  return peak + float(std::log(row.sum([peak](Floats logit) { return exp(logit - peak); })));
}

}  // namespace strata
