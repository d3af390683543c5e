// Runs a launch on the host. A CUDA thread is a fiber that yields only at a barrier, which is far cheaper than an OS
// thread and makes every run alike. ThreadSanitizer is told of no order between fibers but that of the barriers.
// Even and odd blocks run on two OS threads with no order between them, so neighbours that share a byte race too.
// This file is built without sanitizers, as its own state is shared between fibers.
#include <ucontext.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <thread>

#include "cuda_runtime.h"

extern "C" {
[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void* __tsan_create_fiber(unsigned flags);
[[gnu::weak]] void __tsan_switch_to_fiber(void* fiber, unsigned flags);
[[gnu::weak]] void __tsan_acquire(void* address);
[[gnu::weak]] void __tsan_release(void* address);

// The tests read and set this through ctypes.
struct {
  int64_t multiprocessors;
  int64_t most_blocks;   // a lower limit makes a kernel stride over its work
  int64_t failing_call;  // this many runtime calls succeed before one fails; -1 for all
  int64_t launches, blocks, stream;
} device_state;
}

__thread dim3 threadIdx, blockIdx, gridDim;

namespace {

constexpr int kReturned = 0;  // in place of a barrier's line
constexpr unsigned kNoSync = 1;

struct Context {
  ucontext_t registers;
  void* fiber = nullptr;

  void switch_to(Context& other) {
    if (__tsan_switch_to_fiber) __tsan_switch_to_fiber(other.fiber, kNoSync);
    swapcontext(&registers, &other.registers);
  }
};

struct Thread {
  Context context;
  int line;
  alignas(16) char stack[1 << 16];
};

struct Multiprocessor {
  std::deque<Thread> threads;
  Context scheduler;
  const std::function<void()>* kernel;
  // Barriers alternate between two clocks, lest a thread that resumes late hear from one already at the next.
  char clocks[2];
  int phase = 0;

  void arrive() {
    if (__tsan_release) __tsan_release(&clocks[phase]);
  }
  void resume() {
    if (__tsan_acquire) __tsan_acquire(&clocks[!phase]);
  }
  void run(dim3 grid, unsigned size, uint64_t first_block);
};

Multiprocessor multiprocessors[2];
__thread Multiprocessor* current;

uint64_t blocks(dim3 grid) { return uint64_t{grid.x} * grid.y * grid.z; }

void run_thread() {
  current->resume();
  for (;;) {
    (*current->kernel)();
    device_barrier(kReturned);  // the next block reuses the shared memory
  }
}

void Multiprocessor::run(dim3 grid, unsigned size, uint64_t first_block) {
  current = this;
  gridDim = grid;
  if (__tsan_get_current_fiber) scheduler.fiber = __tsan_get_current_fiber();
  while (threads.size() < size) {
    Thread& thread = threads.emplace_back();
    if (__tsan_create_fiber) thread.context.fiber = __tsan_create_fiber(0);
  }
  for (unsigned i = 0; i < size; ++i) {
    ucontext_t& registers = threads[i].context.registers;
    getcontext(&registers);
    registers.uc_stack = {threads[i].stack, 0, sizeof threads[i].stack};
    makecontext(&registers, run_thread, 0);
  }

  arrive();
  phase = !phase;
  for (uint64_t block = first_block; block < blocks(grid); block += 2) {
    blockIdx = dim3(block % grid.x, block / grid.x % grid.y, block / grid.x / grid.y);
    do {
      for (unsigned i = 0; i < size; ++i) {
        threadIdx = dim3(i, 0, 0);
        scheduler.switch_to(threads[i].context);
        if (threads[i].line != threads[0].line) {
          std::fprintf(stderr, "divergent barrier: lines %d and %d\n", threads[0].line, threads[i].line);
          std::abort();
        }
      }
      phase = !phase;
    } while (threads[0].line != kReturned);
  }
  resume();
}

cudaError_t status() { return device_state.failing_call-- == 0 ? cudaErrorUnknown : cudaSuccess; }

}  // namespace

void device_barrier(int line) {
  Thread& thread = current->threads[threadIdx.x];
  thread.line = line;
  current->arrive();
  thread.context.switch_to(current->scheduler);
  current->resume();
}

cudaError_t device_launch(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  dim3 grid = config.gridDim;
  const unsigned size = config.blockDim.x;
  if (!blocks(grid) || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535 || size < 1 || size > 1024) {
    return cudaErrorInvalidConfiguration;
  }
  if (const cudaError_t error = status()) return error;
  device_state.launches += 1;
  device_state.blocks += blocks(grid);
  device_state.stream = reinterpret_cast<int64_t>(config.stream);
  if (grid.x > device_state.most_blocks) grid.x = device_state.most_blocks;
  if (grid.z > device_state.most_blocks) grid.z = device_state.most_blocks;

  std::deque<std::thread> workers;
  for (uint64_t i = 0; i < 2 && i < blocks(grid); ++i) {
    multiprocessors[i].kernel = &thread;
    workers.emplace_back(&Multiprocessor::run, &multiprocessors[i], grid, size, i);
  }
  for (std::thread& worker : workers) worker.join();
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInvalidConfiguration ? "invalid configuration" : "injected failure";
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return status();
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = device_state.multiprocessors;
  return status();
}
