// Vector operations in plain C++: the compiler maps them to the baseline instruction set.
#pragma once

#define MP_VECTOR_BYTES 16
#include "kernels/common/partial_by_copy.h"
#include "kernels/common/vector.h"

namespace mp {
namespace {

constexpr int kRegisters = 16;

using HalfU16 = uint16_t __attribute__((vector_size(8)));
using HalfI8 = int8_t __attribute__((vector_size(8)));
using QuarterI8 = int8_t __attribute__((vector_size(4)));
using QuarterU8 = uint8_t __attribute__((vector_size(4)));

MP_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return a * b + c; }

MP_INLINE F32 square_root(F32 value) {
  return F32{__builtin_sqrtf(value[0]), __builtin_sqrtf(value[1]), __builtin_sqrtf(value[2]),
             __builtin_sqrtf(value[3])};
}

MP_INLINE bool has_nan(Pair values) {
  return max_lanes(lane_max(magnitude_bits(values.low), magnitude_bits(values.high))) > 0x7F800000;
}

MP_INLINE bool any_byte_under(U8 bytes, uint8_t limit) {
  using Halves = uint64_t __attribute__((vector_size(MP_VECTOR_BYTES)));
  const auto flags = as<Halves>(bytes < limit);
  return (flags[0] | flags[1]) != 0;
}

MP_INLINE U32 load_widened_u16(const void* from) {
  return __builtin_convertvector(load<HalfU16>(from), U32);
}

MP_INLINE U16 load_widened_i8(const void* from) {
  return __builtin_convertvector(load<HalfI8>(from), U16);
}

MP_INLINE I32 load_i8_as_i32(const void* from) {
  return __builtin_convertvector(load<QuarterI8>(from), I32);
}

// Every lane must fit the narrower type.
MP_INLINE U16 narrow_to_u16(U32 low, U32 high) {
  struct Halves {
    HalfU16 low, high;
  };
  return as<U16>(
      Halves{__builtin_convertvector(low, HalfU16), __builtin_convertvector(high, HalfU16)});
}

// Lanes that do not fit give any byte.
MP_INLINE U8 narrow_to_i8(I16 low, I16 high) {
  struct Halves {
    HalfI8 low, high;
  };
  return as<U8>(
      Halves{__builtin_convertvector(low, HalfI8), __builtin_convertvector(high, HalfI8)});
}

// The top bit of each byte, all of whose bits are equal.
MP_INLINE uint64_t sign_bits(U8 bytes) {
  using Halves = uint64_t __attribute__((vector_size(MP_VECTOR_BYTES)));
  const auto gather = [](uint64_t half) {
    return (half & 0x8040201008040201) * 0x0101010101010101 >> 56;
  };
  return gather(as<Halves>(bytes)[0]) | gather(as<Halves>(bytes)[1]) << 8;
}

MP_INLINE void store_narrowed_u8(void* to, U32 low, U32 high) {
  store(to, __builtin_convertvector(low, QuarterU8));
  store(advance(to, kLanes), __builtin_convertvector(high, QuarterU8));
}

MP_INLINE F32 half_bits_to_float(U32 half) {
  const I32 shifted = as<I32>((half & 0x7FFF) << 13);
  const I32 normal = shifted + (112 << 23);
  // Subtraction renormalises a subnormal without ever making an fp32 one.
  const I32 subnormal = as<I32>(as<F32>(normal + (1 << 23)) - 0x1p-14F);
  I32 bits = shifted < (1 << 23) ? subnormal : normal;
  bits = shifted >= (31 << 23) ? shifted | 0x7F800000 : bits;
  return as<F32>(as<U32>(bits) | ((half & 0x8000) << 16));
}

MP_INLINE U32 float_to_half_bits(F32 value) {
  const I32 magnitude = magnitude_bits(value);
  const I32 clamped = lane_min(magnitude, splat<I32>(143 << 23));
  const I32 normal = (clamped - (112 << 23) + 0xFFF + ((clamped >> 13) & 1)) >> 13;
  const I32 subnormal = as<I32>(as<F32>(clamped) + 0.5F) - as<int32_t>(0.5F);
  I32 bits = clamped < (113 << 23) ? subnormal : normal;
  bits = magnitude > 0x7F800000 ? splat<I32>(0x7E00) : bits;
  return as<U32>(bits) | ((as<U32>(value) >> 16) & 0x8000);
}

MP_INLINE Pair halves_to_floats(U16 halves) {
  return {half_bits_to_float(load_widened_u16(&halves)),
          half_bits_to_float(load_widened_u16(advance(&halves, kVectorBytes / 2)))};
}

MP_INLINE F32 load_halves(const void* from) { return half_bits_to_float(load_widened_u16(from)); }

MP_INLINE U16 floats_to_halves(Pair values) {
  return narrow_to_u16(float_to_half_bits(values.low), float_to_half_bits(values.high));
}

MP_INLINE void transpose_lanes(U32 (&rows)[kLanes]) {
  const U32 old[kLanes] = {rows[0], rows[1], rows[2], rows[3]};
  MP_UNROLL
  for (int i = 0; i < kLanes; ++i) rows[i] = U32{old[0][i], old[1][i], old[2][i], old[3][i]};
}

}  // namespace
}  // namespace mp
