// Gathers a path's kernels.
#pragma once

#include "cpu/compute/tile_attention.h"
#include "cpu/compute/tile_dot.h"
#include "cpu/compute/tile_layer.h"
#include "cpu/compute/tile_panel.h"
#include "cpu/compute/tile_state.h"
#include "cpu/compute/tile_tall.h"

namespace specdec::compute {
namespace {

template <class Format>
Kernels kernels_for() {
  using T = typename Format::Element;
  return {sizeof(T), DotLinear<Format>::kKernel, TallLinear<Format>::kKernel, PanelLinear<T>::kKernel,
          BlockAttention<Format>::kKernel, kStateKernel<T>, LayerSteps<T>::kernel()};
}

inline Kernels widened_kernels(Dtype dtype) {
  if (dtype == Dtype::BFloat16) return kernels_for<Widened<BFloat16>>();
  if (dtype == Dtype::Float16) return kernels_for<Widened<Float16>>();
  return kernels_for<Widened<float>>();
}

}  // namespace
}  // namespace specdec::compute
