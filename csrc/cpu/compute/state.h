// The ops on recurrent state, as the bindings and the paths see them. All tensors are contiguous.
#pragma once

#include "cpu/compute/api.h"

namespace specdec::compute {

struct StateRow {
  std::int32_t first, fresh, slot, firm, pending;
};

struct StateBatch {
  const StateRow* table;
  Index rows, tokens, slots, depth;
};

struct Convolution {
  const void* x;       // [tokens, channels]
  const void* weight;  // [channels, width]
  const void* bias;    // [channels], or null
  void* state;         // [slots, width - 1, channels]
  void* journal;       // [slots, depth, channels]
  void* out;           // [tokens, channels]
  StateBatch batch;
  Index channels, width;
};

// An entry of a scan's journal is [heads, value_dim] writes, [key_heads, key_dim] keys and [heads] decays.
struct ScanShape {
  Index key_heads, heads, key_dim, value_dim;
};

struct Scan {
  const float *query, *key;   // [tokens, key_heads, key_dim]
  const float* value;         // [tokens, heads, value_dim]
  const float *decay, *beta;  // [tokens, heads]; beta may be null
  float* state;               // [slots, heads, key_dim, value_dim]
  float* journal;             // [slots, depth, entry]
  float* out;                 // [tokens, heads, value_dim]
  StateBatch batch;
  ScanShape shape;
};

// Both throw std::invalid_argument, before any write, if the table points outside the tensors.
void convolve(const Convolution& op, Dtype dtype, Path path, int threads);
void scan(const Scan& op, Path path, int threads);

struct Kept {
  std::int32_t slot, count;
};

// The states and journals of like layers, each stacked as [layers, slots, ...].
struct Rollback {
  void* states;
  const void* journals;
  const Kept* table;
  Index rows, layers, slots, depth;
};

// For convolutions, whose state is `length` inputs of `bytes` each.
void shift_states(const Rollback& op, Index length, Index bytes);
void replay_states(const Rollback& op, const ScanShape& shape, Path path, int threads);

constexpr Index kChannelBlock = 256;

// One path's single-threaded code.
struct StateKernel {
  // At most kChannelBlock channels from `channel` on, of all rows. Takes 2 * width * kChannelBlock floats.
  void (*convolve)(const Convolution& op, Index channel, float* scratch);
  // Takes key_dim * value_dim floats.
  void (*scan)(const Scan& op, const StateRow& row, Index head, float* scratch);
  // `state` and `journal` are those of one slot.
  void (*replay)(const ScanShape& shape, float* state, const float* journal, Index count, Index head);
};

namespace {

constexpr Index entry_size(const ScanShape& s) {
  return s.heads * s.value_dim + s.key_heads * s.key_dim + s.heads;
}

}  // namespace
}  // namespace specdec::compute
