// The codebooks of the I-quants, whose entries are four or eight weights.
//
// An entry has at most eight distinct levels, so with its sign a weight is one of 16. A code word has eight
// such nibbles, each a level's rank and a sign: a quad in the low nibbles, and the next in the high.
#pragma once

#include <set>

#include "bytes.h"

namespace strata {

template <int Entries, int Width>
class Grid {
 public:
  // Returns the distinct levels, by rank.
  std::array<int, 8> set(const int8_t* book) {
    std::set<int> distinct(book, book + Entries * Width);
    for (int entry = 0; entry < Entries; ++entry) {
      uint32_t word = 0;
      for (int i = 0; i < Width; ++i) {
        uint32_t rank = std::distance(distinct.begin(), distinct.find(book[entry * Width + i]));
        word |= rank << (i % 4 * 8 + i / 4 * 4);
      }
      set_entry(entry, word);
    }
    std::array<int, 8> by_rank = {};
    std::copy(distinct.begin(), distinct.end(), by_rank.begin());
    return by_rank;
  }

  // Writes the ranks of the two entries whose indices each lane has in its halves: one code word, or two.
  STRATA_INLINE void find(const Words* indices, Words* ranks) const {
#if defined(__AVX512F__)
    Words found = Words(search<Entries>(folded_, __m512i(*indices)));
    if constexpr (Width == 4) {
      Words swap = (found ^ found >> 12) & 0xf0f0;
      ranks[0] = found ^ swap ^ swap << 12;
    } else {
      Words front = found & 0x33333333, back = found >> 2 & 0x33333333;
      ranks[0] = (front & 0xffff) | back << 16;
      ranks[1] = front >> 16 | (back & 0xffff0000);
    }
#else
    // On most processors a gather costs more than these loads.
    auto entry = [&](int lane, int half) STRATA_INLINED {
      size_t index = reinterpret_cast<const uint16_t*>(indices)[2 * lane + half];
      return words_[index + (Width == 4 ? half * Entries : 0)];
    };
    if constexpr (Width == 4) {
      ranks[0] = generate<Words>([&](int lane) STRATA_INLINED { return entry(lane, 0) | entry(lane, 1); });
    } else {
      ranks[0] = generate<Words>([&](int lane) STRATA_INLINED { return entry(lane, 0); });
      ranks[1] = generate<Words>([&](int lane) STRATA_INLINED { return entry(lane, 1); });
    }
#endif
  }

 private:
#if defined(__AVX512F__)
  // Folded into 16 bits, 64 entries fit two registers, and a few permutes cost far less than a gather.
  void set_entry(int entry, uint32_t word) { folded_[entry] = word | word >> (Width == 4 ? 12 : 14); }

  template <int N>
  static STRATA_INLINE __m512i search(const uint16_t* table, __m512i indices) {
    if constexpr (N == 64) {
      return _mm512_permutex2var_epi16(load<__m512i>(table), indices, load<__m512i>(table + 32));
    } else {
      return _mm512_mask_blend_epi16(_mm512_test_epi16_mask(indices, _mm512_set1_epi16(N / 2)),
                                     search<N / 2>(table, indices), search<N / 2>(table + N / 2, indices));
    }
  }

  alignas(64) uint16_t folded_[Entries];
#else
  // An entry of four is kept twice: for the low nibbles, and for the high.
  void set_entry(int entry, uint32_t word) {
    words_[entry] = word;
    if constexpr (Width == 4) words_[Entries + entry] = word << 4;
  }

  uint32_t words_[Entries * 8 / Width];
#endif
};

constexpr uint32_t kSignBits = 0x88888888;

// Gives code word i the eight signs in byte i of `signs`. A bit that is set carries into its nibble's top.
STRATA_INLINE Four with_signs(Four codes, Words signs) {
  constexpr uint32_t kOwnBit = 0x88442211;
  STRATA_UNROLL for (int i = 0; i < 4; ++i) {
    codes[i] |= ((reorder_bytes(signs, i * kEachByte) & kOwnBit) + (kSignBits - kOwnBit)) & kSignBits;
  }
  return codes;
}

// Seven signs in each byte get an eighth, which makes the count of minus signs even.
STRATA_INLINE Words with_parity(Words signs) {
  Words folded = signs ^ signs << 4;
  folded ^= folded << 2;
  return signs | ((folded ^ folded << 1) & 0x80808080);
}

// From four fields of seven signs to a byte of eight for each.
STRATA_INLINE Words spread_signs(Words packed) {
  Words pairs = (packed & 0x3fff) | (packed << 2 & 0x3fff0000);
  return with_parity((pairs & 0x007f007f) | (pairs << 1 & 0x7f007f00));
}

}  // namespace strata
