// Vector operations for AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#define MP_VECTOR_BYTES 32
#define MP_HAS_LOAD_PARTIAL
#include "kernels/common/partial_by_copy.h"
#include "kernels/common/vector.h"

namespace mp {
namespace {

constexpr int kRegisters = 16;

MP_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }

MP_INLINE F32 square_root(F32 value) { return _mm256_sqrt_ps(value); }

MP_INLINE bool has_nan(Pair values) {
  return _mm256_movemask_ps(_mm256_cmp_ps(values.low, values.high, _CMP_UNORD_Q)) != 0;
}

MP_INLINE bool any_byte_under(U8 bytes, uint8_t limit) {
  return _mm256_movemask_epi8(as<__m256i>(bytes < limit)) != 0;
}

// The first `bytes` (which may be out of range either way), then zeros.
MP_INLINE U32 load_partial(const void* from, int64_t bytes) {
  if (bytes <= 0) return U32{};
  if (bytes >= kVectorBytes) return load<U32>(from);
  const I32 lane = {0, 1, 2, 3, 4, 5, 6, 7};
  const auto words = static_cast<int32_t>(bytes / 4);
  const U32 whole =
      as<U32>(_mm256_maskload_epi32(static_cast<const int*>(from), as<__m256i>(lane < words)));
  if (bytes % 4 == 0) return whole;
  uint32_t rest = (bytes & 1) != 0 ? load<uint8_t>(advance(from, bytes - 1)) : 0;
  if ((bytes & 2) != 0) rest = rest << 16 | load<uint16_t>(advance(from, 4 * words));
  return whole | (as<U32>(lane == words) & rest);
}

MP_INLINE U32 load_widened_u16(const void* from) {
  return as<U32>(_mm256_cvtepu16_epi32(load<__m128i>(from)));
}

MP_INLINE U16 load_widened_i8(const void* from) {
  return as<U16>(_mm256_cvtepi8_epi16(load<__m128i>(from)));
}

MP_INLINE I32 load_i8_as_i32(const void* from) {
  return as<I32>(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
}

// Every lane must fit the narrower type.
MP_INLINE U16 narrow_to_u16(U32 low, U32 high) {
  const __m256i packed = _mm256_packus_epi32(as<__m256i>(low), as<__m256i>(high));
  return as<U16>(_mm256_permute4x64_epi64(packed, 0xD8));
}

// Lanes that do not fit give any byte.
MP_INLINE U8 narrow_to_i8(I16 low, I16 high) {
  const __m256i packed = _mm256_packs_epi16(as<__m256i>(low), as<__m256i>(high));
  return as<U8>(_mm256_permute4x64_epi64(packed, 0xD8));
}

// The top bit of each byte, all of whose bits are equal.
MP_INLINE uint64_t sign_bits(U8 bytes) {
  return static_cast<uint32_t>(_mm256_movemask_epi8(as<__m256i>(bytes)));
}

MP_INLINE void store_narrowed_u8(void* to, U32 low, U32 high) {
  const auto words = as<__m256i>(narrow_to_u16(low, high));
  store(to, _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
}

// Through memory, where the halves widen with none of the three shuffles that a register needs.
MP_INLINE Pair halves_to_floats(U16 halves) {
  asm("" : "+m"(halves));
  return {_mm256_cvtph_ps(load<__m128i>(&halves)),
          _mm256_cvtph_ps(load<__m128i>(advance(&halves, 16)))};
}

MP_INLINE F32 load_halves(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

MP_INLINE U16 floats_to_halves(Pair values) {
  return as<U16>(_mm256_set_m128i(_mm256_cvtps_ph(values.high, _MM_FROUND_TO_NEAREST_INT),
                                  _mm256_cvtps_ph(values.low, _MM_FROUND_TO_NEAREST_INT)));
}

MP_INLINE void transpose_lanes(U32 (&rows)[kLanes]) {
  __m256i pairs[kLanes];
  __m256i quads[kLanes];
  MP_UNROLL
  for (int i = 0; i < kLanes; i += 2) {
    pairs[i] = _mm256_unpacklo_epi32(as<__m256i>(rows[i]), as<__m256i>(rows[i + 1]));
    pairs[i + 1] = _mm256_unpackhi_epi32(as<__m256i>(rows[i]), as<__m256i>(rows[i + 1]));
  }
  MP_UNROLL
  for (int i = 0; i < kLanes; i += 2) {
    const int first = (i & 4) + (i & 2) / 2;
    quads[i] = _mm256_unpacklo_epi64(pairs[first], pairs[first + 2]);
    quads[i + 1] = _mm256_unpackhi_epi64(pairs[first], pairs[first + 2]);
  }
  MP_UNROLL
  for (int i = 0; i < 4; ++i) {
    rows[i] = as<U32>(_mm256_permute2x128_si256(quads[i], quads[i + 4], 0x20));
    rows[i + 4] = as<U32>(_mm256_permute2x128_si256(quads[i], quads[i + 4], 0x31));
  }
}

}  // namespace
}  // namespace mp
