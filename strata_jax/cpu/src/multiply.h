// Matrix times a few rows, for every storage type. Include a tile layout and its `unpack` first.
//
// Each output is one vector of partial sums, added to in column order and then summed by `sum_each`.
// The loops for few and for many rows differ only in what they keep in registers.
#pragma once

#include <algorithm>

#include "blocks.h"
#include "scratch.h"

namespace strata {

// How far to prefetch, in many streams and in one: the hardware stops at each page of a mapped file.
constexpr int kNear = 384, kFar = 4096;
constexpr int kFew = 8;
constexpr int64_t kOverread = 512;  // a row's last tile is read whole, against zero activations

// An Intel core reads memory a third faster from many places at once than from one, and an AMD core a third
// slower. The order of reading changes no bit.
#if defined(__x86_64__)
inline const bool kManyStreams = __builtin_cpu_is("intel");
#else
constexpr bool kManyStreams = false;
#endif

inline int64_t count_tiles(int64_t cols) { return (cols + kTile - 1) / kTile; }

inline size_t packed_bytes(bool floats, int64_t cols) {
  return count_tiles(cols) * (floats ? kTile * sizeof(float) : sizeof(Activations));
}

inline void pack(bool floats, const float* x, int64_t cols, void* packed) {
  if (floats) {
    std::fill(std::copy_n(x, cols, static_cast<float*>(packed)), static_cast<float*>(packed) + count_tiles(cols) * kTile, 0.f);
    return;
  }
  auto* out = static_cast<Activations*>(packed);
  for (; cols >= kTile; cols -= kTile, x += kTile) quantize(x, *out++);
  if (cols) {
    float padded[kTile] = {};
    std::copy_n(x, cols, padded);
    quantize(padded, *out);
  }
}

template <int Bytes>
STRATA_INLINE void prefetch(const uint8_t* p) {
  STRATA_UNROLL for (int line = 0; line < Bytes; line += 64) __builtin_prefetch(p + line);
}

// Weight rows `first` to `last`, in groups of kLanes. For many streams, the lanes of a group lie `apart`.
class Groups {
 public:
  Groups(const Matrix& w, int64_t first, int64_t last, bool apart)
      : count((last - first + kLanes - 1) / kLanes), w_(w), first_(first), last_(last),
        group_step_(apart ? 1 : kLanes), lane_step_(apart ? count : 1),
        copied_(std::max<int64_t>(0, w.rows - (kOverread - 1) / w.row_bytes - 1)) {
    if (!apart) prefetch<kFar>(w.data + first * w.row_bytes);
    for (int lane = 0; lane < kLanes && apart; ++lane) prefetch<kNear>(w.data + row(0, lane) * w.row_bytes);
  }

  // Lanes past the range repeat its last row. The matrix's last rows come from a padded copy.
  STRATA_INLINE void find(int64_t group, const uint8_t** starts) {
    for (int lane = 0; lane < kLanes; ++lane) {
      int64_t at = std::min(row(group, lane), last_ - 1);
      starts[lane] = at < copied_ ? w_.data + at * w_.row_bytes : copy() + (at - copied_) * w_.row_bytes;
    }
  }

  STRATA_INLINE int64_t row(int64_t group, int lane) const { return first_ + group * group_step_ + lane * lane_step_; }

  STRATA_INLINE void write(int64_t group, const Floats* partial, float* out) const {
    Floats sums = sum_each(partial);
    if (lane_step_ == 1 && row(group, kLanes) <= last_) return store(out + row(group, 0), sums);
    for (int lane = 0; lane < kLanes && row(group, lane) < last_; ++lane) out[row(group, lane)] = sums[lane];
  }

  const int64_t count;

 private:
  __attribute__((noinline)) const uint8_t* copy() {
    if (copy_) return copy_;
    thread_local Scratch scratch;
    int64_t bytes = (w_.rows - copied_) * w_.row_bytes;
    copy_ = scratch.get<uint8_t>(bytes + kOverread);
    std::fill_n(std::copy_n(w_.data + copied_ * w_.row_bytes, bytes, copy_), kOverread, 0);
    return copy_;
  }

