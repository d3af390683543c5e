// The vector type of the AVX-512 paths. vec_portable.h documents the functions.
#pragma once

// GCC 12 warns about the deliberately undefined vectors in its own header.
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

#include "cpu/compute/kernels.h"

namespace specdec::compute {
namespace {

using Vec = __m512;
constexpr int kLanes = 16;
constexpr int kDotRows = 4, kDotColumns = 6, kSumsPitch = 8;
constexpr int kPanelRows = 6, kPanelVectors = 4;

inline Vec splat(float value) { return _mm512_set1_ps(value); }
inline Vec mul_add(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
inline Vec min(Vec a, Vec b) { return _mm512_min_ps(a, b); }
inline float sum_of(Vec v) { return _mm512_reduce_add_ps(v); }
inline float max_of(Vec v) { return _mm512_reduce_max_ps(v); }
inline Vec to_exponent(Vec v) { return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(v), 23)); }

inline Vec load(const float* from) { return _mm512_loadu_ps(from); }
inline Vec load(const Float16* from) { return _mm512_cvtph_ps(_mm256_loadu_epi16(from)); }
inline Vec load(const BFloat16* from) {
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_epi16(from)), 16));
}

inline void store(float* to, Vec v) { _mm512_storeu_ps(to, v); }
inline void store(Float16* to, Vec v) {
  _mm256_storeu_epi16(to, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}
inline void store(BFloat16* to, Vec v) {
  const __m512i bits = _mm512_castps_si512(v);
  const __m512i odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), _mm512_set1_epi32(1));
  const __m512i rounded = _mm512_add_epi32(_mm512_add_epi32(bits, odd), _mm512_set1_epi32(0x7fff));
  const __m512i high =
      _mm512_mask_srli_epi32(_mm512_set1_epi32(0x7fc0), _mm512_cmp_ps_mask(v, v, _CMP_ORD_Q), rounded, 16);
  _mm256_storeu_epi16(to, _mm512_cvtepi32_epi16(high));
}

constexpr int kSumOrder[kLanes] = {0, 8, 4, 12, 2, 10, 6, 14, 1, 9, 5, 13, 3, 11, 7, 15};

// It adds lanes 8, 4, 2 and then 1 apart, so rotating a vector's lanes does not change the bits of its sum.
inline void add_sums(float* to, const Vec (&v)[kDotColumns]) {
  const auto eights = [](Vec a, Vec b) {
    return _mm512_shuffle_f32x4(a, b, 0x44) + _mm512_shuffle_f32x4(a, b, 0xee);
  };
  const auto fours = [](Vec a, Vec b) {
    return _mm512_shuffle_f32x4(a, b, 0x88) + _mm512_shuffle_f32x4(a, b, 0xdd);
  };
  const Vec last = eights(v[4], v[5]);
  const Vec low = fours(eights(v[0], v[1]), eights(v[2], v[3])), high = fours(last, last);
  const Vec twos = _mm512_shuffle_ps(low, high, 0x44) + _mm512_shuffle_ps(low, high, 0xee);
  const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 2, 6, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0);
  const Vec sums = _mm512_permutexvar_ps(order, twos + _mm512_movehdup_ps(twos));
  _mm256_storeu_ps(to, _mm256_loadu_ps(to) + _mm512_castps512_ps256(sums));
}

inline void transpose(Vec (&v)[kLanes]) {
  Vec t[kLanes];
  for (int i = 0; i < 16; i += 2) {
    t[i] = _mm512_unpacklo_ps(v[i], v[i + 1]);
    t[i + 1] = _mm512_unpackhi_ps(v[i], v[i + 1]);
  }
  for (int i = 0; i < 16; i += 4) {
    for (int j = 0; j < 2; ++j) {
      v[i + 2 * j] = _mm512_shuffle_ps(t[i + j], t[i + j + 2], 0x44);
      v[i + 2 * j + 1] = _mm512_shuffle_ps(t[i + j], t[i + j + 2], 0xee);
    }
  }
  for (int i = 0; i < 16; i += 8) {
    for (int j = i; j < i + 4; ++j) {
      t[j] = _mm512_shuffle_f32x4(v[j], v[j + 4], 0x88);
      t[j + 4] = _mm512_shuffle_f32x4(v[j], v[j + 4], 0xdd);
    }
  }
  for (int j = 0; j < 8; ++j) {
    v[j] = _mm512_shuffle_f32x4(t[j], t[j + 8], 0x88);
    v[j + 8] = _mm512_shuffle_f32x4(t[j], t[j + 8], 0xdd);
  }
}

}  // namespace
}  // namespace specdec::compute
