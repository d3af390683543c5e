// The linear op for weights whose rows are contiguous, read where they lie.
//
// An output's order of summation depends on the depth alone: within a chunk each lane sums its own elements
// in order, the lanes are added by a fixed tree, and the chunks are added in order. The rest is scheduling:
// - A block's columns form kDotColumns streams, and a tile takes one column of each. Memory is thus read in a
//   few long runs, which is what it is fastest at.
// - A burst is one chunk of a tile's weights, which every row of x meets before the next one is touched. Its
//   passes share the prefetching of the next burst, so that memory never waits for the arithmetic.
// - A sweep is as much of the depth as keeps the block's x in the L2 cache.
#pragma once

#include "cpu/compute/tile_dot_layout.h"

namespace specdec::compute {
namespace {

template <class Format>
class DotLinear {
  using T = typename Format::Element;
  using Layout = DotLayout<Format>;
  using Chunk = typename Layout::Chunk;
  static constexpr Index kStep = Format::kStep, kStepBytes = Layout::kStepBytes;
  static constexpr Index kSweepFloats = 128 << 10;
  static constexpr Index kLeadBytes = greater(2048, (Layout::kChunkSteps * kStepBytes));  // of prefetches
  static constexpr Index kMostTiles = round_up(kMostColumns / kDotColumns, kLanes);
  static_assert(kRowUnit % kDotRows == 0 && kMostColumns % kDotColumns == 0);

  struct Burst {
    const T* weights[kDotColumns];
    Index steps;
    Index advance;  // of the prefetches, in bytes per step of a pass with kDotRows rows
    bool has_head, has_tail;
    Vec head[kDotColumns], tail[kDotColumns];  // partly filled steps before and after the whole ones
  };

  // One tile of rows meets one burst, prefetching from `ahead` bytes past its weights on.
  template <int Rows>
  SPECDEC_NOINLINE static void pass(const Burst& burst, const float* x, Index ahead, float* totals) {
    Vec sums[Rows][kDotColumns];
    const auto step = [&](const Vec(&weights)[kDotColumns]) SPECDEC_INLINE {
      SPECDEC_UNROLL
      for (int i = 0; i < Rows; ++i, x += kLanes) {
        const Vec row = load(x);
        SPECDEC_UNROLL
        for (int j = 0; j < kDotColumns; ++j) sums[i][j] = Format::accumulate(row, weights[j], sums[i][j]);
      }
    };

    SPECDEC_UNROLL
    for (int i = 0; i < Rows * kDotColumns; ++i) sums[i / kDotColumns][i % kDotColumns] = splat(0);
    if (Format::kShifts && burst.has_head) step(burst.head);
    const Index advance = burst.advance * Rows / kDotRows;
    for (Index k = 0; k < burst.steps * kStep; k += kStep, ahead += advance) {
      Vec weights[kDotColumns];
      SPECDEC_UNROLL
      for (int j = 0; j < kDotColumns; ++j) {
        weights[j] = Format::read(burst.weights[j] + k);
        prefetch_to_l2(burst.weights[j], ahead);
      }
      step(weights);
    }
    if (burst.has_tail) step(burst.tail);
    SPECDEC_UNROLL
    for (int i = 0; i < Rows; ++i) add_sums(totals + i * kSumsPitch, sums[i]);
  }

  const Linear& op_;
  const Layout layout_;
  const float* packed_;
  const Range rows_, columns_;
  const Index height_, tiles_, pitch_;
  float* totals_;        // [tile][pitch_], holding [row][kSumsPitch]
  const Index advance_;  // of the prefetches, in bytes

  static Index scratch_floats(Index rows) { return kMostTiles * round_up(rows * kSumsPitch, kLanes); }

  DotLinear(const Linear& op, const float* packed, Range rows, Range columns, float* scratch)
      : op_(op),
        layout_(op),
        packed_(packed),
        rows_(rows),
        columns_(columns),
        height_(rows.end - rows.begin),
        tiles_(ceil_div(columns.end - columns.begin, kDotColumns)),
        pitch_(round_up(height_ * kSumsPitch, kLanes)),
        totals_(scratch),
        advance_(ceil_div(kStepBytes * kDotRows, height_)) {}

