// Quantised weights, their product, and a stack of decoder layers made of them, as the bindings see them.
#pragma once

#include "cpu/compute/api.h"

namespace specdec::quantized {

using compute::Dtype;
using compute::Index;

// Instruction sets, slowest first. A processor that has one has all those before it.
enum class Path { Portable, Avx2, Avx512, Avx512Vnni };

Path best_path();

constexpr Index kGroup = 32;   // inputs that are rounded together, and whose codes lie together
constexpr Index kBlock = 256;  // inputs whose multipliers share a scale
constexpr Index kPanel = 16;   // output columns whose weights lie together

// specdec_kernels/quantized_weights.py describes the layout.
struct Weight {
  std::uint8_t* codes;
  const float* column_scales;
  const void* scales;              // fp16, or null
  const std::int8_t* multipliers;  // or null
  const float* bias;               // or null
  const std::int32_t* order;       // or null
  Index columns, depth, bits;
  Index span;  // inputs that share an element of `scales`: a multiple of kGroup
  bool offsets;
  bool halves;  // each half of a group has its own multiplier
};

// Writes contiguous [count, depth] codes to the columns from `first` on, which starts a panel.
void pack(const std::uint8_t* codes, Index first, Index count, const Weight& weight, int threads);

// Writes the values of some columns to contiguous [count, depth]. Throws std::invalid_argument for a bad one.
void dequantize(const Weight& weight, const std::int64_t* columns, Index count, float* out, int threads);

// Float weights as contiguous [groups, size], a multiple of kGroup, with a scale for each group.
struct Rounding {
  const void* values;
  float* scales;
  Index groups, size, bits;
  Dtype dtype;
};

// Writes the scales.
void fit(const Rounding& op, Path path, int threads);

// Writes each value's nearest code.
void encode(const Rounding& op, std::uint8_t* codes, Path path, int threads);

// From contiguous [rows, depth] to contiguous [rows, columns].
void linear(const void* x, Index rows, Dtype dtype, const Weight& weight, void* out, Path path, int threads);

// Changes whenever one aligned word of the bytes does, and almost surely when several do.
std::uint64_t checksum(const void* data, Index bytes, int threads);

struct Norm {
  const float* weight;  // null for no norm
  float epsilon;
};

// The outputs of a list's weights lie side by side.
struct Projections {
  Weight weights[3];
  Index count;
};

struct Layer {
  Norm attention_norm, query_norm, key_norm, mlp_norm;
  Projections query_key_value, output, gate_up, down;
  Index query_heads, heads, dim;
  Index window;  // 0 for none
  float scale;
};

struct Stack {
  const Layer* layers;
  Index count;
  Norm norm;
  Projections head;
};

struct Forward {
  const void* embeddings;              // [tokens, the head's depth]
  const float* rotations;              // [tokens, 2, pairs]: cosines, then sines
  void* const* pages;                  // each layer's keys, then its values, as compute::Attention takes them
  const std::int32_t* table;           // as compute::Attention takes it
  const std::int64_t* logits_indices;  // [logits_rows]
  float* logits;                       // [logits_rows, the head's columns]
  void* const* hidden_states;          // each layer's input, then the final norm's output; null if unwanted
  Index tokens, pairs, num_pages, rows, table_width, logits_rows;
  Dtype dtype;  // of the embeddings and the hidden states
  Dtype page_dtype;
};

// Throws std::invalid_argument, before any write to a page, if the table or an index points outside the
// tensors.
void forward(const Stack& stack, const Forward& op, Path path, int threads);

}  // namespace specdec::quantized
