#include "cpu/quantized/products.h"

#include <vector>

namespace specdec::quantized {
namespace {

constexpr Index kThreadedProducts = 1 << 16;
constexpr Index kLeastTaskWeights = 1 << 18;  // since a task starts with nothing prefetched
constexpr Index kUnitPanels = 2;              // of a task, since some paths take panels in pairs

Index units_of(const Weight& weight) { return ceil_div(weight.columns, kUnitPanels * kPanel); }

// Each round has a task for each thread and takes half of what is left, so the tasks are few and yet the
// threads end together.
std::vector<Index> cut_into_tasks(Index units, Index least, int threads) {
  std::vector<Index> cuts{0};
  for (Index done = 0; done < units; done = cuts.back()) {
    const Index left = units - done;
    const Index share = threads == 1 || left < 2 * least * threads ? left : round_up(left / 2, threads);
    for (Index i = 1; i <= threads; ++i) cuts.push_back(done + i * share / threads);
  }
  return cuts;
}

}  // namespace

Index Products::round_row(const float* inputs, Index depth, Index row, Index rows) const {
  kernels.quantize_input(inputs, depth, &groups_[row], rows);
  const Index first = row * most_residuals_;
  return kernels.find_residuals(inputs, depth, &groups_[row], rows, &residual_values_[first],
                                &residuals_[first]);
}

const Residual* Products::sort_residuals(const Index* counts, Index rows) const {
  Residual* end = residuals_.get();
  for (Index row = 0; row < rows; ++row) {
    for (Index i = 0; i < counts[row]; ++i, ++end) {
      *end = residuals_[row * most_residuals_ + i];
      end->row = row;
    }
  }
  std::sort(residuals_.get(), end, [](const Residual& a, const Residual& b) { return a.group < b.group; });
  end->group = -1;
  return residuals_.get();
}

void Products::multiply(const Inputs& x, const Weight* first, const Weight* end,
                        const Destination& out) const {
  Index units = 0;
  for (const Weight* weight = first; weight < end; ++weight) units += units_of(*weight);
  const Index unit_weights = kUnitPanels * kPanel * first->depth;
  const int threads = x.rows * units * unit_weights < kThreadedProducts ? 1 : threads_;
  const std::vector<Index> cuts = cut_into_tasks(units, ceil_div(kLeastTaskWeights, unit_weights), threads);

  compute::for_each_task(static_cast<Index>(cuts.size()) - 1, threads, [&](Index task, int) {
    Range wanted{cuts[task], cuts[task + 1]};
    Destination part = out;
    for (const Weight* weight = first; wanted.end > 0; part = beside(part, *weight++)) {
      const Range panels{greater(0, wanted.begin * kUnitPanels),
                         lesser(ceil_div(weight->columns, kPanel), wanted.end * kUnitPanels)};
      if (panels.begin < panels.end) kernels.multiply(x, *weight, panels, part);
      wanted = {wanted.begin - units_of(*weight), wanted.end - units_of(*weight)};
    }
  });
}

void linear(const void* x, Index rows, Dtype dtype, const Weight& weight, void* out, Path path, int threads) {
  const Products products(path, threads, rows, weight.depth);
  for_each_slab(rows, [&](Range slab) {
    void* const first = static_cast<char*>(out) + slab.begin * weight.columns * size_of(dtype);
    products.run(slab, {{weight}, 1}, {first, weight.columns, dtype, false}, [&](Index row, float* inputs) {
      products.kernels.widen(static_cast<const char*>(x) + row * weight.depth * size_of(dtype), dtype,
                             weight.depth, inputs);
    });
  });
}

}  // namespace specdec::quantized
