// The boundary between the drivers, which allocate and share out work, and each path's single-threaded code.
//
// A path is one source file, built with its own instruction set from the tile_*.h templates. Whatever it
// defines beside its table must have internal linkage, and it must call no inline function of the standard
// library: the linker keeps one copy of those for everyone, and might keep the one with vector instructions.
#pragma once

#include "cpu/compute/api.h"
#include "cpu/compute/state.h"

namespace specdec::compute {

// Work is cut at multiples of these, which every path's tiles divide.
constexpr Index kRowUnit = 12;
constexpr Index kMostRows = 8 * kRowUnit;   // a block of packed x that stays in the L2 cache
constexpr Index kSlabRows = 8 * kMostRows;  // bounds the packed copy of x
constexpr Index kMostColumns = 384;
constexpr Index kMostQueries = 192;

struct Range {
  Index begin, end;
};

struct LinearKernel {
  Index most_rows, most_columns;  // of one call of multiply
  Index column_unit;
  Index (*packed_floats)(const Linear& op);
  Index (*scratch_floats)(Index rows);
  void (*pack)(const Linear& op, Range rows, float* packed);
  void (*multiply)(const Linear& op, const float* packed, Range rows, Range columns, float* scratch);
};

// The queries of one row that share a key head, numbered by new token and then by head within the group.
struct QueryBlock {
  Index row, head;
  Range queries;
  Range keys;  // the positions that any of them sees
};

struct AttentionKernel {
  Index (*scratch_floats)(const Attention& op, Index queries);
  void (*attend)(const Attention& op, const QueryBlock* blocks, Index count, float* scratch);
};

// All but `normalize` write to their first argument. They are null for fp32.
struct LayerKernel {
  void (*normalize)(const void* x, Index size, const Norm& norm, void* out);
  void (*rotate)(void* head, Index dim, const void* cosines, const void* sines);
  void (*gate)(void* gates, Index size, const void* ups, const void* activations);
  void (*add)(void* sums, Index size, const void* others);
};

struct Kernels {
  Index element_size;
  LinearKernel linear, tall_linear, transposed_linear;
  AttentionKernel attention;
  StateKernel state;
  LayerKernel layer;
};

// Throws std::invalid_argument for a path that this processor or build lacks.
Kernels kernels(Path path, Dtype dtype);

Kernels portable_kernels(Dtype dtype);
Kernels avx2_kernels(Dtype dtype);
Kernels avx512_kernels(Dtype dtype);
Kernels avx512_bf16_kernels();

namespace {

constexpr Index lesser(Index a, Index b) { return a < b ? a : b; }
constexpr Index greater(Index a, Index b) { return a > b ? a : b; }
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

struct Float16 {
  std::uint16_t bits;
};
struct BFloat16 {
  std::uint16_t bits;
};

}  // namespace
}  // namespace specdec::compute
