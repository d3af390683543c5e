// Maxima over floats of any format, by way of their bits.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>

namespace specdec::realign {

template <typename To, typename From>
To from_bits(From bits) {
  To value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// An integer that orders the bits of floats as torch.argmax does: all NaNs tie at the top, and -0.0 ties with
// 0.0. Integer maxima vectorise in every float format, with no conversion and no fast-math.
template <typename Bits>
inline Bits rank_at(const char* address, Bits infinity) {
  constexpr Bits top = std::numeric_limits<Bits>::max();
  Bits bits;
  std::memcpy(&bits, address, sizeof(Bits));
  const Bits magnitude = bits & top;
  const Bits negative = bits >> (8 * sizeof(Bits) - 1), nan = -(magnitude > infinity);  // all ones or all zeros
  const Bits ordered = (magnitude ^ negative) - negative;
  return (ordered & ~nan) | (top & nan);  // GCC does not vectorise the same with conditionals
}

template <typename Bits>
inline Bits top_rank(const char* data, int64_t count, int64_t stride, Bits infinity) {
  Bits best = std::numeric_limits<Bits>::min();
  for (int64_t i = 0; i < count; ++i) {
    const Bits rank = rank_at(data + i * stride, infinity);
    best = rank > best ? rank : best;
  }
  return best;
}

#if defined(__x86_64__) && defined(__GNUC__)
template <typename Bits>
__attribute__((target("avx2"), flatten)) Bits top_rank_avx2(const char* data, int64_t count, Bits infinity) {
  return top_rank(data, count, sizeof(Bits), infinity);
}
#endif

template <typename Bits>
Bits top_rank_dense(const char* data, int64_t count, Bits infinity) {
#if defined(__x86_64__) && defined(__GNUC__)
  if (__builtin_cpu_supports("avx2")) return top_rank_avx2(data, count, infinity);
#endif
  return top_rank(data, count, sizeof(Bits), infinity);
}

template <typename Bits>
Bits top_rank_strided(const char* data, int64_t count, int64_t stride, Bits infinity) {
  return stride == sizeof(Bits) ? top_rank_dense(data, count, infinity) : top_rank(data, count, stride, infinity);
}

// Tracks no index in the hot loop: it finds the first block that holds the maximum, then searches that block.
template <typename Bits>
int64_t argmax(const char* data, int64_t size, int64_t stride, int64_t infinity_bits) {
  constexpr int64_t block = 1024;
  const Bits infinity = static_cast<Bits>(infinity_bits);
  Bits best = std::numeric_limits<Bits>::min();
  int64_t index = 0;
  for (int64_t begin = 0; begin < size; begin += block) {
    const Bits rank = top_rank_strided(data + begin * stride, std::min(block, size - begin), stride, infinity);
    if (rank > best) {
      best = rank;
      index = begin;
    }
  }
  while (index < size - 1 && rank_at(data + index * stride, infinity) != best) ++index;
  return index;
}

}  // namespace specdec::realign
