#include <algorithm>
#include <limits>

#include "cpu/realign.h"

namespace specdec::realign {
namespace {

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

// Tracks no index in the hot loop: it finds the first block that holds the maximum, then searches that block.
template <typename Bits>
int64_t argmax(const char* data, int64_t size, int64_t stride, int64_t infinity_bits) {
  constexpr int64_t block = 1024;
  const Bits infinity = static_cast<Bits>(infinity_bits);
  Bits best = std::numeric_limits<Bits>::min();
  int64_t index = 0;
  for (int64_t begin = 0; begin < size; begin += block) {
    const char* first = data + begin * stride;
    const int64_t count = std::min(block, size - begin);
    const Bits rank = stride == sizeof(Bits) ? top_rank_dense(first, count, infinity)
                                             : top_rank(first, count, stride, infinity);
    if (rank > best) {
      best = rank;
      index = begin;
    }
  }
  while (index < size - 1 && rank_at(data + index * stride, infinity) != best) ++index;
  return index;
}

}  // namespace

void accept(const Logits& logits, Matrix draft, int64_t* lengths, int64_t* next_tokens, int threads) {
  const auto find = logits.size == 2 ? argmax<int16_t> : logits.size == 4 ? argmax<int32_t> : argmax<int64_t>;
  const int64_t rows = logits.shape[0], drafts = logits.shape[1] - 1, vocabulary = logits.shape[2];
  for_each_task(rows, rows * (drafts + 1) * vocabulary * logits.size, threads, [&](int64_t row) {
    for (int64_t length = 0;; ++length) {
      const char* scores = logits.data + row * logits.strides[0] + length * logits.strides[1];
      const int64_t token = find(scores, vocabulary, logits.strides[2], logits.infinity);
      if (length == drafts || token != draft.at<int64_t>(row, length)) {
        lengths[row] = length;
        next_tokens[row] = token;
        return;
      }
    }
  });
}

}  // namespace specdec::realign
