// Convolutions and scans over a row's tokens. A state is never updated with a fused multiply-add, so that its
// bits are those of the reference on every path.
#pragma once

#include "cpu/compute/tile_common.h"

namespace specdec::compute {
namespace {

template <class T>
void convolve_channels(const Convolution& op, Index channel, float* scratch) {
  using Format = Widened<T>;
  const Index count = lesser(kChannelBlock, op.channels - channel), width = op.width, stride = op.channels;
  float *weights = scratch, *taps = scratch + width * kChannelBlock;
  pack_row<Format>(static_cast<const T*>(op.weight) + channel * width, count * width, weights,
                   width * kChannelBlock);
  for (Index tap = 0; tap < width; ++tap) {
    for (Index c = 0; c < kChannelBlock; ++c) taps[tap * kChannelBlock + c] = weights[c * width + tap];
  }
  const T* bias = op.bias ? static_cast<const T*>(op.bias) + channel : nullptr;

  for (Index i = 0; i < op.batch.rows; ++i) {
    const StateRow& row = op.batch.table[i];
    if (row.fresh == 0) continue;
    const T* x = static_cast<const T*>(op.x) + row.first * stride + channel;
    T* out = static_cast<T*>(op.out) + row.first * stride + channel;
    const auto state = [&](Index place) {
      return static_cast<T*>(op.state) + (row.slot * (width - 1) + place) * stride + channel;
    };
    const auto journal = [&](Index place) {
      return static_cast<T*>(op.journal) + (row.slot * op.batch.depth + place) * stride + channel;
    };
    // The row's inputs in order: its state, its journal, its new tokens.
    const auto history = [&](Index place) -> const T* {
      const Index past = place - (width - 1);
      return past < 0 ? state(place) : past < row.pending ? journal(past) : x + (past - row.pending) * stride;
    };
    for (Index token = 0; token < row.fresh; ++token) {
      for (Index c = 0; c < count; c += kLanes) {
        Vec total = splat(0);
        for (Index tap = 0; tap < width; ++tap) {
          const Vec input = read_some<Format>(history(row.pending + token + tap) + c, count - c);
          total = total + input * load(taps + tap * kChannelBlock + c);
        }
        if (bias) total = total + read_some<Format>(bias + c, count - c);
        store_some(out + token * stride + c, total, count - c);
      }
    }
    for (Index place = 0; row.firm && place < width - 1; ++place) {
      std::memcpy(state(place), history(row.firm + place), count * sizeof(T));
    }
    for (Index token = row.firm; token < row.fresh; ++token) {
      std::memcpy(journal(row.pending + token - row.firm), x + token * stride, count * sizeof(T));
    }
  }
}

// A head's share of a journal entry, as offsets.
struct EntryParts {
  Index write, key, decay;
  EntryParts(const ScanShape& s, Index head)
      : write(head * s.value_dim),
        key(s.heads * s.value_dim + head / (s.heads / s.key_heads) * s.key_dim),
        decay(s.heads * s.value_dim + s.key_heads * s.key_dim + head) {}
};

// The columns of a head's matrix do not affect each other. A band is N vectors of them, narrow enough to stay
// in the L1 cache from token to token, or with kWhole false the `count` columns that are left over.
template <int N, bool kWhole>
struct Band {
  Index count, lines;

  Vec get(const float* from, int i) const {
    return kWhole ? load(from + i * kLanes) : read_some<Widened<float>>(from, count);
  }
  void put(float* to, int i, Vec v) const { kWhole ? store(to + i * kLanes, v) : store_some(to, v, count); }

  // Lines are `stride` apart in the state, and `count` apart in scratch memory.
  struct Matrix {
    float* data;
    Index stride;
  };

  // Writes the next state, and hands each vector of it to `use`.
  template <class Use>
  void advance(Matrix from, Matrix to, float decay, const float* key, const Vec (&write)[N],
               const Use& use) const {
    const Vec factor = splat(decay);
    for (Index line = 0; line < lines; ++line) {
      const Vec weight = splat(key[line]);
      SPECDEC_UNROLL
      for (int i = 0; i < N; ++i) {
        const Vec next = get(from.data + line * from.stride, i) * factor + weight * write[i];
        put(to.data + line * to.stride, i, next);
        use(line, i, next);
      }
    }
  }

