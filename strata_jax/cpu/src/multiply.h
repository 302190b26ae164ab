// Matrix times a few rows, for every storage type. Include a tile layout and its `unpack` first.
//
// Each output is one vector of partial sums, added to in column order and then summed by `sum_each`.
// The single-row and many-row loops differ only in what they keep in registers.
#pragma once

#include <algorithm>

#include "blocks.h"
#include "scratch.h"

namespace strata {

constexpr int64_t kPrefetch = 4096;  // hardware prefetching stops at each page of a mapped file
constexpr int64_t kOverread = 512;   // a row's last tile is read whole, against zero activations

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

// The rows of a matrix, such that reading past the end of one is safe: the last come from a padded copy.
class Rows {
 public:
  Rows(const Matrix& w, int64_t last)
      : w_(w), last_(last), copied_(std::max<int64_t>(0, w.rows - (kOverread - 1) / w.row_bytes - 1)) {}

  // Past the range asked for it repeats the last row, so that loops need no remainder.
  STRATA_INLINE const uint8_t* operator[](int64_t row) {
    row = std::min(row, last_ - 1);
    if (row < copied_) return w_.data + row * w_.row_bytes;
    if (!copy_) copy();
    return copy_ + (row - copied_) * w_.row_bytes;
  }

 private:
  __attribute__((noinline)) void copy() {
    thread_local Scratch scratch;
    int64_t bytes = (w_.rows - copied_) * w_.row_bytes;
    copy_ = scratch.get<uint8_t>(bytes + kOverread);
    std::fill_n(std::copy_n(w_.data + copied_ * w_.row_bytes, bytes, copy_), kOverread, 0);
  }