  void add_chunk(Index tile, Index start, Range sweep) const {
    const Chunk chunk = layout_.chunk(start);
    Burst burst;
    burst.steps = chunk.steps;
    burst.advance = advance_;
    burst.has_head = chunk.head != 0;
    burst.has_tail = chunk.tail != 0;
    for (int j = 0; j < kDotColumns; ++j) {
      // Columns past the last repeat it, and their totals are never written out.
      const Index column = lesser(columns_.begin + j * tiles_ + tile, columns_.end - 1);
      const T* weights = static_cast<const T*>(op_.weight) + column * op_.column_stride + start;
      if (chunk.head) burst.head[j] = Format::read_part(weights, chunk.head, layout_.shift());
      burst.weights[j] = weights + chunk.head;
      if (chunk.tail)
        burst.tail[j] = Format::read_part(burst.weights[j] + chunk.steps * kStep, chunk.tail, 0);
    }
    // Past the sweep's end, a stream goes on in its next column.
    const bool wraps = start + kLeadBytes / Index{sizeof(T)} >= sweep.end;
    const Index skipped = wraps ? op_.column_stride - (sweep.end - sweep.begin) : 0;
    Index ahead = kLeadBytes + skipped * Index{sizeof(T)};
    // The passes prefetch only as much as their whole steps read, which would leave a gap for each head.
    for (int j = 0; chunk.head && j < kDotColumns; ++j) prefetch_to_l2(burst.weights[j], ahead - kStepBytes);
    for (Index row = 0; row < height_; row += kDotRows, ahead += burst.steps * burst.advance) {
      with_constant<kDotRows>(height_ - row, [&](auto rows) {
        pass<rows.value>(burst, packed_ + chunk.offset(rows_.begin + row), ahead,
                         totals_ + tile * pitch_ + row * kSumsPitch);
      });
    }
  }

  // Neighbouring tiles hold neighbouring columns, so a transpose turns totals into vectors of outputs.
  void write() const {
    for (Index tile = 0; tile < tiles_; tile += kLanes) {
      for (Index place = 0; place < pitch_; place += kLanes) {
        Vec square[kLanes];
        SPECDEC_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = load(totals_ + (tile + i) * pitch_ + place);
        transpose(square);
        for (Index row = place / kSumsPitch, i = 0; row < height_ && i < kLanes; ++row, i += kSumsPitch) {
          for (int j = 0; j < kDotColumns; ++j) {
            const Index column = columns_.begin + j * tiles_ + tile;
            const Index count = lesser(tiles_ - tile, columns_.end - column);
            if (count > 0) write_outputs<T>(op_, rows_.begin + row, column, square[i + j], count);
          }
        }
      }
    }
  }

  void run() const {
    std::memset(totals_, 0, round_up(tiles_, kLanes) * pitch_ * sizeof(float));
    const Index most = greater(1, kSweepFloats / (height_ * Layout::kChunkSteps * kLanes)) * Layout::kChunk;
    for (Index begin = 0; begin < op_.depth; begin += most) {
      const Range sweep{begin, lesser(begin + most, op_.depth)};
      for (Index tile = 0; tile < tiles_; ++tile) {
        for (Index start = sweep.begin; start < sweep.end; start += Layout::kChunk)
          add_chunk(tile, start, sweep);
      }
    }
    write();
  }

  static void multiply(const Linear& op, const float* packed, Range rows, Range columns, float* scratch) {
    DotLinear(op, packed, rows, columns, scratch).run();
  }

 public:
  static constexpr LinearKernel kKernel{kMostRows,      kMostColumns, kDotColumns, Layout::packed_floats,
                                        scratch_floats, Layout::pack, multiply};
};

}  // namespace
}  // namespace specdec::compute
