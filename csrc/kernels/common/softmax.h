// The `softmax` entry: the step between attention's two products.
#pragma once

#include "kernels/common/codec.h"
#include "kernels/common/exponential.h"

namespace mp {
namespace {

constexpr float kHidden = -__builtin_inff();

template <mp_dtype Mask>
MP_INLINE F32 apply_mask(F32 logits, const void* from) {
  if constexpr (Mask == MP_I8) return load_i8_as_i32(from) != 0 ? logits : splat<F32>(kHidden);
  return logits + load_vector<Mask>(from);
}

// Turns a row's scores into logits. Returns the largest that is not NaN.
template <mp_dtype Mask>
MP_INLINE float take_logits(const mp_softmax_args& args, const mp_softmax_row& query,
                            float* scores) {
  const void* const mask = query.mask;
  const float scale = args.cap != 0.0F ? args.scale / args.cap : args.scale;
  const auto logits_at = [&](int64_t col) MP_INLINE_LAMBDA {
    const F32 scaled = load<F32>(scores + col) * scale;
    return args.cap != 0.0F ? hyperbolic_tangent(scaled) * args.cap : scaled;
  };
  F32 peaks = splat<F32>(query.peak);
  const int64_t end = query.end;
  int64_t col = 0;
  for (; col + kLanes <= end; col += kLanes) {
    F32 logits = logits_at(col);
    if (mask != nullptr) logits = apply_mask<Mask>(logits, advance(mask, col * size_of(Mask)));
    peaks = lane_max(logits, peaks);
    store(scores + col, logits);
  }
  if (col < end) {
    F32 logits = logits_at(col);
    if (mask != nullptr) {
      const U32 rest =
          load_partial(advance(mask, col * size_of(Mask)), (end - col) * size_of(Mask));
      logits = apply_mask<Mask>(logits, &rest);
    }
    logits = lane_numbers() < static_cast<int32_t>(end - col) ? logits : splat<F32>(kHidden);
    peaks = lane_max(logits, peaks);
    store(scores + col, logits);
  }
  return reduce<float>(peaks, [](auto a, auto b) { return lane_max(a, b); });
}

template <mp_dtype Mask>
void softmax_rows(const mp_softmax_args args) {
  // All peaks come first, so that the long chains of their reductions overlap.
  constexpr int64_t kGroup = kLanes;
  for (int64_t first = 0; first < args.rows; first += kGroup) {
    const int64_t rows = min(kGroup, args.rows - first);
    mp_softmax_row* const queries = args.queries + first;
    float shifts[kGroup] = {};
    float factors[kGroup] = {};
    for (int64_t i = 0; i < rows; ++i) {
      const float peak =
          take_logits<Mask>(args, queries[i], args.scores + (first + i) * args.stride);
      shifts[i] = peak == kHidden ? 0.0F : peak;
      factors[i] = queries[i].peak - shifts[i];
      queries[i].peak = peak;
    }
    store(factors, exp_of_negative(load<F32>(factors)));
    for (int64_t i = 0; i < rows; ++i) {
      float* const scores = args.scores + (first + i) * args.stride;
      const F32 shift = splat<F32>(shifts[i]);
      F32 totals{};
      int64_t col = 0;
      for (const int64_t end = queries[i].end; col < end; col += kLanes) {
        const F32 weights = exp_of_negative(load<F32>(scores + col) - shift);
        totals += weights;
        store(scores + col, weights);
      }
      for (; col < round_up(args.cols, 32); col += kLanes) store(scores + col, F32{});
      queries[i].total = queries[i].total * factors[i] + sum_lanes(totals);
      float* const sums = args.sums + (first + i) * args.sums_stride;
      const F32 factor = splat<F32>(factors[i]);
      for (col = 0; col < args.sums_cols; col += kLanes)
        store(sums + col, load<F32>(sums + col) * factor);
    }
  }
}

inline void softmax(const mp_softmax_args* args) {
  with_type_or_int8(args->mask_type, [&](auto mask) {
    if constexpr (!is_fp8(decltype(mask)::kType)) softmax_rows<decltype(mask)::kType>(*args);
  });
}

}  // namespace
}  // namespace mp
