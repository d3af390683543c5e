#include "cpu/compute/vec_avx512.h"
// The tiles are written in terms of the vector type above.
#include "cpu/int8/tile_rows.h"

namespace specdec::int8 {
namespace {

// One instruction multiplies four unsigned bytes by four signed ones and adds the products to a lane.
struct Quads {
  static constexpr int kRows = 8, kStreams = 3;
  using Sums = __v16si;  // with __m512i, GCC copies each sum to another register and back at every step
  using Weights = __m512i;
  static Sums start(std::int32_t offset) { return (Sums)_mm512_set1_epi32(offset); }
  static Weights read(const std::uint8_t* from) { return _mm512_loadu_si512(from); }
  static Sums accumulate(Weights weights, std::int32_t codes, Sums sums) {
    return (Sums)_mm512_dpbusd_epi32((__m512i)sums, weights, _mm512_set1_epi32(codes));
  }
  static Vec finish(Sums sums) { return _mm512_cvtepi32_ps((__m512i)sums); }
};

}  // namespace

Kernels avx512_vnni_kernels() { return kernels_for<Quads>(); }

}  // namespace specdec::int8
