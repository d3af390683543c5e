// The boundary between the drivers and each path's single-threaded code. compute/kernels.h has its rules.
#pragma once

#include "cpu/compute/kernels.h"
#include "cpu/quantized/api.h"

namespace specdec::quantized {

using compute::Range;

constexpr Index kSlabRows = 64;  // of one product, whose totals then stay in the L1 cache

// A group of one row's inputs, rounded to whole multiples of a scale of its own.
struct alignas(64) Group {
  std::int8_t codes[kGroup];
  float scale;  // NaN if an input is not finite
  float sum;    // of the rounded inputs
  // Starting a sum of products from one of these centres the weights' codes: of 4, 5, 6 and 8 bits, and
  // then of 6 bits for each half of the group.
  std::int32_t starts[6];
};

// An outlier coarsens its group, and a few such groups hold most of a row's error. So what rounding left of
// a group is rounded again if its squared scale is over kOutlierRatio times the row's mean.
constexpr Index kOutlierRatio = 8;

struct Residual {
  const Group* values;
  Index group, row;
};

// Up to kSlabRows rounded rows.
struct Inputs {
  const Group* groups;  // [groups, rows]
  Index rows;
  const Residual* residuals;  // sorted by group, and ended by one whose group is -1
};

// Where a product's first row and column go.
struct Destination {
  void* data;
  Index stride;
  Dtype dtype;
  bool adds;  // to what is there, which is then fp32
};

struct Kernels {
  void (*multiply)(const Inputs& x, const Weight& weight, Range panels, const Destination& out);
  void (*fit)(const Rounding& op, Range groups);
  void (*encode)(const Rounding& op, Range groups, std::uint8_t* codes);
  // The rest work on one row of `count` values.
  void (*widen)(const void* from, Dtype dtype, Index count, float* to);
  void (*narrow)(const float* from, Index count, void* to, Dtype dtype);
  void (*quantize_input)(const float* from, Index count, Group* to, Index stride);
  // Returns the number that it wrote, at most one for each kOutlierRatio groups. It leaves their rows unset.
  Index (*find_residuals)(const float* from, Index count, const Group* rounded, Index stride, Group* values,
                          Residual* to);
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
}  // namespace specdec::quantized
