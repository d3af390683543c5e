// A block per row ranks the live slots from the right, which places each without knowing how many there are.
#include "cuda/launch.cuh"
#include "cuda/scan.cuh"

namespace specdec::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kRun = 8;  // consecutive slots per thread

__device__ __forceinline__ Scan<int> block_sum(int value) {
  return block_scan<kThreads>(value, 0, [](int a, int b) { return a + b; });
}

template <typename Keep>
__global__ void __launch_bounds__(kThreads) plan_slots_kernel(const PlanArguments a, const int64_t rows) {
  const int thread = threadIdx.x;
  for (int64_t row = blockIdx.x; row < rows; row += gridDim.x) {
    const Keep* keep = global<const Keep>(a.keep.address) + row * a.keep.row_stride;
    const int64_t* ids = global<const int64_t>(a.ids.address) + row * a.ids.row_stride;
    int* plan = global<int>(a.plan) + row * (2 + int64_t{a.width});
    int* sources = plan + 2;
    const auto output = [&](Address address, int w) -> int64_t& {
      return global<int64_t>(address)[row * a.width + w];
    };

    int live = 0, rightward = 0, leftward = 0;
    for (int end = a.slots; end > 0 && live < a.width; end -= kThreads * kRun) {
      const int last = end - 1 - thread * kRun;
      bool kept[kRun];
      int count = 0;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        kept[i] = last - i >= 0 && keep[(last - i) * a.keep.column_stride] != 0;
        count += kept[i];
      }
      const Scan<int> scan = block_sum(count);
      int w = a.width - 1 - live - scan.before;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (!kept[i] || w < 0) continue;
        const int source = last - i;
        sources[w] = source;
        if (a.packed_ids) output(a.packed_ids, w) = ids[source * a.ids.column_stride];
        rightward += source < a.start + w;
        leftward += source > a.start + w;
        --w;
      }
      live += scan.total;
    }

    const int padding = live < a.width ? a.width - live : 0;
    for (int w = thread; w < a.width; w += kThreads) {
      output(a.mask, w) = w >= padding;
      output(a.positions, w) = w >= padding ? w - padding : 0;
      if (w < padding) {
        sources[w] = -1;
        if (a.packed_ids) output(a.packed_ids, w) = a.pad_token_id;
      }
    }
    const int right_end = padding + block_sum(rightward).total;
    const int left_begin = a.width - block_sum(leftward).total;
    if (thread == 0) {
      plan[0] = right_end;
      plan[1] = left_begin;
    }
  }
}

}  // namespace

void plan_slots(Stream stream, int64_t rows, const PlanArguments& arguments) {
  with_integer(arguments.keep_size, [&](auto keep) {
    launch("plan_slots", plan_slots_kernel<decltype(keep)>, {rows}, kThreads, stream, arguments, rows);
  });
}

}  // namespace specdec::cuda
