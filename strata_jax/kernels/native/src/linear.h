// Dense and expert products, cut into tasks for the pool.
#pragma once

#include <array>
#include <span>

#include "kernels.h"
#include "tasks.h"

namespace strata {

// Matrices of one shape, `stride` bytes apart.
struct Stack {
  Matrix first;
  int64_t stride;

  int64_t bytes() const { return first.rows * first.row_bytes; }  // of one matrix

  Matrix operator[](int64_t index) const {
    Matrix matrix = first;
    matrix.data += index * stride;
    return matrix;
  }
};

// What follows the product with a matrix of a stack: its scale, and then its bias. Either may be null.
struct Affine {
  const float *scales, *biases;
};

// GLU in linear.py: one network, or a stack of experts.
struct Glu {
  enum Part { kGate, kUp, kDown, kParts };

  std::array<Stack, kParts> stacks;
  std::array<Affine, kParts> affines;
  Activation activation;
};

// out[m][r] = weights[m] . x[r] for r < rows. The matrices share their input.
void dense(Runner run, const float* x, int64_t rows, std::span<const Matrix> weights, float* const* out);

// out[r][h] = stack[h] . x[r][h] for r < rows and h < heads.
void by_head(Runner run, const float* x, int64_t rows, int64_t heads, const Stack& stack, float* out);

// out[r][s] = the network of expert ids[r][s] on x[r]. A slot whose id is negative is not written.
// Given `places`, that slot goes to line places[r][s] of `out`. Throws if an expert cannot be read.
void experts(Runner run, const float* x, const int32_t* ids, int64_t rows, int64_t slots, const Glu& glu,
             float* out, const int32_t* places = nullptr);

}  // namespace strata
