// Shares out products and the work on their rows. One thread sums each output, so no cut changes its bits.
#pragma once

#include "cpu/compute/workers.h"
#include "cpu/int8/kernels.h"

namespace specdec::int8 {

class Products {
 public:
  // For up to `rows` inputs of up to `depth` values.
  Products(Path path, int threads, Index rows, Index depth)
      : kernels(int8::kernels(path)),
        threads_(threads),
        rows_(depth, threads),
        groups_(new Group[rows * ceil_div(depth, kGroup)]) {}

  const Kernels kernels;

  // Calls body(row, scratch), where scratch has room for a row of inputs.
  template <class Body>
  void for_each_row(Index rows, Index width, const Body& body) const {
    const int threads = rows * width < kThreadedValues ? 1 : threads_;
    const Index size = greater(1, ceil_div(rows, 4 * threads));
    compute::for_each_task(ceil_div(rows, size), threads, [&](Index task, int thread) {
      for (Index row = task * size; row < lesser((task + 1) * size, rows); ++row)
        body(row, rows_.part(thread));
    });
  }

  // Multiplies the rows that fill(row, inputs) writes by each of the weights.
  template <class Fill>
  void run(Index rows, const Projections& projections, const Destination& out, const Fill& fill) const {
    const Index depth = projections.weights[0].depth;
    for_each_row(rows, depth, [&](Index row, float* inputs) {
      fill(row, inputs);
      kernels.quantize_input(inputs, depth, &groups_[row * ceil_div(depth, kGroup)]);
    });
    if (rows) multiply(rows, projections, out);
  }

 private:
  static constexpr Index kThreadedValues = 1 << 13;

  void multiply(Index rows, const Projections& projections, const Destination& out) const;

  const int threads_;
  const compute::Scratch rows_;
  const std::unique_ptr<Group[]> groups_;
};

}  // namespace specdec::int8
