// The vector type of the portable path: four floats, which GCC and Clang keep in an SSE2 or NEON register.
#pragma once

#include <cstring>

#include "cpu/compute/kernels.h"

namespace specdec::compute {
namespace {

constexpr int kLanes = 4;
// The shapes of the two register tiles: see tile_dot.h and tile_panel.h.
constexpr int kDotRows = 4, kDotColumns = 2, kSumsPitch = 2;
constexpr int kPanelRows = 4, kPanelVectors = 2;

#ifdef __GNUC__
using Vec = float __attribute__((vector_size(kLanes * sizeof(float))));
#else
struct Vec {
  float values[kLanes];
  float operator[](int i) const { return values[i]; }
};
inline Vec operator+(Vec a, Vec b) { return {a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]}; }
inline Vec operator-(Vec a, Vec b) { return {a[0] - b[0], a[1] - b[1], a[2] - b[2], a[3] - b[3]}; }
inline Vec operator*(Vec a, Vec b) { return {a[0] * b[0], a[1] * b[1], a[2] * b[2], a[3] * b[3]}; }
inline Vec operator/(Vec a, Vec b) { return {a[0] / b[0], a[1] / b[1], a[2] / b[2], a[3] / b[3]}; }
#endif

template <class Lane>
inline Vec each(const Lane& lane) {
  return Vec{lane(0), lane(1), lane(2), lane(3)};
}

inline std::uint32_t bits_of(float value) {
  std::uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

inline float from_bits(std::uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline float widen(BFloat16 value) { return from_bits(std::uint32_t{value.bits} << 16); }
inline float widen(Float16 value) {
  const std::uint32_t sign = (value.bits & 0x8000u) << 16, rest = value.bits & 0x7fffu;
  if (rest < 0x0400) return from_bits(sign | bits_of(static_cast<float>(rest) * 0x1p-24f));
  return from_bits(sign | ((rest << 13) + ((rest < 0x7c00 ? 112u : 224u) << 23)));
}

// Drops the low bits, rounding to nearest and ties to even.
inline std::uint32_t round_off(std::uint32_t bits, int count) {
  return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

inline void narrow(float value, BFloat16& to) {
  to.bits = static_cast<std::uint16_t>(value == value ? round_off(bits_of(value), 16) : 0x7fc0);
}
inline void narrow(float value, Float16& to) {
  const std::uint32_t sign = bits_of(value) >> 16 & 0x8000u, rest = bits_of(value) & 0x7fffffffu;
  const float size = from_bits(rest);
  std::uint32_t bits = value == value ? 0x7c00 : 0x7e00;
  if (size < 0x1p-14f) {
    bits = bits_of(size + 0.5f) - bits_of(0.5f);  // at 0.5 a float's last bit is worth a subnormal's
  } else if (size < 0x1p16f) {
    bits = round_off(rest - (112u << 23), 13);
  }
  to.bits = static_cast<std::uint16_t>(sign | bits);
}

inline Vec splat(float value) {
  return each([&](int) { return value; });
}
inline Vec mul_add(Vec a, Vec b, Vec c) { return a * b + c; }

// Both give b where either is NaN.
inline Vec max(Vec a, Vec b) {
  return each([&](int i) { return a[i] > b[i] ? a[i] : b[i]; });
}
inline Vec min(Vec a, Vec b) {
  return each([&](int i) { return a[i] < b[i] ? a[i] : b[i]; });
}

inline float sum_of(Vec v) { return (v[0] + v[2]) + (v[1] + v[3]); }
inline float max_of(Vec v) {
  float most = v[0];
  for (int i = 1; i < kLanes; ++i) most = v[i] > most ? v[i] : most;
  return most;
}

// Moves each lane's lowest bits into the exponent field.
inline Vec to_exponent(Vec v) {
  return each([&](int i) { return from_bits(bits_of(v[i]) << 23); });
}

template <class T>
inline Vec load(const T* from) {
  return each([&](int i) { return widen(from[i]); });
}

inline Vec load(const float* from) {
  Vec v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

inline void store(float* to, Vec v) { std::memcpy(to, &v, sizeof v); }

template <class T>
inline void store(T* to, Vec v) {
  for (int i = 0; i < kLanes; ++i) narrow(v[i], to[i]);
}

// The lanes as the leaves of the balanced tree by which add_sums adds them.
constexpr int kSumOrder[kLanes] = {0, 2, 1, 3};

// Adds the sum of each vector's lanes to its own float. The floats from there to kSumsPitch get anything.
inline void add_sums(float* to, const Vec (&v)[kDotColumns]) {
  for (int i = 0; i < kDotColumns; ++i) to[i] += sum_of(v[i]);
}

inline void transpose(Vec (&v)[kLanes]) {
  const Vec rows[kLanes] = {v[0], v[1], v[2], v[3]};
  for (int j = 0; j < kLanes; ++j) v[j] = each([&](int i) { return rows[i][j]; });
}

}  // namespace
}  // namespace specdec::compute
