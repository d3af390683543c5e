#include "cpu/compute/vec_avx512.h"
// The tiles are written in terms of the vector type above.
#include "cpu/compute/tile_table.h"

namespace specdec::compute {
namespace {

// Two bf16 elements to a lane, multiplied and summed in fp32 by one instruction. It reads subnormals as zero.
struct Paired {
  using Element = BFloat16;
  static constexpr Index kStep = 2 * kLanes;
  static constexpr bool kShifts = true;
  static Vec read(const BFloat16* from) { return _mm512_loadu_ps(from); }
  static Vec read_part(const BFloat16* from, Index count, Index place) {
    const auto mask = static_cast<__mmask32>(((Index{1} << count) - 1) << place);
    return _mm512_castsi512_ps(_mm512_maskz_loadu_epi16(mask, from - place));
  }
  static Vec accumulate(Vec a, Vec b, Vec total) { return _mm512_dpbf16_ps(total, (__m512bh)a, (__m512bh)b); }
};

}  // namespace

Kernels avx512_bf16_kernels() { return kernels_for<Paired>(); }

}  // namespace specdec::compute
