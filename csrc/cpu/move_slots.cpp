#include "cpu/slot_runs.h"

namespace specdec::realign {
namespace {

// Columns [destination, destination + count) take those from `source` on, or zeros if it is negative.
struct Run {
  int64_t destination, source, count;
};

// A row's plan as runs, ordered so that none overwrites what a later one reads: moves to the right from the
// last to the first, then the zeros, then moves to the left from the first to the last.
std::vector<Run> find_runs(const int32_t* plan, int64_t width, int64_t start) {
  const int32_t* sources = plan + 2;
  std::vector<Run> runs;
  int64_t end = plan[0];
  while (end > 0 && sources[end - 1] >= 0) {
    int64_t begin = end - 1;
    while (begin > 0 && sources[begin - 1] >= 0 && sources[begin - 1] + 1 == sources[begin]) --begin;
    runs.push_back({start + begin, sources[begin], end - begin});
    end = begin;
  }
  if (end > 0) runs.push_back({start, -1, end});
  for (int64_t begin = plan[1]; begin < width; begin = end) {
    end = begin + 1;
    while (end < width && sources[end - 1] + 1 == sources[end]) ++end;
    runs.push_back({start + begin, sources[begin], end - begin});
  }
  return runs;
}

void apply(const CacheTensor& tensor, char* head, const Run& run) {
  char* to = head + run.destination * tensor.slot_stride;
  if (run.source < 0) {
    for_each_piece(tensor, run.count, false, [=](int64_t at, auto bytes) { std::memset(to + at, 0, bytes); });
    return;
  }
  const char* from = head + run.source * tensor.slot_stride;
  for_each_piece(tensor, run.count, run.source < run.destination,
                 [=](int64_t at, auto bytes) { std::memmove(to + at, from + at, bytes); });
}

}  // namespace

void move_slots(const std::vector<CacheTensor>& kv, const int32_t* plan, int64_t rows, int64_t width,
                int64_t start, int threads) {
  struct Row {
    int64_t index;
    std::vector<Run> runs;
  };
  std::vector<Row> changed;
  int64_t slots = 0;
  for (int64_t row = 0; row < rows; ++row) {
    std::vector<Run> runs = find_runs(plan + row * (2 + width), width, start);
    for (const Run& run : runs) slots += run.count;
    if (!runs.empty()) changed.push_back({row, std::move(runs)});
  }
  const int64_t count = static_cast<int64_t>(kv.size() * changed.size());
  for_each_task(count, slots * bytes_per_slot(kv), threads, [&](int64_t task) {
    const CacheTensor& tensor = kv[task / changed.size()];
    const Row& row = changed[task % changed.size()];
    for (int64_t head = 0; head < tensor.heads; ++head) {
      char* data = tensor.data + row.index * tensor.row_stride + head * tensor.head_stride;
      for (const Run& run : row.runs) apply(tensor, data, run);
    }
  });
}

}  // namespace specdec::realign
