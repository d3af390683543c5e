// How the 32 codes of a column's group lie in `Bits` words of four bytes.
//
// A step is four codes, a byte for each. The first `Bits` steps are the low bits of the words' bytes. The
// spare high bits of those bytes, laid end to end, make the other steps.
#pragma once

#include "cpu/compute/tile_common.h"
#include "cpu/quantized/kernels.h"

namespace specdec::quantized {
namespace {

using namespace compute;

constexpr int kSteps = kGroup / 4;
constexpr Index kWordBytes = 4 * kPanel;  // of the same word of all of a panel's columns

constexpr std::uint32_t low_bits(Index count) { return ((1u << count) - 1) * 0x01010101u; }

// Calls body(step, word, shift, mask) for each piece of a step: `word >> shift & mask`.
template <int Bits, class Body>
SPECDEC_INLINE inline void for_each_piece(const Body& body) {
  constexpr int kSpare = 8 - Bits;
  SPECDEC_UNROLL
  for (int word = 0; word < Bits; ++word) {
    body(word, word, 0, low_bits(Bits));
    SPECDEC_UNROLL
    for (int extra = 0; extra < kSpare; ++extra) {
      const Index ahead = word * kSpare - extra * Bits;  // of the word's spare bits, over the step's bits
      const Index begin = greater(0, ahead), end = lesser(Bits, ahead + kSpare);
      if (begin < end) body(Bits + extra, word, Bits - ahead, low_bits(end - begin) << begin);
    }
  }
}

// `Words` is a word, or a vector with one for each of several columns.
template <int Bits, class Words>
SPECDEC_INLINE inline void read_steps(const std::uint8_t* from, Words (&steps)[kSteps]) {
  SPECDEC_UNROLL
  for (Words& step : steps) step = Words{};
  for_each_piece<Bits>([&](int step, int word, int shift, std::uint32_t mask) SPECDEC_INLINE {
    Words words;
    std::memcpy(&words, from + word * kWordBytes, sizeof words);
    steps[step] |= words >> shift & mask;
  });
}

template <int Bits>
inline void write_steps(const std::uint32_t (&steps)[kSteps], std::uint8_t* to) {
  std::uint32_t words[Bits] = {};
  for_each_piece<Bits>([&](int step, int word, int shift, std::uint32_t mask)
                           SPECDEC_INLINE { words[word] |= (steps[step] & mask) << shift; });
  for (int word = 0; word < Bits; ++word) std::memcpy(to + word * kWordBytes, &words[word], 4);
}

// Calls body(Constant<bits>()).
template <class Body>
inline void with_bits(Index bits, const Body& body) {
  if (bits == 4) return body(Constant<4>());
  if (bits == 5) return body(Constant<5>());
  if (bits == 6) return body(Constant<6>());
  body(Constant<8>());
}

}  // namespace
}  // namespace specdec::quantized
