#include "cpu/compute/vec_avx512.h"
// The tiles are written in terms of the vector type above.
#include "cpu/quantized/tile_pairs.h"
#include "cpu/quantized/tile_table.h"

namespace specdec::quantized {
namespace {

struct Avx512 {
  using Words = __v16su;
  using Shorts = __v32hi;
  using Ints = __v16si;
  static Shorts multiply_unsigned(Words codes, std::int32_t inputs) {
    return (Shorts)_mm512_maddubs_epi16((__m512i)codes, _mm512_set1_epi32(inputs));
  }
  static Shorts multiply_signed(Words codes, std::int32_t inputs) {
    const __m512i same = _mm512_set1_epi32(inputs);
    const __m512i signed_inputs =
        _mm512_mask_sub_epi8(same, _mm512_movepi8_mask((__m512i)codes), __m512i{}, same);
    return (Shorts)_mm512_maddubs_epi16(_mm512_abs_epi8((__m512i)codes), signed_inputs);
  }
  static Ints add_pairs(Shorts sums) { return (Ints)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(1)); }
  static Vec widen(const std::int8_t* from) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_epi8(from)));
  }
};

template <int Bits>
using Dot = Pairs<Avx512, Bits>;

}  // namespace

Kernels avx512_kernels() { return kernels_for<Dot>(); }

}  // namespace specdec::quantized
