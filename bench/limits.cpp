// What binds a product: reading memory, and multiplying. bench/limits.py builds this.
#include <immintrin.h>

#include <cstdint>

// Each thread reads its share as four streams, which memory serves faster than one.
extern "C" void read_bytes(const char* data, std::int64_t bytes, int threads) {
  const std::int64_t length =
      bytes / threads / 4 / 64 * 64 - 4160;  // so that they fall on different cache sets
#pragma omp parallel for num_threads(threads)
  for (int thread = 0; thread < threads; ++thread) {
    for (std::int64_t at = 0; at < length; at += 64) {
      for (int stream = 0; stream < 4; ++stream) {
        const char* const line = data + (4 * thread + stream) * length + at;
        _mm_prefetch(line + 4096, _MM_HINT_T1);
        static_cast<void>(*static_cast<const volatile char*>(line));
      }
    }
  }
}

// Multiplies and adds in registers, with a path's instructions. Returns the number of products.
extern "C" std::int64_t multiply(int loop, std::int64_t steps, int threads) {
#define REPEAT(code)                                \
  for (std::int64_t step = 0; step < steps; ++step) \
  asm volatile(".irp i,0,1,2,3,4,5,6,7,8,9,10,11,12\n" code "\n.endr" ::: "memory")
#pragma omp parallel num_threads(threads)
  {
    _mm256_zeroall();
    if (loop == 0) REPEAT("vfmadd231ps %%ymm14, %%ymm15, %%ymm\\i");
    if (loop == 1) REPEAT("vfmadd231ps %%zmm14, %%zmm15, %%zmm\\i");
    if (loop == 2) REPEAT("vdpbf16ps %%zmm14, %%zmm15, %%zmm\\i");
    if (loop == 3) REPEAT("vpmaddubsw %%ymm14, %%ymm15, %%ymm13\nvpaddw %%ymm13, %%ymm\\i, %%ymm\\i");
    if (loop == 4) REPEAT("vpmaddubsw %%zmm14, %%zmm15, %%zmm13\nvpaddw %%zmm13, %%zmm\\i, %%zmm\\i");
    if (loop == 5) REPEAT("vpdpbusd %%zmm14, %%zmm15, %%zmm\\i");
    _mm256_zeroupper();
  }
  constexpr int kProducts[] = {8, 16, 32, 32, 64, 64};
  return threads * steps * 13 * kProducts[loop];
}
