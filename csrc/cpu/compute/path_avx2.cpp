#include "cpu/compute/vec_avx2.h"
// The tiles are written in terms of the vector type above.
#include "cpu/compute/tile_table.h"

namespace specdec::compute {

Kernels avx2_kernels(Dtype dtype) { return widened_kernels(dtype); }

}  // namespace specdec::compute
