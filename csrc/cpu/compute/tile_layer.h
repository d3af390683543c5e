// The small steps of a Llama's layer, rounded wherever its PyTorch code rounds. Sizes are multiples of 32.
#pragma once

#include <math.h>

#include "cpu/compute/tile_common.h"

namespace specdec::compute {
namespace {

template <class T>
class LayerSteps {
  static constexpr int kSums = 32, kVectors = kSums / kLanes, kLevels = 4, kFanIn = 16;

  static Vec rounded(Vec v) {
    T narrow[kLanes];
    store(narrow, v);
    return load(narrow);
  }

  // In the order of torch's `sum` on x86: 32 running sums, each a cascade, which are folded to 8 and then to 1.
  static float sum_of_squares(const T* x, Index size) {
    Vec levels[kLevels][kVectors] = {};
    for (Index step = 1; step <= size / kSums; ++step) {
      for (int i = 0; i < kVectors; ++i, x += kLanes) levels[0][i] = levels[0][i] + load(x) * load(x);
      for (Index level = 1, left = step; level < kLevels && left % kFanIn == 0; ++level, left /= kFanIn) {
        for (int i = 0; i < kVectors; ++i) {
          levels[level][i] = levels[level][i] + levels[level - 1][i];
          levels[level - 1][i] = splat(0);
        }
      }
    }
    float sums[kSums], total = 0;
    for (int i = 0; i < kVectors; ++i) {
      store(sums + i * kLanes, levels[0][i] + levels[1][i] + levels[2][i] + levels[3][i]);
    }
    for (int i = 0; i < 8; ++i) total += sums[i] + sums[i + 8] + sums[i + 16] + sums[i + 24];
    return total;
  }

  static void normalize(const void* from, Index size, const Norm& norm, void* to) {
    const T *const x = static_cast<const T*>(from), *const weight = static_cast<const T*>(norm.weight);
    const Vec scale = splat(1 / sqrtf(sum_of_squares(x, size) / static_cast<float>(size) + norm.epsilon));
    for (Index i = 0; i < size; i += kLanes) {
      store(static_cast<T*>(to) + i, load(weight + i) * rounded(load(x + i) * scale));
    }
  }

  static void rotate(void* head, Index dim, const void* cosines, const void* sines) {
    T* const x = static_cast<T*>(head);
    const T *const cos = static_cast<const T*>(cosines), *const sin = static_cast<const T*>(sines);
    for (Index i = 0, j = dim / 2; j < dim; i += kLanes, j += kLanes) {
      const Vec low = load(x + i), high = load(x + j);
      store(x + i, rounded(low * load(cos + i)) - rounded(high * load(sin + i)));
      store(x + j, rounded(high * load(cos + j)) + rounded(low * load(sin + j)));
    }
  }

  static void gate(void* gates, Index size, const void* ups, const void* activations) {
    T* const x = static_cast<T*>(gates);
    for (Index i = 0; i < size; ++i) x[i] = static_cast<const T*>(activations)[x[i].bits];
    for (Index i = 0; i < size; i += kLanes) store(x + i, load(x + i) * load(static_cast<const T*>(ups) + i));
  }

  static void add(void* sums, Index size, const void* others) {
    T* const x = static_cast<T*>(sums);
    for (Index i = 0; i < size; i += kLanes) store(x + i, load(x + i) + load(static_cast<const T*>(others) + i));
  }

 public:
  static constexpr LayerKernel kernel() {
    if constexpr (sizeof(T) == 2) return {normalize, rotate, gate, add};
    return {};
  }
};

}  // namespace
}  // namespace specdec::compute
