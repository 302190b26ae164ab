// Decoders for the I-quants, and the form that they are repacked to, which needs no codebook.
//
// `look_up(in, out)` calls out.begin(scale), and then out.part(codes, first_step, second_step) for each 32
// weights, with four code words (grid.h) and a step for each 16.
#pragma once

#include "block_types.h"
#include "grid.h"

namespace strata {

template <class Type>
inline Grid<Type::kEntries, Type::kWidth> grid;

// Turns code words into what the other decoders give.
template <class Type, class Out>
struct ToGroups {
  Out& out;
  Floats scale = {};

  STRATA_INLINE void begin(Halves bits) { scale = to_floats(bits); }
  STRATA_INLINE void part(const Four& codes, Words first_step, Words second_step) {
    auto quad = [&](int i) STRATA_INLINED { return pick_bytes(levels<Type>, nibbles(codes[i / 2], i % 2)); };
    out.group(quad, stepped(scale, first_step));
    if constexpr (Type::kArithmetic.group == 16) {
      out.group([&](int i) STRATA_INLINED { return quad(4 + i); }, stepped(scale, second_step));
    }
  }
};

// A block as its scale and eight parts, each of code words and then a byte for each step. The types of
// three levels leave a bit of each nibble free, so three of their words carry the fourth.
template <class Type>
struct CodeWords {
  static constexpr Arithmetic kArithmetic = Type::kArithmetic;
  static constexpr int kWords = Type::kWidth == 8 ? 3 : 4, kSteps = 32 / kArithmetic.group;
  static constexpr int kPartBytes = 4 * kWords + kSteps;
  static constexpr int kWeights = 256, kBytes = 2 + 8 * kPartBytes;
  static constexpr uint32_t kEachNibble = 0x11111111;

  struct Writer {
    uint8_t* next;

    STRATA_INLINE void begin(Halves scale) { put(scale); }
    STRATA_INLINE void part(Four codes, Words first_step, Words second_step) {
      if constexpr (kWords == 3) {
        codes[0] |= (codes[3] & kEachNibble) << 2;
        codes[1] |= (codes[3] & 2 * kEachNibble) << 1;
        codes[2] |= (codes[3] & 8 * kEachNibble) >> 1;
      }
      STRATA_UNROLL for (int i = 0; i < kWords; ++i) put(codes[i]);
      put(low_bytes(first_step));
      if constexpr (kSteps == 2) put(low_bytes(second_step));
    }
    STRATA_INLINE void put(auto field) {
      store(next, field);
      next += sizeof field;
    }
  };

  static STRATA_INLINE void decode(RepackedPanel in, auto& out) {
    ToGroups<Type, decltype(out)> groups = {.out = out};
    groups.begin(half_bits_at(in, 0));
    STRATA_ROLLED for (int at = 2; at < kBytes; at += kPartBytes) {
      auto [a, b, c] = words_at<3>(in, at);
      Words d = kWords == 4
                    ? word_at(in, at + 12)
                    : (a >> 2 & kEachNibble) | (b >> 1 & 2 * kEachNibble) | (c << 1 & 8 * kEachNibble);
      groups.part({a, b, c, d}, int8_at(in, at + 4 * kWords), int8_at(in, at + kPartBytes - 1));
    }
  }
};

// A block is its scale and then words. From those, a type gives `indices(words, p, i)`, the entries 2i and
// 2i + 1 of part p, and `finish(words, p, ranks, out)`, which adds the part's signs and steps.
template <class Type>
struct GridType {
  static constexpr int kWeights = 256, kWordsAt = 2;
  using Repacked = CodeWords<Type>;

  static int level(int magnitude, bool negative) { return negative ? -magnitude : magnitude; }
  static STRATA_INLINE Halves scale(auto in, const Words*) { return half_bits_at(in, 0); }

  static void set_codebook(const int8_t* book) {
    std::array<int, 8> by_rank = grid<Type>.set(book);
    int ranks = Type::kWidth == 8 ? 4 : 8;
    set_levels<Type>([&](int code) { return Type::level(by_rank[code % ranks], code >= 8); });
  }

