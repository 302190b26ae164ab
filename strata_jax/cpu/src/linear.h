// Dense and expert products, cut into tasks for the pool.
#pragma once

#include <span>

#include "kernels.h"
#include "pool.h"

namespace strata {

struct Runner {
  const Kernels& kernels;
  Budget budget;
  int streams;  // see Product
};

// Matrices of one shape, `stride` bytes apart.
struct Stack {
  Matrix first;
  int64_t stride;

  Matrix operator[](int64_t index) const {
    Matrix matrix = first;
    matrix.data += index * stride;
    return matrix;
  }
};

// out[m][r] = weights[m] . x[r] for r < rows. The matrices share their input.
void dense(Runner run, const float* x, int64_t rows, std::span<const Matrix> weights, float* const* out);

// out[r][s] = the SwiGLU network of expert ids[r][s] on x[r]. A slot whose id is negative is not written.
void experts(Runner run, const float* x, const int32_t* ids, int64_t rows, int64_t slots, const Stack& gate,
             const Stack& up, const Stack& down, float* out);

}  // namespace strata
