#include "cpu/compute/vec_portable.h"
// The tiles are written in terms of the vector type above.
#include "cpu/int8/tile_rows.h"

namespace specdec::int8 {
namespace {

// In floats, which hold a group's sums exactly.
struct Floats {
  static constexpr int kRows = 3, kStreams = 1;
  using Sums = Vec;
  struct Weights {
    Vec bytes[4];
  };
  static Sums start(std::int32_t offset) { return splat(static_cast<float>(offset)); }
  static Weights read(const std::uint8_t* from) {
    std::int32_t words[kLanes];
    std::memcpy(words, from, sizeof words);
    const auto byte = [&](int k) {
      return each([&](int i) { return static_cast<float>(words[i] >> 8 * k & 255); });
    };
    return {{byte(0), byte(1), byte(2), byte(3)}};
  }
  static Sums accumulate(const Weights& weights, std::int32_t codes, Sums sums) {
    const auto product = [&](int k) {
      return weights.bytes[k] * splat(static_cast<std::int8_t>(codes >> 8 * k));
    };
    return sums + ((product(0) + product(1)) + (product(2) + product(3)));
  }
  static Vec finish(Sums sums) { return sums; }
};

}  // namespace

Kernels portable_kernels() { return kernels_for<Floats>(); }

}  // namespace specdec::int8
