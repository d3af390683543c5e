// Realignment and sampling on the CPU. specdec_kernels/reference is the specification, and the Python ops
// have validated every argument. All strides are in bytes.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <vector>

namespace specdec::realign {

// An input with two strided dimensions.
struct Matrix {
  const char* data;
  int64_t row_stride, column_stride;

  template <typename T>
  T at(int64_t row, int64_t column) const {
    T value;  // a tensor over a foreign buffer need not be aligned
    std::memcpy(&value, data + row * row_stride + column * column_stride, sizeof(T));
    return value;
  }
};

// A [B, H, S, D] tensor whose slots are `columns` pieces of `unit` bytes. See specdec_kernels/strided.py.
struct CacheTensor {
  char* data;
  int64_t unit, heads, columns, row_stride, head_stride, slot_stride, column_stride;
};

// Contiguous outputs: the plan is [B, 2 + W] and the others [B, W]. `ids` may be null.
struct PlanOutputs {
  int32_t* plan;
  int64_t *mask, *positions, *ids;
};

struct RowStep {
  int64_t destination, source;
  bool swap;
};

// [B, K + 1, V] floats of `size` bytes, whose infinity has the bits `infinity`.
struct Logits {
  const char* data;
  std::array<int64_t, 3> shape, strides;
  int64_t size, infinity;
};

void plan_slots(Matrix keep, int64_t keep_size, int64_t rows, int64_t slots, int64_t width, int64_t start,
                Matrix ids, int64_t pad, PlanOutputs out, int threads);
void move_slots(const std::vector<CacheTensor>& kv, const int32_t* plan, int64_t rows, int64_t width,
                int64_t start, int threads);
void move_rows(const std::vector<CacheTensor>& kv, int64_t slots, const std::vector<RowStep>& steps, int threads);
void accept(const Logits& logits, Matrix draft, int64_t* lengths, int64_t* next_tokens, int threads);
// Fills contiguous [B, K + 1] tokens, but for the indices that it returns, where rounding decides the token.
std::vector<int64_t> gumbel_argmax(const Logits& scores, Matrix keys, Matrix greedy, int64_t* tokens, int threads);
// Both work in place on contiguous [rows, size] scores. The best token's mass is 2^bits.
void keep_top_k(float* scores, int64_t rows, int64_t size, const int64_t* counts, int threads);
void drop_tail(float* scores, int64_t rows, int64_t size, const float* shares, int bits, int threads);

// Runs body(0) to body(count - 1), which must not throw. `bytes` is about how much they touch in all: a small
// job is done before other threads would wake.
template <typename Body>
void for_each_task(int64_t count, [[maybe_unused]] int64_t bytes, [[maybe_unused]] int threads, Body body) {
#ifdef _OPENMP
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (count > 1 && bytes > (1 << 17))
#endif
  for (int64_t task = 0; task < count; ++task) body(task);
}

}  // namespace specdec::realign
