// `normalize`, which is what LayerNorm and RMSNorm do before their weight, and its gradient.
#pragma once

#include "kernels/common/vector.h"

namespace mp {
namespace {

// The mean of x - shift, or of its square.
template <bool Squares>
MP_INLINE float mean_of(const float* row, int64_t cols, float shift) {
  const auto add = [](F32 sum, F32 x)
                       MP_INLINE_LAMBDA { return Squares ? multiply_add(x, x, sum) : sum + x; };
  constexpr int64_t kChains = 4;
  F32 sums[kChains] = {};
  int64_t col = 0;
  for (; col + kChains * kLanes <= cols; col += kChains * kLanes) {
    MP_UNROLL
    for (int64_t i = 0; i < kChains; ++i)
      sums[i] = add(sums[i], load<F32>(row + col + i * kLanes) - shift);
  }
  for (; col < cols; col += kLanes) {
    const F32 x = as<F32>(load_partial(row + col, 4 * (cols - col))) - shift;
    sums[0] = add(sums[0], lane_numbers() < static_cast<int32_t>(cols - col) ? x : F32{});
  }
  return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3])) / static_cast<float>(cols);
}

inline void normalize(const mp_normalize_args* given) {
  const mp_normalize_args args = *given;
  for (int64_t row = 0; row < args.rows; ++row) {
    const float* const from = args.src + row * args.src_stride;
    float* const to = args.dst + row * args.dst_stride;
    // Summed from the first value on, so that equal values have just that mean.
    const float mean =
        args.centres != 0 ? from[0] + mean_of<false>(from, args.cols, from[0]) : 0.0F;
    const float factor =
        1.0F / __builtin_sqrtf(mean_of<true>(from, args.cols, mean) + args.epsilon);
    if (args.factors != nullptr) args.factors[row] = factor;
    int64_t col = 0;
    for (; col + kLanes <= args.cols; col += kLanes)
      store(to + col, (load<F32>(from + col) - mean) * factor);
    if (const int64_t bytes = 4 * (args.cols - col); bytes > 0) {
      store_partial(to + col, as<U32>((as<F32>(load_partial(from + col, bytes)) - mean) * factor),
                    bytes);
    }
  }
}

inline void normalize_gradient(const mp_normalize_gradient_args* given) {
  const mp_normalize_gradient_args args = *given;
  const float share = 1.0F / static_cast<float>(args.cols);
  for (int64_t row = 0; row < args.rows; ++row) {
    float* const gradient = args.gradient + row * args.stride;
    const float* const normalized = args.normalized + row * args.stride;
    F32 sum{};
    F32 along{};
    for (int64_t col = 0; col < args.cols; col += kLanes) {
      const F32 g = load<F32>(gradient + col);
      const F32 y = load<F32>(normalized + col);
      store(args.weight_totals + col, multiply_add(g, y, load<F32>(args.weight_totals + col)));
      store(args.bias_totals + col, g + load<F32>(args.bias_totals + col));
      const F32 h = g * load<F32>(args.weight + col);
      store(gradient + col, h);
      sum += h;
      along += h * y;
    }
    const float mean = args.centres != 0 ? sum_lanes(sum) * share : 0.0F;
    const float slope = sum_lanes(along) * share;
    const float factor = args.factors[row];
    for (int64_t col = 0; col < args.cols; col += kLanes) {
      const F32 value = load<F32>(gradient + col) - load<F32>(normalized + col) * slope - mean;
      store_partial(gradient + col, as<U32>(value * factor), 4 * (args.cols - col));
    }
  }
}

}  // namespace
}  // namespace mp
