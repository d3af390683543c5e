// What happens to a row between two products, in fp32.
#pragma once

#include <math.h>

#include "cpu/compute/tile_math.h"
#include "cpu/quantized/tile_product.h"

namespace specdec::quantized {
namespace {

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

}  // namespace
}  // namespace specdec::quantized
