// What the tiles share. Like every tile_*.h, it is included after one vec_*.h.
#pragma once

#include <cstring>

#include "cpu/compute/kernels.h"

// Tiles stay in registers only if their loops are unrolled and they have the registers to themselves.
#ifdef __GNUC__
#define SPECDEC_UNROLL _Pragma("GCC unroll 24")
#define SPECDEC_ROLLED _Pragma("GCC unroll 1")
#define SPECDEC_INLINE __attribute__((always_inline))
#define SPECDEC_NOINLINE __attribute__((noinline))
#define SPECDEC_PREFETCH(address) __builtin_prefetch(address, 0, 3)
#define SPECDEC_PREFETCH_L2(address) __builtin_prefetch(address, 0, 2)
#else
#define SPECDEC_UNROLL
#define SPECDEC_ROLLED
#define SPECDEC_INLINE
#define SPECDEC_NOINLINE
#define SPECDEC_PREFETCH(address) static_cast<void>(address)
#define SPECDEC_PREFETCH_L2(address) static_cast<void>(address)
#endif

namespace specdec::compute {
namespace {

constexpr Index kCacheLine = 64;

// A format says how elements enter a product: kStep of them fill a vector, whose lanes are then opaque words.
// This one gives each element a lane of its own, as fp32.
template <class T>
struct Widened {
  using Element = T;
  static constexpr Index kStep = kLanes;
  static constexpr bool kShifts = false;  // see tile_dot.h
  static Vec read(const T* from) { return load(from); }
  // A vector of zeros with `count` elements from `place` on.
  static Vec read_part(const T* from, Index count, Index place) {
    T padded[kStep] = {};
    std::memcpy(padded + place, from, count * sizeof(T));
    return load(padded);
  }
  static Vec accumulate(Vec a, Vec b, Vec total) { return mul_add(a, b, total); }
};

// Reads no more than `count` elements; zeros stand for the rest.
template <class Format>
inline Vec read_some(const typename Format::Element* from, Index count) {
  if (count >= Format::kStep) return Format::read(from);
  return count > 0 ? Format::read_part(from, count, 0) : splat(0);
}

template <class T>
inline void store_some(T* to, Vec v, Index count) {
  if (count >= kLanes) return store(to, v);
  T padded[kLanes];
  store(padded, v);
  std::memcpy(to, padded, count * sizeof *to);
}

// Copies `count` elements as `words` words, a multiple of kLanes.
template <class Format>
inline void pack_row(const typename Format::Element* from, Index count, float* to, Index words) {
  Index word = 0, done = 0;
  for (; word < words && done + Format::kStep <= count; word += kLanes, done += Format::kStep) {
    store(to + word, Format::read(from + done));
  }
  for (; word < words; word += kLanes, done += Format::kStep) {
    store(to + word, read_some<Format>(from + lesser(done, count), count - done));
  }
}

// The address may lie outside any object, so it is computed as an integer.
inline void prefetch_line(const void* base, Index bytes) {
  SPECDEC_PREFETCH(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(base) + bytes));
}

// For streams of weights. On a Zen 4, fetching those into L1 is slower than not prefetching at all.
inline void prefetch_to_l2(const void* base, Index bytes) {
  SPECDEC_PREFETCH_L2(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(base) + bytes));
}

template <class T>
inline void prefetch(const T* from, Index count) {
  for (Index i = 0; i < count; i += kCacheLine / sizeof(T)) SPECDEC_PREFETCH(from + i);
}

template <int N>
struct Constant {
  static constexpr int value = N;
};

// Calls body(Constant<count>()), for a count from 1 to Most.
template <int Most, class Body>
inline void with_constant(Index count, const Body& body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body(Constant<Most>());
}

// Adds the bias to at most `count` totals, and rounds them once.
template <class T>
inline void write_outputs(const Linear& op, Index row, Index column, Vec totals, Index count) {
  if (op.bias) totals = totals + read_some<Widened<T>>(static_cast<const T*>(op.bias) + column, count);
  store_some(static_cast<T*>(op.out) + row * op.columns + column, totals, count);
}

}  // namespace
}  // namespace specdec::compute
