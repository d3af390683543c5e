// The linear op for many rows, with the bits of tile_dot.h and nearly all of the processor's peak.
//
// Each lane of a dot product is a short sum of its own. Here those are separate matrix products whose lanes
// run across the columns, and their results meet in the order of add_sums. The weights are widened and
// transposed once for all rows, so the inner loop has only loads and multiplications, and reads its weights
// from L1.
#pragma once

#include "cpu/compute/tile_dot_layout.h"
#include "cpu/compute/tile_panel.h"

namespace specdec::compute {
namespace {

template <class Format>
class TallLinear {
  using T = typename Format::Element;
  static constexpr Index kStep = Format::kStep;
  static constexpr Index kSteps = DotLayout<Format>::kChunkSteps, kChunk = DotLayout<Format>::kChunk;
  // A lane's weights for a block of columns take 16 KB. The spare line keeps the lanes in different sets.
  static constexpr Index kColumns = 4096 / kSteps, kLanePitch = kSteps * kColumns + 16;
  static constexpr Index kRows = 48;  // whose unfinished sums stay in L2 beside the weights
  static constexpr Index kTaskColumns = 256;
  static constexpr int kLevels = kLanes == 16 ? 4 : kLanes == 8 ? 3 : 2;
  static_assert(kRows % kPanelRows == 0 && kColumns % kPanelWidth == 0);

  static Index steps_of(const Linear& op, Index start) {
    return round_up(ceil_div(lesser(kChunk, op.depth - start), kStep), 2);
  }

  // Packed x is laid out as [chunk][lane][row][step], where a lane also has a spare line.
  static Index x_pitch(const Linear& op) { return op.rows * kSteps + 16; }
  static Index packed_floats(const Linear& op) { return ceil_div(op.depth, kChunk) * kLanes * x_pitch(op); }
  static Index scratch_floats(Index rows) {
    return kLanes * kLanePitch + kLevels * kRows * kColumns + rows * kTaskColumns;
  }

  // Vector i of the square is read from from(i), of which count(i) elements exist. Lane j goes to row j of
  // `to`.
  template <class From, class Count>
  SPECDEC_INLINE static inline void copy_transposed(const From& from, const Count& count, Matrix to) {
    Vec square[kLanes];
    if (count(kLanes - 1) >= kStep) {
      SPECDEC_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = Format::read(from(i));
    } else {
      for (int i = 0; i < kLanes; ++i)
        square[i] = count(i) > 0 ? read_some<Format>(from(i), count(i)) : splat(0);
    }
    transpose(square);
    SPECDEC_UNROLL
    for (int j = 0; j < kLanes; ++j) store(to.row(j), square[j]);
  }

  static void pack(const Linear& op, Range rows, float* packed) {
    for (Index start = 0; start < op.depth; start += kChunk, packed += kLanes * x_pitch(op)) {
      for (Index row = rows.begin; row < rows.end; ++row) {
        const T* x = static_cast<const T*>(op.x) + row * op.depth;
        for (Index step = 0; step < steps_of(op, start); step += kLanes) {
          const Index first = start + step * kStep;
          copy_transposed([&](int i) { return x + first + i * kStep; },
                          [&](int i) { return op.depth - first - i * kStep; },
                          {packed + row * kSteps + step, x_pitch(op)});
        }
      }
    }
  }

  // To [lane][step][column]. Columns past the last repeat it, and their totals are never written out.
  static void pack_weights(const Linear& op, Index first_column, Index start, float* to) {
    for (Index column = 0; column < kColumns; column += kLanes) {
      const T* rows[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        rows[i] = static_cast<const T*>(op.weight) +
                  lesser(first_column + column + i, op.columns - 1) * op.column_stride;
      }
      for (Index step = 0, first = start; step < steps_of(op, start); ++step, first += kStep) {
        copy_transposed([&](int i) { return rows[i] + first; }, [&](int) { return op.depth - first; },
                        {to + step * kColumns + column, kLanePitch});
      }
    }
  }

