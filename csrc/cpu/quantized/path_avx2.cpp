#include "cpu/compute/vec_avx2.h"
// The tiles are written in terms of the vector type above.
#include "cpu/quantized/tile_pairs.h"
#include "cpu/quantized/tile_table.h"

namespace specdec::quantized {
namespace {

struct Avx2 {
  using Words = __v8su;
  using Shorts = __v16hi;
  using Ints = __v8si;
  static Shorts multiply_unsigned(Words codes, std::int32_t inputs) {
    return (Shorts)_mm256_maddubs_epi16((__m256i)codes, _mm256_set1_epi32(inputs));
  }
  static Shorts multiply_signed(Words codes, std::int32_t inputs) {
    const __m256i signed_inputs = _mm256_sign_epi8(_mm256_set1_epi32(inputs), (__m256i)codes);
    return (Shorts)_mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)codes), signed_inputs);
  }
  static Ints add_pairs(Shorts sums) { return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)); }
  static Vec widen(const std::int8_t* from) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
  }
};

template <int Bits>
using Dot = Pairs<Avx2, Bits>;

}  // namespace

Kernels avx2_kernels() { return kernels_for<Dot>(); }

}  // namespace specdec::quantized
