// The interface between the core library (threads, FFI) and the library of one instruction set.
//
// Every function gives a row the same bits whatever other rows, and whatever range of outputs, share
// the call. The core can therefore cut work into tasks freely.
#pragma once

#include <cstddef>
#include <cstdint>

#define STRATA_EXPORT extern "C" __attribute__((visibility("default")))

namespace strata {

constexpr int64_t divide_up(int64_t n, int64_t step) { return (n + step - 1) / step; }
constexpr int64_t round_up(int64_t n, int64_t step) { return divide_up(n, step) * step; }

constexpr int kCacheLine = 64;

// For rounding floats to int8.
constexpr float kRounder = 0x1.8p23f;           // adding it leaves the nearest integer in the low bits
constexpr int32_t kMagnitudeBits = 0x7fffffff;  // all of a float but its sign
constexpr float kTiny = 1e-30f;                 // the least divisor, whose inverse is still finite

struct Matrix {
  const uint8_t* data;
  int type;  // GGUF's id
  int64_t rows, cols, row_bytes;
  const uint8_t* repacked = nullptr;  // a faster copy that gives the same bits, if there is one
};

// The floats in the widest vector of any instruction set.
constexpr int64_t kMostLanes = 16;

// A range of a matrix's rows starts at a multiple of this.
constexpr int64_t kRowStep = 32;

// The most activations that share a scale. Every type's count divides it.
constexpr int64_t kMostGroup = 64;

// A float type's stretch: the columns whose products are added up before they join the output.
constexpr int64_t kStretch = 1024;

// out[r][i] = w[i] . x[r] for first <= i < last and r < count.
struct Product {
  Matrix w;
  int64_t first, last;
  const void* const* x;  // packed
  float* const* out;
  int64_t count;
  int streams;        // how many places of the matrix to read at once; it changes no bit
  int stretches = 1;  // into which a block type's row is cut; see docs/exactness.md
};

// The kernels of one storage type.
struct TypeKernels {
  // A row of activations is packed once for all the matrices whose types have the same `pack`.
  size_t (*packed_bytes)(int64_t cols);
  void (*pack)(const float* x, int64_t cols, void* packed);
  void (*multiply)(const Product&);
  // These are null for a type that has no faster form, or no codebook.
  size_t (*repacked_bytes)(int64_t rows, int64_t cols) = nullptr;
  void (*repack)(const Matrix& w, int64_t first, int64_t last, uint8_t* repacked) = nullptr;
  void (*set_codebook)(const int8_t* levels) = nullptr;
};

// One sequence's rows in a pool of pages.
struct Pages {
  const int32_t* table;  // the pool's page for each of the sequence's
  int64_t size;          // rows of a page
  int64_t stride;        // rows from one page of the pool to the next

  // In 32 bits, since a 64-bit division takes several times as long on many processors.
  int64_t row_of(uint32_t index) const {
    return table[index / uint32_t(size)] * stride + index % uint32_t(size);
  }
};

// The keys or the values of one head.
struct Cached {
  const void* items;    // [pool row][width]
  const float* scales;  // [pool row][width / group], for int8 only
  int64_t item_bytes, width, group;
};

// Attention of consecutive query rows over one key/value head.
struct Attention {
  const float* q;      // [row][all_heads][query_width()], scaled
  float* out;          // [row][all_heads][values.width]
  const float* sinks;  // for each head, a score that has no value; or null
  int64_t rows, heads, all_heads;
  Cached keys, values;
  bool latent;            // a position's key is its row of `keys`, followed by its row of `values`
  Pages pages;            // their size is a multiple of 32
  const int32_t* chosen;  // the pool rows to read, or null for those of positions 0, 1, 2, ...
  int64_t visible;        // how many of them the first row has reached; each later row has one more
  int64_t window;         // how many of those a row sees, from its own back

  int64_t query_width() const { return keys.width + (latent ? values.width : 0); }
};

// scores[b] = the sum over heads of max(0, q[head] . the key of block b), for b < blocks.
struct BlockScores {
  const float* q;
  int64_t heads, width;
  const float* keys;  // [pool row][width]
  Pages pages;
  int64_t blocks;
  float* scores;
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

struct Filters {
  float temperature, top_k, top_p, min_p;
};

// ActivationSpec in specs.py.
struct Activation {
  float slope, cubic, limit, lift;
};

struct Kernels {
  const TypeKernels* (*of_type)(int type);
  void (*activate)(Activation, float* gate, const float* up, int64_t n);
  void (*sigmoid)(const float* x, float* out, int64_t n);
  void (*attend)(const Attention&);
  void (*delta)(const Delta&);
  void (*score_blocks)(const BlockScores&);
  // The token for a position, or -1 if the greatest logit is not finite.
  int64_t (*choose)(const float* logits, int64_t size, const Filters&, const uint32_t* seed,
                    uint32_t position);
  float (*log_sum_exp)(const float* logits, int64_t size);
};

}  // namespace strata
