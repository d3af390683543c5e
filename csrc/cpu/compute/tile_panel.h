// A product whose lanes run across the outputs, each of which is summed in plain order. Attention is built on
// it, and so is the linear op for transposed weights.
#pragma once

#include "cpu/compute/tile_common.h"

namespace specdec::compute {
namespace {

constexpr Index kPanelWidth = kPanelVectors * kLanes;

// Rows of words, `stride` apart.
struct Matrix {
  float* data;
  Index stride;
  float* row(Index index) const { return data + index * stride; }
  Matrix from(Index first_row, Index first_column) const { return {row(first_row) + first_column, stride}; }
};

enum class Result { Overwrite, Add };

template <class Format, Result How, int Rows>
SPECDEC_NOINLINE void panel_tile(const float* a, Index a_stride, Matrix b, Index depth, Matrix c) {
  Vec sums[Rows][kPanelVectors], right[kPanelVectors];
  SPECDEC_UNROLL
  for (int i = 0; i < Rows; ++i) {
    SPECDEC_UNROLL
    for (int j = 0; j < kPanelVectors; ++j) sums[i][j] = splat(0);
  }
  for (Index k = 0; k < depth; ++k) {
    SPECDEC_UNROLL
    for (int j = 0; j < kPanelVectors; ++j) right[j] = load(b.row(k) + j * kLanes);
    SPECDEC_UNROLL
    for (int i = 0; i < Rows; ++i) {
      const Vec left = splat(a[i * a_stride + k]);
      SPECDEC_UNROLL
      for (int j = 0; j < kPanelVectors; ++j) {
        sums[i][j] = Format::accumulate(left, right[j], sums[i][j]);
      }
    }
  }
  SPECDEC_UNROLL
  for (int i = 0; i < Rows; ++i) {
    SPECDEC_UNROLL
    for (int j = 0; j < kPanelVectors; ++j) {
      float* to = c.row(i) + j * kLanes;
      store(to, How == Result::Add ? load(to) + sums[i][j] : sums[i][j]);
    }
  }
}

// c[rows, width] gets a[rows, depth] times b[depth, width], where width is a multiple of kPanelWidth.
template <class Format, Result How>
void panel_product(const float* a, Index a_stride, Matrix b, Matrix c, Index rows, Index depth, Index width) {
  for (Index row = 0; row < rows; row += kPanelRows) {
    for (Index column = 0; column < width; column += kPanelWidth) {
      with_constant<kPanelRows>(rows - row, [&](auto height) {
        panel_tile<Format, How, height.value>(a + row * a_stride, a_stride, b.from(0, column), depth,
                                              c.from(row, column));
      });
    }
  }
}

// For weights whose columns are contiguous. Each chunk of the depth is summed in order, and then the chunks.
template <class T>
class PanelLinear {
  static constexpr Index kChunk = 32;
  static constexpr Index kWidth = 64;
  static_assert(kWidth % kPanelWidth == 0 && kMostColumns % kWidth == 0);

  // Packed x is laid out as [chunk][row][kChunk].
  static Index packed_floats(const Linear& op) { return op.rows * round_up(op.depth, kChunk); }
  static Index scratch_floats(Index rows) { return rows * kMostColumns; }

  static void pack(const Linear& op, Range rows, float* packed) {
    for (Index row = rows.begin; row < rows.end; ++row) {
      for (Index start = 0; start < op.depth; start += kChunk) {
        pack_row<Widened<T>>(static_cast<const T*>(op.x) + row * op.depth + start, op.depth - start,
                             packed + start * op.rows + row * kChunk, kChunk);
      }
    }
  }

  static void multiply(const Linear& op, const float* packed, Range rows, Range columns, float* totals) {
    std::memset(totals, 0, (rows.end - rows.begin) * kMostColumns * sizeof(float));
    alignas(kCacheLine) float panel[kChunk * kWidth];
    for (Index start = 0; start < op.depth; start += kChunk) {
      const Index depth = lesser(kChunk, op.depth - start);
      for (Index column = columns.begin; column < columns.end; column += kWidth) {
        const Index width = lesser(kWidth, columns.end - column);
        for (Index k = start; k < start + depth; ++k) {
          const T* from = static_cast<const T*>(op.weight) + k * op.depth_stride + column;
          if (k + kChunk < op.depth) prefetch(from + kChunk * op.depth_stride, width);
          pack_row<Widened<T>>(from, width, panel + (k - start) * kWidth, kWidth);
        }
        panel_product<Widened<float>, Result::Add>(
            packed + start * op.rows + rows.begin * kChunk, kChunk, {panel, kWidth},
            {totals + (column - columns.begin), kMostColumns}, rows.end - rows.begin, depth, kWidth);
      }
    }
    for (Index row = rows.begin; row < rows.end; ++row, totals += kMostColumns) {
      for (Index column = columns.begin; column < columns.end; column += kLanes) {
        write_outputs<T>(op, row, column, load(totals + (column - columns.begin)), columns.end - column);
      }
    }
  }

 public:
  static constexpr LinearKernel kKernel{kMostRows, kMostColumns, kWidth, packed_floats, scratch_floats, pack, multiply};
};

}  // namespace
}  // namespace specdec::compute
