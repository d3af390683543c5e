// Threads and scratch memory for the drivers. No path may include this.
#pragma once

#include <memory>

#include "cpu/compute/kernels.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace specdec::compute {

// Calls body(task, thread). Pass torch's thread count or 1: any other size makes OpenMP rebuild the pool.
template <class Body>
void for_each_task(Index tasks, [[maybe_unused]] int threads, const Body& body) {
#ifdef _OPENMP
  if (threads > 1 && tasks > 1) {
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (Index task = 0; task < tasks; ++task) body(task, omp_get_thread_num());
    return;
  }
#endif
  for (Index task = 0; task < tasks; ++task) body(task, 0);
}

// Uninitialised floats in equal parts, each of which starts on a cache line.
class Scratch {
 public:
  explicit Scratch(Index floats, int parts = 1)
      : stride_(round_up(floats, kLine)), memory_(new float[stride_ * parts + kLine]) {}

  float* part(int index = 0) const {
    const Index past_line = reinterpret_cast<std::uintptr_t>(memory_.get()) / sizeof(float) % kLine;
    return memory_.get() + (kLine - past_line) + index * stride_;
  }

 private:
  static constexpr Index kLine = 16;
  Index stride_;
  std::unique_ptr<float[]> memory_;
};

}  // namespace specdec::compute
