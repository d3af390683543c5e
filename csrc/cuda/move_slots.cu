// The in-place move. A block owns a stripe of the columns of one (tensor, row, head) along the whole sequence, so
// no two blocks share a byte, and walks it a tile at a time in the direction that never overwrites an unread slot.
#include "cuda/table.cuh"

namespace specdec::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kLoads = 8;             // in flight per thread
constexpr int kWidestStripe = 256;    // bytes
constexpr int kNarrowestStripe = 64;  // one DRAM access
constexpr int kBusyBlocks = 4;        // per multiprocessor
constexpr int kResidentBlocks = 7;    // per multiprocessor; nvcc would otherwise spend the registers on five

struct Plan {
  Address address;
  int64_t rows;
  int width, start;
};

// One thread's share of a stripe: one column, of every `pitch`-th slot of a walk from the `offset`-th on.
struct Lane {
  Address column;
  int64_t slot_stride;
  int offset, pitch;
  bool active;  // idle threads must still reach the barriers
};

// Fills `count` output slots: first, first + kStep, and so on. Each source lies further along the walk than its
// slot, so a tile's stores can only hit the sources of this and earlier tiles, and one barrier per tile is enough.
template <typename Unit, int kStep>
__device__ __forceinline__ void walk(const Lane& lane, const int* sources, int start, int first, int count) {
  const int tile = kLoads * lane.pitch, mine = lane.active ? count : 0;
  const auto source = [&](int n) { return n < mine ? sources[first + kStep * n] : -1; };

  int from[kLoads];
#pragma unroll
  for (int i = 0; i < kLoads; ++i) from[i] = source(lane.offset + i * lane.pitch);
  for (int done = 0; done < count; done += tile) {
    Unit values[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      values[i] = Unit{};
      if (from[i] >= 0) values[i] = *global<Unit>(lane.column + from[i] * lane.slot_stride);
    }
    // The next tile's sources are fetched now, so that its loads need not wait for them.
#pragma unroll
    for (int i = 0; i < kLoads; ++i) from[i] = source(done + tile + lane.offset + i * lane.pitch);
    __syncthreads();  // the tile is read
    Address target = lane.column + (start + first + kStep * int64_t{done + lane.offset}) * lane.slot_stride;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (done + lane.offset + i * lane.pitch < mine) *global<Unit>(target) = values[i];
      target += kStep * lane.pitch * lane.slot_stride;
    }
  }
}

template <typename Unit>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    move_slots_kernel(const Table table, const Plan plan, const int stripe_columns) {
  for (int64_t row = blockIdx.z; row < plan.rows; row += gridDim.z) {
    const int* bounds = global<const int>(plan.address) + row * (2 + int64_t{plan.width});
    const int right_end = bounds[0], left_begin = bounds[1];
    if (right_end == 0 && left_begin == plan.width) continue;  // most rounds leave some rows in place

    const Geometry g = table.geometry(blockIdx.y);
    const int64_t stripes = ceil_div<int64_t>(g.columns, stripe_columns);
    const int lanes = static_cast<int>(ceil_div(g.columns, stripes));
    const int thread = threadIdx.x, offset = thread / lanes, pitch = kThreads / lanes;
    for (int64_t job = blockIdx.x; job < g.heads * stripes; job += gridDim.x) {
      const int64_t head = job / stripes, column = job % stripes * lanes + thread % lanes;
      const Address address =
          table.addresses[blockIdx.y] + row * g.row_stride + head * g.head_stride + column * g.column_stride;
      const Lane lane = {address, g.slot_stride, offset, pitch, offset < pitch && column < g.columns};
      // The two walks touch disjoint slots: those before right_end, and those from left_begin on.
      walk<Unit, -1>(lane, bounds + 2, plan.start, right_end - 1, right_end);
      walk<Unit, +1>(lane, bounds + 2, plan.start, left_begin, plan.width - left_begin);
    }
  }
}

struct Jobs {
  int64_t total, most;  // in a row, over the tensors
};

Jobs count_jobs(const Table& table, int stripe_columns) {
  Jobs jobs = {0, 0};
  for (int i = 0; i < table.size; ++i) {
    const Geometry& g = table.geometry(i);
    const int64_t count = g.heads * ceil_div<int64_t>(g.columns, stripe_columns);
    jobs = {jobs.total + count, std::max(jobs.most, count)};
  }
  return jobs;
}

}  // namespace

void move_slots(Stream stream, const Tensors& tensors, Address plan, int64_t rows, int width, int start) {
  if (width == 0) return;
  const int enough = kBusyBlocks * multiprocessors();
  for_each_table(tensors, [&](const Table& table) {
    with_unit(tensors.unit, [&](auto unit) {
      // A sequence cannot be split between blocks, so only narrower stripes can occupy an idle device.
      int columns = std::min(kWidestStripe / tensors.unit, kThreads);
      while (columns * tensors.unit > kNarrowestStripe && rows * count_jobs(table, columns).total < enough) {
        columns /= 2;
      }
      const Grid grid = {count_jobs(table, columns).most, table.size, rows};
      launch("move_slots", move_slots_kernel<decltype(unit)>, grid, kThreads, stream, table,
             Plan{plan, rows, width, start}, columns);
    });
  });
}

}  // namespace specdec::cuda
