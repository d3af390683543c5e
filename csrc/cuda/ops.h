// The CUDA ops, as specified by specdec_kernels/reference/realign.py. Each enqueues its kernels on a stream of
// the current device and returns: nothing is allocated, copied or awaited, so all are safe under graph capture.
// The caller has validated the arguments. A CUDA error is thrown as std::runtime_error.
#pragma once

#include <array>
#include <cstdint>
#include <tuple>
#include <vector>

namespace specdec::cuda {

using Address = std::uintptr_t;
using Stream = std::uintptr_t;

// A [rows, columns] tensor with strides in elements.
struct Matrix {
  Address address;
  int64_t row_stride, column_stride;
};

// specdec_kernels.strided.Launch.
struct Tensors {
  int unit;
  std::vector<Address> addresses;
  std::vector<std::array<int64_t, 6>> geometries;
};

struct PlanArguments {
  Matrix keep, ids;
  int keep_size;  // bytes per element
  int slots, width, start;
  int64_t pad_token_id;
  Address plan, mask, positions, packed_ids;  // contiguous outputs; without packed_ids, ids is not read
};

struct AcceptArguments {
  Matrix logits;  // [rows, drafts + 1] vectors
  int64_t token_stride;
  int logit_size;     // bytes per element
  uint64_t infinity;  // its bits, which tell the formats of one size apart
  Matrix draft;
  int64_t drafts;
  int vocabulary;
  int parts;           // of the vocabulary, each searched by a block
  Address candidates;  // int64 [rows, drafts + 1, parts, 2] of scratch
  Address lengths, next_tokens;
};

using Steps = std::vector<std::tuple<int, int, bool>>;  // destination, source, swap

void plan_slots(Stream stream, int64_t rows, const PlanArguments& arguments);
void move_slots(Stream stream, const Tensors& tensors, Address plan, int64_t rows, int width, int start);
void move_rows(Stream stream, const Tensors& tensors, int64_t slots, const Steps& steps);
void accept(Stream stream, int64_t rows, const AcceptArguments& arguments);

}  // namespace specdec::cuda
