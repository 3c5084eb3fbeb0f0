// Stands in for <immintrin.h> and the AMX wrappers when kernel sources are built for an AVX2
// machine. SIMDe supplies most intrinsics; those below it lacks, or gets wrong.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include <cstring>

#include "bf16_dot.h"
#include "tile_model.h"

namespace mp::emulated {

template <class Half>
struct Halves {
  Half low, high;
};

// Masked-off bytes must not be touched: they may lie on an unmapped page.
inline void copy_masked(void* to, const void* from, uint64_t mask) {
  if ((mask & (mask + 1)) == 0) {  // the usual case, a run from the start
    if (mask != 0) std::memcpy(to, from, __builtin_popcountll(mask));
    return;
  }
  for (int i = 0; i < 64; ++i) {
    if (((mask >> i) & 1) != 0) static_cast<char*>(to)[i] = static_cast<const char*>(from)[i];
  }
}

inline __m512i maskz_loadu_epi8(uint64_t mask, const void* from) {
  __m512i value{};
  copy_masked(&value, from, mask);
  return value;
}

inline void mask_storeu_epi8(void* to, uint64_t mask, __m512i value) {
  copy_masked(to, &value, mask);
}

inline __m512i cvtepu16_epi32(__m256i words) {
  return __builtin_bit_cast(
      __m512i, (Halves<__m256i>{_mm256_cvtepu16_epi32(_mm256_castsi256_si128(words)),
                                _mm256_cvtepu16_epi32(_mm256_extracti128_si256(words, 1))}));
}

inline __m512 cvtph_ps(__m256i halves) {
  return __builtin_bit_cast(__m512,
                            (Halves<__m256>{_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
                                            _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))}));
}

template <int Rounding>
__m256i cvtps_ph(__m512 values) {
  const auto parts = __builtin_bit_cast(Halves<__m256>, values);
  return _mm256_set_m128i(_mm256_cvtps_ph(parts.high, Rounding),
                          _mm256_cvtps_ph(parts.low, Rounding));
}

inline __m512i cvtepi8_epi32(__m128i bytes) {
  return __builtin_bit_cast(__m512i,
                            (Halves<__m256i>{_mm256_cvtepi8_epi32(bytes),
                                             _mm256_cvtepi8_epi32(_mm_srli_si128(bytes, 8))}));
}

using Words = uint32_t __attribute__((vector_size(64)));

// Only for the class of subnormals.
inline uint16_t subnormal_mask(__m512 values) {
  const Words magnitudes = __builtin_bit_cast(Words, values) & 0x7FFFFFFF;
  uint16_t mask = 0;
  for (int i = 0; i < 16; ++i) mask |= (magnitudes[i] - 1 < 0x7FFFFF ? 1 : 0) << i;
  return mask;
}

// To nearest even. It flushes subnormals, and makes NaN quiet.
inline __m256i cvtneps_pbh(__m512 values) {
  using Narrow = uint16_t __attribute__((vector_size(32)));
  const auto bits = __builtin_bit_cast(Words, values);
  Narrow result;
  for (int i = 0; i < 16; ++i) {
    const uint32_t magnitude = bits[i] & 0x7FFFFFFF;
    const uint32_t rounded = magnitude > 0x7F800000 ? bits[i] | 0x400000
                             : magnitude < 0x800000 ? bits[i] & 0x80000000
                                                    : bits[i] + 0x7FFF + (bits[i] >> 16 & 1);
    result[i] = static_cast<uint16_t>(rounded >> 16);
  }
  return __builtin_bit_cast(__m256i, result);
}

// The odd element goes in first.
inline __m512 dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
  const auto add = [](__m256 sum, __m256i x, __m256i y) {
    return add_even(add_odd(flushed(sum), x, y), x, y);
  };
  const auto sum = __builtin_bit_cast(Halves<__m256>, sums);
  const auto x = __builtin_bit_cast(Halves<__m256i>, a);
  const auto y = __builtin_bit_cast(Halves<__m256i>, b);
  return __builtin_bit_cast(
      __m512, (Halves<__m256>{add(sum.low, x.low, y.low), add(sum.high, x.high, y.high)}));
}

}  // namespace mp::emulated

#undef _mm512_maskz_loadu_epi8
#undef _mm512_mask_storeu_epi8
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_dpbf16_ps
#undef _mm512_madd_epi16
#undef _mm512_cvtepi8_epi32
#undef _mm512_fpclass_ps_mask
#undef _mm512_cvtneps_pbh
#define _mm512_cvtepi8_epi32 mp::emulated::cvtepi8_epi32
#define _mm512_fpclass_ps_mask(values, kinds) mp::emulated::subnormal_mask(values)
#define _mm512_cvtneps_pbh mp::emulated::cvtneps_pbh
#define _mm512_maskz_loadu_epi8 mp::emulated::maskz_loadu_epi8
#define _mm512_mask_storeu_epi8 mp::emulated::mask_storeu_epi8
#define _mm512_cvtepu16_epi32 mp::emulated::cvtepu16_epi32
#define _mm512_cvtph_ps mp::emulated::cvtph_ps
#define _mm512_cvtps_ph(values, rounding) mp::emulated::cvtps_ph<rounding>(values)
#define _mm512_dpbf16_ps mp::emulated::dpbf16_ps
#define _mm512_madd_epi16 simde_mm512_madd_epi16
