// Rounds inputs and weights to codes. Nothing here fuses a product with a sum, so all paths give the same
// bits.
#pragma once

#include "cpu/quantized/tile_product.h"

namespace specdec::quantized {
namespace {

constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the lowest bits
constexpr float kLeastRange = 1e-30f;  // which keeps the inverse of a scale finite

// The largest of size(values), or NaN if a value is not finite.
template <class T, class Size>
inline float largest_of(const T* from, Index count, const Size& size) {
  Vec largest = splat(kLeastRange), poison = splat(0);
  for (Index i = 0; i < count; i += kLanes) {
    const Vec values = read_some<Widened<T>>(from + i, count - i);
    largest = max(size(values), largest);
    poison = poison + (values - values);
  }
  return max_of(largest) + sum_of(poison);
}

// Rounds what convert(values) makes of up to a group of values. Each word's low bits are then its integer.
template <class T, class Convert>
inline void round_group(const T* from, Index count, const Convert& convert, std::uint32_t (&words)[kGroup]) {
  float rounded[kGroup];
  SPECDEC_UNROLL
  for (Index i = 0; i < kGroup; i += kLanes) {
    store(rounded + i, convert(read_some<Widened<T>>(from + lesser(i, count), count - i)) + splat(kRounder));
  }
  std::memcpy(words, rounded, sizeof words);
}

SPECDEC_INLINE inline void quantize_group(const float* from, Index count, Group& to) {
  const float scale =
      largest_of(from, count, [](Vec values) { return max(values, splat(0) - values); }) / 127;
  std::uint32_t words[kGroup], halves[2] = {};
  round_group(from, count, [&](Vec values) { return values * splat(1 / scale); }, words);
  for (Index i = 0; i < kGroup; ++i) to.codes[i] = static_cast<std::int8_t>(words[i]);
  for (Index half = 0; half < 2; ++half) {
    SPECDEC_ROLLED  // or GCC adds them one by one
        for (Index i = 0; i < kGroup / 2; ++i) halves[half] += words[half * kGroup / 2 + i];
  }
  const int low = static_cast<std::int16_t>(halves[0]), high = static_cast<std::int16_t>(halves[1]);
  const int sum = low + high, starts[] = {-8 * sum, -16 * sum, -32 * sum, -128 * sum, -32 * low, -32 * high};
  to.scale = scale;
  to.sum = static_cast<float>(sum) * scale;
  for (int i = 0; i < 6; ++i) to.starts[i] = starts[i];
}

void quantize_input(const float* from, Index count, Group* to, Index stride) {
  for (; count >= kGroup; count -= kGroup, from += kGroup, to += stride) quantize_group(from, kGroup, *to);
  if (count) quantize_group(from, count, *to);
}

Index find_residuals(const float* from, Index count, const Group* rounded, Index stride, Group* values,
                     Residual* to) {
  const Index groups = ceil_div(count, kGroup);
  const auto square = [&](Index group) {
    return double{rounded[group * stride].scale} * rounded[group * stride].scale;
  };
  double total = 0;
  for (Index group = 0; group < groups; ++group) total += square(group);
  Index found = 0;
  for (Index group = 0; group < groups; ++group) {
    if (!(square(group) * groups > kOutlierRatio * total)) continue;
    const Group& coarse = rounded[group * stride];
    float rest[kGroup] = {};
    for (Index i = 0; i < lesser(kGroup, count - group * kGroup); ++i) {
      rest[i] = from[group * kGroup + i] - coarse.codes[i] * coarse.scale;
    }
    quantize_group(rest, kGroup, values[found]);
    to[found] = {values + found, group, 0};
    ++found;
  }
  return found;
}

// The value furthest from zero gets the lowest code, which has no opposite, so a scale may be negative.
void fit_groups(const Rounding& op, Range groups) {
  with_element(op.dtype, [&](auto element) {
    const auto* const values = static_cast<const decltype(element)*>(op.values);
    for (Index group = groups.begin; group < groups.end; ++group) {
      const float below =
          largest_of(values + group * op.size, op.size, [](Vec some) { return splat(0) - some; });
      const float above = largest_of(values + group * op.size, op.size, [](Vec some) { return some; });
      op.scales[group] = (below >= above ? below : -above) / (1 << (op.bits - 1));
    }
  });
}

void encode_groups(const Rounding& op, Range groups, std::uint8_t* codes) {
  const Vec centre = splat(1 << (op.bits - 1)), most = splat((1 << op.bits) - 1);
  const Index size = op.size;
  with_element(op.dtype, [&](auto element) {
    const auto* const values = static_cast<const decltype(element)*>(op.values);
    for (Index group = groups.begin; group < groups.end; ++group) {
      const Vec inverse = splat(1 / op.scales[group]);
      const auto convert = [&](Vec some) { return min(max(some * inverse + centre, splat(0)), most); };
      for (Index i = group * size; i < (group + 1) * size; i += kGroup) {
        std::uint32_t words[kGroup];
        round_group(values + i, kGroup, convert, words);
        for (Index k = 0; k < kGroup; ++k) codes[i + k] = static_cast<std::uint8_t>(words[k]);
      }
    }
  });
}

}  // namespace
}  // namespace specdec::quantized
