// The table of a path's kernels.
#pragma once

#include "cpu/quantized/tile_rounding.h"
#include "cpu/quantized/tile_rows.h"

namespace specdec::quantized {
namespace {

template <template <int> class Dot>
Kernels kernels_for() {
  return {multiply<Dot>,  fit_groups,     encode_groups, widen_row, narrow_row,
          quantize_input, find_residuals, normalize,     rotate,    gate};
}

}  // namespace
}  // namespace specdec::quantized
