// exp and tanh, good to a few units in the last place. Both pass NaN on.
#pragma once

#include "cpu/compute/tile_common.h"

namespace specdec::compute {
namespace {

// exp(x) = power * (1 + fraction).
struct Exponential {
  Vec power, fraction;
};

// For x from -88, where the power is zero, to 88.
inline Exponential split_exp(Vec x) {
  const Vec rounder = splat(0x1.8p23f + 127);  // adding it leaves a biased exponent in the lowest bits
  const Vec biased = mul_add(x, splat(1.44269504f), rounder), n = biased - rounder;
  // ln 2 in two parts, the first short enough that its product with n is exact.
  const Vec r = mul_add(n, splat(2.12194440e-4f), mul_add(n, splat(-0.693359375f), x));
  Vec series = mul_add(splat(1.f / 5040), r, splat(1.f / 720));
  series = mul_add(series, r, splat(1.f / 120));
  series = mul_add(series, r, splat(1.f / 24));
  series = mul_add(series, r, splat(1.f / 6));
  series = mul_add(series, r, splat(1.f / 2));
  return {to_exponent(biased), mul_add(series, r * r, r)};
}

// For x up to 0. It gives exactly 1 at 0, and exactly 0 from -88 down.
inline Vec exp(Vec x) {
  const Exponential e = split_exp(max(splat(-88), x));
  return mul_add(e.power, e.fraction, e.power);
}

// By way of exp(2x) - 1, which keeps its precision near zero.
inline Vec tanh(Vec x) {
  const Exponential e = split_exp(min(splat(20), max(splat(-20), x + x)));
  const Vec less_one = mul_add(e.power, e.fraction, e.power - splat(1));
  return less_one / (less_one + splat(2));
}

}  // namespace
}  // namespace specdec::compute