  static STRATA_INLINE void look_up(auto in, auto& out) {
    constexpr int kPairs = 16 / Type::kWidth;
    auto words = words_at<(Type::kBytes - Type::kWordsAt) / 4>(in, Type::kWordsAt);
    // All the indices are stored before any is read: to load a part of a recent store takes twice as long.
    Words indices[8][kPairs];
    STRATA_UNROLL for (int p = 0; p < 8; ++p) {
      STRATA_UNROLL for (int i = 0; i < kPairs; ++i) indices[p][i] = Type::indices(words.data(), p, i);
    }
    out.begin(Type::scale(in, words.data()));
    STRATA_ROLLED for (int p = 0; p < 8; ++p) {
      Four ranks;
      STRATA_UNROLL for (int i = 0; i < kPairs; ++i) grid<Type>.find(&indices[p][i], &ranks[i * 4 / kPairs]);
      Type::finish(words.data(), p, ranks, out);
    }
  }

  static STRATA_INLINE void decode(auto in, auto& out) {
    ToGroups<Type, decltype(out)> groups = {.out = out};
    look_up(in, groups);
  }
};

// Steps are odd numbers, stored without their last bit.
STRATA_INLINE Words odd_step(Words bits, uint32_t mask = 15) { return (bits & mask) << 1 | 1; }

// The upper bits of two indices, which lie `apart` at the bottom of `bits`, where they join the lower eight.
STRATA_INLINE Words upper_bits(Words bits, int apart, uint32_t mask) {
  return (bits & mask) << 8 | (bits & mask << apart) << (24 - apart);
}

constexpr Arithmetic grid_arithmetic(int group, int largest, int eighths) {
  return {.group = group, .bias = largest, .largest = largest, .eighths = eighths};
}

// Part p's byte of the two words that have one for each part. The bits above it are left.
STRATA_INLINE Words part_byte(const Words* two, int p) { return two[p / 4] >> p % 4 * 8; }

// Finishes a part from a word of four times seven signs, and a step.
STRATA_INLINE void finish_xxs(Four ranks, Words extra, auto& out) {
  Words step = odd_step(extra >> 28);
  out.part(with_signs(ranks, spread_signs(extra)), step, step);
}

struct IQ2_XXS : GridType<IQ2_XXS> {
  static constexpr int kId = 16, kBytes = 66, kEntries = 256, kWidth = 8;
  static constexpr Arithmetic kArithmetic = grid_arithmetic(32, 43, 1);

  static STRATA_INLINE Words indices(const Words* words, int p, int i) { return byte_pair(words[2 * p], i); }
  static STRATA_INLINE void finish(const Words* words, int p, Four ranks, auto& out) {
    finish_xxs(ranks, words[2 * p + 1], out);
  }
};

struct IQ2_XS : GridType<IQ2_XS> {
  static constexpr int kId = 17, kBytes = 74, kEntries = 512, kWidth = 8;
  static constexpr Arithmetic kArithmetic = grid_arithmetic(16, 43, 1);

  static STRATA_INLINE Words indices(const Words* words, int p, int i) {
    return words[2 * p + i] & 0x01ff01ff;
  }
  static STRATA_INLINE void finish(const Words* words, int p, Four ranks, auto& out) {
    Words mixed = (words[2 * p] >> 9 & 0x007f007f) | (words[2 * p + 1] >> 1 & 0x7f007f00);
    Words signs = with_parity(reorder_bytes(mixed, 0x03010200)), steps = part_byte(words + 16, p);
    out.part(with_signs(ranks, signs), odd_step(steps), odd_step(steps >> 4));
  }
};

struct IQ2_S : GridType<IQ2_S> {
  static constexpr int kId = 22, kBytes = 82, kEntries = 1024, kWidth = 8;
  static constexpr Arithmetic kArithmetic = grid_arithmetic(16, 43, 1);

