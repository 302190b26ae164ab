// How the attributes that Python passes are read.
#pragma once

#include <atomic>

#include "kernels.h"
#include "linear.h"
#include "xla/ffi/api/ffi.h"

namespace strata {

namespace ffi = xla::ffi;
using F32 = ffi::Buffer<ffi::F32>;
using S32 = ffi::Buffer<ffi::S32>;
using Numbers = ffi::Span<const int64_t>;

inline const Kernels* instruction_sets[3];

// `how` is the instruction set and the thread budget.
inline Runner runner(const int64_t* how) { return {*instruction_sets[how[0]], {int(how[1]), int(how[2])}}; }

inline auto bind() { return ffi::Ffi::Bind().Attr<Numbers>("how"); }

// Counted, so that tests can tell that a kernel ran.
enum Counter { kDense, kExperts, kAttention, kSelect, kDelta, kRowwise, kCounters };
inline std::atomic<int64_t> calls[kCounters];

inline Runner begin(Counter counter, Numbers how) {
  calls[counter].fetch_add(1, std::memory_order_relaxed);
  return runner(how.begin());
}

// Six numbers describe each weight: type, rows, columns, row bytes, offset and stride.
inline Stack stack_at(const void* data, const int64_t* layouts, size_t index) {
  const int64_t* n = layouts + 6 * index;
  return {{static_cast<const uint8_t*>(data) + n[4], int(n[0]), n[1], n[2], n[3]}, n[5]};
}

}  // namespace strata
