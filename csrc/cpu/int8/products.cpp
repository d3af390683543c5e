#include "cpu/int8/products.h"

#include <algorithm>

namespace specdec::int8 {
namespace {

constexpr Index kThreadedProducts = 1 << 16;
constexpr Index kTileRows = 24;        // which every path's tiles divide
constexpr Index kTaskBytes = 1 << 20;  // of weights, so that a slow thread holds the others up only briefly

}  // namespace

void Products::multiply(Index rows, const Projections& projections, const Destination& out) const {
  const Weight* const weights = projections.weights;
  Index panels = 0;
  for (Index i = 0; i < projections.count; ++i) panels += ceil_div(weights[i].columns, kPanel);
  const Index bytes = panels * kPanel * weights[0].depth;
  const int threads = rows * bytes < kThreadedProducts ? 1 : threads_;
  const Index across = lesser(panels, round_up(ceil_div(bytes, kTaskBytes), threads));
  const Index down = ceil_div(rows, compute::kMostRows);
  const Index height = round_up(ceil_div(rows, down), kTileRows);

  compute::for_each_task(down * across, threads, [&](Index task, int) {
    const Range some{task / across * height, lesser((task / across + 1) * height, rows)};
    Range wanted{task % across * panels / across, (task % across + 1) * panels / across};
    Destination part = out;
    for (const Weight* weight = weights; wanted.end > 0; ++weight) {
      const Index own = ceil_div(weight->columns, kPanel);
      kernels.multiply(groups_.get(), some, *weight, {greater(0, wanted.begin), lesser(own, wanted.end)},
                       part);
      wanted = {wanted.begin - own, wanted.end - own};
      part.data = static_cast<char*>(part.data) + weight->columns * size_of(out.dtype);
    }
  });
}

void linear(const void* x, Index rows, Dtype dtype, const Weight& weight, void* out, Path path, int threads) {
  const Products products(path, threads, rows, weight.depth);
  products.run(rows, {{weight}, 1}, {out, weight.columns, dtype, false}, [&](Index row, float* inputs) {
    products.kernels.widen(static_cast<const char*>(x) + row * weight.depth * size_of(dtype), dtype,
                           weight.depth, inputs);
  });
}

void quantize(const void* matrix, Dtype dtype, const Weight& weight, Path path, int threads) {
  const Products products(path, threads, 0, weight.depth);
  const Index depth = weight.depth, panel_bytes = round_up(depth, kGroup) * kPanel;
  products.for_each_row(ceil_div(weight.columns, kPanel), panel_bytes, [&](Index panel, float* values) {
    std::fill_n(weight.codes + panel * panel_bytes, panel_bytes, 128);
    for (Index column = panel * kPanel; column < lesser((panel + 1) * kPanel, weight.columns); ++column) {
      products.kernels.widen(static_cast<const char*>(matrix) + column * depth * size_of(dtype), dtype, depth,
                             values);
      products.kernels.quantize_column(values, weight, column);
    }
  });
}

}  // namespace specdec::int8
