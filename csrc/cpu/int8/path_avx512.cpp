#include "cpu/compute/vec_avx512.h"
// The tiles are written in terms of the vector type above.
#include "cpu/int8/tile_rows.h"

namespace specdec::int8 {
namespace {

// As on the AVX2 path, with a mask in place of the sign instruction that AVX-512 lacks.
struct Signs {
  static constexpr int kRows = 6, kStreams = 3;
  using Sums = __v16si;
  struct Weights {
    __m512i sizes;
    __mmask64 negative;
  };
  static Sums start(std::int32_t) { return Sums{}; }
  static Weights read(const std::uint8_t* from) {
    const __m512i values = _mm512_xor_si512(_mm512_loadu_si512(from), _mm512_set1_epi8(-128));
    return {_mm512_abs_epi8(values), _mm512_movepi8_mask(values)};
  }
  static Sums accumulate(const Weights& weights, std::int32_t codes, Sums sums) {
    const __m512i same = _mm512_set1_epi32(codes);
    const __m512i inputs = _mm512_mask_sub_epi8(same, weights.negative, _mm512_setzero_si512(), same);
    const __m512i pairs = _mm512_maddubs_epi16(weights.sizes, inputs);
    sums += (Sums)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
    __asm__ volatile("" : "+v"(sums));
    return sums;
  }
  static Vec finish(Sums sums) { return _mm512_cvtepi32_ps((__m512i)sums); }
};

}  // namespace

Kernels avx512_kernels() { return kernels_for<Signs>(); }

}  // namespace specdec::int8
