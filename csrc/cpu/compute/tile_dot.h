// The linear op for weights whose rows are contiguous, read where they lie.
//
// An output's order of summation depends on the depth alone: within a chunk each lane sums its own elements in
// order, the lanes are added by a fixed tree, and the chunks are added in order. The rest is scheduling:
// - A block's columns form kDotColumns streams, and a tile takes one column of each. Memory is thus read in a
//   few long runs, which is what it is fastest at.
// - A burst is a short stretch of a tile's weights that every row of x meets before the next one is touched.
//   Its passes share the prefetching of a later burst, so that memory never waits for the arithmetic.
// - A sweep is as much of the depth as keeps the block's x in the L2 cache.
#pragma once

#include "cpu/compute/tile_common.h"

namespace specdec::compute {
namespace {

template <class Format>
class DotLinear {
  using T = typename Format::Element;
  static constexpr Index kStep = Format::kStep, kStepBytes = kStep * sizeof(T);
  // At most 4 KB a row, so that a tile's weights stay in L1. Short sums also keep the rounding error low.
  static constexpr Index kChunkSteps = kLanes == 8 ? 128 : 64, kChunk = kChunkSteps * kStep;
  static constexpr Index kSweepFloats = 128 << 10;
  // With more rows than this, arithmetic takes longer than memory, and a burst is a whole chunk.
  static constexpr Index kStreamingRows = 24;
  static constexpr Index kBurstBytes = 1024, kLeadBytes = 2048;
  static constexpr Index kMostTiles = round_up(kMostColumns / kDotColumns, kLanes);
  static_assert(kRowUnit % kDotRows == 0 && kMostColumns % kDotColumns == 0);

  struct Burst {
    const T* weights[kDotColumns];
    Index steps;
    Index advance;       // of the prefetches, in bytes per step of a pass with kDotRows rows
    bool opens, closes;  // its chunk; between bursts the lanes' sums wait in memory
  };

  // Packed x is laid out as [chunk][tile of rows][step][row][lane], the order in which it is read.
  static Index packed_floats(const Linear& op) { return op.rows * ceil_div(op.depth, kStep) * kLanes; }
  static Index chunk_steps(const Linear& op, Index start) {
    return ceil_div(lesser(kChunk, op.depth - start), kStep);
  }
  static Index packed_offset(const Linear& op, Index row, Index start) {
    return (start / kStep * op.rows + row * chunk_steps(op, start)) * kLanes;
  }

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

  // One tile of rows meets one burst, prefetching from `ahead` bytes past its weights on.
  template <int Rows>
  SPECDEC_NOINLINE static void pass(const Burst& burst, const float* x, Index ahead, float* waiting,
                                    float* totals) {
    Vec sums[Rows][kDotColumns], w[kDotColumns];
    const auto each_sum = [&](const auto& body) {
      SPECDEC_UNROLL for (int i = 0; i < Rows; ++i) {
        SPECDEC_UNROLL for (int j = 0; j < kDotColumns; ++j) body(sums[i][j], (i * kDotColumns + j) * kLanes);
      }
    };
    if (burst.opens) {
      each_sum([](Vec& sum, int) { sum = splat(0); });
    } else {
      each_sum([&](Vec& sum, int place) { sum = load(waiting + place); });
    }
    const Index advance = burst.advance * Rows / kDotRows;
    Index k = 0;
    do {
      SPECDEC_UNROLL for (int j = 0; j < kDotColumns; ++j) {
        w[j] = Format::read(burst.weights[j] + k);
        prefetch_line(burst.weights[j], ahead);
      }
      SPECDEC_UNROLL for (int i = 0; i < Rows; ++i, x += kLanes) {
        const Vec row = load(x);
        SPECDEC_UNROLL for (int j = 0; j < kDotColumns; ++j) {
          sums[i][j] = Format::accumulate(row, w[j], sums[i][j]);
        }
      }
      ahead += advance;
    } while ((k += kStep) < burst.steps * kStep);
    if (burst.closes) {
      SPECDEC_UNROLL for (int i = 0; i < Rows; ++i) add_sums(totals + i * kSumsPitch, sums[i]);
    } else {
      each_sum([&](Vec& sum, int place) { store(waiting + place, sum); });
    }
  }

  const Linear& op_;
  const float* packed_;
  const Range rows_, columns_;
  const Index height_, tiles_, pitch_;
  float* totals_;   // [tile][pitch_], holding [row][kSumsPitch]
  float* waiting_;  // [row][stream][lane]
  const Index burst_steps_;
  const Index lead_, advance_;  // of the prefetches, in bytes

