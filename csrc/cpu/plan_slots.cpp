#include <algorithm>

#include "cpu/realign.h"

namespace specdec::realign {
namespace {

// Fills `sources` from the right with the live columns of a row, and returns how many slots are left over.
template <typename Keep>
int64_t find_sources(Matrix keep, int64_t row, int64_t slots, int64_t width, int32_t* sources) {
  int64_t free = width;
  for (int64_t column = slots - 1; column >= 0 && free > 0; --column) {
    sources[free - 1] = static_cast<int32_t>(column);
    free -= keep.at<Keep>(row, column) != 0;
  }
  std::fill_n(sources, free, -1);
  return free;
}

}  // namespace

void plan_slots(Matrix keep, int64_t keep_size, int64_t rows, int64_t slots, int64_t width, int64_t start,
                Matrix ids, int64_t pad, PlanOutputs out, int threads) {
  const auto find = keep_size == 1   ? find_sources<uint8_t>
                    : keep_size == 2 ? find_sources<uint16_t>
                    : keep_size == 4 ? find_sources<uint32_t>
                                     : find_sources<uint64_t>;
  for_each_task(rows, rows * slots * 16, threads, [=](int64_t row) {
    int32_t* plan = out.plan + row * (2 + width);
    int32_t* sources = plan + 2;
    const int64_t padding = find(keep, row, slots, width, sources);
    int32_t right_end = 0, left_begin = 0;
    for (int64_t slot = 0; slot < width; ++slot) {
      right_end += sources[slot] < start + slot;
      left_begin += sources[slot] <= start + slot;
      out.mask[row * width + slot] = slot >= padding;
      out.positions[row * width + slot] = std::max<int64_t>(slot - padding, 0);
    }
    plan[0] = right_end;
    plan[1] = left_begin;
    for (int64_t slot = 0; out.ids && slot < width; ++slot) {
      out.ids[row * width + slot] = slot < padding ? pad : ids.at<int64_t>(row, sources[slot]);
    }
  });
}

}  // namespace specdec::realign
