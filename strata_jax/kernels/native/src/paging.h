// Reading a mapped file ahead of its use. Advice that a system lacks costs only speed.
#pragma once

#include <cstdint>

namespace strata {

// Some bytes of the address space.
struct Range {
  const uint8_t* data;
  int64_t size;

  // Widened to multiples of `unit`.
  Range aligned(int64_t unit) const;
};

// How many bytes of a mapped range's pages are not in RAM. Linux tells only of a file that the user owns or
// may write, and otherwise says none.
int64_t absent_bytes(Range range);

// Reads a mapped range and no more, all at once. Returns 0 when it is there, or an `errno`.
int page_in(Range range);

}  // namespace strata