  static Index scratch_floats(Index rows) {
    return kMostTiles * round_up(rows * kSumsPitch, kLanes) + rows * kDotColumns * kLanes;
  }

  DotLinear(const Linear& op, const float* packed, Range rows, Range columns, float* scratch)
      : op_(op),
        packed_(packed),
        rows_(rows),
        columns_(columns),
        height_(rows.end - rows.begin),
        tiles_(ceil_div(columns.end - columns.begin, kDotColumns)),
        pitch_(round_up(height_ * kSumsPitch, kLanes)),
        totals_(scratch),
        waiting_(scratch + kMostTiles * pitch_),
        burst_steps_(height_ <= kStreamingRows ? kBurstBytes / kStepBytes : kChunkSteps),
        lead_(greater(kLeadBytes, burst_steps_ * kStepBytes)),
        advance_(ceil_div(kStepBytes * kDotRows, height_)) {}

  void run_passes(const Burst& burst, Index start, Index step, Index ahead, float* totals) const {
    const float* x = packed_ + packed_offset(op_, rows_.begin, start);
    const Index row_floats = chunk_steps(op_, start) * kLanes;
    for (Index row = 0; row < height_; row += kDotRows) {
      with_constant<kDotRows>(height_ - row, [&](auto rows) {
        pass<rows.value>(burst, x + row * row_floats + step * rows.value * kLanes, ahead,
                         waiting_ + row * kDotColumns * kLanes, totals + row * kSumsPitch);
      });
      ahead += burst.steps * burst.advance;
    }
  }

  void add_chunk(Index tile, Index start, Range sweep) const {
    const Index length = lesser(kChunk, op_.depth - start), steps = length / kStep, rest = length % kStep;
    Burst burst;
    burst.advance = advance_;
    for (int j = 0; j < kDotColumns; ++j) {
      // Columns past the last repeat it, and their totals are never written out.
      const Index column = lesser(columns_.begin + j * tiles_ + tile, columns_.end - 1);
      burst.weights[j] = static_cast<const T*>(op_.weight) + column * op_.column_stride + start;
    }
    for (Index step = 0; step < steps; step += burst.steps) {
      burst.steps = 2 * (steps - step) <= 3 * burst_steps_ ? steps - step : burst_steps_;
      burst.opens = step == 0;
      burst.closes = step + burst.steps == steps && rest == 0;
      // Past the sweep's end, a stream goes on in its next column.
      const bool wraps = start + step * kStep + lead_ / Index{sizeof(T)} >= sweep.end;
      const Index skipped = wraps ? op_.column_stride - (sweep.end - sweep.begin) : 0;
      run_passes(burst, start, step, lead_ + skipped * Index{sizeof(T)}, totals_ + tile * pitch_);
      for (const T*& weights : burst.weights) weights += burst.steps * kStep;
    }
    if (rest) {
      T padded[kDotColumns][kStep] = {};
      Burst tail{{}, 1, 0, steps == 0, true};
      for (int j = 0; j < kDotColumns; ++j) {
        std::memcpy(padded[j], burst.weights[j], rest * sizeof(T));
        tail.weights[j] = padded[j];
      }
      run_passes(tail, start, steps, 0, totals_ + tile * pitch_);
    }
  }

  // Neighbouring tiles hold neighbouring columns, so a transpose turns totals into vectors of outputs.
  void write() const {
    for (Index tile = 0; tile < tiles_; tile += kLanes) {
      for (Index place = 0; place < pitch_; place += kLanes) {
        Vec square[kLanes];
        SPECDEC_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load(totals_ + (tile + i) * pitch_ + place);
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
    const Index most = greater(1, kSweepFloats / (height_ * kChunkSteps * kLanes)) * kChunk;
    for (Index begin = 0; begin < op_.depth; begin += most) {
      const Range sweep{begin, lesser(begin + most, op_.depth)};
      for (Index tile = 0; tile < tiles_; ++tile) {
        for (Index start = sweep.begin; start < sweep.end; start += kChunk) add_chunk(tile, start, sweep);
      }
    }
    write();
  }

  static void multiply(const Linear& op, const float* packed, Range rows, Range columns, float* scratch) {
    DotLinear(op, packed, rows, columns, scratch).run();
  }

 public:
  static constexpr LinearKernel kKernel{kDotColumns, packed_floats, scratch_floats, pack, multiply};
};

}  // namespace
}  // namespace specdec::compute
