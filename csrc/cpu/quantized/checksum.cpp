// A checksum at the speed of memory. Its blocks are of fixed size, so the thread count does not change it.
#include <cstring>
#include <vector>

#include "cpu/compute/workers.h"
#include "cpu/quantized/kernels.h"

namespace specdec::quantized {
namespace {

using Word = std::uint64_t;

constexpr Index kChains = 8, kLine = kChains * sizeof(Word);
constexpr Index kBlockBytes = 1 << 17;

// One to one in each argument. The rotation brings the high bits, such as a float's sign, down to the rest.
Word mix(Word state, Word word) {
  const Word product = (state ^ word) * 0x9e3779b97f4a7c15u;
  return product << 29 | product >> 35;
}

Word sum_block(const char* data, Index bytes) {
  Word chains[kChains] = {}, total = static_cast<Word>(bytes);
  const auto add_line = [&](const char* line) {
    for (Index i = 0; i < kChains; ++i) {
      Word word;
      std::memcpy(&word, line + i * sizeof word, sizeof word);
      chains[i] = mix(chains[i], word);
    }
  };
  for (; bytes >= kLine; data += kLine, bytes -= kLine) add_line(data);
  char rest[kLine] = {};
  std::memcpy(rest, data, bytes);
  add_line(rest);
  for (const Word chain : chains) total = mix(total, chain);
  return total;
}

}  // namespace

std::uint64_t checksum(const void* data, Index bytes, int threads) {
  std::vector<Word> blocks(ceil_div(bytes, kBlockBytes));
  compute::for_each_task(static_cast<Index>(blocks.size()), threads, [&](Index block, int) {
    const Index first = block * kBlockBytes;
    blocks[block] = sum_block(static_cast<const char*>(data) + first, lesser(kBlockBytes, bytes - first));
  });
  Word total = 0;
  for (const Word block : blocks) total = mix(total, block);
  return total;
}

}  // namespace specdec::quantized
