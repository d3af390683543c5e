#include "cpu/compute/vec_portable.h"
// The tiles are written in terms of the vector type above.
#include "cpu/quantized/tile_table.h"

namespace specdec::quantized {
namespace {

// Plain dot products of 16-bit integers, which compilers turn into SSE2 or NEON.
template <int Bits>
struct Dot {
  static constexpr int kVectors = 1, kRows = 1;

  struct Codes {
    std::int16_t columns[kLanes][kGroup];
  };

  static Codes read(const std::uint8_t* from) {
    std::uint32_t steps[kLanes][kSteps];
    for (int lane = 0; lane < kLanes; ++lane) read_steps<Bits>(from + 4 * lane, steps[lane]);
    Codes codes;
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto* const bytes = reinterpret_cast<const std::uint8_t*>(steps[lane]);
      for (int k = 0; k < kGroup; ++k) codes.columns[lane][k] = bytes[k];
    }
    return codes;
  }

  static Vec widen(const std::int8_t* from) {
    return each([&](int lane) { return static_cast<float>(from[lane]); });
  }

  template <int Begin, int End, class Start>
  static void sum(const Codes (&codes)[1], const Group* x, const Start& start, Vec (&to)[1][1]) {
    to[0][0] = each([&](int lane) {
      std::int32_t total = start(0);
      SPECDEC_ROLLED  // or GCC unrolls it before it looks for dot products
          for (int k = 4 * Begin; k < 4 * End; ++k) total += codes[0].columns[lane][k] * x->codes[k];
      return static_cast<float>(total);
    });
  }
};

}  // namespace

Kernels portable_kernels() { return kernels_for<Dot>(); }

}  // namespace specdec::quantized
