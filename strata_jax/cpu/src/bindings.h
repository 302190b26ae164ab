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

// In the order of INSTRUCTION_SETS in library.py.
enum InstructionSet { kPortable, kAvx2, kAvxVnni, kAvx512, kInstructionSets };
inline const Kernels* instruction_sets[kInstructionSets];

// NativeKernels.how in native.py.
struct How {
  int64_t instruction_set, pool_threads, stage_threads, streams;

  Runner runner() const {
    return {
        .kernels = *instruction_sets[instruction_set],
        .budget = {.pool = int(pool_threads), .stage = int(stage_threads)},
        .streams = int(streams),
    };
  }
};

// Where a weight's matrices lie in its buffer: `layouts` in native.py.
struct Layout {
  int64_t type, rows, cols, row_bytes, offset, stride;
  int64_t slot;  // unless it is negative, the buffer is a table that has the real one's address here

  Stack at(const void* buffer) const {
    if (slot >= 0) buffer = static_cast<const void* const*>(buffer)[slot];
    Matrix first = {
        .data = static_cast<const uint8_t*>(buffer) + offset,
        .type = int(type),
        .rows = rows,
        .cols = cols,
        .row_bytes = row_bytes,
    };
    return {.first = first, .stride = stride};
  }
};

template <class Record>
const Record* records(Numbers numbers) {
  return reinterpret_cast<const Record*>(numbers.begin());
}

inline auto bind() { return ffi::Ffi::Bind().Attr<Numbers>("how"); }

// Counted, so that tests can tell that a kernel ran.
enum Counter { kDense, kExperts, kAttention, kSelect, kDelta, kSample, kRowwise, kCounters };
inline std::atomic<int64_t> calls[kCounters];

inline Runner begin(Counter counter, Numbers how) {
  calls[counter].fetch_add(1, std::memory_order_relaxed);
  return records<How>(how)->runner();
}

}  // namespace strata
