#include <algorithm>
#include <utility>

#include "cpu/slot_runs.h"

namespace specdec::realign {

void move_rows(const std::vector<CacheTensor>& kv, int64_t slots, const std::vector<RowStep>& steps, int threads) {
  // Steps depend on one another, so a task takes one head through all of them.
  std::vector<std::pair<const CacheTensor*, char*>> heads;
  for (const CacheTensor& tensor : kv) {
    for (int64_t head = 0; head < tensor.heads; ++head) {
      heads.emplace_back(&tensor, tensor.data + head * tensor.head_stride);
    }
  }
  const int64_t total = static_cast<int64_t>(steps.size()) * slots * bytes_per_slot(kv);
  for_each_task(static_cast<int64_t>(heads.size()), total, threads, [&](int64_t task) {
    const auto [tensor, head] = heads[task];
    for (const RowStep& step : steps) {
      char* to = head + step.destination * tensor->row_stride;
      char* from = head + step.source * tensor->row_stride;
      if (step.swap) {
        for_each_piece(*tensor, slots, false,
                       [=](int64_t at, int64_t bytes) { std::swap_ranges(to + at, to + at + bytes, from + at); });
      } else {
        for_each_piece(*tensor, slots, false,
                       [=](int64_t at, auto bytes) { std::memcpy(to + at, from + at, bytes); });
      }
    }
  });
}

}  // namespace specdec::realign
