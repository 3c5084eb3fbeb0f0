// exp, and the functions that are made of it. All of them keep a NaN.
#pragma once

#include "kernels/common/vector.h"

namespace mp {
namespace {

// The coefficients start with that of the highest power.
template <class... Rest>
MP_INLINE F32 polynomial(F32 x, float first, Rest... rest) {
  F32 value = splat<F32>(first);
  ((value = multiply_add(value, x, splat<F32>(rest))), ...);
  return value;
}

// For x of at most 0. Results under 2^-100 are 0, so later products meet no slow subnormals.
MP_INLINE F32 exp_of_negative(F32 x) {
  constexpr float kMagic = 0x1.8p23F + 127;  // adding it leaves the biased exponent in the low bits
  const F32 biased = multiply_add(x, splat<F32>(1.44269504F), splat<F32>(kMagic));
  const F32 exponent = biased - kMagic;
  // ln 2 in two parts, of which the first has so few bits that its product is exact.
  F32 rest = multiply_add(exponent, splat<F32>(-0.693359375F), x);
  rest = multiply_add(exponent, splat<F32>(2.12194440e-4F), rest);
  const F32 power = as<F32>(as<U32>(biased) << 23);
  const F32 value =
      polynomial(rest, 8.29031e-3F, 4.18979e-2F, 0.16667636F, 0.49999148F, 0.99999970F, 1.0F);
  return x < -69.3F ? F32{} : value * power;
}

MP_INLINE F32 negative_magnitude(F32 x) { return as<F32>(as<U32>(x) | 0x80000000); }

MP_INLINE F32 sigmoid(F32 x) {
  const F32 small = exp_of_negative(negative_magnitude(x));
  return (x < 0.0F ? small : splat<F32>(1.0F)) / (small + 1.0F);
}

MP_INLINE F32 hyperbolic_tangent(F32 x) {
  const F32 small = exp_of_negative(2.0F * negative_magnitude(x));
  const F32 far = as<F32>(as<U32>((1.0F - small) / (1.0F + small)) | (as<U32>(x) & 0x80000000));
  // The difference above cancels near 0.
  const F32 square = x * x;
  return square < 0.04F ? x * polynomial(square, -17 / 315.0F, 2 / 15.0F, -1 / 3.0F, 1.0F) : far;
}

// The normal distribution's function, by formula 7.1.26 of Abramowitz and Stegun.
MP_INLINE F32 normal_cdf(F32 x) {
  const F32 t =
      1.0F / multiply_add(negative_magnitude(x), splat<F32>(-0.23164189F), splat<F32>(1.0F));
  const F32 tail =
      t * polynomial(t, 0.5307027145F, -0.7265760135F, 0.7107068705F, -0.142248368F, 0.127414796F) *
      exp_of_negative(x * x * -0.5F);
  return x < 0.0F ? tail : 1.0F - tail;
}

}  // namespace
}  // namespace mp
