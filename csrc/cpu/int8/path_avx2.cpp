#include "cpu/compute/vec_avx2.h"
// The tiles are written in terms of the vector type above.
#include "cpu/int8/tile_rows.h"

namespace specdec::int8 {
namespace {

// Pairs of products are summed in 16 bits, which the raised codes would overflow. So each weight is lowered
// again, and hands its sign to the input.
struct Signs {
  static constexpr int kRows = 4, kStreams = 1;
  using Sums = __v8si;
  struct Weights {
    __m256i values, sizes;
  };
  static Sums start(std::int32_t) { return Sums{}; }
  static Weights read(const std::uint8_t* from) {
    const __m256i raised = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
    const __m256i values = _mm256_xor_si256(raised, _mm256_set1_epi8(-128));
    return {values, _mm256_abs_epi8(values)};
  }
  static Sums accumulate(const Weights& weights, std::int32_t codes, Sums sums) {
    const __m256i inputs = _mm256_sign_epi8(_mm256_set1_epi32(codes), weights.values);
    const __m256i pairs = _mm256_maddubs_epi16(weights.sizes, inputs);
    sums += (Sums)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
    __asm__ volatile("" : "+x"(sums));  // or GCC starts all of a step's products at once, and spills the sums
    return sums;
  }
  static Vec finish(Sums sums) { return _mm256_cvtepi32_ps((__m256i)sums); }
};

}  // namespace

Kernels avx2_kernels() { return kernels_for<Signs>(); }

}  // namespace specdec::int8