  void replay(Matrix from, Matrix to, const float* entry, const EntryParts& parts, Index column) const {
    Vec write[N];
    for (int i = 0; i < N; ++i) write[i] = get(entry + parts.write + column, i);
    advance(from, to, entry[parts.decay], entry + parts.key, write, [](Index, int, Vec) {});
  }

  void scan(const Scan& op, const StateRow& row, Index head, Index column, float* scratch) const {
    const ScanShape& s = op.shape;
    const EntryParts parts(s, head);
    const Matrix state{op.state + (row.slot * s.heads + head) * lines * s.value_dim + column, s.value_dim};
    const Matrix draft{scratch, count};
    const auto entry = [&](Index i) { return op.journal + (row.slot * op.batch.depth + i) * entry_size(s); };
    const Index group = s.heads / s.key_heads;

    Matrix current = state;
    for (Index i = 0; i < row.pending; ++i, current = draft) replay(current, draft, entry(i), parts, column);
    for (Index step = 0; step < row.fresh; ++step) {
      const Index token = row.first + step, own = token * s.heads + head;
      const Index shared = (token * s.key_heads + head / group) * lines;
      const float *key = op.key + shared, *query = op.query + shared, decay = op.decay[own];
      Vec write[N], sums[N];
      for (int i = 0; i < N; ++i) write[i] = get(op.value + own * s.value_dim + column, i), sums[i] = splat(0);
      if (op.beta) {
        for (Index line = 0; line < lines; ++line) {
          SPECDEC_UNROLL
          for (int i = 0; i < N; ++i) {
            sums[i] = mul_add(get(current.data + line * current.stride, i), splat(key[line]), sums[i]);
          }
        }
        for (int i = 0; i < N; ++i) {
          write[i] = (write[i] - sums[i] * splat(decay)) * splat(op.beta[own]);
          sums[i] = splat(0);
        }
      }
      // Only the last firm token writes to the state, whose lines may be too far apart for the L1 cache.
      const Matrix next = step + 1 == row.firm ? state : draft;
      advance(current, next, decay, key, write,
              [&](Index line, int i, Vec v) { sums[i] = mul_add(v, splat(query[line]), sums[i]); });
      current = next;
      for (int i = 0; i < N; ++i) put(op.out + own * s.value_dim + column, i, sums[i]);
      if (step < row.firm) continue;
      float* record = entry(row.pending + step - row.firm);
      for (int i = 0; i < N; ++i) put(record + parts.write + column, i, write[i]);
      if (column == 0) record[parts.decay] = decay;
      if (column == 0 && head % group == 0) std::memcpy(record + parts.key, key, lines * sizeof *key);
    }
  }
};

// Calls body(band, its first column).
template <class Body>
inline void for_each_band(const ScanShape& s, const Body& body) {
  Index column = 0;
  for (; column + 4 * kLanes <= s.value_dim; column += 4 * kLanes) {
    body(Band<4, true>{4 * kLanes, s.key_dim}, column);
  }
  for (; column < s.value_dim; column += kLanes) {
    body(Band<1, false>{lesser(kLanes, s.value_dim - column), s.key_dim}, column);
  }
}

inline void scan_head(const Scan& op, const StateRow& row, Index head, float* scratch) {
  for_each_band(op.shape, [&](const auto& band, Index column) { band.scan(op, row, head, column, scratch); });
}

inline void replay_head(const ScanShape& s, float* state, const float* journal, Index count, Index head) {
  const EntryParts parts(s, head);
  for_each_band(s, [&](const auto& band, Index column) {
    float* own = state + head * s.key_dim * s.value_dim + column;
    for (Index i = 0; i < count; ++i) {
      band.replay({own, s.value_dim}, {own, s.value_dim}, journal + i * entry_size(s), parts, column);
    }
  });
}

template <class T>
constexpr StateKernel kStateKernel = {convolve_channels<T>, scan_head, replay_head};

}  // namespace
}  // namespace specdec::compute
