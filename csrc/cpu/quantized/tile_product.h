// Rounded rows times panels of weights. Lanes run across the columns, so nothing is summed across them.
//
// A group of weights is unpacked into registers once, and then meets every row. Its products are summed
// exactly, as integers, and the groups are scaled and added in order. So all rows get the same arithmetic.
//
// A path's `Dot<Bits>` has the integer part: it reads the Codes of a vector of columns, and `sum` multiplies
// kVectors of those by up to kRows rows.
#pragma once

#include "cpu/quantized/codes.h"

namespace specdec::quantized {
namespace {

constexpr int kTileVectors = 4, kPanelVectors = kPanel / kLanes, kTilePanels = kTileVectors / kPanelVectors;

// Calls body with a value of the dtype's type.
template <class Body>
inline void with_element(Dtype dtype, const Body& body) {
  if (dtype == Dtype::BFloat16) return body(BFloat16{});
  if (dtype == Dtype::Float16) return body(Float16{});
  body(float{});
}

inline Vec read_floats(const float* from, Index count) { return read_some<Widened<float>>(from, count); }

inline std::int32_t four_codes(const Group& group, int step) {
  std::int32_t word;
  std::memcpy(&word, group.codes + 4 * step, sizeof word);
  return word;
}

template <int Bits>
inline std::int32_t centring_start(const Group& group) {
  return group.starts[lesser(Bits - 4, 3)];
}

// Calls body(i, j) over a grid, unrolled.
template <int Height, int Width, class Body>
SPECDEC_INLINE inline void for_each_cell(const Body& body) {
  SPECDEC_UNROLL
  for (int i = 0; i < Height * Width; ++i) body(i / Width, i % Width);
}

// What a group of weights has beside its codes.
enum class Factors { None, Scale, ScaleAndOffset, TwoScales };

// A tile is one panel from each of kTilePanels long runs of panels. Memory serves a few runs faster than one.
struct TilePanels {
  Index panels[kTilePanels];  // any past the count repeat the first
  Index count;
};

constexpr Index kLeadBytes = 8192 / kTilePanels;  // of a run's prefetches
constexpr Index kFactorsLeadBytes = 512;

using Totals = Vec[kTileVectors];

template <template <int> class Path, int Bits, Factors Has>
class Tile {
  using Dot = Path<Bits>;
  static constexpr int kVectors = Dot::kVectors;
  static constexpr int kFactors = Has == Factors::None ? 0 : Has == Factors::Scale ? 1 : 2;
  static constexpr Index kGroupBytes = Bits * kWordBytes;

  // A group of kVectors vectors of columns.
  struct Unpacked {
    typename Dot::Codes codes[kVectors];
    Vec factors[kVectors][2];
  };

  SPECDEC_INLINE static void read_factors(const Float16* scales, const std::int8_t* multipliers,
                                          Vec (&to)[2]) {
    SPECDEC_UNROLL
    for (int i = 0; i < kFactors; ++i)
      to[i] = load(scales + (Has == Factors::ScaleAndOffset ? i * kPanel : 0));
    if (!multipliers) return;
    SPECDEC_UNROLL
    for (int i = 0; i < kFactors; ++i) to[i] = to[i] * Dot::widen(multipliers + i * kPanel);
  }

