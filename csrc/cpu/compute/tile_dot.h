// The linear op for weights whose rows are contiguous, read where they lie.
//
// An output's order of summation depends on the depth alone: within a chunk each lane sums its own elements in
// order, the lanes are added by a fixed tree, and the chunks are added in order.
#pragma once

#include "cpu/compute/tile_common.h"

namespace specdec::compute {
namespace {

template <class Format>
class DotLinear {
  using T = typename Format::Element;
  static constexpr Index kStep = Format::kStep;
  // At most 4 KB a row, so that a tile's weights stay in L1. Short sums also keep the rounding error low.
  static constexpr Index kChunkSteps = kLanes == 8 ? 128 : 64;
  static constexpr Index kChunk = kChunkSteps * kStep;
  static_assert(kRowUnit % kDotRows == 0 && kMostColumns % kDotColumns == 0);

  // One chunk of kDotColumns weight rows.
  struct Weights {
    const T* rows[kDotColumns];
    Index steps;
    bool has_tail;
    float tail[kDotColumns][kLanes];
  };

  // What one pass over a tile prefetches: `count` rows, from `offset` on, `advance` bytes further each step.
  struct Ahead {
    const T* const* rows;
    Index count, offset, advance;
  };

  // Packed x is laid out as [chunk][tile of rows][step][row][lane], the order in which it is read.
  static Index packed_offset(const Linear& op, Index row, Index start) {
    return (start / kStep * op.rows + row * ceil_div(lesser(kChunk, op.depth - start), kStep)) * kLanes;
  }

  // Columns past the last repeat it, and their totals are never written out.
  static void point_at(const Linear& op, Index column, Index start, const T* (&rows)[kDotColumns]) {
    for (int j = 0; j < kDotColumns; ++j) {
      rows[j] = static_cast<const T*>(op.weight) + lesser(column + j, op.columns - 1) * op.column_stride + start;
    }
  }

  template <int Rows>
  static inline void step(const float* x, const Vec (&w)[kDotColumns], Vec (&sums)[Rows][kDotColumns]) {
    SPECDEC_UNROLL for (int i = 0; i < Rows; ++i) {
      const Vec row = load(x + i * kLanes);
      SPECDEC_UNROLL for (int j = 0; j < kDotColumns; ++j) sums[i][j] = Format::accumulate(row, w[j], sums[i][j]);
    }
  }

  template <int Rows>
  SPECDEC_NOINLINE static void tile(const float* x, const Weights& weights, Ahead ahead, float* totals) {
    Vec sums[Rows][kDotColumns], w[kDotColumns];
    SPECDEC_UNROLL for (int i = 0; i < Rows; ++i) {
      SPECDEC_UNROLL for (int j = 0; j < kDotColumns; ++j) sums[i][j] = splat(0);
    }
    for (Index s = 0; s < weights.steps; ++s, x += Rows * kLanes, ahead.offset += ahead.advance) {
      for (Index j = 0; j < ahead.count; ++j) {
        SPECDEC_PREFETCH(reinterpret_cast<const char*>(ahead.rows[j]) + ahead.offset);
      }
      SPECDEC_UNROLL for (int j = 0; j < kDotColumns; ++j) w[j] = Format::read(weights.rows[j] + s * kStep);
      step(x, w, sums);
    }
    if (weights.has_tail) {
      SPECDEC_UNROLL for (int j = 0; j < kDotColumns; ++j) w[j] = load(weights.tail[j]);
      step(x, w, sums);
    }
    SPECDEC_UNROLL for (int i = 0; i < Rows; ++i) add_sums(totals + i * kMostColumns, sums[i]);
  }

  static Index packed_floats(const Linear& op) { return op.rows * ceil_div(op.depth, kStep) * kLanes; }

  static void pack(const Linear& op, Range rows, float* packed) {
    for (Index row = rows.begin; row < rows.end; row += kDotRows) {
      const Index height = lesser(kDotRows, rows.end - row);
      const T* x = static_cast<const T*>(op.x) + row * op.depth;
      for (Index start = 0; start < op.depth; start += kChunk) {
        float* to = packed + packed_offset(op, row, start);
        for (Index k = start; k < lesser(start + kChunk, op.depth); k += kStep) {
          for (Index i = 0; i < height; ++i, to += kLanes) {
            store(to, read_some<Format>(x + i * op.depth + k, op.depth - k));
          }
        }
      }
    }
  }

  static void multiply(const Linear& op, const float* packed, Range rows, Range columns, float* totals) {
    std::memset(totals, 0, (rows.end - rows.begin) * kMostColumns * sizeof(float));
    // Each tile of weights takes several passes, one per tile of rows. They share the prefetching of the next
    // tile evenly, so that memory streams at a steady rate all through the arithmetic.
    const Index passes = ceil_div(rows.end - rows.begin, kDotRows);
    const Index count = ceil_div(kDotColumns, passes), groups = kDotColumns / count;
    const Index advance = ceil_div(kStep * sizeof(T), passes / groups);

    for (Index start = 0; start < op.depth; start += kChunk) {
      const Index length = lesser(kChunk, op.depth - start), rest = length % kStep;
      for (Index column = columns.begin; column < columns.end; column += kDotColumns) {
        Weights weights;
        point_at(op, column, start, weights.rows);
        weights.steps = length / kStep;
        weights.has_tail = rest != 0;
        for (int j = 0; rest && j < kDotColumns; ++j) {
          store(weights.tail[j], read_some<Format>(weights.rows[j] + length - rest, rest));
        }
        const T* next[kDotColumns];
        const bool wraps = column + kDotColumns >= columns.end && start + kChunk < op.depth;
        point_at(op, wraps ? columns.begin : column + kDotColumns, wraps ? start + kChunk : start, next);

        Index group = 0, offset = 0;
        for (Index row = rows.begin; row < rows.end; row += kDotRows) {
          const Ahead ahead{next + group * count, count, offset, advance};
          float* to = totals + (row - rows.begin) * kMostColumns + (column - columns.begin);
          with_constant<kDotRows>(rows.end - row, [&](auto height) {
            tile<height.value>(packed + packed_offset(op, row, start), weights, ahead, to);
          });
          if (++group == groups) group = 0, offset += advance * weights.steps;
        }
      }
    }
    write_totals<T>(op, rows, columns, totals);
  }

 public:
  static constexpr LinearKernel kKernel{kDotColumns, packed_floats, pack, multiply};
};

}  // namespace
}  // namespace specdec::compute
