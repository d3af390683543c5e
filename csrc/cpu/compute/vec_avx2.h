// The vector type of the AVX2 path. vec_portable.h documents the functions.
#pragma once

#include <immintrin.h>

#include "cpu/compute/kernels.h"

namespace specdec::compute {
namespace {

using Vec = __m256;
constexpr int kLanes = 8;
constexpr int kDotRows = 4, kDotColumns = 3, kSumsPitch = 4;
constexpr int kPanelRows = 6, kPanelVectors = 2;

inline __m128 low_half(Vec v) { return _mm256_castps256_ps128(v); }
inline __m128 high_half(Vec v) { return _mm256_extractf128_ps(v, 1); }
inline __m128i load_bits(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }
inline void store_bits(void* to, __m128i bits) { _mm_storeu_si128(static_cast<__m128i*>(to), bits); }

inline Vec splat(float value) { return _mm256_set1_ps(value); }
inline Vec mul_add(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
inline Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
inline float sum_of(Vec v) {
  const __m128 four = low_half(v) + high_half(v), two = four + _mm_movehl_ps(four, four);
  return two[0] + two[1];
}
inline float max_of(Vec v) {
  const __m128 four = _mm_max_ps(low_half(v), high_half(v)),
               two = _mm_max_ps(four, _mm_movehl_ps(four, four));
  return _mm_max_ps(two, _mm_movehdup_ps(two))[0];
}
inline Vec to_exponent(Vec v) { return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(v), 23)); }

inline Vec load(const float* from) { return _mm256_loadu_ps(from); }
inline Vec load(const Float16* from) { return _mm256_cvtph_ps(load_bits(from)); }
inline Vec load(const BFloat16* from) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_bits(from)), 16));
}

inline void store(float* to, Vec v) { _mm256_storeu_ps(to, v); }
inline void store(Float16* to, Vec v) { store_bits(to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
inline void store(BFloat16* to, Vec v) {
  const __m256i bits = _mm256_castps_si256(v);
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
  const __m256i rounded = _mm256_add_epi32(_mm256_add_epi32(bits, odd), _mm256_set1_epi32(0x7fff));
  const __m256i high = _mm256_blendv_epi8(_mm256_set1_epi32(0x7fc0), _mm256_srli_epi32(rounded, 16),
                                          _mm256_castps_si256(_mm256_cmp_ps(v, v, _CMP_ORD_Q)));
  store_bits(to, _mm_packus_epi32(_mm256_castsi256_si128(high), _mm256_extracti128_si256(high, 1)));
}

constexpr int kSumOrder[kLanes] = {0, 1, 2, 3, 4, 5, 6, 7};

inline void add_sums(float* to, const Vec (&v)[kDotColumns]) {
  const Vec halves = _mm256_hadd_ps(_mm256_hadd_ps(v[0], v[1]), _mm256_hadd_ps(v[2], v[2]));
  _mm_storeu_ps(to, _mm_loadu_ps(to) + (low_half(halves) + high_half(halves)));
}

inline void transpose(Vec (&v)[kLanes]) {
  Vec pairs[kLanes], quads[kLanes];
  for (int i = 0; i < 8; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(v[i], v[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_ps(v[i], v[i + 1]);
  }
  for (int i = 0; i < 8; i += 4) {
    for (int j = 0; j < 2; ++j) {
      quads[i + 2 * j] = _mm256_shuffle_ps(pairs[i + j], pairs[i + j + 2], 0x44);
      quads[i + 2 * j + 1] = _mm256_shuffle_ps(pairs[i + j], pairs[i + j + 2], 0xee);
    }
  }
  for (int j = 0; j < 4; ++j) {
    v[j] = _mm256_permute2f128_ps(quads[j], quads[j + 4], 0x20);
    v[j + 4] = _mm256_permute2f128_ps(quads[j], quads[j + 4], 0x31);
  }
}

}  // namespace
}  // namespace specdec::compute
