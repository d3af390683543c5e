// Makes weights, and reads their values back. Packing and unpacking are fast enough a word at a time.
#include <algorithm>
#include <stdexcept>

#include "cpu/compute/vec_portable.h"
// The layout of the codes is written in terms of the vector type above.
#include "cpu/compute/workers.h"
#include "cpu/quantized/codes.h"

namespace specdec::quantized {
namespace {

constexpr Index kTaskValues = 1 << 15;

// Calls body(items) on ranges of items that have `size` values each.
template <class Body>
void for_each_range(Index items, Index size, int threads, const Body& body) {
  const Index step = ceil_div(kTaskValues, size);
  for_each_task(ceil_div(items, step), threads,
                [&](Index task, int) { body(Range{task * step, lesser((task + 1) * step, items)}); });
}

std::uint8_t* codes_of(const Weight& weight, Index column, Index group) {
  const Index groups = ceil_div(weight.depth, kGroup);
  return weight.codes + (column / kPanel * groups + group) * weight.bits * kWordBytes + column % kPanel * 4;
}

// `count` is the number of the column's codes, and zeros follow them.
template <int Bits>
void pack_column(const std::uint8_t* codes, Index count, const Weight& weight, Index column) {
  std::uint8_t* to = codes_of(weight, column, 0);
  for (Index i = 0, depth = weight.depth; i < depth; i += kGroup, to += Bits * kWordBytes) {
    std::uint32_t steps[kSteps] = {};
    if (count - i >= kGroup) {
      std::memcpy(steps, codes + i, kGroup);
    } else if (count > i) {
      std::memcpy(steps, codes + i, count - i);
    }
    write_steps<Bits>(steps, to);
  }
}

// The scale (part 0) or the offset (part 1) of the weights from an input on.
float factor_of(const Weight& weight, Index column, Index input, Index part) {
  const Index panel = column / kPanel, parts = weight.offsets ? 2 : 1;
  const auto place = [&](Index size, Index count) {
    return ((panel * count + input / size) * parts + part) * kPanel + column % kPanel;
  };
  float factor = weight.column_scales[column];
  if (weight.scales) {
    factor *= widen(
        static_cast<const Float16*>(weight.scales)[place(weight.span, ceil_div(weight.depth, weight.span))]);
  }
  if (weight.multipliers) {
    const Index size = weight.halves ? kGroup / 2 : kGroup;
    factor *= weight.multipliers[place(size, round_up(weight.depth, kGroup) / size)];
  }
  return factor;
}

template <int Bits>
void dequantize_column(const Weight& weight, Index column, float* out) {
  const int centre = weight.offsets ? 0 : 1 << (Bits - 1);
  for (Index group = 0; group * kGroup < weight.depth; ++group) {
    std::uint32_t steps[kSteps];
    read_steps<Bits>(codes_of(weight, column, group), steps);
    const auto* const codes = reinterpret_cast<const std::uint8_t*>(steps);
    for (Index first = group * kGroup; first < (group + 1) * kGroup; first += kGroup / 2) {
      const float scale = factor_of(weight, column, first, 0);
      const float offset = weight.offsets ? factor_of(weight, column, first, 1) : 0;
      for (Index i = first; i < lesser(first + kGroup / 2, weight.depth); ++i) {
        out[weight.order ? weight.order[i] : i] =
            static_cast<float>(codes[i - group * kGroup] - centre) * scale + offset;
      }
    }
  }
}

}  // namespace

void pack(const std::uint8_t* codes, Index first, Index count, const Weight& weight, int threads) {
  for_each_range(ceil_div(count, kPanel), kPanel * weight.depth, threads, [&](Range panels) {
    with_bits(weight.bits, [&](auto bits) {
      for (Index i = panels.begin * kPanel; i < panels.end * kPanel; ++i) {
        pack_column<bits.value>(codes + lesser(i, count) * weight.depth, i < count ? weight.depth : 0, weight,
                                first + i);
      }
    });
  });
}

void dequantize(const Weight& weight, const std::int64_t* columns, Index count, float* out, int threads) {
  if (!std::all_of(columns, columns + count,
                   [&](Index column) { return column >= 0 && column < weight.columns; })) {
    throw std::invalid_argument("an index names a row that the weight lacks");
  }
  for_each_range(count, weight.depth, threads, [&](Range some) {
    with_bits(weight.bits, [&](auto bits) {
      for (Index i = some.begin; i < some.end; ++i)
        dequantize_column<bits.value>(weight, columns[i], out + i * weight.depth);
    });
  });
}

void fit(const Rounding& op, Path path, int threads) {
  const Kernels all = kernels(path);
  for_each_range(op.groups, op.size, threads, [&](Range groups) { all.fit(op, groups); });
}

void encode(const Rounding& op, std::uint8_t* codes, Path path, int threads) {
  const Kernels all = kernels(path);
  for_each_range(op.groups, op.size, threads, [&](Range groups) { all.encode(op, groups, codes); });
}

}  // namespace specdec::quantized
