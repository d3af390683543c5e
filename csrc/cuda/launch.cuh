// Launching without the <<<>>> syntax, so that a host compiler can build these sources for the tests.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "cuda/ops.h"

namespace specdec::cuda {

constexpr size_t kParameterBytes = 4096;  // what every toolkit and driver can pass to a kernel

template <typename T>
__host__ __device__ constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

inline void check(cudaError_t status, const char* what) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA error in ") + what + ": " + cudaGetErrorString(status));
  }
}

inline int multiprocessors() {
  int device = 0, count = 0;
  check(cudaGetDevice(&device), "cudaGetDevice");
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device), "cudaDeviceGetAttribute");
  return count;
}

// Kernels stride over whatever work lies beyond the grid's limits in x and z.
struct Grid {
  int64_t x;
  int y = 1;
  int64_t z = 1;
};

template <typename... Parameters>
void launch(const char* name, void (*kernel)(Parameters...), Grid grid, int threads, Stream stream,
            const Parameters&... arguments) {
  static_assert((sizeof(Parameters) + ...) + 8 * sizeof...(Parameters) <= kParameterBytes);
  if (grid.x == 0 || grid.z == 0) return;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(std::min<int64_t>(grid.x, 1 << 20), grid.y, std::min<int64_t>(grid.z, 65535));
  config.blockDim = dim3(threads);
  config.stream = reinterpret_cast<cudaStream_t>(stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...), name);
}

// Calls `run` with a value of the type that is `bytes` wide.
template <typename Run>
void with_integer(int bytes, Run run) {
  switch (bytes) {
    case 1: return run(uint8_t{});
    case 2: return run(uint16_t{});
    case 4: return run(uint32_t{});
    case 8: return run(uint64_t{});
    default: throw std::invalid_argument("no access is " + std::to_string(bytes) + " bytes wide");
  }
}

template <typename Run>
void with_unit(int bytes, Run run) {
  if (bytes == sizeof(uint4)) return run(uint4{});
  with_integer(bytes, run);
}

// An address that arrives as an integer would otherwise be accessed by the slower generic instructions.
template <typename T>
__device__ __forceinline__ T* global(Address address) {
  return static_cast<T*>(__cvta_global_to_generic(address));
}

}  // namespace specdec::cuda
