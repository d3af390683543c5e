// What happens to a row between two products, in fp32, and the table of a path's kernels.
#pragma once

#include <math.h>

#include "cpu/compute/tile_math.h"
#include "cpu/int8/tile_product.h"

namespace specdec::int8 {
namespace {

inline Vec read_floats(const float* from, Index count) { return read_some<Widened<float>>(from, count); }

template <class From, class To>
inline void convert(const From* from, Index count, To* to) {
  for (Index i = 0; i < count; i += kLanes) {
    store_some(to + i, read_some<Widened<From>>(from + i, count - i), count - i);
  }
}

void widen_row(const void* from, Dtype dtype, Index count, float* to) {
  with_element(dtype, [&](auto element) { convert(static_cast<const decltype(element)*>(from), count, to); });
}

void narrow_row(const float* from, Index count, void* to, Dtype dtype) {
  with_element(dtype, [&](auto element) { convert(from, count, static_cast<decltype(element)*>(to)); });
}

// The scale that gives the largest value a code of 127. Its floor keeps its inverse finite.
inline float scale_of(const float* from, Index count) {
  Vec most = splat(1e-30f);
  for (Index i = 0; i < count; i += kLanes) {
    const Vec values = read_floats(from + i, count - i);
    most = max(max(values, splat(0) - values), most);
  }
  return max_of(most) / 127;
}

// Writes a whole group of codes, with zeros past `count`, and returns their sum.
inline std::int32_t round_group(const float* from, Index count, float inverse, std::int8_t* codes) {
  float rounded[kGroup];  // adding 1.5 * 2^23 leaves the nearest integer in the lowest bits
  SPECDEC_UNROLL
  for (Index i = 0; i < kGroup; i += kLanes) {
    store(rounded + i, read_floats(from + lesser(i, count), count - i) * splat(inverse) + splat(0x1.8p23f));
  }
  std::uint32_t bits[kGroup], sum = 0;
  std::memcpy(bits, rounded, sizeof bits);
  for (Index i = 0; i < kGroup; ++i) {
    codes[i] = static_cast<std::int8_t>(bits[i]);
    sum += bits[i];
  }
  return static_cast<std::int16_t>(sum);
}

void quantize_input(const float* from, Index count, Group* to) {
  for (Index i = 0; i < count; i += kGroup, ++to) {
    to->scale = scale_of(from + i, lesser(kGroup, count - i));
    to->offset = -128 * round_group(from + i, count - i, 1 / to->scale, to->codes);
  }
}

void quantize_column(const float* from, const Weight& weight, Index column) {
  const Index depth = weight.depth;
  const float inverse = 1 / (weight.scales[column] = scale_of(from, depth));
  std::uint8_t* to = weight.codes + column / kPanel * round_up(depth, kGroup) * kPanel + column % kPanel * 4;
  for (Index i = 0; i < depth; i += kGroup) {
    std::int8_t codes[kGroup];
    round_group(from + i, depth - i, inverse, codes);
    for (Index k = 0; k < kGroup; k += 4, to += kStepBytes) {
      const std::uint32_t raised = static_cast<std::uint32_t>(four_codes(codes + k)) ^ 0x80808080u;
      std::memcpy(to, &raised, sizeof raised);
    }
  }
}

void normalize(const float* from, Index count, const Norm& norm, float* to) {
  Vec squares = splat(0);
  for (Index i = 0; i < count; i += kLanes) {
    const Vec values = read_floats(from + i, count - i);
    squares = mul_add(values, values, squares);
  }
  const Vec factor = splat(1 / sqrtf(sum_of(squares) / static_cast<float>(count) + norm.epsilon));
  for (Index i = 0; i < count; i += kLanes) {
    const Index left = count - i;
    store_some(to + i, read_floats(from + i, left) * factor * read_floats(norm.weight + i, left), left);
  }
}

// Element i turns with element i + pairs. Any after those stay.
void rotate(float* head, const float* rotation, Index pairs) {
  for (Index i = 0; i < pairs; i += kLanes) {
    const Index left = pairs - i;
    const Vec a = read_floats(head + i, left), b = read_floats(head + pairs + i, left);
    const Vec cosine = read_floats(rotation + i, left), sine = read_floats(rotation + pairs + i, left);
    store_some(head + i, a * cosine - b * sine, left);
    store_some(head + pairs + i, b * cosine + a * sine, left);
  }
}

// silu(gates) * values
void gate(const float* gates, const float* values, Index count, float* to) {
  for (Index i = 0; i < count; i += kLanes) {
    const Index left = count - i;
    const Vec x = read_floats(gates + i, left);
    const Exponential e = split_exp(min(splat(87), max(splat(-88), splat(0) - x)));
    const Vec divisor = mul_add(e.power, e.fraction, e.power) + splat(1);
    store_some(to + i, x / divisor * read_floats(values + i, left), left);
  }
}

template <class Format>
Kernels kernels_for() {
  return {multiply<Format>, widen_row, narrow_row, quantize_input, quantize_column, normalize, rotate, gate};
}

}  // namespace
}  // namespace specdec::int8
