// Top-k and top-p with no sort and no allocation. Histograms narrow down the score at the cut, and the maxima of
// blocks let each pass skip those that lie below it.
#include <cmath>
#include <numeric>
#include <utility>

#include "cpu/ranks.h"
#include "cpu/realign.h"

namespace specdec::realign {
namespace {

constexpr int kMostBlocks = 1024, kBins = 2048, kAtOnce = 512;
constexpr int32_t kInfinity = 0x7F800000;
constexpr float kWidestGap = 44;

inline int32_t rank_of(const float& score) { return rank_at(reinterpret_cast<const char*>(&score), kInfinity); }
inline float score_of(int32_t rank) { return from_bits<float>(rank < 0 ? -rank | INT32_MIN : rank); }

// The reference's `masses`, before they are rounded down. `gap` is at most kWidestGap.
inline float mass_of(float gap, int32_t bits) {
  const int32_t halvings = static_cast<int32_t>(gap * 1.44269504f + 0.5f);
  const float rest = (halvings * 0.693359375f - gap) - halvings * 2.12194440e-4f;
  float sum = 1.0f / 5040;
  for (const float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) sum = sum * rest + term;
  return sum * from_bits<float>((127 + bits - halvings) << 23);
}

struct Cut {
  int32_t rank;
  int64_t missing;  // the mass that the tokens of this rank must add to those above
};

class Row {
 public:
  Row(float* scores, int64_t size)
      : scores_(scores), size_(size), block_((size / (32 * kMostBlocks) + 1) * 32), blocks_((size - 1) / block_ + 1) {
    for (int64_t b = 0; b < blocks_; ++b) {
      tops_[b] = top_rank_dense(reinterpret_cast<const char*>(begin(b)), end(b) - begin(b), kInfinity);
    }
  }

  // A rank that at least k tokens reach. For k = 1 it is the best.
  int32_t reached_by(int64_t k) const {
    if (k > blocks_) return -kInfinity;
    if (k == 1) return *std::max_element(tops_, tops_ + blocks_);
    int32_t tops[kMostBlocks];
    std::nth_element(tops, tops + blocks_ - k, std::copy_n(tops_, blocks_, tops));
    return tops[blocks_ - k];
  }

  // The highest rank at which the tokens from the best down weigh `wanted(total)`, of those from `low` up.
  template <typename Weigh, typename Wanted>
  Cut find(int64_t low, Weigh weigh, Wanted wanted) const {
    int64_t high = reached_by(1), missing = 0;
    do {
      int shift = 0;
      while ((high - low) >> shift >= kBins) ++shift;
      int64_t bins[kBins], bin = (high - low) >> shift;
      std::fill_n(bins, bin + 1, 0);
      for_ranks(low, high, [&](const int32_t* ranks, int count) {
        float masses[kAtOnce];
        for (int i = 0; i < count; ++i) masses[i] = weigh(ranks[i]);
        for (int i = 0; i < count; ++i) bins[(ranks[i] - low) >> shift] += static_cast<int64_t>(masses[i]);
      });
      if (!missing) missing = wanted(std::accumulate(bins, bins + bin + 1, int64_t{0}));
      while (bin && bins[bin] < missing) missing -= bins[bin--];
      low += bin << shift;
      high = std::min(high, low + (int64_t{1} << shift) - 1);
    } while (low < high);
    return {static_cast<int32_t>(low), missing};
  }

  // Bans the scores below a rank, and all but the last `ties` of that rank.
  void ban(int32_t rank, int64_t ties) {
    const float cut = score_of(rank);
    if (std::isnan(cut)) return;
    for (int64_t b = blocks_; b--;) {
      if (tops_[b] >= rank) {
        for (float *first = begin(b), *score = end(b); score-- != first;) {
          if (*score == cut && --ties < 0) *score = -INFINITY;
        }
        std::transform(begin(b), end(b), begin(b), [cut](float score) { return score < cut ? -INFINITY : score; });
      } else if (tops_[b] > -kInfinity) {
        std::fill(begin(b), end(b), -INFINITY);
      }
    }
  }

 private:
  float* begin(int64_t block) const { return scores_ + block * block_; }
  float* end(int64_t block) const { return scores_ + std::min((block + 1) * block_, size_); }

  // Hands over the ranks from `low` to `high` in batches, so that the work on them vectorises.
  template <typename Take>
  void for_ranks(int64_t low, int64_t high, Take take) const {
    int32_t ranks[kAtOnce];
    int count = 0;
    for (int64_t b = 0; b < blocks_; ++b) {
      if (tops_[b] < low) continue;
      for (const float *score = begin(b), *last = end(b); score != last; ++score) {
        ranks[count] = rank_of(*score);
        count += static_cast<uint64_t>(ranks[count] - low) <= static_cast<uint64_t>(high - low);
        if (count == kAtOnce) take(ranks, std::exchange(count, 0));
      }
    }
    take(ranks, count);
  }

  float* scores_;
  int64_t size_, block_, blocks_;
  int32_t tops_[kMostBlocks];
};

}  // namespace

void keep_top_k(float* scores, int64_t rows, int64_t size, const int64_t* counts, int threads) {
  for_each_task(rows, rows * size * sizeof(float), threads, [&](int64_t index) {
    const int64_t k = counts[index];
    if (k <= 0 || k >= size) return;
    Row row(scores + index * size, size);
    row.ban(row.find(row.reached_by(k), [](int32_t) { return 1.0f; }, [k](int64_t) { return k; }).rank, size);
  });
}

void drop_tail(float* scores, int64_t rows, int64_t size, const float* shares, int bits, int threads) {
  for_each_task(rows, rows * size * sizeof(float), threads, [&](int64_t index) {
    const float share = shares[index];
    if (!(share > 0)) return;
    Row row(scores + index * size, size);
    const float peak = score_of(row.reached_by(1));
    if (!std::isfinite(peak)) return;
    // Beside a huge peak, the difference may round to a score that is up to twice as far.
    const float lowest = peak - kWidestGap;
    const auto weigh = [=](int32_t rank) { return mass_of(peak - score_of(rank), bits); };
    const Cut cut = row.find(rank_of(lowest) + (peak - lowest > kWidestGap), weigh, [share](int64_t total) {
      return std::max<int64_t>(1, total - static_cast<int64_t>(std::min(share, 1.0f) * static_cast<float>(total)));
    });
    row.ban(cut.rank, (cut.missing - 1) / static_cast<int64_t>(weigh(cut.rank)) + 1);
  });
}

}  // namespace specdec::realign
