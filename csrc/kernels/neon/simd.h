// Vector operations for 64-bit Arm.
#pragma once

#include <arm_neon.h>

#define MP_VECTOR_BYTES 16
#include "kernels/common/partial_by_copy.h"
#include "kernels/common/vector.h"

namespace mp {
namespace {

constexpr int kRegisters = 32;

MP_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }

MP_INLINE F32 square_root(F32 value) { return vsqrtq_f32(value); }

MP_INLINE bool has_nan(Pair values) {
  return __builtin_isnan(vmaxvq_f32(vmaxq_f32(values.low, values.high)));
}

MP_INLINE bool any_byte_under(U8 bytes, uint8_t limit) { return vminvq_u8(bytes) < limit; }

MP_INLINE U32 load_widened_u16(const void* from) { return vmovl_u16(load<uint16x4_t>(from)); }

MP_INLINE U16 load_widened_i8(const void* from) { return as<U16>(vmovl_s8(load<int8x8_t>(from))); }

MP_INLINE I32 load_i8_as_i32(const void* from) {
  return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from)))));
}

// Every lane must fit the narrower type.
MP_INLINE U16 narrow_to_u16(U32 low, U32 high) { return vuzp1q_u16(as<U16>(low), as<U16>(high)); }

// Lanes that do not fit give any byte.
MP_INLINE U8 narrow_to_i8(I16 low, I16 high) { return vuzp1q_u8(as<U8>(low), as<U8>(high)); }

// The top bit of each byte, all of whose bits are equal.
MP_INLINE uint64_t sign_bits(U8 bytes) {
  const U8 bits = bytes & U8{1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128};
  return vaddv_u8(vget_low_u8(bits)) | vaddv_u8(vget_high_u8(bits)) << 8;
}

MP_INLINE void store_narrowed_u8(void* to, U32 low, U32 high) {
  store(to, vmovn_u16(narrow_to_u16(low, high)));
}

MP_INLINE Pair halves_to_floats(U16 halves) {
  const float16x8_t values = vreinterpretq_f16_u16(halves);
  return {vcvt_f32_f16(vget_low_f16(values)), vcvt_high_f32_f16(values)};
}

MP_INLINE F32 load_halves(const void* from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(load<uint16x4_t>(from)));
}

MP_INLINE U16 floats_to_halves(Pair values) {
  return vreinterpretq_u16_f16(vcvt_high_f16_f32(vcvt_f16_f32(values.low), values.high));
}

// The first two lanes of each vector, and the last two of each.
MP_INLINE U32 join_low_halves(U32 a, U32 b) {
  return as<U32>(vzip1q_u64(as<uint64x2_t>(a), as<uint64x2_t>(b)));
}

MP_INLINE U32 join_high_halves(U32 a, U32 b) {
  return as<U32>(vzip2q_u64(as<uint64x2_t>(a), as<uint64x2_t>(b)));
}

MP_INLINE void transpose_lanes(U32 (&rows)[kLanes]) {
  const U32 even[2] = {vtrn1q_u32(rows[0], rows[1]), vtrn1q_u32(rows[2], rows[3])};
  const U32 odd[2] = {vtrn2q_u32(rows[0], rows[1]), vtrn2q_u32(rows[2], rows[3])};
  rows[0] = join_low_halves(even[0], even[1]);
  rows[1] = join_low_halves(odd[0], odd[1]);
  rows[2] = join_high_halves(even[0], even[1]);
  rows[3] = join_high_halves(odd[0], odd[1]);
}

}  // namespace
}  // namespace mp
