// Consecutive slots of one head, as the largest contiguous pieces that the tensor's strides allow.
#pragma once

#include <type_traits>

#include "cpu/realign.h"

namespace specdec::realign {

// Calls visit(offset, bytes) on the pieces of `count` slots, with offsets from the first slot. Pieces that a
// shift along the slots could make overlap come last slot first if `descending`, else first slot first.
template <typename Visit>
void for_each_piece(const CacheTensor& tensor, int64_t count, bool descending, Visit visit) {
  const auto each_slot = [&](int64_t columns, auto bytes) {
    for (int64_t i = 0; i < count; ++i) {
      const int64_t offset = (descending ? count - 1 - i : i) * tensor.slot_stride;
      for (int64_t column = 0; column < columns; ++column) visit(offset + column * tensor.column_stride, bytes);
    }
  };
  const int64_t slot_bytes = tensor.columns * tensor.unit;
  if (tensor.column_stride == tensor.unit) {
    if (tensor.slot_stride == slot_bytes) return visit(0, count * slot_bytes);
    return each_slot(1, slot_bytes);
  }
  if (tensor.slot_stride == tensor.unit) {  // stored as [D, S]
    for (int64_t column = 0; column < tensor.columns; ++column) {
      visit(column * tensor.column_stride, count * tensor.unit);
    }
    return;
  }
  switch (tensor.unit) {  // a constant size turns a call of memmove into one instruction
    case 1: return each_slot(tensor.columns, std::integral_constant<int64_t, 1>{});
    case 2: return each_slot(tensor.columns, std::integral_constant<int64_t, 2>{});
    case 4: return each_slot(tensor.columns, std::integral_constant<int64_t, 4>{});
    default: return each_slot(tensor.columns, tensor.unit);
  }
}

// The bytes in one slot of one row, over all heads and tensors.
inline int64_t bytes_per_slot(const std::vector<CacheTensor>& kv) {
  int64_t bytes = 0;
  for (const CacheTensor& tensor : kv) bytes += tensor.heads * tensor.columns * tensor.unit;
  return bytes;
}

}  // namespace specdec::realign
