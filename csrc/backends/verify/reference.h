// The formats in plain scalar code, which shares nothing with the kernels.
#pragma once

#include <cstdint>

#include "mixprec/kernels.h"

namespace mp::reference {

constexpr mp_dtype kTypes[] = {MP_F32, MP_BF16, MP_F16, MP_E4M3, MP_E5M2};

const char* name(mp_dtype type);

double power_of_two(int exponent);

// The distance between the type's values near `value`.
double spacing(mp_dtype type, double value);

// To nearest even. Overflow gives infinity, or the largest value in fp8, where only an infinite
// `value` gives infinity (NaN in E4M3).
float round(mp_dtype type, double value);

float decode(mp_dtype type, uint32_t code);

// `value` must be one of the type's.
uint32_t encode(mp_dtype type, float value);

// h(x) >> 16, with the h of mp_update_args.
uint32_t noise(uint32_t x);

}  // namespace mp::reference
