// A thread owns the same few elements of every row and runs all the steps on them, so threads share nothing.
#include "cuda/table.cuh"

namespace specdec::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kLoads = 4;  // elements per thread
constexpr int64_t kTile = kThreads * kLoads;

struct Step {
  uint32_t destination, source : 31, swap : 1;
};

struct Program {
  static constexpr int kSteps = 128;

  Step steps[kSteps];
  int size;
};

template <typename Unit>
__global__ void __launch_bounds__(kThreads)
    move_rows_kernel(const Table table, const Program program, const int64_t slots) {
  const Geometry g = table.geometry(blockIdx.y);
  const int64_t elements = g.heads * slots * g.columns;
  for (int64_t first = blockIdx.x * kTile + threadIdx.x; first < elements; first += gridDim.x * kTile) {
    Address addresses[kLoads];  // in row 0
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int64_t element = first + i * kThreads, line = element / g.columns;
      addresses[i] = table.addresses[blockIdx.y] + line / slots * g.head_stride + line % slots * g.slot_stride +
                     element % g.columns * g.column_stride;
    }
    const auto at = [&](int i, int64_t row) { return global<Unit>(addresses[i] + row * g.row_stride); };

    for (int n = 0; n < program.size; ++n) {
      const Step step = program.steps[n];
      Unit incoming[kLoads] = {}, outgoing[kLoads] = {};
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (first + i * kThreads >= elements) continue;
        incoming[i] = *at(i, step.source);
        if (step.swap) outgoing[i] = *at(i, step.destination);
      }
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (first + i * kThreads >= elements) continue;
        *at(i, step.destination) = incoming[i];
        if (step.swap) *at(i, step.source) = outgoing[i];
      }
    }
  }
}

}  // namespace

void move_rows(Stream stream, const Tensors& tensors, int64_t slots, const Steps& steps) {
  for_each_table(tensors, [&](const Table& table) {
    int64_t elements = 0;
    for (int i = 0; i < table.size; ++i) {
      elements = std::max(elements, table.geometry(i).heads * slots * table.geometry(i).columns);
    }
    const Grid grid = {ceil_div(elements, kTile), table.size};
    // Steps that overflow a program go in further launches, which the stream keeps in order.
    for (size_t next = 0; next < steps.size();) {
      Program program = {};
      for (; next < steps.size() && program.size < Program::kSteps; ++next) {
        const auto [destination, source, swap] = steps[next];
        program.steps[program.size++] = {static_cast<uint32_t>(destination), static_cast<uint32_t>(source), swap};
      }
      with_unit(tensors.unit, [&](auto unit) {
        launch("move_rows", move_rows_kernel<decltype(unit)>, grid, kThreads, stream, table, program, slots);
      });
    }
  });
}

}  // namespace specdec::cuda
