// Shares out the ops on recurrent state. One thread takes a head or a channel through all of a row's tokens.
#include <cstring>
#include <stdexcept>
#include <string>

#include "cpu/compute/workers.h"

namespace specdec::compute {
namespace {

constexpr Index kThreadedProducts = 1 << 16;

void check_table(const StateBatch& batch) {
  Index end = 0;
  for (Index i = 0; i < batch.rows; ++i) {
    const StateRow& row = batch.table[i];
    const Index fresh = row.fresh;
    if (fresh == 0) continue;
    if (row.first < end || row.first + fresh > batch.tokens || row.slot < 0 || row.slot >= batch.slots ||
        row.firm < 0 || row.firm > fresh || row.pending < 0 || (row.firm && row.pending) ||
        row.pending + fresh - row.firm > batch.depth) {
      throw std::invalid_argument("row " + std::to_string(i) +
                                  " of the batch names tokens, a slot or entries that the tensors lack");
    }
    end = row.first + fresh;
  }
}

}  // namespace

void convolve(const Convolution& op, Dtype dtype, Path path, int threads) {
  const StateKernel kernel = kernels(path, dtype).state;
  check_table(op.batch);
  if (op.batch.tokens * op.channels * op.width < kThreadedProducts) threads = 1;
  const Scratch scratch(2 * op.width * kChannelBlock, threads);
  for_each_task(ceil_div(op.channels, kChannelBlock), threads,
                [&](Index task, int thread) { kernel.convolve(op, task * kChannelBlock, scratch.part(thread)); });
}

void scan(const Scan& op, Path path, int threads) {
  const StateKernel kernel = kernels(path, Dtype::Float32).state;
  check_table(op.batch);
  const Index heads = op.shape.heads, matrix = op.shape.key_dim * op.shape.value_dim;
  if (op.batch.tokens * heads * matrix < kThreadedProducts) threads = 1;
  const Scratch scratch(matrix, threads);
  for_each_task(op.batch.rows * heads, threads, [&](Index task, int thread) {
    const StateRow& row = op.batch.table[task / heads];
    if (row.fresh) kernel.scan(op, row, task % heads, scratch.part(thread));
  });
}

void shift_states(const Rollback& op, Index length, Index bytes) {
  if (length * bytes == 0) return;
  for (Index task = 0; task < op.layers * op.rows; ++task) {
    const Kept& row = op.table[task % op.rows];
    const Index slot = task / op.rows * op.slots + row.slot;
    const Index fresh = lesser(row.count, length), old = length - fresh;
    char* state = static_cast<char*>(op.states) + slot * length * bytes;
    const char* journal = static_cast<const char*>(op.journals) + slot * op.depth * bytes;
    std::memmove(state, state + fresh * bytes, old * bytes);
    std::memcpy(state + old * bytes, journal + (row.count - fresh) * bytes, fresh * bytes);
  }
}

void replay_states(const Rollback& op, const ScanShape& shape, Path path, int threads) {
  const StateKernel kernel = kernels(path, Dtype::Float32).state;
  const Index floats = shape.heads * shape.key_dim * shape.value_dim;
  if (op.layers * op.rows * floats < kThreadedProducts) threads = 1;
  for_each_task(op.layers * op.rows * shape.heads, threads, [&](Index task, int) {
    const Kept& row = op.table[task / shape.heads % op.rows];
    const Index slot = task / shape.heads / op.rows * op.slots + row.slot;
    kernel.replay(shape, static_cast<float*>(op.states) + slot * floats,
                  static_cast<const float*>(op.journals) + slot * op.depth * entry_size(shape), row.count,
                  task % shape.heads);
  });
}

}  // namespace specdec::compute
