// Decoders for the block types whose codes are bit fields. Each lane decodes a row of its own.
//
// `decode(in, out)` reads a block from a panel (panel.h), and calls out.group(quad, scale) or
// out.group(quad, scale, low) for each of its groups in turn (dot.h). quad(i) gives the codes of quad i.
#pragma once

#include "dot.h"
#include "panel.h"

namespace strata {

// The byte that each 4-bit code stands for, repeated as `pick_bytes` needs it.
template <class Type>
inline Words levels;

template <class Type, class Level>
void set_levels(Level level) {
  using Bytes = Vector<uint8_t, 4 * kLanes>;
  levels<Type> = Words(generate<Bytes>([&](int i) { return level(i % 16) + Type::kArithmetic.bias; }));
}

// For the types whose codebook is 16 levels.
template <class Type>
struct Leveled {
  static void set_codebook(const int8_t* book) {
    set_levels<Type>([book](int code) { return book[code]; });
  }
  static STRATA_INLINE Words level(Words codes) { return pick_bytes(levels<Type>, codes); }
};

// Quad i of 32 weights in 16 bytes, where the low nibbles come first.
STRATA_INLINE Words nibble_quad(const Four& codes, int i) { return nibbles(codes[i % 4], i / 4); }

// The same with a fifth bit for each weight. The product moves four bits to their four bytes.
STRATA_INLINE Words five_bit_quad(const Four& codes, Words fifths, int i) {
  return nibble_quad(codes, i) | ((fifths >> 4 * i & 15) * 0x02040810 & 0x10101010);
}

// A scale of the K-quants and I-quants: the block's, times the group's integer step.
STRATA_INLINE Floats stepped(Floats scale, Words step) { return scale * to_floats(Ints(step)); }

struct Q2_0 {
  static constexpr int kId = 42, kWeights = 64, kBytes = 18;
  static constexpr Arithmetic kArithmetic = {.group = 64, .bias = 1, .largest = 2, .dealt = true};

  static STRATA_INLINE void decode(auto in, auto& out) {
    Four codes = in.words(2);
    out.group([&](int i) STRATA_INLINED { return fields(codes[i / 4], i % 4 * 2, 3); }, half_at(in, 0));
  }
};

struct Q4_0 {
  static constexpr int kId = 2, kWeights = 32, kBytes = 18;
  static constexpr Arithmetic kArithmetic = {.group = 32, .bias = 8, .largest = 8};

  static STRATA_INLINE void decode(auto in, auto& out) {
    Four codes = in.words(2);
    out.group([&](int i) STRATA_INLINED { return nibble_quad(codes, i); }, half_at(in, 0));
  }
};

struct Q4_1 {
  static constexpr int kId = 3, kWeights = 32, kBytes = 20;
  static constexpr Arithmetic kArithmetic = {.group = 32, .largest = 15, .has_lows = true};

  static STRATA_INLINE void decode(auto in, auto& out) {
    Four codes = in.words(4);
    out.group([&](int i) STRATA_INLINED { return nibble_quad(codes, i); }, half_at(in, 0), half_at(in, 2));
  }
};

struct Q5_0 {
  static constexpr int kId = 6, kWeights = 32, kBytes = 22;
  static constexpr Arithmetic kArithmetic = {.group = 32, .bias = 16, .largest = 16};

  static STRATA_INLINE void decode(auto in, auto& out) {
    Words fifths = word_at(in, 2);
    Four codes = in.words(6);
    out.group([&](int i) STRATA_INLINED { return five_bit_quad(codes, fifths, i); }, half_at(in, 0));
  }
};

struct Q5_1 {
  static constexpr int kId = 7, kWeights = 32, kBytes = 24;
  static constexpr Arithmetic kArithmetic = {.group = 32, .largest = 31, .has_lows = true};

  static STRATA_INLINE void decode(auto in, auto& out) {
    Words fifths = word_at(in, 4);
    Four codes = in.words(8);
    auto quad = [&](int i) STRATA_INLINED { return five_bit_quad(codes, fifths, i); };
    out.group(quad, half_at(in, 0), half_at(in, 2));
  }
};

struct Q8_0 {
  static constexpr int kId = 8, kWeights = 32, kBytes = 34;
  static constexpr Arithmetic kArithmetic = {.group = 32, .bias = 128, .largest = 128};

