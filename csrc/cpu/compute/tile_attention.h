// Attention for a block of queries, with an online softmax whose tiles are the row's pages.
//
// A query's arithmetic involves only the slots that it sees, in an order fixed by their positions. So its
// bits depend neither on the queries beside it nor on what the other slots hold, be that NaN.
#pragma once

#include <cfloat>
#include <cmath>

#include "cpu/compute/tile_math.h"
#include "cpu/compute/tile_panel.h"

namespace specdec::compute {
namespace {

template <class Format>
class BlockAttention {
  using T = typename Format::Element;
  static constexpr int kPageVectors = kPageSize / kLanes;

  static Index key_words(const Attention& op) { return ceil_div(op.dim, Format::kStep) * kLanes; }
  static Index value_words(const Attention& op) { return round_up(op.value_dim, kPanelWidth); }

  static Index scratch_floats(const Attention& op, Index queries) {
    return (kPageSize + queries) * (key_words(op) + value_words(op)) + kPanelRows * kPageSize +
           queries * 2 * kLanes;
  }

  const Attention& op_;
  const QueryBlock& block_;
  const std::int32_t* entry_;  // the row's line of the table
  const Index group_, count_;
  Matrix keys_;     // [key words, slot] of the current page
  Matrix values_;   // [slot, value words] of the current page
  Matrix scores_;   // [kPanelRows, slot], and then their weights
  Matrix queries_;  // [query, key words]
  Matrix totals_;   // [query, value words]: the weighted values so far
  Matrix peaks_;    // [query, lane]: the largest score so far, in every lane
  Matrix masses_;   // [query, lane]: the sum of the weights so far, spread over the lanes
  Index positions_[kMostQueries];

  // The page that comes next, of this block or the following one. It is prefetched a few slots at a time, at
  // every stage of the work on the current page, in rough proportion to the stage's length.
  const T* next_keys_ = nullptr;
  const T* next_values_ = nullptr;
  Index next_slots_ = 0;

  BlockAttention(const Attention& op, const QueryBlock& block, float* scratch)
      : op_(op),
        block_(block),
        entry_(op.table + block.row * op.table_width),
        group_(op.query_heads / op.heads),
        count_(block.queries.end - block.queries.begin) {
    const auto take = [&](Index rows, Index stride) {
      scratch += rows * stride;
      return Matrix{scratch - rows * stride, stride};
    };
    keys_ = take(key_words(op), kPageSize);
    values_ = take(kPageSize, value_words(op));
    scores_ = take(kPanelRows, kPageSize);
    queries_ = take(count_, key_words(op));
    totals_ = take(count_, value_words(op));
    peaks_ = take(count_, kLanes);
    masses_ = take(count_, kLanes);
  }

  Index token(Index query) const { return entry_[0] + (block_.queries.begin + query) / group_; }
  Index head(Index query) const { return block_.head * group_ + (block_.queries.begin + query) % group_; }
  Vec sink(Index query) const { return splat(op_.sinks ? op_.sinks[head(query)] : -INFINITY); }
  Index first_seen(Index query) const {
    return op_.window ? greater(0, positions_[query] + 1 - op_.window) : 0;
  }

  // The slots of a page from the first that one query sees to the last that a later one sees. May be empty.
  Range seen(Index page, Index first_query, Index last_query) const {
    const Index end = op_.causal ? positions_[last_query] + 1 : block_.keys.end;
    return {greater(0, first_seen(first_query) - page * kPageSize), lesser(kPageSize, end - page * kPageSize)};
  }

  const T* page_of(const void* pages, const QueryBlock& block, Index page, Index dim) const {
    const Index number = op_.table[block.row * op_.table_width + 3 + page];
    return static_cast<const T*>(pages) + (number * op_.heads + block.head) * kPageSize * dim;
  }

  void expect(const QueryBlock& block, Index page) {
    next_keys_ = page_of(op_.key_pages, block, page, op_.dim);
    next_values_ = page_of(op_.value_pages, block, page, op_.value_dim);
    next_slots_ = lesser(kPageSize, block.keys.end - page * kPageSize);
  }

  void prefetch_slots(Index count) {
    count = lesser(count, next_slots_);
    prefetch(next_keys_, count * op_.dim);
    prefetch(next_values_, count * op_.value_dim);
    next_keys_ += count * op_.dim;
    next_values_ += count * op_.value_dim;
    next_slots_ -= count;
  }

  void start() {
    for (Index query = 0; query < count_; ++query) {
      positions_[query] = entry_[2] + token(query) - entry_[0];
      const Index offset = token(query) * op_.query.token_stride + head(query) * op_.query.head_stride;
      pack_row<Format>(static_cast<const T*>(op_.query.data) + offset, op_.dim, queries_.row(query),
                       queries_.stride);
      store(peaks_.row(query), max(splat(-FLT_MAX), sink(query)));
      store(masses_.row(query), splat(0));
    }
    std::memset(totals_.data, 0, count_ * totals_.stride * sizeof(float));
  }

  // Unseen slots get zeros or whatever the page holds: a key reaches only its own score, which is masked.
  void load_keys(Index page, Range slots) {
    const Index dim = op_.dim;
    const T* keys = page_of(op_.key_pages, block_, page, dim);
    for (Index slot = 0; slot < kPageSize; slot += kLanes) {
      const bool used = slot < slots.end && slot + kLanes > slots.begin;
      for (Index word = 0, done = 0; done < dim; word += kLanes, done += Format::kStep) {
        Vec square[kLanes];
        prefetch_slots(3);
        if (used) {
          const T* from = keys + slot * dim + done;
          if (dim - done >= Format::kStep) {
            SPECDEC_UNROLL
            for (int i = 0; i < kLanes; ++i) square[i] = Format::read(from + i * dim);
          } else {
            SPECDEC_UNROLL
            for (int i = 0; i < kLanes; ++i) square[i] = read_some<Format>(from + i * dim, dim - done);
          }
          transpose(square);
        } else {
          SPECDEC_UNROLL
          for (Vec& keys_of_word : square) keys_of_word = splat(0);
        }
        SPECDEC_UNROLL
        for (int i = 0; i < kLanes; ++i) store(keys_.row(word + i) + slot, square[i]);
      }
    }
  }

