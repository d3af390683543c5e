// Shares out a linear layer. One thread sums each output, so the cuts made here cannot change its bits.
#include "cpu/compute/workers.h"

namespace specdec::compute {
namespace {

constexpr Index kThreadedProducts = 1 << 16;
constexpr Index kThreadedPacking = 1 << 16;

// The size of the parts when `total` is cut evenly into a multiple of `multiple` parts of at most `most`.
Index part_size(Index total, Index most, Index unit, Index multiple) {
  return round_up(ceil_div(total, round_up(ceil_div(total, most), multiple)), unit);
}

Range part(Index index, Index size, Index total) { return {index * size, lesser((index + 1) * size, total)}; }

// From here on, repacking the weights pays. That is later where the dot kernel is near the peak: with
// AVX-512's registers, and either nothing to widen or, as on AMD's processors, pipes to spare for it.
Index tall_rows(Dtype dtype, Path path) {
  const bool widens = dtype == Dtype::Float16 || (dtype == Dtype::BFloat16 && path != Path::Avx512Bf16);
  return path >= Path::Avx512 && (!widens || is_amd()) ? 192 : 64;
}

void multiply_slab(const Linear& op, const LinearKernel& kernel, int threads) {
  const Scratch packed(kernel.packed_floats(op));
  for_each_task(ceil_div(op.rows, kRowUnit), op.rows * op.depth < kThreadedPacking ? 1 : threads,
                [&](Index task, int) { kernel.pack(op, part(task, kRowUnit, op.rows), packed.part()); });

  const Index width = part_size(op.columns, kernel.most_columns, kernel.column_unit, threads);
  const Index across = ceil_div(op.columns, width);
  const Index height = part_size(op.rows, kernel.most_rows, kRowUnit, greater(1, threads / across));
  const Scratch scratch(kernel.scratch_floats(lesser(height, op.rows)), threads);
  for_each_task(ceil_div(op.rows, height) * across, threads, [&](Index task, int thread) {
    kernel.multiply(op, packed.part(), part(task / across, height, op.rows),
                    part(task % across, width, op.columns), scratch.part(thread));
  });
}

}  // namespace

void linear(const Linear& op, Dtype dtype, Path path, int threads) {
  const Kernels all = kernels(path, dtype);
  if (op.columns == 0) return;
  if (op.rows * op.columns * op.depth < kThreadedProducts) threads = 1;
  for (Index row = 0; row < op.rows; row += kSlabRows) {
    Linear slab = op;
    slab.x = static_cast<const char*>(op.x) + row * op.depth * all.element_size;
    slab.out = static_cast<char*>(op.out) + row * op.columns * all.element_size;
    slab.rows = lesser(kSlabRows, op.rows - row);
    const LinearKernel& contiguous = slab.rows < tall_rows(dtype, path) ? all.linear : all.tall_linear;
    multiply_slab(slab, op.depth_stride == 1 ? contiguous : all.transposed_linear, threads);
  }
}

}  // namespace specdec::compute
