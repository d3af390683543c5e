// Shares out products and the work on their rows. One thread sums each output, so no cut changes its bits.
#pragma once

#include <algorithm>

#include "cpu/compute/workers.h"
#include "cpu/quantized/kernels.h"

namespace specdec::quantized {

// Calls body(rows) on nearly equal ranges of up to kSlabRows rows.
template <class Body>
void for_each_slab(Index rows, const Body& body) {
  const Index slabs = ceil_div(rows, kSlabRows);
  for (Index i = 0; i < slabs; ++i) body(Range{i * rows / slabs, (i + 1) * rows / slabs});
}

class Products {
 public:
  // For slabs of `rows` inputs of up to `depth` values.
  Products(Path path, int threads, Index rows, Index depth)
      : kernels(quantized::kernels(path)),
        threads_(threads),
        inputs_(2 * depth, threads),
        most_residuals_(ceil_div(depth, kGroup * kOutlierRatio)),
        groups_(new Group[lesser(rows, kSlabRows) * ceil_div(depth, kGroup)]),
        residual_values_(new Group[lesser(rows, kSlabRows) * most_residuals_]),
        residuals_(new Residual[lesser(rows, kSlabRows) * most_residuals_ + 1]) {}

  const Kernels kernels;

  // Calls body(row, scratch), where scratch has room for two rows of inputs.
  template <class Body>
  void for_each_row(Range rows, Index width, const Body& body) const {
    const Index count = rows.end - rows.begin;
    const int threads = count * width < kThreadedValues ? 1 : threads_;
    const Index size = greater(1, ceil_div(count, 4 * threads));
    compute::for_each_task(ceil_div(count, size), threads, [&](Index task, int thread) {
      const Index first = rows.begin + task * size;
      for (Index row = first; row < lesser(first + size, rows.end); ++row) body(row, inputs_.part(thread));
    });
  }

  // Multiplies the rows of a slab, which fill(row, inputs) writes, by each of the weights.
  template <class Fill>
  void run(Range slab, const Projections& projections, Destination out, const Fill& fill) const {
    const Index depth = projections.weights[0].depth, rows = slab.end - slab.begin;
    const Weight* const end = projections.weights + projections.count;
    for (const Weight *first = projections.weights, *next; first < end; first = next) {
      // Weights that take the inputs in the same order share one rounding of them.
      const std::int32_t* const order = first->order;
      next = std::find_if(first, end, [&](const Weight& weight) { return weight.order != order; });
      Index counts[kSlabRows];
      for_each_row(slab, depth, [&](Index row, float* inputs) {
        fill(row, inputs);
        for (Index i = 0; order && i < depth; ++i) inputs[depth + i] = inputs[order[i]];
        counts[row - slab.begin] = round_row(order ? inputs + depth : inputs, depth, row - slab.begin, rows);
      });
      multiply({groups_.get(), rows, sort_residuals(counts, rows)}, first, next, out);
      for (const Weight* weight = first; weight < next; ++weight) out = beside(out, *weight);
    }
  }

 private:
  static constexpr Index kThreadedValues = 1 << 13;

  static Destination beside(Destination out, const Weight& weight) {
    out.data = static_cast<char*>(out.data) + weight.columns * size_of(out.dtype);
    return out;
  }

  // Returns the number of the row's residuals.
  Index round_row(const float* inputs, Index depth, Index row, Index rows) const;
  const Residual* sort_residuals(const Index* counts, Index rows) const;
  void multiply(const Inputs& x, const Weight* first, const Weight* end, const Destination& out) const;

  const int threads_;
  const compute::Scratch inputs_;
  const Index most_residuals_;  // of a row
  const std::unique_ptr<Group[]> groups_, residual_values_;
  const std::unique_ptr<Residual[]> residuals_;
};

}  // namespace specdec::quantized
