#pragma once

#include <cuda_runtime.h>

namespace specdec::cuda {

template <typename T>
struct Scan {
  T before;  // of the threads with a lower index
  T total;
};

// Combines one value from each thread of a block. Every thread must call it, and may call it again at once: each
// array is rewritten only after a barrier that follows its last read.
template <int kThreads, typename T, typename Combine>
__device__ __forceinline__ Scan<T> block_scan(T value, T identity, Combine combine) {
  constexpr int kGroup = 16, kGroups = kThreads / kGroup;
  static_assert(kThreads % kGroup == 0);
  __shared__ T values[kGroups][kGroup + 1];  // padded, so that the groups start in different banks
  __shared__ T totals[kGroups];
  const int thread = threadIdx.x, group = thread / kGroup, member = thread % kGroup;

  values[group][member] = value;
  __syncthreads();  // the values are written
  if (thread < kGroups) {
    T running = identity;
    for (int i = 0; i < kGroup; ++i) {
      const T next = values[thread][i];
      values[thread][i] = running;
      running = combine(running, next);
    }
    totals[thread] = running;
  }
  __syncthreads();  // the groups are scanned
  Scan<T> scan = {identity, identity};
  for (int i = 0; i < kGroups; ++i) {
    if (i == group) scan.before = combine(scan.total, values[group][member]);
    scan.total = combine(scan.total, totals[i]);
  }
  return scan;
}

}  // namespace specdec::cuda
