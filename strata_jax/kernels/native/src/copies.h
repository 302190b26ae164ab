// Finds the repacked copies of weights by the address of the original, so that a program needs no operand
// for them, and a matrix can change form between any two calls. Python decides what is copied, and owns the
// memory (native/repacked.py).
#pragma once

#include <atomic>
#include <shared_mutex>

#include "kernels.h"

namespace strata {

// One matrix. Python holds a table of these, as three int64 each.
struct Tracked {
  std::atomic<const uint8_t*> copy;
  std::atomic<int64_t> in_place_products, repacked_products;
};

// While one exists, no copy is taken away.
class Copies {
 public:
  Copies();

  // The entries of the matrices that begin with `first`, or null.
  Tracked* find(const Kernels& kernels, const Matrix& first) const;

 private:
  std::shared_lock<std::shared_mutex> lock_;
};

// The matrix in the form that it has now. This counts as one product with it.
Matrix current_form(Matrix w, Tracked* entry);

}  // namespace strata
