// Vector operations for AVX-512 F, BW, DQ and VL.
#pragma once

// The emulated build supplies the intrinsics itself.
#ifndef MP_EMULATED
#include <immintrin.h>
#endif

#define MP_VECTOR_BYTES 64
#include "kernels/common/vector.h"

namespace mp {
namespace {

constexpr int kRegisters = 32;

MP_INLINE F32 multiply_add(F32 a, F32 b, F32 c) {
  return as<F32>(_mm512_fmadd_ps(as<__m512>(a), as<__m512>(b), as<__m512>(c)));
}

MP_INLINE F32 square_root(F32 value) { return as<F32>(_mm512_sqrt_ps(as<__m512>(value))); }

MP_INLINE bool has_nan(Pair values) {
  return _mm512_cmp_ps_mask(as<__m512>(values.low), as<__m512>(values.high), _CMP_UNORD_Q) != 0;
}

MP_INLINE bool any_byte_under(U8 bytes, uint8_t limit) {
  return _mm512_cmplt_epu8_mask(as<__m512i>(bytes), as<__m512i>(splat<U8>(limit))) != 0;
}

MP_INLINE uint64_t first_bytes(int64_t bytes) {
  return bytes >= kVectorBytes ? ~uint64_t{0} : (uint64_t{1} << max(bytes, 0)) - 1;
}

// The first `bytes` (which may be out of range either way), then zeros.
MP_INLINE U32 load_partial(const void* from, int64_t bytes) {
  return as<U32>(_mm512_maskz_loadu_epi8(first_bytes(bytes), from));
}

MP_INLINE void store_partial(void* to, U32 value, int64_t bytes) {
  _mm512_mask_storeu_epi8(to, first_bytes(bytes), as<__m512i>(value));
}

MP_INLINE U32 load_widened_u16(const void* from) {
  return as<U32>(_mm512_cvtepu16_epi32(load<__m256i>(from)));
}

MP_INLINE U16 load_widened_i8(const void* from) {
  return as<U16>(_mm512_cvtepi8_epi16(load<__m256i>(from)));
}

MP_INLINE I32 load_i8_as_i32(const void* from) {
  return as<I32>(_mm512_cvtepi8_epi32(load<__m128i>(from)));
}

// Every lane must fit the narrower type.
MP_INLINE U16 narrow_to_u16(U32 low, U32 high) {
  const __m512i packed = _mm512_packus_epi32(as<__m512i>(low), as<__m512i>(high));
  return as<U16>(_mm512_permutexvar_epi64(_mm512_set_epi64(7, 5, 3, 1, 6, 4, 2, 0), packed));
}

// Lanes that do not fit give the nearest byte, which AMX relies on.
MP_INLINE U8 narrow_to_i8(I16 low, I16 high) {
  const __m512i packed = _mm512_packs_epi16(as<__m512i>(low), as<__m512i>(high));
  return as<U8>(_mm512_permutexvar_epi64(_mm512_set_epi64(7, 5, 3, 1, 6, 4, 2, 0), packed));
}

// The top bit of each byte, all of whose bits are equal.
MP_INLINE uint64_t sign_bits(U8 bytes) { return _mm512_movepi8_mask(as<__m512i>(bytes)); }

MP_INLINE void store_narrowed_u8(void* to, U32 low, U32 high) {
  store(to, _mm512_cvtepi16_epi8(as<__m512i>(narrow_to_u16(low, high))));
}

MP_INLINE Pair halves_to_floats(U16 halves) {
  const auto bits = as<__m512i>(halves);
  return {as<F32>(_mm512_cvtph_ps(_mm512_castsi512_si256(bits))),
          as<F32>(_mm512_cvtph_ps(_mm512_extracti64x4_epi64(bits, 1)))};
}

MP_INLINE F32 load_halves(const void* from) {
  return as<F32>(_mm512_cvtph_ps(load<__m256i>(from)));
}

MP_INLINE U16 floats_to_halves(Pair values) {
  const __m256i low = _mm512_cvtps_ph(as<__m512>(values.low), _MM_FROUND_TO_NEAREST_INT);
  const __m256i high = _mm512_cvtps_ph(as<__m512>(values.high), _MM_FROUND_TO_NEAREST_INT);
  return as<U16>(_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1));
}

#ifdef MP_CONVERTS_BF16
MP_INLINE bool has_subnormal(Pair values) {
  [[maybe_unused]] constexpr int kSubnormal = 0x20;
  return (_mm512_fpclass_ps_mask(as<__m512>(values.low), kSubnormal) |
          _mm512_fpclass_ps_mask(as<__m512>(values.high), kSubnormal)) != 0;
}

// In halves, since the instruction that takes both cannot be checked in Bochs, which gets it wrong.
MP_INLINE U16 floats_to_bf16(Pair values) {
  const auto convert = [](F32 half) { return as<__m256i>(_mm512_cvtneps_pbh(as<__m512>(half))); };
  return as<U16>(
      _mm512_inserti64x4(_mm512_castsi256_si512(convert(values.low)), convert(values.high), 1));
}
#endif

MP_INLINE void transpose_lanes(U32 (&rows)[kLanes]) {
  __m512i a[kLanes];
  __m512i b[kLanes];
  MP_UNROLL
  for (int i = 0; i < kLanes; i += 2) {
    a[i] = _mm512_unpacklo_epi32(as<__m512i>(rows[i]), as<__m512i>(rows[i + 1]));
    a[i + 1] = _mm512_unpackhi_epi32(as<__m512i>(rows[i]), as<__m512i>(rows[i + 1]));
  }
  MP_UNROLL
  for (int i = 0; i < kLanes; i += 2) {
    const int first = (i & 12) + (i & 2) / 2;
    b[i] = _mm512_unpacklo_epi64(a[first], a[first + 2]);
    b[i + 1] = _mm512_unpackhi_epi64(a[first], a[first + 2]);
  }
  MP_UNROLL
  for (int i = 0; i < 8; ++i) {
    const int first = i + (i & 4);
    a[first] = _mm512_shuffle_i32x4(b[first], b[first + 4], 0x88);
    a[first + 4] = _mm512_shuffle_i32x4(b[first], b[first + 4], 0xDD);
  }
  MP_UNROLL
  for (int i = 0; i < 8; ++i) {
    rows[i] = as<U32>(_mm512_shuffle_i32x4(a[i], a[i + 8], 0x88));
    rows[i + 8] = as<U32>(_mm512_shuffle_i32x4(a[i], a[i + 8], 0xDD));
  }
}

}  // namespace
}  // namespace mp
