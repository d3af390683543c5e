// Quantised rows times panels of int8 weights. Lanes run across the columns, so nothing is summed across
// them.
//
// A group's products are summed exactly, as integers, and the groups are then scaled and added in order.
// A format says how: its Sums hold an integer for each lane, and it takes four bytes of a lane at a time.
#pragma once

#include "cpu/compute/tile_common.h"
#include "cpu/int8/kernels.h"

namespace specdec::int8 {
namespace {

using namespace compute;

constexpr Index kStepBytes = 4 * kPanel, kGroupBytes = kGroup * kPanel;

// Calls body with a value of the dtype's type.
template <class Body>
inline void with_element(Dtype dtype, const Body& body) {
  if (dtype == Dtype::BFloat16) return body(BFloat16{});
  if (dtype == Dtype::Float16) return body(Float16{});
  body(float{});
}

inline std::int32_t four_codes(const std::int8_t* from) {
  std::int32_t word;
  std::memcpy(&word, from, sizeof word);
  return word;
}

// A tile is up to Rows rows by one panel from each of Streams long runs of panels. Memory serves a few
// such runs faster than one.
template <class Format, int Rows, int Streams>
class Product {
  static constexpr int kPanelVectors = kPanel / kLanes, kVectors = Streams * kPanelVectors;
  static constexpr Index kLeadBytes = 4096;  // of the prefetches
  using Panels = const std::uint8_t* [Streams];

  // The totals are volatile so that the registers go to the sums.
  template <int Height>
  SPECDEC_NOINLINE static void pass(const Group* x, Index groups, const Panels& panels,
                                    volatile Vec (*totals)[kVectors]) {
    typename Format::Sums sums[Height][kVectors];
    const auto each = [](const auto& body) SPECDEC_INLINE {
      SPECDEC_UNROLL
      for (int i = 0; i < Height * kVectors; ++i) body(i / kVectors, i % kVectors);
    };
    each([&](int i, int j) SPECDEC_INLINE { totals[i][j] = splat(0); });
    for (Index at = 0; at < groups * kGroupBytes; ++x) {
      each([&](int i, int j) SPECDEC_INLINE { sums[i][j] = Format::start(x[i * groups].offset); });
      SPECDEC_ROLLED  // or GCC gathers a group's prefetches in one place
      for (Index k = 0; k < kGroup; k += 4, at += kStepBytes) {
        typename Format::Weights weights[kVectors];
        SPECDEC_UNROLL
        for (int j = 0; j < Streams; ++j) prefetch_to_l2(panels[j], at + kLeadBytes);
        each([&](int i, int j) SPECDEC_INLINE {
          if (i == 0)
            weights[j] = Format::read(panels[j / kPanelVectors] + at + j % kPanelVectors * 4 * kLanes);
          sums[i][j] = Format::accumulate(weights[j], four_codes(x[i * groups].codes + k), sums[i][j]);
        });
      }
      each([&](int i, int j) SPECDEC_INLINE {
        totals[i][j] = mul_add(Format::finish(sums[i][j]), splat(x[i * groups].scale), totals[i][j]);
      });
    }
  }

  template <class T>
  static void write(const Vec* totals, Range rows, const Weight& weight, Index column,
                    const Destination& out) {
    const Index count = weight.columns - column, stride = out.stride;
    const Vec scale = read_some<Widened<float>>(weight.scales + column, count);
    const Vec bias = weight.bias ? read_some<Widened<float>>(weight.bias + column, count) : splat(0);
    T* to = static_cast<T*>(out.data) + rows.begin * stride + column;
    for (Index row = rows.begin; row < rows.end; ++row, totals += kVectors, to += stride) {
      const Vec value = mul_add(*totals, scale, bias);
      store_some(to, out.adds ? value + read_some<Widened<T>>(to, count) : value, count);
    }
  }

 public:
  static void multiply(const Group* x, Range rows, const Weight& weight, Range panels,
                       const Destination& out) {
    const Index groups = ceil_div(weight.depth, kGroup), panel_bytes = groups * kGroupBytes;
    const Index tiles = ceil_div(panels.end - panels.begin, Streams);
    const Index end = lesser(weight.columns, panels.end * kPanel);
    for (Index first = panels.begin; first < panels.begin + tiles; ++first) {
      Panels codes;  // panels past the last repeat it, and their totals are never written out
      for (int j = 0; j < Streams; ++j)
        codes[j] = weight.codes + lesser(first + j * tiles, panels.end - 1) * panel_bytes;
      for (Index row = rows.begin; row < rows.end; row += Rows) {
        const Range some{row, lesser(row + Rows, rows.end)};
        Vec totals[Rows][kVectors];
        with_constant<Rows>(some.end - row, [&](auto height) {
          pass<height.value>(x + row * groups, groups, codes, totals);
        });
        for (int j = 0; j < kVectors; ++j) {
          const Index column = (first + j / kPanelVectors * tiles) * kPanel + j % kPanelVectors * kLanes;
          if (column >= end) break;
          with_element(out.dtype, [&](auto element) {
            write<decltype(element)>(&totals[0][j], some, weight, column, out);
          });
        }
      }
    }
  }
};

// With a row or two, the registers have room for more streams.
template <class Format>
void multiply(const Group* x, Range rows, const Weight& weight, Range panels, const Destination& out) {
  if (rows.end - rows.begin <= 2)
    return Product<Format, 2, 2 * Format::kStreams>::multiply(x, rows, weight, panels, out);
  Product<Format, Format::kRows, Format::kStreams>::multiply(x, rows, weight, panels, out);
}

}  // namespace
}  // namespace specdec::int8
