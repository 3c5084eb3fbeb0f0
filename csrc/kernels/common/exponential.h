// exp, and the functions that are made of it. All of them keep a NaN.
//
// They work on several vectors, step by step. One alone is a chain of dependent instructions so
// long that a core's scheduler fills up before it reaches the next.
#pragma once

#include "kernels/common/vector.h"

namespace mp {
namespace {

constexpr int kInterleaved = 4;

template <int N>
struct Several {
  F32 of[N];
};

// Compilers would otherwise finish one vector before they begin the next.
MP_INLINE F32 keep_order(F32 value) {
#if defined(__AVX2__) && !defined(MP_EMULATED)
  asm volatile("" : "+v"(value));
#endif
  return value;
}

// One step on each vector.
template <int N, class Step, class... More>
MP_INLINE Several<N> each(Step step, const Several<N>& first, const More&... more) {
  Several<N> result;
  MP_UNROLL
  for (int i = 0; i < N; ++i) result.of[i] = keep_order(step(first.of[i], more.of[i]...));
  return result;
}

template <int N>
MP_INLINE Several<N> load_several(const float* from) {
  Several<N> values;
  MP_UNROLL
  for (int i = 0; i < N; ++i) values.of[i] = load<F32>(from + i * kLanes);
  return values;
}

template <int N>
MP_INLINE void store_several(float* to, const Several<N>& values) {
  MP_UNROLL
  for (int i = 0; i < N; ++i) store(to + i * kLanes, values.of[i]);
}

template <int N>
MP_INLINE Several<N> times(const Several<N>& a, const Several<N>& b) {
  return each([](F32 x, F32 y) { return x * y; }, a, b);
}

// The coefficients start with that of the highest power.
template <int N, class... Rest>
MP_INLINE Several<N> polynomial(const Several<N>& x, float first, float second, Rest... rest) {
  auto value =
      each([&](F32 at) { return multiply_add(splat<F32>(first), at, splat<F32>(second)); }, x);
  [[maybe_unused]] const auto step = [&](float term) MP_INLINE_LAMBDA {
    value =
        each([&](F32 sum, F32 at) { return multiply_add(sum, at, splat<F32>(term)); }, value, x);
  };
  (step(rest), ...);
  return value;
}

// For x of at most 0. Results under 2^-100 are 0, so later products meet no slow subnormals.
template <int N>
MP_INLINE Several<N> exp_of_negative(const Several<N>& x) {
  constexpr float kMagic = 0x1.8p23F + 127;  // adding it leaves the biased exponent in the low bits
  const auto biased = polynomial(x, 1.44269504F, kMagic);
  const auto exponent = each([](F32 sum) { return sum - kMagic; }, biased);
  // ln 2 in two parts, of which the first has so few bits that its product is exact.
  auto rest = x;
  constexpr float kParts[] = {-0.693359375F, 2.12194440e-4F};
  MP_UNROLL
  for (const float part : kParts) {
    rest = each([&](F32 count, F32 sum) { return multiply_add(count, splat<F32>(part), sum); },
                exponent, rest);
  }
  const auto value =
      polynomial(rest, 8.29031e-3F, 4.18979e-2F, 0.16667636F, 0.49999148F, 0.99999970F, 1.0F);
  const auto scale = [](F32 at, F32 fraction, F32 bits) {
    return at < -69.3F ? F32{} : fraction * as<F32>(as<U32>(bits) << 23);
  };
  return each(scale, x, value, biased);
}

MP_INLINE F32 negative_magnitude(F32 x) { return as<F32>(as<U32>(x) | 0x80000000); }

template <int N>
MP_INLINE Several<N> sigmoid(const Several<N>& x) {
  return each(
      [](F32 at, F32 small) { return (at < 0.0F ? small : splat<F32>(1.0F)) / (small + 1.0F); }, x,
      exp_of_negative(each([](F32 at) { return negative_magnitude(at); }, x)));
}

template <int N>
MP_INLINE Several<N> hyperbolic_tangent(const Several<N>& x) {
  const auto small = exp_of_negative(each([](F32 at) { return 2.0F * negative_magnitude(at); }, x));
  // The difference below cancels near 0.
  const auto series = polynomial(times(x, x), -17 / 315.0F, 2 / 15.0F, -1 / 3.0F, 1.0F);
  const auto choose = [](F32 at, F32 power, F32 near) {
    const F32 far = as<F32>(as<U32>((1.0F - power) / (1.0F + power)) | (as<U32>(at) & 0x80000000));
    return at * at < 0.04F ? at * near : far;
  };
  return each(choose, x, small, series);
}

template <int N>
MP_INLINE Several<N> bell_curve(const Several<N>& x) {
  return exp_of_negative(each([](F32 at) { return at * at * -0.5F; }, x));
}

// The normal distribution's function, by formula 7.1.26 of Abramowitz and Stegun.
template <int N>
MP_INLINE Several<N> normal_cdf(const Several<N>& x, const Several<N>& bell) {
  const auto t = each(
      [](F32 at) {
        return 1.0F /
               multiply_add(negative_magnitude(at), splat<F32>(-0.23164189F), splat<F32>(1.0F));
      },
      x);
  const auto series =
      polynomial(t, 0.5307027145F, -0.7265760135F, 0.7107068705F, -0.142248368F, 0.127414796F);
  return each([](F32 at, F32 tail) { return at < 0.0F ? tail : 1.0F - tail; }, x,
              times(times(t, series), bell));
}

}  // namespace
}  // namespace mp
