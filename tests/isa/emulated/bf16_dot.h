// The arithmetic of x86's bf16 units: fused, with subnormals read and written as zero.
#pragma once

#include <immintrin.h>

namespace mp::emulated {

inline __m256 flushed(__m256 values) {
  const __m256i exponent = _mm256_castps_si256(values) & _mm256_set1_epi32(0x7F800000);
  const __m256i is_tiny = _mm256_cmpeq_epi32(exponent, _mm256_setzero_si256());
  return _mm256_andnot_ps(_mm256_castsi256_ps(_mm256_srli_epi32(is_tiny, 1)), values);
}

// Each adds the product of one element of each pair.
inline __m256 add_odd(__m256 sums, __m256i a, __m256i b) {
  const auto odd = [](__m256i pairs) {
    return flushed(_mm256_castsi256_ps(pairs & _mm256_set1_epi32(~0xFFFF)));
  };
  return flushed(_mm256_fmadd_ps(odd(a), odd(b), sums));
}

inline __m256 add_even(__m256 sums, __m256i a, __m256i b) {
  return add_odd(sums, _mm256_slli_epi32(a, 16), _mm256_slli_epi32(b, 16));
}

}  // namespace mp::emulated