  // The sums of the lane that is `leaf`-th in the tree. Like a binary counter's carry, they take up the
  // waiting sums of as many levels as `leaf` ends in ones, and then wait at the next. The last goes to the
  // totals.
  template <int Rows>
  SPECDEC_NOINLINE static void tile(const float* x, const float* next_x, const float* weights, Index steps,
                                    int leaf, float* waiting, float* totals) {
    Vec sums[Rows][kPanelVectors];
    const auto each_sum = [&](const auto& body) SPECDEC_INLINE {
      SPECDEC_UNROLL
      for (int i = 0; i < Rows * kPanelVectors; ++i) {
        body(sums[i / kPanelVectors][i % kPanelVectors],
             i / kPanelVectors * kColumns + i % kPanelVectors * kLanes);
      }
    };
    const auto step = [&](Index k) SPECDEC_INLINE {
      Vec right[kPanelVectors];
      SPECDEC_UNROLL
      for (int j = 0; j < kPanelVectors; ++j) right[j] = load(weights + k * kColumns + j * kLanes);
      SPECDEC_UNROLL
      for (int i = 0; i < Rows; ++i) {
        const Vec left = splat(x[i * kSteps + k]);
        SPECDEC_UNROLL
        for (int j = 0; j < kPanelVectors; ++j) sums[i][j] = Format::accumulate(left, right[j], sums[i][j]);
      }
    };
    each_sum([](Vec& sum, Index) { sum = splat(0); });
    for (Index k = 0; k < steps; k += 2) {
      prefetch_line(next_x, k * kPanelRows * Index{sizeof(float)});
      step(k);
      step(k + 1);
    }
    const bool last = leaf == kLanes - 1;
    for (; leaf & 1; leaf >>= 1, waiting += kRows * kColumns) {
      each_sum([&](Vec& sum, Index place) { sum = load(waiting + place) + sum; });
    }
    if (last) {
      each_sum([&](Vec& sum, Index place) { store(totals + place, load(totals + place) + sum); });
    } else {
      each_sum([&](Vec& sum, Index place) { store(waiting + place, sum); });
    }
  }

  // The weights that are packed next, which are fetched a few lines at a time between the tiles.
  struct Upcoming {
    const T* column;
    Index stride, columns, bytes, lines_a_tile, done = 0;

    void fetch() {
      for (Index line = 0; line < lines_a_tile && columns > 0; ++line) {
        prefetch_line(column, done);
        if ((done += kCacheLine) >= bytes && (done = 0, --columns)) column += stride;
      }
    }
  };

  static Upcoming upcoming(const Linear& op, Range columns, Index start, Index rows) {
    if (start >= op.depth) return {};
    const Index count = lesser(kColumns, columns.end - columns.begin);
    const Index bytes = lesser(kChunk, op.depth - start) * sizeof(T) + kCacheLine - 1;
    const Index tiles = ceil_div(rows, kPanelRows) * kLanes;
    return {static_cast<const T*>(op.weight) + columns.begin * op.column_stride + start, op.column_stride,
            count, bytes, ceil_div(count * ceil_div(bytes, kCacheLine), tiles)};
  }

  static void add_chunk(const float* x, Index pitch, Index height, Index steps, Upcoming next,
                        const float* weights, float* waiting, float* totals) {
    for (Index first = 0; first < height; first += kRows) {
      const Index end = lesser(first + kRows, height);
      for (int leaf = 0; leaf < kLanes; ++leaf) {
        const Index lane = kSumOrder[leaf];
        const float* const after = leaf + 1 < kLanes ? x + kSumOrder[leaf + 1] * pitch + first * kSteps
                                                     : x + (end < height ? end : 0) * kSteps;
        for (Index row = first; row < end; row += kPanelRows) {
          const float* const own = x + lane * pitch + row * kSteps;
          next.fetch();
          for (Index column = 0; column < kColumns; column += kPanelWidth) {
            with_constant<kPanelRows>(end - row, [&](auto rows) {
              tile<rows.value>(own, row + kPanelRows < end ? own + kPanelRows * kSteps : after,
                               weights + lane * kLanePitch + column, steps, leaf,
                               waiting + (row - first) * kColumns + column, totals + row * kColumns + column);
            });
          }
        }
      }
    }
  }

  // A chunk of x meets all the blocks in turn, since the whole of x may be too large for the caches.
  static void multiply(const Linear& op, const float* packed, Range rows, Range columns, float* weights) {
    const Index height = rows.end - rows.begin, pitch = x_pitch(op), width = columns.end - columns.begin;
    float* const waiting = weights + kLanes * kLanePitch;        // [level][row][column]
    float* const totals = waiting + kLevels * kRows * kColumns;  // [block][row][column]
    std::memset(totals, 0, height * round_up(width, kColumns) * sizeof(float));
    for (Index start = 0; start < op.depth; start += kChunk, packed += kLanes * pitch) {
      for (Index first = columns.begin; first < columns.end; first += kColumns) {
        pack_weights(op, first, start, weights);
        const Upcoming next = first + kColumns < columns.end
                                  ? upcoming(op, {first + kColumns, columns.end}, start, height)
                                  : upcoming(op, columns, start + kChunk, height);
        add_chunk(packed + rows.begin * kSteps, pitch, height, steps_of(op, start), next, weights, waiting,
                  totals + (first - columns.begin) * height);
      }
    }
    for (Index row = 0; row < height; ++row) {
      for (Index i = 0; i < width; i += kLanes) {
        const Vec sums = load(totals + (i / kColumns * height + row) * kColumns + i % kColumns);
        write_outputs<T>(op, rows.begin + row, columns.begin + i, sums, width - i);
      }
    }
  }

 public:
  static constexpr LinearKernel kKernel{kSlabRows,      kTaskColumns, kColumns, packed_floats,
                                        scratch_floats, pack,         multiply};
};

}  // namespace
}  // namespace specdec::compute
