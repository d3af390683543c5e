// The linear op and ragged attention, as the bindings see them. Strides count elements.
#pragma once

#include <cstdint>

namespace specdec::compute {

using Index = std::int64_t;

enum class Dtype { Float32, Float16, BFloat16 };

// Instruction sets, slowest first. A processor that has one has all those before it.
enum class Path { Portable, Avx2, Avx512, Avx512Bf16 };

Path best_path();

// Whether the processor has matrix units for a dtype, which PyTorch uses and these kernels do not.
bool has_amx(Dtype dtype);

bool has_vnni();  // of AVX-512

bool is_amd();

struct Linear {
  const void* x;       // [rows, depth], contiguous
  const void* weight;  // [columns, depth]
  const void* bias;    // [columns], or null
  void* out;           // [rows, columns], contiguous
  Index rows, columns, depth;
  Index column_stride, depth_stride;  // of the weight; one of them is 1
};

void linear(const Linear& op, Dtype dtype, Path path, int threads);

constexpr Index kPageSize = 64;

// [tokens, heads, dim], contiguous in the last dimension.
struct Packed {
  const void* data;
  Index token_stride, head_stride;
};

struct Attention {
  Packed query, key, value;
  void* key_pages;            // [pages, heads, kPageSize, dim]
  void* value_pages;          // [pages, heads, kPageSize, value_dim]
  void* out;                  // [tokens, query_heads, value_dim]
  const std::int32_t* table;  // [rows, table_width]: first token, new tokens, cached tokens, pages
  const float* sinks;         // [query_heads], or null
  Index rows, table_width, tokens, pages, query_heads, heads, dim, value_dim;
  Index window;  // 0 for none
  float scale;
  float softcap;  // 0 for none
  bool causal = true;  // if not, a token sees up to the end of its row
};

// Throws std::invalid_argument, before any write, if the table points outside the tensors.
void attend(const Attention& op, Dtype dtype, Path path, int threads);

struct Norm {
  const void* weight;  // null for no norm
  float epsilon;
};

struct Projection {
  const void *weight, *bias;  // as Linear takes them, and contiguous
};

// A Llama's layer, in fp16 or bf16. Its widths and `dim` are multiples of 32.
struct Layer {
  Norm input_norm, mlp_norm, query_norm, key_norm;
  Projection query, key, value, output, gate, up, down;
  const void* activations;  // of each 16-bit value, by its bits
  Index width, inner, query_heads, heads, dim;
  float scale;
};

struct Tokens {
  const void* x;                // [tokens, width]
  const void *cosines, *sines;  // [tokens, dim]
  void *key_pages, *value_pages;
  const std::int32_t* table;
  void* out;  // [tokens, width]
  Index tokens, pages, rows, table_width, window;
};

// Throws as `attend` does.
void run_layer(const Layer& layer, const Tokens& op, Dtype dtype, Path path, int threads);

}  // namespace specdec::compute
