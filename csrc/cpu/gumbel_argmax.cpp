// Most tokens cannot win whatever their noise, and most others show it by their random bits alone. Only the rest
// take logarithms.
#include <cmath>

#include "cpu/ranks.h"
#include "cpu/realign.h"

namespace specdec::realign {
namespace {

constexpr int64_t kBlock = 256;
constexpr int64_t kNoToken = -1, kUndecided = -2;
constexpr double kMostNoise = 44;  // above -log(2^-63)
constexpr uint64_t kGolden = 0x9E3779B97F4A7C15;
constexpr int64_t kHalfInfinity = 0x7C00;

// The bits of a uniform number, as a signed fraction of 2^63.
inline uint64_t mix(uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  return (bits ^ bits >> 27) * 0x94D049BB133111EB;
}

// It is less than -log(uniform).
double noise(uint64_t bits) {
  const float uniform = std::abs(static_cast<float>(static_cast<int64_t>(bits))) * 0x1p-63f;
  return -std::log(-std::log1p(-static_cast<double>(std::clamp(uniform, 0x1p-63f, 1 - 0x1p-24f))));
}

// Several times the distance that fp32 logarithms and one fp32 sum can put between two totals near this one.
double margin(double total) { return 4e-5 + std::abs(total) * 0x1p-21; }

// The score, rounded to fp32, that has a rank other than NaN's.
template <typename Bits>
float score_of(Bits rank, Bits infinity) {
  const Bits magnitude = rank < 0 ? -rank : rank;
  float size;
  if constexpr (sizeof(Bits) == 8) {
    size = static_cast<float>(from_bits<double>(magnitude));
  } else if constexpr (sizeof(Bits) == 4) {
    size = from_bits<float>(magnitude);
  } else if (infinity != kHalfInfinity) {
    size = from_bits<float>(int32_t{magnitude} << 16);
  } else if (magnitude < 0x400) {
    size = magnitude * 0x1p-24f;
  } else {
    size = magnitude == infinity ? INFINITY : from_bits<float>((int32_t{magnitude} << 13) + ((127 - 15) << 23));
  }
  return rank < 0 ? -size : size;
}

template <typename Bits>
int64_t sample(const char* data, int64_t size, int64_t stride, int64_t infinity_bits, uint64_t key) {
  const Bits infinity = static_cast<Bits>(infinity_bits);
  const Bits top = top_rank_strided(data, size, stride, infinity);
  if (top > infinity) return kNoToken;
  const double peak = score_of(top, infinity);
  if (std::isinf(peak)) return peak < 0 ? kNoToken : kUndecided;

  // `floor` is what a total must reach to win or to come close. No noise is below -3.
  double best = -INFINITY, second = -INFINITY, floor = peak - 3 - 2 * margin(peak);
  int64_t winner = kNoToken;
  for (int64_t begin = 0; begin < size; begin += kBlock) {
    const int64_t end = std::min(begin + kBlock, size);
    const Bits rank = top_rank_strided(data + begin * stride, end - begin, stride, infinity);
    const double needed = floor - score_of(rank, infinity);
    if (needed > kMostNoise) continue;
    // The uniforms that give so much noise, with room for their rounding to fp32.
    const uint64_t limit = needed < 1 ? ~uint64_t{0} / 2 : static_cast<uint64_t>(std::exp(-needed) * 0x1.0001p63) + 1;
    const uint64_t span = needed < 1 ? ~uint64_t{0} : 2 * limit;
    uint64_t counter = key + begin * kGolden;
    for (int64_t token = begin; token < end; ++token, counter += kGolden) {
      const uint64_t bits = mix(counter);
      if (bits + limit > span) continue;
      const double score = score_of(rank_at(data + token * stride, infinity), infinity);
      if (score + kMostNoise < floor) continue;
      const double total = score + noise(bits);
      second = std::max(second, std::min(best, total));
      if (total > best) {
        best = total;
        winner = token;
        floor = std::max(floor, best - margin(best));
      }
    }
  }
  return second >= best - margin(best) ? kUndecided : winner;
}

}  // namespace

std::vector<int64_t> gumbel_argmax(const Logits& scores, Matrix keys, Matrix greedy, int64_t* tokens, int threads) {
  const auto find = scores.size == 2 ? argmax<int16_t> : scores.size == 4 ? argmax<int32_t> : argmax<int64_t>;
  const auto draw = scores.size == 2 ? sample<int16_t> : scores.size == 4 ? sample<int32_t> : sample<int64_t>;
  const int64_t positions = scores.shape[1], count = scores.shape[0] * positions, vocabulary = scores.shape[2];
  for_each_task(count, count * vocabulary * scores.size, threads, [&](int64_t index) {
    const int64_t row = index / positions, position = index % positions;
    const char* data = scores.data + row * scores.strides[0] + position * scores.strides[1];
    tokens[index] = greedy.at<uint8_t>(row, position)
                        ? find(data, vocabulary, scores.strides[2], scores.infinity)
                        : draw(data, vocabulary, scores.strides[2], scores.infinity, keys.at<uint64_t>(row, position));
  });
  std::vector<int64_t> undecided;
  for (int64_t index = 0; index < count; ++index) {
    if (tokens[index] == kUndecided) undecided.push_back(index);
  }
  return undecided;
}

}  // namespace specdec::realign
