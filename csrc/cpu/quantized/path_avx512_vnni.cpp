#include "cpu/compute/vec_avx512.h"
// The tiles are written in terms of the vector type above.
#include "cpu/quantized/tile_table.h"

namespace specdec::quantized {
namespace {

// One instruction multiplies four unsigned bytes by four signed ones and adds the products to a lane.
template <int Bits>
struct Dot {
  static constexpr int kVectors = 2, kRows = 4;

  struct Codes {
    __v16su steps[kSteps];
  };

  SPECDEC_INLINE static Codes read(const std::uint8_t* from) {
    Codes codes;
    read_steps<Bits>(from, codes.steps);
    return codes;
  }

  static Vec widen(const std::int8_t* from) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_epi8(from)));
  }

  template <int Begin, int End, int Rows, class Start>
  SPECDEC_INLINE static void sum(const Codes (&codes)[kVectors], const Group* x, const Start& start,
                                 Vec (&to)[Rows][kVectors]) {
    __v16si sums[Rows]
                [kVectors];  // with __m512i, GCC copies each sum to another register and back at every step
    for_each_cell<Rows, kVectors>([&](int i, int j) SPECDEC_INLINE { sums[i][j] = __v16si{} + start(i); });
    SPECDEC_UNROLL
    for (int step = Begin; step < End; ++step) {
      for_each_cell<Rows, kVectors>([&](int i, int j) SPECDEC_INLINE {
        const __m512i inputs = _mm512_set1_epi32(four_codes(x[i], step));
        sums[i][j] = (__v16si)_mm512_dpbusd_epi32((__m512i)sums[i][j], (__m512i)codes[j].steps[step], inputs);
        __asm__ volatile("" : "+v"(sums[i][j]));  // or GCC finishes one sum before it starts the next
      });
    }
    for_each_cell<Rows, kVectors>([&](int i, int j)
                                      SPECDEC_INLINE { to[i][j] = _mm512_cvtepi32_ps((__m512i)sums[i][j]); });
  }
};

}  // namespace

Kernels avx512_vnni_kernels() { return kernels_for<Dot>(); }

}  // namespace specdec::quantized