  static STRATA_INLINE Words indices(const Words* words, int p, int i) {
    return byte_pair(words[p], i) | upper_bits(part_byte(words + 16, p) >> 4 * i, 2, 3);
  }
  static STRATA_INLINE void finish(const Words* words, int p, Four ranks, auto& out) {
    Words steps = part_byte(words + 18, p);
    out.part(with_signs(ranks, words[8 + p]), odd_step(steps), odd_step(steps >> 4));
  }
};

struct IQ3_XXS : GridType<IQ3_XXS> {
  static constexpr int kId = 18, kBytes = 98, kEntries = 256, kWidth = 4;
  static constexpr Arithmetic kArithmetic = grid_arithmetic(32, 31, 4);

  static STRATA_INLINE Words indices(const Words* words, int p, int i) {
    return byte_pair(words[2 * p + i / 2], i % 2);
  }
  static STRATA_INLINE void finish(const Words* words, int p, Four ranks, auto& out) {
    finish_xxs(ranks, words[16 + p], out);
  }
};

struct IQ3_S : GridType<IQ3_S> {
  static constexpr int kId = 21, kBytes = 110, kEntries = 512, kWidth = 4;
  static constexpr Arithmetic kArithmetic = grid_arithmetic(32, 15, 8);

  static STRATA_INLINE Words indices(const Words* words, int p, int i) {
    return byte_pair(words[2 * p + i / 2], i % 2) | upper_bits(part_byte(words + 16, p) >> 2 * i, 1, 1);
  }
  static STRATA_INLINE void finish(const Words* words, int p, Four ranks, auto& out) {
    Words step = odd_step(words[26] >> 4 * p);
    out.part(with_signs(ranks, words[18 + p]), step, step);
  }
};

// An IQ1 weight is -1, 0 or 1, moved an eighth up or down. The sign bit of its code says which.
template <class Type>
struct IQ1 : GridType<Type> {
  static constexpr int kEntries = 2048, kWidth = 8;

  static int level(int value, bool down) { return 8 * value + (down ? -1 : 1); }
  // Part p's 16 bits after the indices' lower bytes. The bits above them are left.
  static STRATA_INLINE Words extra(const Words* words, int p) { return words[8 + p / 2] >> p % 2 * 16; }
  static STRATA_INLINE Words downs(Words bits, int bit) {
    return Words(Ints(bits << (31 - bit)) >> 31) & kSignBits;
  }
};

struct IQ1_S : IQ1<IQ1_S> {
  static constexpr int kId = 19, kBytes = 50;
  static constexpr Arithmetic kArithmetic = grid_arithmetic(32, 9, 1);

  static STRATA_INLINE Words indices(const Words* words, int p, int i) {
    return byte_pair(words[p], i) | upper_bits(extra(words, p) >> 6 * i, 3, 7);
  }
  static STRATA_INLINE void finish(const Words* words, int p, Four codes, auto& out) {
    Words bits = extra(words, p), step = odd_step(bits >> 12, 7);
    STRATA_UNROLL for (Words& word : codes) word |= downs(bits, 15);
    out.part(codes, step, step);
  }
};

struct IQ1_M : IQ1<IQ1_M> {
  static constexpr int kId = 29, kBytes = 56, kWordsAt = 0;
  static constexpr Arithmetic kArithmetic = grid_arithmetic(16, 9, 1);

  // It is spread over the top nibbles of the four 16-bit words that hold the steps.
  static STRATA_INLINE Halves scale(auto, const Words* words) {
    auto byte = [](Words two) STRATA_INLINED { return (two >> 12 & 15) | (two >> 24 & 240); };
    return low_halves(byte(words[12]) | byte(words[13]) << 8);
  }
  static STRATA_INLINE Words indices(const Words* words, int p, int i) {
    return byte_pair(words[p], i) | upper_bits(extra(words, p) >> 8 * i, 4, 7);
  }
  static STRATA_INLINE void finish(const Words* words, int p, Four codes, auto& out) {
    Words steps = words[12 + p / 4] >> (p / 2 % 2 * 16 + p % 2 * 6);
    STRATA_UNROLL for (int i = 0; i < 4; ++i) codes[i] |= downs(extra(words, p), 4 * i + 3);
    out.part(codes, odd_step(steps, 7), odd_step(steps >> 3, 7));
  }
};

}  // namespace strata