  static STRATA_INLINE void decode(auto in, auto& out) {
    auto codes = words_at<8>(in, 2);
    out.group([&](int i) STRATA_INLINED { return codes[i] ^ 128 * kEachByte; }, half_at(in, 0));
  }
};

// Quad i of group g among 128 weights in 32 bytes, where each 32 weights have their own two bits.
STRATA_INLINE Words crumb_quad(const std::array<Words, 8>& codes, int g, int i, int to = 0) {
  return move_fields(codes[g % 2 * 4 + i], g / 2 * 2, to, 3);
}

struct Q2_K {
  static constexpr int kId = 10, kWeights = 256, kBytes = 84;
  static constexpr Arithmetic kArithmetic = {.group = 16, .largest = 3, .has_lows = true};

  static STRATA_INLINE void decode(auto in, auto& out) {
    Four steps = in.words(0);
    Floats scale = half_at(in, 80), low = -half_at(in, 82);
    STRATA_ROLLED for (int half = 0; half < 2; ++half) {
      auto codes = words_at<8>(in, 16 + 32 * half);
      STRATA_UNROLL for (int g = 0; g < 8; ++g) {
        Words both = steps[2 * half + g / 4] >> g % 4 * 8;
        auto quad = [&](int i) STRATA_INLINED { return crumb_quad(codes, g, i); };
        out.group(quad, stepped(scale, both & 15), stepped(low, both >> 4 & 15));
      }
    }
  }
};

struct Q3_K {
  static constexpr int kId = 11, kWeights = 256, kBytes = 110;
  static constexpr Arithmetic kArithmetic = {.group = 16, .bias = 4, .largest = 4};

  static STRATA_INLINE void decode(auto in, auto& out) {
    auto thirds = words_at<8>(in, 0);
    auto steps = words_at<3>(in, 96);  // two words of their lower four bits, and one of their upper two
    Floats scale = half_at(in, 108);
    STRATA_ROLLED for (int half = 0; half < 2; ++half) {
      auto codes = words_at<8>(in, 32 + 32 * half);
      STRATA_UNROLL for (int g = 0; g < 8; ++g) {
        auto quad = [&](int i) STRATA_INLINED {
          return crumb_quad(codes, g, i) | move_fields(thirds[g % 2 * 4 + i], g / 2, 2, 1);
        };
        Words four_steps = nibbles(steps[g / 4], 0) | move_fields(steps[2], g / 4 * 2, 4, 3);
        out.group(quad, stepped(scale, byte_at(four_steps, g % 4) - 32));
      }
      STRATA_UNROLL for (Words& word : thirds) word >>= 4;
      STRATA_UNROLL for (Words& word : steps) word >>= 4;
    }
  }
};

// Q4_K and Q5_K, which has a fifth bit for each weight before the other four.
template <int Id, bool Fifths>
struct KNibbles {
  static constexpr int kId = Id, kWeights = 256, kBytes = Fifths ? 176 : 144;
  static constexpr Arithmetic kArithmetic = {.group = 32, .largest = Fifths ? 31 : 15, .has_lows = true};

  static STRATA_INLINE void decode(auto in, auto& out) {
    Four head = in.words(0);  // the scale and the low, then six bits of step for each of them and each group
    Floats scale = to_floats(low_halves(head[0])), low = -to_floats(low_halves(head[0] >> 16));
    // Groups 0 to 3 have theirs in one byte. A later one has four bits in the last word, and two on top of
    // that byte.
    auto step = [&](int of_low, int g) STRATA_INLINED {
      Words first = head[1 + of_low];
      return byte_at(g < 4 ? fields(first, 0, 63) : nibbles(head[3], of_low) | move_fields(first, 6, 4, 3),
                     g % 4);
    };
    std::array<Words, 8> fifths = {};
    if constexpr (Fifths) fifths = words_at<8>(in, 16);
    STRATA_UNROLL for (int pair = 0; pair < 4; ++pair) {
      auto codes = words_at<8>(in, kBytes - 128 + 32 * pair);
      STRATA_UNROLL for (int g = 2 * pair; g < 2 * pair + 2; ++g) {
        auto quad = [&](int i)
                        STRATA_INLINED { return nibbles(codes[i], g % 2) | move_fields(fifths[i], g, 4, 1); };
        out.group(quad, stepped(scale, step(0, g)), stepped(low, step(1, g)));
      }
    }
  }
};
using Q4_K = KNibbles<12, false>;
using Q5_K = KNibbles<13, true>;

struct Q6_K {
  static constexpr int kId = 14, kWeights = 256, kBytes = 210;
  static constexpr Arithmetic kArithmetic = {.group = 16, .bias = 32, .largest = 32};

