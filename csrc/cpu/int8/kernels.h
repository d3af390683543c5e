// The boundary between the drivers and each path's single-threaded code. compute/kernels.h has its rules.
#pragma once

#include "cpu/compute/kernels.h"
#include "cpu/int8/api.h"

namespace specdec::int8 {

using compute::Range;

// A group of one row's inputs, rounded to whole multiples of a scale of its own.
struct Group {
  std::int8_t codes[kGroup];
  float scale;
  std::int32_t offset;  // -128 times the sum of the codes, which undoes the 128 in the weights' codes
};

// Where a product's first row and column go.
struct Destination {
  void* data;
  Index stride;
  Dtype dtype;
  bool adds;  // to what is there, which is then fp32
};

struct Kernels {
  void (*multiply)(const Group* x, Range rows, const Weight& weight, Range panels, const Destination& out);
  // The rest work on one row of `count` values.
  void (*widen)(const void* from, Dtype dtype, Index count, float* to);
  void (*narrow)(const float* from, Index count, void* to, Dtype dtype);
  void (*quantize_input)(const float* from, Index count, Group* to);
  void (*quantize_column)(const float* from, const Weight& weight, Index column);
  void (*normalize)(const float* from, Index count, const Norm& norm, float* to);
  void (*rotate)(float* head, const float* rotation, Index pairs);
  void (*gate)(const float* gates, const float* values, Index count, float* to);
};

// Throws std::invalid_argument for a path that this processor or build lacks.
Kernels kernels(Path path);

Kernels portable_kernels();
Kernels avx2_kernels();
Kernels avx512_kernels();
Kernels avx512_vnni_kernels();

namespace {

using compute::ceil_div;
using compute::greater;
using compute::lesser;
using compute::round_up;

constexpr Index size_of(Dtype dtype) { return dtype == Dtype::Float32 ? 4 : 2; }

}  // namespace
}  // namespace specdec::int8
