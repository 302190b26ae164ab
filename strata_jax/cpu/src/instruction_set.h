// The library of one instruction set. Each is a shared object of its own, so that the linker can never
// give a plain CPU an inline function that was compiled with AVX-512.
#pragma once

#if defined(__AVX512VBMI__) && defined(__AVX512VNNI__)
#include "unpack_avx512.h"
#else
#include "unpack_plain.h"
#endif

#include "attention.h"
#include "delta.h"
#include "multiply.h"

STRATA_EXPORT const strata::Kernels* strata_kernels() {
  using namespace strata;
  static constexpr Kernels kernels = {set_codebook, supports, packed_bytes, pack,        multiply,
                                      swiglu,       attend,   delta,        score_blocks};
  return &kernels;
}