  template <int Rows>
  SPECDEC_INLINE static void add_rows(const Unpacked& weights, const Group* x, Vec* totals) {
    Vec sums[Rows][kVectors], second[Rows][kVectors];
    if constexpr (Has == Factors::TwoScales) {
      Dot::template sum<0, kSteps / 2>(weights.codes, x, [&](int i) { return x[i].starts[4]; }, sums);
      Dot::template sum<kSteps / 2, kSteps>(weights.codes, x, [&](int i) { return x[i].starts[5]; }, second);
    } else {
      const auto start = [&](int i) {
        return Has == Factors::ScaleAndOffset ? 0 : centring_start<Bits>(x[i]);
      };
      Dot::template sum<0, kSteps>(weights.codes, x, start, sums);
    }
    for_each_cell<Rows, kVectors>([&](int i, int j) SPECDEC_INLINE {
      const Vec scale = splat(x[i].scale), *const factors = weights.factors[j];
      Vec total = totals[i * kTileVectors + j];
      if constexpr (Has == Factors::None) {
        total = mul_add(sums[i][j], scale, total);
      } else if constexpr (Has == Factors::TwoScales) {
        total = mul_add(mul_add(second[i][j], factors[1], sums[i][j] * factors[0]), scale, total);
      } else {
        if constexpr (Has == Factors::ScaleAndOffset) total = mul_add(splat(x[i].sum), factors[1], total);
        total = mul_add(sums[i][j], scale * factors[0], total);
      }
      totals[i * kTileVectors + j] = total;
    });
  }

 public:
  // `Rest` is what the steps of Dot::kRows leave of the rows, from 1 to all of a step.
  template <int Rest>
  SPECDEC_NOINLINE static void add(const Inputs& inputs, const Weight& weight, const TilePanels& tile,
                                   Totals* totals) {
    constexpr Index kScales = (Has == Factors::ScaleAndOffset ? 2 : 1) * kPanel,
                    kMultipliers = kFactors * kPanel;
    const Index groups = ceil_div(weight.depth, kGroup), spans = ceil_div(weight.depth, weight.span);
    const Index span_groups = weight.span / kGroup, vectors = tile.count * kPanelVectors;
    const Index rows = inputs.rows;
    const Group* x = inputs.groups;
    const Residual* residuals = inputs.residuals;
    const std::uint8_t* const all_codes = weight.codes;
    const auto* const all_scales = static_cast<const Float16*>(weight.scales);
    const std::int8_t* const all_multipliers = weight.multipliers;
    for (Index group = 0, span = 0, left = span_groups; group < groups; ++group, x += rows) {
      SPECDEC_UNROLL
      for (int first = 0; first < kTileVectors; first += kVectors) {
        if (first >= vectors) break;
        Unpacked weights;
        SPECDEC_UNROLL
        for (int j = 0; j < kVectors; ++j) {
          const Index panel = tile.panels[(first + j) / kPanelVectors], part = (first + j) % kPanelVectors;
          const std::uint8_t* const codes = all_codes + (panel * groups + group) * kGroupBytes;
          SPECDEC_UNROLL
          for (Index word = part; word < Bits; word += kPanelVectors)
            prefetch_to_l2(codes, word * kWordBytes + kLeadBytes);
          weights.codes[j] = Dot::read(codes + part * 4 * kLanes);
          if constexpr (kFactors > 0) {
            const Float16* const scales = all_scales + (panel * spans + span) * kScales + part * kLanes;
            const std::int8_t* const multipliers =
                all_multipliers ? all_multipliers + (panel * groups + group) * kMultipliers + part * kLanes
                                : nullptr;
            if (part == 0) prefetch_line(scales, kFactorsLeadBytes);
            if (part == 0 && multipliers) prefetch_line(multipliers, kFactorsLeadBytes);
            read_factors(scales, multipliers, weights.factors[j]);
          }
        }
        add_rows<Rest>(weights, x, totals[0] + first);
        for (Index row = Rest; row < rows; row += Dot::kRows)
          add_rows<Dot::kRows>(weights, x + row, totals[row] + first);
        for (const Residual* one = residuals; one->group == group; ++one) {
          add_rows<1>(weights, one->values, totals[one->row] + first);
        }
      }
      while (residuals->group == group) ++residuals;
      if (--left == 0) ++span, left = span_groups;
    }
  }

