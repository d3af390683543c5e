// The integer part of a product, for x86 without VNNI, where bytes are multiplied in pairs into 16 bits.
#pragma once

#include "cpu/quantized/tile_product.h"

namespace specdec::quantized {
namespace {

// Sums stay in 16 bits for as many steps as cannot overflow.
template <class Isa, int Bits>
struct Pairs : Isa {
  // Half groups of 6 bits leave AVX2 the registers for a second vector.
  static constexpr int kVectors = kPanelVectors == 1 || Bits == 6 ? 2 : 1, kRows = 2;
  static constexpr int kRun = kSteps >> (Bits - 4);

  struct Codes {
    typename Isa::Words steps[kSteps];
  };

  SPECDEC_INLINE static Codes read(const std::uint8_t* from) {
    Codes codes;
    read_steps<Bits>(from, codes.steps);
    return codes;
  }

  template <int Begin, int End, int Rows, class Start>
  SPECDEC_INLINE static void sum(const Codes (&codes)[kVectors], const Group* x, const Start& start,
                                 Vec (&to)[Rows][kVectors]) {
    typename Isa::Shorts shorts[Rows][kVectors];
    typename Isa::Ints ints[Rows][kVectors];
    for_each_cell<Rows, kVectors>([&](int i, int j)
                                      SPECDEC_INLINE { ints[i][j] = typename Isa::Ints{} + start(i); });
    SPECDEC_UNROLL
    for (int step = Begin; step < End; ++step) {
      for_each_cell<Rows, kVectors>([&](int i, int j) SPECDEC_INLINE {
        const auto products = Isa::multiply_unsigned(codes[j].steps[step], four_codes(x[i], step));
        shorts[i][j] = step % kRun ? shorts[i][j] + products : products;
        __asm__ volatile("" : "+v"(shorts[i][j]));  // or GCC starts all the products at once, and spills them
        if ((step + 1) % kRun == 0) ints[i][j] += Isa::add_pairs(shorts[i][j]);
      });
    }
    for_each_cell<Rows, kVectors>(
        [&](int i, int j) SPECDEC_INLINE { to[i][j] = __builtin_convertvector(ints[i][j], Vec); });
  }
};

// One pair of 8-bit codes could overflow. So each is centred, and hands its sign to the input. Sizes and
// signs would fill the registers, so they are made again for each few rows.
template <class Isa>
struct Pairs<Isa, 8> : Isa {
  static constexpr int kVectors = 2, kRows = 4;
  using Codes = const std::uint8_t*;

  static Codes read(const std::uint8_t* from) { return from; }

  template <int Begin, int End, int Rows, class Start>
  SPECDEC_INLINE static void sum(const Codes (&codes)[kVectors], const Group* x, const Start& start,
                                 Vec (&to)[Rows][kVectors]) {
    typename Isa::Ints ints[Rows][kVectors];
    for_each_cell<Rows, kVectors>([&](int i, int j) SPECDEC_INLINE {
      ints[i][j] = typename Isa::Ints{} + (start(i) - centring_start<8>(x[i]));
    });
    SPECDEC_ROLLED
    for (int step = Begin; step < End; ++step) {
      typename Isa::Words centred[kVectors];
      for_each_cell<Rows, kVectors>([&](int i, int j) SPECDEC_INLINE {
        if (i == 0) {
          std::memcpy(&centred[j], codes[j] + step * kWordBytes, sizeof centred[j]);
          centred[j] ^= 0x80808080u;
        }
        ints[i][j] += Isa::add_pairs(Isa::multiply_signed(centred[j], four_codes(x[i], step)));
        __asm__ volatile("" : "+v"(ints[i][j]));
      });
    }
    for_each_cell<Rows, kVectors>(
        [&](int i, int j) SPECDEC_INLINE { to[i][j] = __builtin_convertvector(ints[i][j], Vec); });
  }
};

}  // namespace
}  // namespace specdec::quantized
