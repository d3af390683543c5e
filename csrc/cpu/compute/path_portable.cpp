#include "cpu/compute/vec_portable.h"
// The tiles are written in terms of the vector type above.
#include "cpu/compute/tile_table.h"

namespace specdec::compute {

Kernels portable_kernels(Dtype dtype) { return widened_kernels(dtype); }

}  // namespace specdec::compute