  void load_values(Index page, Range slots) {
    const Index dim = op_.value_dim;
    const T* values = page_of(op_.value_pages, block_, page, dim);
    for (Index slot = slots.begin; slot < slots.end; ++slot) {
      if (slot % 4 == 0) prefetch_slots(1);
      pack_row<Widened<T>>(values + slot * dim, dim, values_.row(slot), values_.stride);
    }
  }

  // Turns a query's scores into weights, and brings what it has summed so far to the same scale.
  void weigh(Index query, float* scores, Range slots) {
    Vec logits[kPageVectors];
    SPECDEC_UNROLL
    for (int i = 0; i < kPageVectors; ++i) logits[i] = load(scores + i * kLanes) * splat(op_.scale);
    if (op_.softcap != 0) {
      SPECDEC_UNROLL
      for (Vec& logit : logits) logit = splat(op_.softcap) * tanh(logit / splat(op_.softcap));
    }
    if (slots.end - slots.begin < kPageSize) {
      SPECDEC_UNROLL
      for (int i = 0; i < kPageVectors; ++i) store(scores + i * kLanes, logits[i]);
      for (Index slot = 0; slot < slots.begin; ++slot) scores[slot] = -INFINITY;
      for (Index slot = slots.end; slot < kPageSize; ++slot) scores[slot] = -INFINITY;
      SPECDEC_UNROLL
      for (int i = 0; i < kPageVectors; ++i) logits[i] = load(scores + i * kLanes);
    }
    const Vec old_peak = load(peaks_.row(query));
    Vec peak = old_peak, mass = splat(0);
    SPECDEC_UNROLL
    for (const Vec& logit : logits) peak = max(logit, peak);
    peak = splat(max_of(peak));
    SPECDEC_UNROLL
    for (int i = 0; i < kPageVectors; ++i) {
      const Vec weight = exp(logits[i] - peak);
      store(scores + i * kLanes, weight);
      mass = mass + weight;
    }
    const Vec shrink = exp(old_peak - peak);
    store(peaks_.row(query), peak);
    store(masses_.row(query), mul_add(load(masses_.row(query)), shrink, mass));
    float* total = totals_.row(query);
    for (Index word = 0, words = totals_.stride; word < words; word += kLanes) {
      store(total + word, load(total + word) * shrink);
    }
  }

  void add_values(Index query, Index count, const float* weights, Range slots) {
    panel_product<Widened<float>, Result::Add>(weights + slots.begin, kPageSize, values_.from(slots.begin, 0),
                                               totals_.from(query, 0), count, slots.end - slots.begin,
                                               totals_.stride);
  }

  void attend_page(Index page, Index first, Index count) {
    const Range any = seen(page, first, first + count - 1), all = seen(page, first + count - 1, first);
    if (any.begin >= any.end) return;
    prefetch_slots(6);
    panel_product<Format, Result::Overwrite>(queries_.row(first), queries_.stride, keys_, scores_, count,
                                             queries_.stride, kPageSize);
    // A weight of zero would not hide an infinite value, so only queries that see the same slots go together.
    const bool together = any.begin == all.begin && any.end == all.end;
    for (Index i = 0; i < count; ++i) {
      const Range slots = seen(page, first + i, first + i);
      if (slots.begin >= slots.end) continue;
      prefetch_slots(3);
      weigh(first + i, scores_.row(i), slots);
      if (!together) add_values(first + i, 1, scores_.row(i), slots);
    }
    prefetch_slots(6);
    if (together) add_values(first, count, scores_.data, all);
  }

  void finish() {
    for (Index query = 0; query < count_; ++query) {
      const Vec mass = splat(sum_of(load(masses_.row(query)))) + exp(sink(query) - load(peaks_.row(query)));
      T* out = static_cast<T*>(op_.out) + (token(query) * op_.query_heads + head(query)) * op_.value_dim;
      for (Index i = 0; i < op_.value_dim; i += kLanes) {
        store_some(out + i, load(totals_.row(query) + i) / mass, op_.value_dim - i);
      }
    }
  }

  void run(const QueryBlock* following) {
    start();
    for (Index page = block_.keys.begin / kPageSize; page * kPageSize < block_.keys.end; ++page) {
      if ((page + 1) * kPageSize < block_.keys.end) {
        expect(block_, page + 1);
      } else if (following) {
        expect(*following, following->keys.begin / kPageSize);
      }
      const Range slots = seen(page, 0, count_ - 1);
      load_keys(page, slots);
      load_values(page, slots);
      for (Index first = 0; first < count_; first += kPanelRows) {
        attend_page(page, first, lesser(kPanelRows, count_ - first));
      }
      prefetch_slots(kPageSize);
    }
    finish();
  }

  static void attend(const Attention& op, const QueryBlock* blocks, Index count, float* scratch) {
    for (Index i = 0; i < count; ++i) {
      BlockAttention(op, blocks[i], scratch).run(i + 1 < count ? blocks + i + 1 : nullptr);
    }
  }

 public:
  static constexpr AttentionKernel kKernel{scratch_floats, attend};
};

}  // namespace
}  // namespace specdec::compute