  static void multiply(const Inputs& x, const Weight& weight, const TilePanels& tile, Totals* totals) {
    with_constant<Dot::kRows>((x.rows - 1) % Dot::kRows + 1,
                              [&](auto rest) { add<rest.value>(x, weight, tile, totals); });
  }
};

// Adds the products of a tile to its totals.
template <template <int> class Path>
void multiply_tile(const Inputs& x, const Weight& weight, const TilePanels& tile, Totals* totals) {
  if (!weight.scales) return Tile<Path, 8, Factors::None>::multiply(x, weight, tile, totals);
  if (weight.halves) return Tile<Path, 6, Factors::TwoScales>::multiply(x, weight, tile, totals);
  with_bits(weight.bits, [&](auto bits) {
    if (weight.offsets)
      return Tile<Path, bits.value, Factors::ScaleAndOffset>::multiply(x, weight, tile, totals);
    Tile<Path, bits.value, Factors::Scale>::multiply(x, weight, tile, totals);
  });
}

// Prefetches what the first tile's own prefetches skip.
SPECDEC_INLINE inline void start_runs(const Weight& weight, const TilePanels& tile) {
  const auto start = [&](const void* base, Index panel_bytes, Index lead) SPECDEC_INLINE {
    for (Index at = 0; base && at < lead; at += kCacheLine) {
      for (Index j = 0; j < tile.count; ++j) prefetch_to_l2(base, tile.panels[j] * panel_bytes + at);
    }
  };
  const Index groups = ceil_div(weight.depth, kGroup), spans = ceil_div(weight.depth, weight.span);
  start(weight.scales, spans * (weight.offsets ? 2 : 1) * kPanel * sizeof(Float16), kFactorsLeadBytes);
  start(weight.multipliers, groups * (weight.offsets || weight.halves ? 2 : 1) * kPanel, kFactorsLeadBytes);
  start(weight.codes, groups * weight.bits * kWordBytes, kLeadBytes);
}

// Scales a vector of columns of each row's totals, and writes it out.
template <class T>
void write_columns(const Vec* totals, Index rows, const Weight& weight, Index column,
                   const Destination& out) {
  const Index count = weight.columns - column, stride = out.stride;
  const Vec scale = read_floats(weight.column_scales + column, count);
  const Vec bias = weight.bias ? read_floats(weight.bias + column, count) : splat(0);
  T* to = static_cast<T*>(out.data) + column;
  for (Index row = 0; row < rows; ++row, totals += kTileVectors, to += stride) {
    const Vec value = mul_add(*totals, scale, bias);
    store_some(to, out.adds ? value + read_some<Widened<T>>(to, count) : value, count);
  }
}

template <template <int> class Path>
void multiply(const Inputs& x, const Weight& weight, Range panels, const Destination& out) {
  // The first `longer` runs have one panel more than `length`.
  const Index length = (panels.end - panels.begin) / kTilePanels,
              longer = (panels.end - panels.begin) % kTilePanels;
  for (Index place = 0; place < length + (longer > 0); ++place) {
    TilePanels tile{{}, place < length ? kTilePanels : longer};
    for (Index j = 0; j < kTilePanels; ++j) {
      tile.panels[j] = panels.begin + place + (j < tile.count ? j * length + lesser(j, longer) : 0);
    }
    if (place == 0) start_runs(weight, tile);
    for (const Index panel : tile.panels) prefetch_line(weight.column_scales + panel * kPanel, 0);
    Totals totals[kSlabRows];
    std::memset(totals, 0, x.rows * sizeof(Totals));
    multiply_tile<Path>(x, weight, tile, totals);
    for (int j = 0; j < tile.count * kPanelVectors; ++j) {
      const Index column = tile.panels[j / kPanelVectors] * kPanel + j % kPanelVectors * kLanes;
      if (column >= weight.columns) continue;
      with_element(out.dtype, [&](auto element) {
        write_columns<decltype(element)>(&totals[0][j], x.rows, weight, column, out);
      });
    }
  }
}

}  // namespace
}  // namespace specdec::quantized
