// Products with int8 weights, and a stack of decoder layers made of them, as the bindings see them.
#pragma once

#include "cpu/compute/api.h"

namespace specdec::int8 {

using compute::Dtype;
using compute::Index;

// Instruction sets, slowest first. A processor that has one has all those before it.
enum class Path { Portable, Avx2, Avx512, Avx512Vnni };

Path best_path();

constexpr Index kGroup = 32;  // inputs that share a scale
constexpr Index kPanel = 16;  // output columns whose weights lie together

// Both sizes are padded with zeros, to whole panels and whole groups.
struct Weight {
  std::uint8_t* codes;  // [panel, depth / 4, kPanel, 4], each 128 more than its value
  float* scales;        // [columns]
  const float* bias;    // [columns], or null
  Index columns, depth;
};

// Fills the codes and scales from a contiguous [columns, depth] matrix.
void quantize(const void* matrix, Dtype dtype, const Weight& weight, Path path, int threads);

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
  const void* embeddings;     // [tokens, the head's depth]
  const float* rotations;     // [tokens, 2, pairs]: cosines, then sines
  void* const* pages;         // each layer's keys, then its values, as compute::Attention takes them
  const std::int32_t* table;  // as compute::Attention takes it
  const std::int64_t* picks;  // [picked]
  float* logits;              // [picked, the head's columns]
  Index tokens, pairs, num_pages, rows, table_width, picked;
  Dtype dtype;  // of the embeddings and the pages
};

// Throws std::invalid_argument, before any write, if the table or the picks point outside the tensors.
void forward(const Stack& stack, const Forward& op, Path path, int threads);

}  // namespace specdec::int8
