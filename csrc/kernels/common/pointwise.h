// The `pointwise` entry: arithmetic and activations, on a few rows that lie in the L1 cache.
#pragma once

#include "kernels/common/exponential.h"

namespace mp {
namespace {

template <mp_function Function>
MP_INLINE F32 arithmetic(F32 a, F32 b) {
  if constexpr (Function == MP_ADD) return a + b;
  if constexpr (Function == MP_SUBTRACT) return a - b;
  if constexpr (Function == MP_MULTIPLY) return a * b;
  if constexpr (Function == MP_DIVIDE) return a / b;
  if constexpr (Function == MP_MAXIMUM) return lane_max(b, a);
  if constexpr (Function == MP_MINIMUM) return lane_min(b, a);
  return 1.0F / square_root(a);
}

// The slope of x * sigmoid(u), given x times the slope of u. The sigmoid's own slope is even, and
// is taken on the side where nothing cancels.
template <int N>
MP_INLINE Several<N> gated_slope(const Several<N>& u, const Several<N>& rise) {
  const auto slope = [](F32 at, F32 small, F32 gain) {
    const F32 large = 1.0F / (small + 1.0F);
    const F32 bend = small == 0.0F ? F32{} : gain * small * large * large;
    return (at < 0.0F ? small * large : large) + bend;
  };
  return each(slope, u, exp_of_negative(each([](F32 at) { return negative_magnitude(at); }, u)),
              rise);
}

template <mp_function Function, int N>
MP_INLINE Several<N> evaluate(const Several<N>& a, const Several<N>& b) {
  if constexpr (Function == MP_SIGMOID) return sigmoid(a);
  if constexpr (Function == MP_TANH) return hyperbolic_tangent(a);
  if constexpr (Function == MP_SILU) return times(a, sigmoid(a));
  if constexpr (Function == MP_GELU) return times(a, normal_cdf(a, bell_curve(a)));
  // 1 + tanh(u) is 2 sigmoid(2u).
  if constexpr (Function == MP_GELU_TANH)
    return times(a, sigmoid(times(a, polynomial(times(a, a), 0.0713548163F, 1.59576912F))));
  if constexpr (Function == MP_SILU_SLOPE) return gated_slope(a, a);
  if constexpr (Function == MP_GELU_SLOPE) {
    const auto density = bell_curve(a);
    return each([](F32 at, F32 bell, F32 cdf) { return cdf + at * bell * 0.398942280F; }, a,
                density, normal_cdf(a, density));
  }
  if constexpr (Function == MP_GELU_TANH_SLOPE) {
    const auto square = times(a, a);
    return gated_slope(times(a, polynomial(square, 0.0713548163F, 1.59576912F)),
                       times(a, polynomial(square, 3 * 0.0713548163F, 1.59576912F)));
  }
  return each([](F32 x, F32 y) { return arithmetic<Function>(x, y); }, a, b);
}

template <mp_function Function, bool Steps>
void map_rows(const mp_pointwise_args args) {
  constexpr int64_t kStep = kInterleaved * kLanes;
  for (int64_t row = 0; row < args.rows; ++row) {
    const float* const a = args.a + row * args.a_stride;
    const float* const b = Function < MP_RSQRT ? args.b + row * args.b_stride : a;
    float* const to = args.dst + row * args.dst_stride;
    const F32 same = splat<F32>(*b);
    int64_t col = 0;
    for (; col + kStep <= args.cols; col += kStep) {
      const auto values = load_several<kInterleaved>(a + col);
      const auto others =
          Steps ? load_several<kInterleaved>(b + col) : each([&](F32) { return same; }, values);
      store_several(to + col, evaluate<Function>(values, others));
    }
    for (; col < args.cols; col += kLanes) {
      const int64_t bytes = 4 * (args.cols - col);
      const Several<1> values{{as<F32>(load_partial(a + col, bytes))}};
      const Several<1> others{{Steps ? as<F32>(load_partial(b + col, bytes)) : same}};
      store_partial(to + col, as<U32>(evaluate<Function>(values, others).of[0]), bytes);
    }
  }
}

template <int Index = 0>
MP_INLINE void map_function(const mp_pointwise_args& args) {
  constexpr auto kFunction = static_cast<mp_function>(Index);
  if constexpr (kFunction < MP_GELU_TANH_SLOPE) {
    if (args.function != kFunction) return map_function<Index + 1>(args);
  }
  if constexpr (kFunction < MP_RSQRT) {
    if (args.b_step != 0) return map_rows<kFunction, true>(args);
  }
  map_rows<kFunction, false>(args);
}

inline void pointwise(const mp_pointwise_args* args) { map_function(*args); }

}  // namespace
}  // namespace mp
