// The storage formats. Everything here has internal linkage, so kernel files may include it.
#pragma once

#include "mixprec/kernels.h"

namespace mp {

static constexpr bool is_fp8(mp_dtype type) { return type == MP_E4M3 || type == MP_E5M2; }

static constexpr int64_t size_of(mp_dtype type) {
  if (type == MP_F32 || type == MP_I32) return 4;
  return is_fp8(type) || type == MP_I8 ? 1 : 2;
}

// Calls body(zero) with the unsigned type of that many bytes, for code that only moves values.
template <class Body>
static inline void with_unsigned(int64_t bytes, Body body) {
  if (bytes == 1) return body(uint8_t{});
  if (bytes == 2) return body(uint16_t{});
  body(uint32_t{});
}

struct Fp8Layout {
  int mantissa_bits;
  int min_exponent;  // of the least normal value, with fp32's bias
  float max;
  uint32_t infinity_code;  // E4M3 has no infinity: NaN keeps an overflow visible
  uint32_t nan_code;
};

static constexpr Fp8Layout fp8_layout(mp_dtype type) {
  return type == MP_E4M3 ? Fp8Layout{3, 121, 448.0F, 0x7F, 0x7F}
                         : Fp8Layout{2, 113, 57344.0F, 0x7C, 0x7E};
}

// Whether every value of `narrow` is a value of `wide`.
static constexpr bool holds(mp_dtype wide, mp_dtype narrow) {
  return wide == narrow || wide == MP_F32 || (size_of(narrow) == 1 && size_of(wide) > 1);
}

}  // namespace mp
