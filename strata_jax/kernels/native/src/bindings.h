// How the attributes that Python passes are read.
#pragma once

#include <algorithm>
#include <atomic>
#include <initializer_list>
#include <type_traits>

#include "kernels.h"
#include "linear.h"
#include "xla/ffi/api/ffi.h"

namespace strata {

namespace ffi = xla::ffi;
using F32 = ffi::Buffer<ffi::F32>;
using S8 = ffi::Buffer<ffi::S8>;
using S32 = ffi::Buffer<ffi::S32>;
using Numbers = ffi::Span<const int64_t>;

// In the order of INSTRUCTION_SETS in sources.py.
enum InstructionSet { kPortable, kNeon, kAvx2, kAvxVnni, kAvx512, kInstructionSets };
inline const Kernels* instruction_sets[kInstructionSets];

// NativeKernels.how in kernels.py.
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

// Where a weight's matrices lie in its buffer: `layouts` in kernels.py.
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

// Where the rows of a window or chunk are in a pool: the first four operands of a handler that uses one.
struct PagedRows {
  int64_t live;
  const int32_t *position, *sequence, *table;
  int64_t pages_per_sequence;

  static PagedRows of(const S32& count, const S32& position, const S32& sequence, const S32& table) {
    return {
        .live = *count.typed_data(),
        .position = position.typed_data(),
        .sequence = sequence.typed_data(),
        .table = table.typed_data(),
        .pages_per_sequence = table.dimensions()[1],
    };
  }

  bool fit(int64_t page) const {
    return std::all_of(position, position + live, [&](int32_t at) { return at < pages_per_sequence * page; });
  }

  Pages pages(int64_t row, int64_t size, int64_t stride) const {
    return {.table = table + sequence[row] * pages_per_sequence, .size = size, .stride = stride};
  }
};

inline ffi::Error past_the_table() { return ffi::Error::InvalidArgument("a row is past its page table"); }

// No exception may reach XLA.
template <class Work>
ffi::Error guarded(const Work& work) {
  try {
    work();
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("host experts: ") + error.what());
  }
}

template <class Record>
const Record* records(Numbers numbers) {
  return reinterpret_cast<const Record*>(numbers.begin());
}

inline Stack stack(const ffi::AnyBuffer& buffer, Numbers layouts, size_t index) {
  return records<Layout>(layouts)[index].at(buffer.untyped_data());
}

// An operand with no elements stands for none.
inline const float* optional(const F32& buffer) {
  return buffer.element_count() ? buffer.typed_data() : nullptr;
}

template <class T>
struct IsResult : std::false_type {};
template <class T>
struct IsResult<ffi::Result<T>> : std::true_type {
  using type = T;
};

// Binds each parameter as what its type says: a buffer is an operand, and a number or a span takes the next
// name.
template <class... Parameters>
struct Signature {
  static auto bind(auto&& binding, const char* const*, auto function) { return binding.To(function); }
};
template <class T, class... Rest>
struct Signature<T, Rest...> {
  static auto bind(auto&& binding, const char* const* names, auto function) {
    if constexpr (std::is_same_v<T, ffi::RemainingArgs>) {
      return Signature<Rest...>::bind(std::move(binding).RemainingArgs(), names, function);
    } else if constexpr (std::is_same_v<T, ffi::RemainingRets>) {
      return Signature<Rest...>::bind(std::move(binding).RemainingRets(), names, function);
    } else if constexpr (IsResult<T>::value) {
      return Signature<Rest...>::bind(std::move(binding).template Ret<typename IsResult<T>::type>(), names,
                                      function);
    } else if constexpr (requires(T buffer) { buffer.untyped_data(); }) {
      return Signature<Rest...>::bind(std::move(binding).template Arg<T>(), names, function);
    } else {
      return Signature<Rest...>::bind(std::move(binding).template Attr<T>(*names), names + 1, function);
    }
  }
};

template <class... Parameters>
auto handler_of(ffi::Error (*function)(Parameters...), std::initializer_list<const char*> attributes) {
  return Signature<Parameters...>::bind(ffi::Ffi::Bind(), attributes.begin(), function).release();
}

// Exports a function as the handler strata_<name>. The names are those of its attributes after `how`.
#define STRATA_HANDLER(name, function, ...)                                  \
  STRATA_EXPORT XLA_FFI_Error* strata_##name(XLA_FFI_CallFrame* frame) {     \
    static const auto* handler = handler_of(function, {"how", __VA_ARGS__}); \
    return handler->Call(frame);                                             \
  }                                                                          \
  static_assert(true)

// Counted, so that tests can tell that a kernel ran.
enum Counter { kDense, kExperts, kAttention, kSelect, kDelta, kSample, kRowwise, kCounters };
inline std::atomic<int64_t> calls[kCounters];

inline Runner begin(Counter counter, Numbers how) {
  calls[counter].fetch_add(1, std::memory_order_relaxed);
  return records<How>(how)->runner();
}

}  // namespace strata