  static STRATA_INLINE void decode(auto in, auto& out) {
    Four steps = in.words(192);
    Floats scale = half_at(in, 208);
    STRATA_ROLLED for (int half = 0; half < 2; ++half) {
      auto lower = words_at<16>(in, 64 * half);
      auto upper = words_at<8>(in, 128 + 32 * half);
      STRATA_UNROLL for (int g = 0; g < 8; ++g) {
        auto quad = [&](int i) STRATA_INLINED {
          return nibbles(lower[g % 4 * 4 + i], g / 4) | crumb_quad(upper, g, i, 4);
        };
        out.group(quad, stepped(scale, signed_byte_at(steps[2 * half + g / 4], g % 4)));
      }
    }
  }
};

struct IQ4_NL : Leveled<IQ4_NL> {
  static constexpr int kId = 20, kWeights = 32, kBytes = 18;
  static constexpr Arithmetic kArithmetic = Q8_0::kArithmetic;

  static STRATA_INLINE void decode(auto in, auto& out) {
    Four codes = in.words(2);
    out.group([&](int i) STRATA_INLINED { return level(nibble_quad(codes, i)); }, half_at(in, 0));
  }
};

struct IQ4_XS : Leveled<IQ4_XS> {
  static constexpr int kId = 23, kWeights = 256, kBytes = 136;
  static constexpr Arithmetic kArithmetic = Q8_0::kArithmetic;

  static STRATA_INLINE void decode(auto in, auto& out) {
    Words head = word_at(in, 0), lower = word_at(in, 4), upper = head >> 12;  // bits of the steps
    Floats scale = to_floats(low_halves(head));
    STRATA_ROLLED for (int g = 0; g < 8; ++g) {
      Four codes = in.words(8 + 16 * g);
      auto quad = [&](int i) STRATA_INLINED { return level(nibble_quad(codes, i)); };
      out.group(quad, stepped(scale, ((lower & 15) | (upper & 48)) - 32));
      lower >>= 4;
      upper >>= 2;
    }
  }
};

// The levels of both 4-bit floats are doubled, which makes them integers.
struct MXFP4 : Leveled<MXFP4> {
  static constexpr int kId = 39, kWeights = 32, kBytes = 17;
  static constexpr Arithmetic kArithmetic = {.group = 32, .bias = 12, .largest = 12};

  static STRATA_INLINE void decode(auto in, auto& out) {
    Words exponent = int8_at(in, 0) & 255;
    Floats scale = Floats(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);
    Four codes = in.words(1);
    out.group([&](int i) STRATA_INLINED { return level(nibble_quad(codes, i)); }, scale);
  }
};

struct NVFP4 : Leveled<NVFP4> {
  static constexpr int kId = 40, kWeights = 64, kBytes = 36;
  static constexpr Arithmetic kArithmetic = {.group = 16, .bias = 12, .largest = 12, .eighths = 4};

  static STRATA_INLINE void decode(auto in, auto& out) {
    Words scales = word_at(in, 0);
    auto codes = words_at<8>(in, 4);
    STRATA_UNROLL for (int g = 0; g < 4; ++g) {
      auto quad = [&](int i) STRATA_INLINED { return level(nibbles(codes[2 * g + i % 2], i / 2)); };
      Words scale = byte_at(scales, g);
      out.group(quad, scale == 127 ? Floats{} : e4m3_magnitude(scale));
    }
  }
};

}  // namespace strata
