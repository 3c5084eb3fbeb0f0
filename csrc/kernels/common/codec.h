// Rounding to each format, and moving it between memory and fp32 vectors.
// Like every body in this folder, it is included after a backend's simd.h.
#pragma once

#include "kernels/common/vector.h"

namespace mp {
namespace {

template <mp_dtype Type>
struct TypeTag {
  static constexpr mp_dtype kType = Type;
};

template <class Body>
MP_INLINE void with_type(mp_dtype type, Body body) {
  switch (type) {
    case MP_F32:
      return body(TypeTag<MP_F32>{});
    case MP_BF16:
      return body(TypeTag<MP_BF16>{});
    case MP_F16:
      return body(TypeTag<MP_F16>{});
    case MP_E4M3:
      return body(TypeTag<MP_E4M3>{});
    case MP_E5M2:
      return body(TypeTag<MP_E5M2>{});
    case MP_I8:
    case MP_I16:
    case MP_I32:
      return;
  }
}

// For fp32, bf16 or fp16.
template <class Body>
MP_INLINE void with_wide_type(mp_dtype type, Body body) {
  if (type == MP_BF16) return body(TypeTag<MP_BF16>{});
  type == MP_F32 ? body(TypeTag<MP_F32>{}) : body(TypeTag<MP_F16>{});
}

template <class Body>
MP_INLINE void with_type_or_int8(mp_dtype type, Body body) {
  if (type == MP_I8) return body(TypeTag<MP_I8>{});
  with_type(type, body);
}

// fp8 decodes through fp16, which handles subnormals at full speed in any flush mode.
// E4M3 comes out 256 times too small, so that callers can fold the factor in later.
template <mp_dtype Type>
constexpr float kDecodeFactor = Type == MP_E4M3 ? 256.0F : 1.0F;

template <mp_dtype Type>
MP_INLINE U16 load_fp8_as_halves(const void* from) {
  if constexpr (Type == MP_E5M2) return load_widened_i8(from) << 8;
  // Bit 14 holds a copy of the sign. The carry clears it, or sets it for the NaN code.
  const U16 shifted = load_widened_i8(from) << 7;
  return shifted ^ ((shifted + 0x80) & 0x4000);
}

// kLanes values of a type that is not fp8.
template <mp_dtype Type>
MP_INLINE F32 load_vector(const void* from) {
  if constexpr (Type == MP_F32) return load<F32>(from);
  if constexpr (Type == MP_BF16) return as<F32>(load_widened_u16(from) << 16);
  if constexpr (Type == MP_F16) return load_halves(from);
  if constexpr (Type == MP_I8) return __builtin_convertvector(load_i8_as_i32(from), F32);
}

template <mp_dtype Type>
MP_INLINE Pair load_unscaled(const void* from) {
  if constexpr (is_fp8(Type)) {
    return halves_to_floats(load_fp8_as_halves<Type>(from));
  } else {
    return {load_vector<Type>(from), load_vector<Type>(advance(from, kLanes * size_of(Type)))};
  }
}

template <mp_dtype Type>
MP_INLINE Pair load_values(const void* from) {
  const Pair values = load_unscaled<Type>(from);
  if constexpr (Type != MP_E4M3) return values;
  return {values.low * kDecodeFactor<Type>, values.high * kDecodeFactor<Type>};
}

// Room for kPair elements of any type, for the ragged end of a row.
struct Tail {
  U32 part[2];
};

template <mp_dtype Type>
MP_INLINE Tail load_tail(const void* from, int64_t count) {
  const int64_t bytes = count * size_of(Type);
  if constexpr (Type != MP_F32) return {{load_partial(from, bytes), U32{}}};
  return {
      {load_partial(from, bytes), load_partial(advance(from, kVectorBytes), bytes - kVectorBytes)}};
}

template <mp_dtype Type>
MP_INLINE void store_tail(void* to, const Tail& tail, int64_t count) {
  const int64_t bytes = count * size_of(Type);
  store_partial(to, tail.part[0], bytes);
  if constexpr (Type == MP_F32) {
    store_partial(advance(to, kVectorBytes), tail.part[1], bytes - kVectorBytes);
  }
}

// The result is in the upper 16 bits; the lower ones are left over.
MP_INLINE U32 round_bf16_number(F32 value) {
  const U32 bits = as<U32>(value);
  return bits + 0x7FFF + ((bits >> 16) & 1);
}

// The same for a value that may be NaN.
MP_INLINE U32 round_bf16_bits(F32 value) {
  return magnitude_bits(value) > 0x7F800000 ? as<U32>(value) | 0x400000 : round_bf16_number(value);
}

// Adding `magic` to a magnitude rounds it to the format's grid, subnormals included.
struct Fp8Rounding {
  F32 sum;
  I32 magic;
};

template <mp_dtype Format>
MP_INLINE Fp8Rounding fp8_rounding(F32 scaled) {
  constexpr Fp8Layout kLayout = fp8_layout(Format);
  const I32 clamped = lane_min(magnitude_bits(scaled), as<I32>(splat<F32>(kLayout.max)));
  const I32 exponent = lane_max(clamped & 0x7F800000, splat<I32>(kLayout.min_exponent << 23));
  const I32 magic = exponent + ((23 - kLayout.mantissa_bits) << 23);
  return {as<F32>(clamped) + as<F32>(magic), magic};
}

// Both take the value before scaling too: a finite one saturates even if scaling overflowed.
template <mp_dtype Format>
MP_INLINE F32 round_fp8(F32 scaled, F32 original) {
  const Fp8Rounding rounding = fp8_rounding<Format>(scaled);
  const U32 rounded = as<U32>(rounding.sum - as<F32>(rounding.magic));
  const F32 finite = as<F32>(rounded | (as<U32>(scaled) & 0x80000000));
  // original * 0 is a zero of the same sign, or NaN.
  if constexpr (Format == MP_E4M3) return multiply_add(original, F32{}, finite);
  return magnitude_bits(original) > 0x7F7FFFFF ? original + original : finite;
}

template <mp_dtype Format>
MP_INLINE U32 encode_fp8(F32 scaled, F32 original) {
  constexpr Fp8Layout kLayout = fp8_layout(Format);
  constexpr int kShift = 23 - kLayout.mantissa_bits;
  constexpr int kMinMagic = (kLayout.min_exponent + kShift) << kLayout.mantissa_bits;
  const Fp8Rounding rounding = fp8_rounding<Format>(scaled);
  U32 code =
      as<U32>(as<I32>(rounding.sum) - rounding.magic + (rounding.magic >> kShift) - kMinMagic);
  const I32 magnitude = magnitude_bits(original);
  code = magnitude > 0x7F7FFFFF ? splat<U32>(kLayout.infinity_code) : code;
  if constexpr (kLayout.nan_code != kLayout.infinity_code) {
    code = magnitude > 0x7F800000 ? splat<U32>(kLayout.nan_code) : code;
  }
  return code | ((as<U32>(original) >> 24) & 0x80);
}

template <mp_dtype Format>
MP_INLINE Pair round_values(Pair scaled, Pair original) {
  if constexpr (Format == MP_BF16) {
    return {as<F32>(round_bf16_bits(scaled.low) & 0xFFFF0000),
            as<F32>(round_bf16_bits(scaled.high) & 0xFFFF0000)};
  } else if constexpr (Format == MP_F16) {
    return halves_to_floats(floats_to_halves(scaled));
  } else {
    return {round_fp8<Format>(scaled.low, original.low),
            round_fp8<Format>(scaled.high, original.high)};
  }
}

MP_INLINE void store_upper_halves(void* to, U32 low, U32 high) {
  store(to, narrow_to_u16(low >> 16, high >> 16));
}

MP_INLINE void store_bf16(void* to, Pair values) {
#ifdef MP_CONVERTS_BF16
  // The instruction would flush subnormals.
  if (__builtin_expect(!has_subnormal(values), 1)) return store(to, floats_to_bf16(values));
#else
  if (__builtin_expect(!has_nan(values), 1)) {
    return store_upper_halves(to, round_bf16_number(values.low), round_bf16_number(values.high));
  }
#endif
  store_upper_halves(to, round_bf16_bits(values.low), round_bf16_bits(values.high));
}

// Rounds to Format and stores as Type, which holds every value of Format.
template <mp_dtype Format, mp_dtype Type = Format>
MP_INLINE void store_values(void* to, Pair scaled, Pair original) {
  if constexpr (Type == MP_F32) {
    if constexpr (Format != MP_F32) scaled = round_values<Format>(scaled, original);
    store(to, scaled.low);
    store(advance(to, kVectorBytes), scaled.high);
  } else if constexpr (Format == MP_BF16) {
    store_bf16(to, scaled);
  } else if constexpr (Type == MP_BF16) {
    const Pair rounded = round_values<Format>(scaled, original);
    store_upper_halves(to, as<U32>(rounded.low), as<U32>(rounded.high));
  } else if constexpr (Type == MP_F16) {
    store(to, floats_to_halves(scaled));
  } else {
    store_narrowed_u8(to, encode_fp8<Format>(scaled.low, original.low),
                      encode_fp8<Format>(scaled.high, original.high));
  }
}

}  // namespace
}  // namespace mp