  const Matrix w_;
  const int64_t first_, last_, group_step_, lane_step_, copied_;
  uint8_t* copy_ = nullptr;
};

// Up to `Most` activation rows: each tile is used as soon as it is unpacked.
template <int T, int Bytes, bool HasLow, int Most>
void multiply_few(const Matrix& w, int64_t first, int64_t last, const void* const* x, float* const* out, int64_t n) {
  Groups groups(w, first, last, kManyStreams);
  const int64_t tiles = count_tiles(w.cols), rows = Most == 1 ? 1 : n;
  const Activations* in[Most];
  for (int r = 0; r < rows; ++r) in[r] = static_cast<const Activations*>(x[r]);
  for (int64_t group = 0; group < groups.count; ++group) {
    const uint8_t* starts[kLanes];
    Floats partial[Most][kLanes];
    groups.find(group, starts);
    auto step = [&](int lane, int64_t t, int ahead) __attribute__((always_inline)) {
      Tile tile;
      prefetch<Bytes>(starts[lane] + t * Bytes + ahead);
      unpack<T>(starts[lane] + t * Bytes, tile);
      _Pragma("GCC unroll 1") for (int r = 0; r < rows; ++r) {
        partial[r][lane] = accumulate<HasLow>(t ? partial[r][lane] : Floats{}, tile, in[r][t], bias_log2(T));
      }
    };
    if (kManyStreams) {
      for (int64_t t = 0; t < tiles; ++t) {
        _Pragma("GCC unroll 1") for (int lane = 0; lane < kLanes; ++lane) step(lane, t, kNear);
      }
    } else {
      _Pragma("GCC unroll 1") for (int lane = 0; lane < kLanes; ++lane) {
        for (int64_t t = 0; t < tiles; ++t) step(lane, t, kFar);
      }
    }
    for (int r = 0; r < rows; ++r) groups.write(group, partial[r], out[r]);
  }
}

template <int T, int Bytes>
void unpack_row(const uint8_t* __restrict p, int64_t tiles, Tile* __restrict out) {
  for (int64_t t = 0; t < tiles; ++t, p += Bytes) prefetch<Bytes>(p + kFar), unpack<T>(p, out[t]);
}

// Two unpacked weight rows times N activation rows.
template <bool HasLow, int N>
STRATA_INLINE void multiply_pair(const Tile* w, int64_t tiles, int bias, const void* const* x, Floats* partial) {
  Floats total[N][2] = {};
  for (int64_t t = 0; t < tiles; ++t) {
    STRATA_UNROLL for (int r = 0; r < N; ++r) {
      const auto& a = in_registers(static_cast<const Activations*>(x[r])[t]);
      STRATA_UNROLL for (int i = 0; i < 2; ++i) total[r][i] = accumulate<HasLow>(total[r][i], w[i * tiles + t], a, bias);
    }
  }
  STRATA_UNROLL for (int r = 0; r < N; ++r) partial[r * kLanes] = total[r][0], partial[r * kLanes + 1] = total[r][1];
}

// One group for each four activation rows. `fill(r, count, partial)` gives the partial sums of rows r and on.
template <class Fill>
STRATA_INLINE void by_fours(const Groups& groups, int64_t group, float* const* out, int64_t n, Fill fill) {
  for (int64_t r = 0; r < n; r += 4) {
    Floats partial[4 * kLanes];
    int64_t end = std::min(n, r + 4);
    for (int64_t j = r; j < end; ++j) __builtin_prefetch(out[j] + groups.row(group, 0), 1);  // or the stores stall
    up_to_four(n - r, [&](auto count) { fill(r, count, partial); });
    for (int64_t j = r; j < end; ++j) groups.write(group, partial + (j - r) * kLanes, out[j]);
  }
}

template <bool HasLow>
void multiply_many(void (*unpack_row)(const uint8_t*, int64_t, Tile*), const Matrix& w, int64_t first,
                   int64_t last, const void* const* x, float* const* out, int64_t n) {
  thread_local Scratch scratch;
  Groups groups(w, first, last, false);
  const int64_t tiles = count_tiles(w.cols);
  const int bias = bias_log2(w.type);
  Tile* unpacked = scratch.get<Tile>(kLanes * tiles);
  for (int64_t group = 0; group < groups.count; ++group) {
    const uint8_t* starts[kLanes];
    groups.find(group, starts);
    by_fours(groups, group, out, n, [&](int64_t r, auto count, Floats* partial) {
      for (int i = 0; i < kLanes; i += 2) {
        Tile* pair = unpacked + i * tiles;
        // Unpacking between the products lets the prefetches overlap the arithmetic.
        if (r == 0) unpack_row(starts[i], tiles, pair), unpack_row(starts[i + 1], tiles, pair + tiles);
        multiply_pair<HasLow, count>(pair, tiles, bias, x + r, partial + i);
      }
    });
  }
}

// M weight rows of a float type times N activation rows.
template <class Item, int M, int N>
STRATA_INLINE void multiply_block(const uint8_t* const* w, int64_t cols, const void* const* x, Floats* partial) {
  Floats total[N][M] = {};
  for (int64_t c = 0; c < cols; c += kLanes) {
    STRATA_UNROLL for (int i = 0; i < M; ++i) {
      __builtin_prefetch(w[i] + c * sizeof(Item) + (M == 1 && N == 1 ? kFar : 2 * kNear));
      Floats weights = widen(reinterpret_cast<const Item*>(w[i]) + c);
      STRATA_UNROLL for (int r = 0; r < N; ++r) {
        total[r][i] = fma(weights, widen(static_cast<const float*>(x[r]) + c), total[r][i]);
      }
    }
  }
  STRATA_UNROLL for (int r = 0; r < N; ++r) std::copy_n(total[r], M, partial + r * kLanes);
}

template <class Item>
void multiply_floats(const Matrix& w, int64_t first, int64_t last, const void* const* x, float* const* out,
                     int64_t n) {
  const bool one_stream = n == 1 && !kManyStreams;
  Groups groups(w, first, last, n <= kFew && !one_stream);
  for (int64_t group = 0; group < groups.count; ++group) {
    const uint8_t* starts[kLanes];
    groups.find(group, starts);
    by_fours(groups, group, out, n, [&](int64_t r, auto count, Floats* partial) {
      constexpr int kBlock = (count <= 2 ? 2 : 1) * kLanes / 4;  // what the registers hold
      for (int i = 0; i < kLanes; i += kBlock) {
        if (groups.row(group, i) >= last) {
          for (int j = 0; j < count; ++j) std::fill_n(partial + j * kLanes + i, kBlock, Floats{});
        } else if (count == 1 && one_stream) {
          for (int j = i; j < i + kBlock; ++j) multiply_block<Item, 1, 1>(starts + j, w.cols, x, partial + j);
        } else {
          multiply_block<Item, kBlock, count>(starts + i, w.cols, x + r, partial + i);
        }
      }
    });
  }
}

inline void multiply(const Matrix& w, int64_t first, int64_t last, const void* const* x, float* const* out,
                     int64_t n) {
  switch (w.type) {
    case kF32: return multiply_floats<float>(w, first, last, x, out, n);
    case kF16: return multiply_floats<Half>(w, first, last, x, out, n);
    case kBF16: return multiply_floats<BFloat>(w, first, last, x, out, n);
#define STRATA_CASE(T, Bytes, HasLow)                                                 \
  case T:                                                                             \
    return n == 1      ? multiply_few<T, Bytes, HasLow, 1>(w, first, last, x, out, n)    \
           : n <= kFew ? multiply_few<T, Bytes, HasLow, kFew>(w, first, last, x, out, n) \
                       : multiply_many<HasLow>(unpack_row<T, Bytes>, w, first, last, x, out, n);
      STRATA_BLOCK_TYPES(STRATA_CASE)
#undef STRATA_CASE
  }
}

inline bool supports(int type) {
#define STRATA_IS(T, Bytes, HasLow) || type == T
  return is_float(type) STRATA_BLOCK_TYPES(STRATA_IS);
#undef STRATA_IS
}

// Both arrays must have room for n rounded up to 16.
inline void swiglu(float* gate, const float* up, int64_t n) {
  for (int64_t i = 0; i < n; i += kLanes) {
    Floats g = widen(gate + i);
    store(gate + i, g / (1.f + exp(-g)) * widen(up + i));
  }
}

}  // namespace strata
