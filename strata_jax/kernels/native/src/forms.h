// The two forms of a matrix of blocks: in place in its file, and repacked. Both give the same panels.
#pragma once

#include <algorithm>

#include "kernels.h"
#include "panel.h"
#include "scratch.h"

namespace strata {

// A panel's bytes are one stretch in either form, so that it can be prefetched from front to back.

template <class Type>
class InPlace {
 public:
  using Decoder = Type;

  InPlace(const Matrix& w, int64_t last) : w_(w) {
    int64_t ragged = w.rows % kLanes;
    if (last <= w.rows - ragged) return;
    // Lanes past the last row would read past the matrix, so the last panel comes from a padded copy.
    thread_local Scratch scratch;
    uint8_t* copy = scratch.get<uint8_t>(panel_bytes());
    uint8_t* padding = std::copy_n(w.data + (w.rows - ragged) * w.row_bytes, ragged * w.row_bytes, copy);
    std::fill(padding, copy + panel_bytes(), 0);
    last_panel_ = copy;
  }

  int64_t panel_bytes() const { return kLanes * w_.row_bytes; }
  // A panel's first block reads from all over it, so the whole panel must have arrived by then.
  int64_t lead_bytes() const { return panel_bytes(); }
  const uint8_t* start(int64_t panel) const {
    return (panel + 1) * kLanes <= w_.rows ? w_.data + panel * panel_bytes() : last_panel_;
  }
  STRATA_INLINE FilePanel block(const uint8_t* start, int64_t index) const {
    return {.block = start + index * Type::kBytes, .row_bytes = w_.row_bytes};
  }

 private:
  const Matrix w_;
  const uint8_t* last_panel_ = nullptr;
};

// Most types keep their blocks' fields when they are repacked. The others name a type of their own.
template <class Type>
struct RepackedAs {
  using type = Type;
};
template <class Type>
  requires requires { typename Type::Repacked; }
struct RepackedAs<Type> {
  using type = typename Type::Repacked;
};

template <class Type>
class Repacked {
 public:
  using Decoder = typename RepackedAs<Type>::type;
  static constexpr int64_t kBlockBytes = kLanes * Decoder::kBytes;

  static size_t bytes(int64_t rows, int64_t cols) {
    return divide_up(rows, kLanes) * (cols / Type::kWeights) * kBlockBytes;
  }

  explicit Repacked(const Matrix& w) : data_(w.repacked), panel_bytes_(bytes(kLanes, w.cols)) {}

  int64_t panel_bytes() const { return panel_bytes_; }
  int64_t lead_bytes() const { return 0; }
  const uint8_t* start(int64_t panel) const { return data_ + panel * panel_bytes_; }
  STRATA_INLINE RepackedPanel block(const uint8_t* start, int64_t index) const {
    return {.block = start + index * kBlockBytes};
  }

 private:
  const uint8_t* data_;
  int64_t panel_bytes_;
};

struct Discard {
  STRATA_INLINE void group(auto...) {}
};

template <class Type>
void repack(const Matrix& w, int64_t first, int64_t last, uint8_t* repacked) {
  using Decoder = typename Repacked<Type>::Decoder;
  InPlace<Type> source(w, last);
  uint8_t* target = repacked + Repacked<Type>::bytes(first, w.cols);
  for (int64_t panel = first / kLanes; panel < divide_up(last, kLanes); ++panel) {
    for (int64_t index = 0; index < w.cols / Type::kWeights; ++index) {
      FilePanel block = source.block(source.start(panel), index);
      if constexpr (std::is_same_v<Decoder, Type>) {
        Discard nothing;
        Type::decode(CopyingPanel{.source = block, .target = target}, nothing);
      } else {
        typename Decoder::Writer writer = {.next = target};
        Type::look_up(block, writer);
      }
      target += Repacked<Type>::kBlockBytes;
    }
  }
}

}  // namespace strata