  const Matrix w_;
  const int64_t last_, copied_;
  uint8_t* copy_ = nullptr;
};

STRATA_INLINE void write_sums(const Floats* partial, float* out, int64_t count) {
  Floats sums = sum_each(partial);
  if (count >= kLanes) store(out, sums);
  else std::memcpy(out, &sums, count * sizeof(float));
}

template <int T, int Bytes>
STRATA_INLINE void read_tile(const uint8_t* p, Tile& tile) {
  STRATA_UNROLL for (int line = 0; line < Bytes; line += 64) __builtin_prefetch(p + kPrefetch + line);
  unpack<T>(p, tile);
}

template <int T, int Bytes, bool HasLow>
void multiply_one(const Matrix& w, int64_t first, int64_t last, const Activations* x, float* out) {
  Rows rows(w, last);
  int64_t tiles = count_tiles(w.cols);
  for (int64_t row = first; row < last; row += kLanes) {
    Floats partial[kLanes];
    const uint8_t* starts[kLanes];
    for (int i = 0; i < kLanes; ++i) starts[i] = rows[row + i];
    _Pragma("GCC unroll 1") for (int i = 0; i < kLanes; ++i) {
      Floats total = {};
      for (int64_t t = 0; t < tiles; ++t) {
        Tile tile;
        read_tile<T, Bytes>(starts[i] + t * Bytes, tile);
        total = accumulate<HasLow>(total, tile, x[t], bias_log2(T));
      }
      partial[i] = total;
    }
    write_sums(partial, out + row, last - row);
  }
}

template <int T, int Bytes>
void unpack_row(const uint8_t* __restrict p, int64_t tiles, Tile* __restrict out) {
  for (int64_t t = 0; t < tiles; ++t) read_tile<T, Bytes>(p + t * Bytes, out[t]);
}

// Two unpacked weight rows times N activation rows.
template <bool HasLow, int N>
STRATA_INLINE void multiply_pair(const Tile* w, int64_t tiles, int bias, const void* const* x, Floats* partial) {
  Floats total[N][2] = {};
  for (int64_t t = 0; t < tiles; ++t) {
    STRATA_UNROLL for (int r = 0; r < N; ++r) {
      const Activations& a = static_cast<const Activations*>(x[r])[t];
      STRATA_UNROLL for (int i = 0; i < 2; ++i) total[r][i] = accumulate<HasLow>(total[r][i], w[i * tiles + t], a, bias);
    }
  }
  STRATA_UNROLL for (int r = 0; r < N; ++r) partial[r * kLanes] = total[r][0], partial[r * kLanes + 1] = total[r][1];
}

template <bool HasLow>
void multiply_many(void (*unpack_row)(const uint8_t*, int64_t, Tile*), const Matrix& w, int64_t first,
                   int64_t last, const void* const* x, float* const* out, int64_t n) {
  thread_local Scratch scratch;
  Rows rows(w, last);
  int64_t tiles = count_tiles(w.cols);
  int bias = bias_log2(w.type);
  Tile* unpacked = scratch.get<Tile>(kLanes * tiles);
  for (int64_t row = first; row < last; row += kLanes) {
    for (int64_t r = 0; r < n; r += 4) {
      Floats partial[4 * kLanes];
      for (int i = 0; i < kLanes; i += 2) {
        Tile* pair = unpacked + (n > 4 ? i * tiles : 0);
        // Unpacking between the products lets the prefetches overlap the arithmetic.
        if (r == 0) unpack_row(rows[row + i], tiles, pair), unpack_row(rows[row + i + 1], tiles, pair + tiles);
        up_to_four(n - r, [&](auto count) { multiply_pair<HasLow, count>(pair, tiles, bias, x + r, partial + i); });
      }
      for (int64_t j = r; j < std::min(n, r + 4); ++j) write_sums(partial + (j - r) * kLanes, out[j] + row, last - row);
    }
  }
}

// M weight rows of a float type times N activation rows.
template <class Item, int M, int N>
STRATA_INLINE void multiply_block(const Item* const* w, int64_t cols, const void* const* x, Floats* partial) {
  Floats total[N][M] = {};
  for (int64_t c = 0; c < cols; c += kLanes) {
    STRATA_UNROLL for (int i = 0; i < M; ++i) {
      __builtin_prefetch(w[i] + c + M * cols);
      Floats weights = widen(w[i] + c);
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
  constexpr int kBlock = kLanes == 16 ? 4 : 2;  // what the registers hold
  Rows rows(w, last);
  for (int64_t row = first; row < last; row += kLanes) {
    const Item* starts[kLanes];
    for (int i = 0; i < kLanes; ++i) starts[i] = reinterpret_cast<const Item*>(rows[row + i]);
    for (int64_t r = 0; r < n; r += 4) {
      Floats partial[4 * kLanes];
      if (last - row < kLanes) std::fill_n(partial, 4 * kLanes, Floats{});
      for (int i = 0; i < std::min<int64_t>(kLanes, last - row); i += kBlock) {
        up_to_four(n - r, [&](auto count) { multiply_block<Item, kBlock, count>(starts + i, w.cols, x + r, partial + i); });
      }
      for (int64_t j = r; j < std::min(n, r + 4); ++j) write_sums(partial + (j - r) * kLanes, out[j] + row, last - row);
    }
  }
}

inline void multiply(const Matrix& w, int64_t first, int64_t last, const void* const* x, float* const* out,
                     int64_t n) {
  for (int64_t line = 0; line < kPrefetch; line += 64) __builtin_prefetch(w.data + first * w.row_bytes + line);
  switch (w.type) {
    case kF32: return multiply_floats<float>(w, first, last, x, out, n);
    case kF16: return multiply_floats<Half>(w, first, last, x, out, n);
    case kBF16: return multiply_floats<BFloat>(w, first, last, x, out, n);
#define STRATA_CASE(T, Bytes, HasLow)                                                                          \
  case T:                                                                                                      \
    return n == 1 ? multiply_one<T, Bytes, HasLow>(w, first, last, static_cast<const Activations*>(*x), *out) \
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
