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

MP_INLINE void cap_scores(float* scores, int64_t end, float scale, float cap) {
  for (int64_t col = 0; col < end; col += kLanes) {
    const Several<1> scaled{{load<F32>(scores + col) * (scale / cap)}};
    store(scores + col, hyperbolic_tangent(scaled).of[0]);
  }
}

// Turns a row's scores into logits. Returns the largest that is not NaN.
template <mp_dtype Mask>
MP_INLINE float take_logits(const mp_softmax_args& args, const mp_softmax_row& query,
                            float* scores) {
  const void* const mask = query.mask;
  const int64_t end = query.end;
  if (args.cap != 0.0F) cap_scores(scores, end, args.scale, args.cap);
  const float scale = args.cap != 0.0F ? args.cap : args.scale;
  const auto logits_at = [&](int64_t col)
                             MP_INLINE_LAMBDA { return load<F32>(scores + col) * scale; };
  const auto take = [&](int64_t col, bool is_masked) MP_INLINE_LAMBDA {
    F32 logits = logits_at(col);
    if (is_masked) logits = apply_mask<Mask>(logits, advance(mask, col * size_of(Mask)));
    store(scores + col, logits);
    return logits;
  };
  F32 peaks = splat<F32>(query.peak);
  int64_t col = 0;
  const auto take_whole = [&](bool is_masked) MP_INLINE_LAMBDA {
    F32 others = peaks;
    for (; col + kPair <= end; col += kPair) {
      peaks = lane_max(take(col, is_masked), peaks);
      others = lane_max(take(col + kLanes, is_masked), others);
    }
    peaks = lane_max(others, peaks);
  };
  mask != nullptr ? take_whole(true) : take_whole(false);
  for (; col < end; col += kLanes) {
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
    store(factors, exp_of_negative(load_several<1>(factors)).of[0]);
    for (int64_t i = 0; i < rows; ++i) {
      float* const scores = args.scores + (first + i) * args.stride;
      const F32 shift = splat<F32>(shifts[i]);
      F32 totals{};
      int64_t col = 0;
      const auto weigh = [&](auto logits) MP_INLINE_LAMBDA {
        const auto weights =
            exp_of_negative(each([&](F32 logit) { return logit - shift; }, logits));
        store_several(scores + col, weights);
        MP_UNROLL
        for (const F32 weight : weights.of) totals += weight;
      };
      const int64_t end = queries[i].end;
      for (; col + (kInterleaved - 1) * kLanes < end; col += kInterleaved * kLanes) {
        weigh(load_several<kInterleaved>(scores + col));
      }
      for (; col < end; col += kLanes) weigh(load_several<1>(scores + col));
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
