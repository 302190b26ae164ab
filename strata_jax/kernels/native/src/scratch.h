// Aligned working memory that is kept between calls, so that a decode step allocates no large buffer.
#pragma once

#include <cstddef>
#include <vector>

#include "kernels.h"

namespace strata {

class Scratch {
 public:
  // Room for `count` items. What an earlier call returned is no longer valid.
  template <class T>
  T* get(size_t count) {
    size_t lines = count * sizeof(T) / sizeof(Line) + 1;
    if (lines > lines_.size()) lines_ = std::vector<Line>(lines);
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(kCacheLine) Line {
    char bytes[kCacheLine];
  };
  std::vector<Line> lines_;
};

}  // namespace strata
