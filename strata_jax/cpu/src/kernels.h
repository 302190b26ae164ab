// The interface between the core library (threads, FFI) and the library of one instruction set.
//
// Every function gives a row the same bits whatever other rows, and whatever range of outputs, share
// the call. The core can therefore cut work into tasks freely.
#pragma once

#include <cstddef>
#include <cstdint>

#define STRATA_EXPORT extern "C" __attribute__((visibility("default")))

namespace strata {

// GGUF type ids.
enum Type : int {
  kF32 = 0, kF16 = 1, kQ4_0 = 2, kQ4_1 = 3, kQ5_0 = 6, kQ5_1 = 7, kQ8_0 = 8, kQ2_K = 10, kQ3_K = 11,
  kQ4_K = 12, kQ5_K = 13, kQ6_K = 14, kIQ2_XXS = 16, kIQ2_XS = 17, kIQ3_XXS = 18, kIQ4_NL = 20,
  kIQ3_S = 21, kIQ2_S = 22, kIQ4_XS = 23, kBF16 = 30, kQ2_0 = 42,
};

inline bool is_float(int type) { return type == kF32 || type == kF16 || type == kBF16; }

struct Matrix {
  const uint8_t* data;
  int type;
  int64_t rows, cols, row_bytes;
};

// Attention of consecutive query rows over one key/value head.
struct Attention {
  const float* q;  // `heads` scaled queries of `width` values for each row, rows `row_stride` apart
  float* out;      // laid out like q
  int64_t rows, heads, width, row_stride;
  const void *keys, *values;               // [position][width]
  const float *key_scales, *value_scales;  // [position][width / group], for int8 only
  int64_t item_bytes, group;
  const int32_t* positions;  // those to read, or null for 0, 1, 2, ...
  int64_t visible;           // how many of them the first row sees; each later row sees one more
};

// The gated delta rule for one value head. Step p reads row p % capacity of each input.
struct Delta {
  float* memory;  // [size][size], key axis first; stands at step `folded`, and is left at `settled`
  const float *k, *v, *beta, *decay;  // `decay` is the logarithm of the share of memory that stays
  int64_t size, capacity, k_stride, v_stride, gate_stride;
  const float* q;  // for steps `start` to `stop`, rows k_stride apart
  float* out;      // for the same steps, rows v_stride apart
  int64_t folded, settled, start, stop;
  bool empty;  // take `memory` as zero
};

struct Kernels {
  void (*set_codebook)(int type, const int8_t* levels, int64_t count);
  bool (*supports)(int type);
  // Activations are packed once for all matrices of a kind: int8 for blocks, padded F32 for floats.
  size_t (*packed_bytes)(bool floats, int64_t cols);
  void (*pack)(bool floats, const float* x, int64_t cols, void* packed);
  // out[r][i] = w[i] . x[r] for first <= i < last and r < n.
  void (*multiply)(const Matrix& w, int64_t first, int64_t last, const void* const* x, float* const* out,
                   int64_t n);
  void (*swiglu)(float* gate, const float* up, int64_t n);
  void (*attend)(const Attention&);
  void (*delta)(const Delta&);
  // scores[b] = the sum over heads of max(0, q[head] . keys[b]).
  void (*score_blocks)(const float* q, int64_t heads, int64_t width, const float* keys, int64_t blocks,
                       float* scores);
};

}  // namespace strata
