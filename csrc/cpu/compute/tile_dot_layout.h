// How tile_dot.h cuts the depth into chunks and steps, and the copy of x that it reads.
//
// Weights mapped from a file seldom start on a cache line, and loads that straddle two cost a fifth of the
// speed. So a format with kShifts moves its steps to the weights' own boundaries, and x is packed to match.
// That only rotates the lanes: each still sums the same elements in the same order, and add_sums gives the
// same bits for any rotation.
#pragma once

#include "cpu/compute/tile_common.h"

namespace specdec::compute {
namespace {

template <class Format>
class DotLayout {
  using T = typename Format::Element;
  static constexpr Index kStep = Format::kStep;

 public:
  static constexpr Index kStepBytes = kStep * sizeof(T);
  // At most 4 KB a row, so that a tile's weights stay in L1. Short sums also keep the rounding error low.
  static constexpr Index kChunkSteps = kLanes == 8 ? 128 : 64, kChunk = kChunkSteps * kStep;

  // `head` elements that end a step, whole steps, and `tail` elements that begin one.
  struct Chunk {
    Index head, steps, tail;
    Index first_float;
    // Packed x is laid out as [chunk][tile of rows][step][row][lane], the order in which it is read.
    Index offset(Index row) const { return first_float + row * ((head != 0) + steps + (tail != 0)) * kLanes; }
  };

  explicit DotLayout(const Linear& op) : op_(op) {
    const auto address = reinterpret_cast<std::uintptr_t>(op.weight);
    // A single pass waits for memory anyway.
    if (Format::kShifts && op.rows > kDotRows && op.column_stride % kStep == 0 &&
        address % (kStepBytes / kLanes) == 0) {
      shift_ = address % kStepBytes / sizeof(T);
    }
  }

  // The place of a chunk's first element in its step.
  Index shift() const { return shift_; }

  Chunk chunk(Index start) const {
    const Index length = lesser(kChunk, op_.depth - start),
                head = shift_ ? lesser(length, kStep - shift_) : 0;
    const Index earlier_steps = start / kChunk * (kChunkSteps + (shift_ != 0));
    return {head, (length - head) / kStep, (length - head) % kStep, earlier_steps * op_.rows * kLanes};
  }

  static Index packed_floats(const Linear& op) {
    return DotLayout(op).chunk(op.depth / kChunk * kChunk).offset(op.rows);
  }

  static void pack(const Linear& op, Range rows, float* packed) {
    const DotLayout layout(op);
    for (Index row = rows.begin; row < rows.end; row += kDotRows) {
      const Index height = lesser(kDotRows, rows.end - row), depth = op.depth;
      for (Index start = 0; start < depth; start += kChunk) {
        const Chunk chunk = layout.chunk(start);
        const T* x = static_cast<const T*>(op.x) + row * depth + start;
        float* to = packed + chunk.offset(row);
        const auto copy_step = [&](Index count, Index place) {
          for (Index i = 0; i < height; ++i, to += kLanes) {
            const T* from = x + i * depth;
            store(to, count == kStep ? Format::read(from) : Format::read_part(from, count, place));
          }
          x += count;
        };
        if (chunk.head) copy_step(chunk.head, layout.shift_);
        for (Index step = 0; step < chunk.steps; ++step) copy_step(kStep, 0);
        if (chunk.tail) copy_step(chunk.tail, 0);
      }
    }
  }

 private:
  const Linear& op_;
  Index shift_ = 0;
};

}  // namespace
}  // namespace specdec::compute
