// Writes the new keys and values, then shares out the queries. One thread computes each query's whole result.
#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

#include "cpu/compute/workers.h"

namespace specdec::compute {
namespace {

constexpr Index kThreadedWrites = 256;  // slots of one head
constexpr Index kThreadedCost = 4096;
constexpr Index kTasksPerThread = 8;

// Returns the number of new tokens.
Index check_table(const Attention& op) {
  Index end = 0, total = 0;
  for (Index row = 0; row < op.rows; ++row) {
    const std::int32_t* entry = op.table + row * op.table_width;
    const Index first = entry[0], fresh = entry[1], cached = entry[2];
    if (fresh == 0) continue;
    const Index pages = ceil_div(cached + fresh, kPageSize);
    const auto exists = [&](Index page) { return page >= 0 && page < op.pages; };
    if (first < end || fresh < 0 || cached < 0 || first + fresh > op.tokens || 3 + pages > op.table_width ||
        !std::all_of(entry + 3, entry + 3 + pages, exists)) {
      throw std::invalid_argument("row " + std::to_string(row) +
                                  " of the batch names tokens or pages that the tensors lack");
    }
    end = first + fresh;
    total += fresh;
  }
  return total;
}

void write_head(const Attention& op, Index row, Index head, const Packed& source, void* pages, Index dim,
                Index size) {
  const std::int32_t* entry = op.table + row * op.table_width;
  for (Index token = 0; token < entry[1]; ++token) {
    const Index position = entry[2] + token;
    const Index slot = (entry[3 + position / kPageSize] * op.heads + head) * kPageSize + position % kPageSize;
    const Index from = (entry[0] + token) * source.token_stride + head * source.head_stride;
    std::memcpy(static_cast<char*>(pages) + slot * dim * size,
                static_cast<const char*>(source.data) + from * size, dim * size);
  }
}

std::vector<QueryBlock> cut_into_blocks(const Attention& op) {
  std::vector<QueryBlock> blocks;
  const Index group = op.query_heads / op.heads;
  for (Index row = 0; row < op.rows; ++row) {
    const Index fresh = op.table[row * op.table_width + 1], cached = op.table[row * op.table_width + 2];
    for (Index head = 0; head < op.heads; ++head) {
      for (Index end = fresh * group; end > 0; end -= kMostQueries) {
        const Index begin = greater(0, end - kMostQueries);
        const Index first = op.window ? greater(0, cached + begin / group + 1 - op.window) : 0;
        blocks.push_back({row, head, {begin, end}, {first, cached + (op.causal ? ceil_div(end, group) : fresh)}});
      }
    }
  }
  return blocks;
}

// In products of a query and a key. Fetching a key costs about as much as eight of them.
Index cost(const QueryBlock& block) {
  return (block.keys.end - block.keys.begin) * (block.queries.end - block.queries.begin + 8);
}

}  // namespace

void attend(const Attention& op, Dtype dtype, Path path, int threads) {
  const Kernels all = kernels(path, dtype);
  const Index size = all.element_size, fresh = check_table(op);
  if (fresh < op.tokens) std::memset(op.out, 0, op.tokens * op.query_heads * op.value_dim * size);

  for_each_task(op.rows * op.heads, fresh * op.heads < kThreadedWrites ? 1 : threads, [&](Index task, int) {
    write_head(op, task / op.heads, task % op.heads, op.key, op.key_pages, op.dim, size);
    write_head(op, task / op.heads, task % op.heads, op.value, op.value_pages, op.value_dim, size);
  });

  const std::vector<QueryBlock> blocks = cut_into_blocks(op);
  Index most = 0, total = 0;
  for (const QueryBlock& block : blocks) {
    most = greater(most, block.queries.end - block.queries.begin);
    total += cost(block);
  }
  if (total < kThreadedCost) threads = 1;

  // A task is a run of blocks, so that each can prefetch the next one's first page.
  std::vector<Index> cuts{0};
  Index index = 0, pending = 0;
  for (const QueryBlock& block : blocks) {
    pending += cost(block);
    if (++index == static_cast<Index>(blocks.size()) || pending * threads * kTasksPerThread >= total) {
      cuts.push_back(index);
      pending = 0;
    }
  }
  const Scratch scratch(all.attention.scratch_floats(op, most), threads);
  for_each_task(static_cast<Index>(cuts.size()) - 1, threads, [&](Index task, int thread) {
    all.attention.attend(op, &blocks[cuts[task]], cuts[task + 1] - cuts[task], scratch.part(thread));
  });
}

}  // namespace specdec::compute
