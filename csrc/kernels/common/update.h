// One optimizer step on split or stochastically rounded bf16 weights.
#pragma once

#include "kernels/common/codec.h"

namespace mp {
namespace {

MP_INLINE F32 join_weight(F32 weight, U32 low_bits) {
  const I32 low = as<I32>(low_bits << 16) >> 16;
  const I32 magnitude = magnitude_bits(weight);
  // The user may have written the weight since its low bits were stored.
  const I32 is_stale = (magnitude == 0) | ((magnitude == 0x7F800000) & (low > 0));
  return as<F32>(as<U32>(weight) + as<U32>(low & ~is_stale));
}

// A NaN becomes one that no carry from the lower half can change.
MP_INLINE U32 storable_bits(F32 value) {
  return magnitude_bits(value) > 0x7F800000 ? splat<U32>(0x7FC00000U) : as<U32>(value);
}

MP_INLINE U32 rounding_noise(uint32_t first) {
  U32 x;
  MP_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = lane;
  x = (x + first) * 0x9E3779B1U;
  x = (x ^ (x >> 15)) * 0x85EBCA6BU;
  return ((x ^ (x >> 13)) * 0xC2B2AE35U) >> 16;
}

// Moves the state at `at` on, and returns the new weights.
template <mp_update_rule Rule>
MP_INLINE F32 step_lanes(const mp_update_args& args, int64_t at, F32 weight, F32 gradient) {
  F32 g = gradient * args.sign;
  if (args.decay != 0.0F) g = multiply_add(weight, splat<F32>(args.decay), g);
  weight *= args.shrink;
  if constexpr (Rule == MP_SGD) {
    if (args.mean != nullptr) {
      const F32 mean =
          multiply_add(g, splat<F32>(args.mean_gain), load<F32>(args.mean + at) * args.mean_keep);
      store(args.mean + at, mean);
      g = args.nesterov != 0 ? multiply_add(mean, splat<F32>(args.mean_keep), g) : mean;
    }
    return multiply_add(g, splat<F32>(-args.rate), weight);
  } else if constexpr (Rule == MP_ADAGRAD) {
    const F32 square = multiply_add(g, g, load<F32>(args.square + at));
    store(args.square + at, square);
    return weight - g * args.rate / (square_root(square) + args.epsilon);
  } else {
    F32 mean = load<F32>(args.mean + at);
    mean = multiply_add(g - mean, splat<F32>(args.mean_gain), mean);
    store(args.mean + at, mean);
    F32 square =
        multiply_add(g * args.square_gain, g, load<F32>(args.square + at) * args.square_keep);
    store(args.square + at, square);
    if (args.peak != nullptr) {
      square = lane_max(load<F32>(args.peak + at), square);
      store(args.peak + at, square);
    }
    const F32 divisor =
        multiply_add(square_root(square), splat<F32>(args.root_scale), splat<F32>(args.epsilon));
    return weight - mean * args.rate / divisor;
  }
}

// A step has too many instructions for the CPU to reach the next cache misses on its own.
template <class T>
MP_INLINE void fetch_ahead(const T* array, int64_t at) {
  constexpr int64_t kAhead = 512;
  if (array == nullptr) return;
  MP_UNROLL
  for (uint64_t byte = 0; byte < kPair * sizeof(T); byte += 64) {
    __builtin_prefetch(advance(array + at + kAhead, static_cast<int64_t>(byte)));
  }
}

// `args` is a copy, so that no store can seem to change it. Its count is a multiple of kPair.
template <mp_update_rule Rule>
void update_pairs(const mp_update_args args) {
  for (int64_t at = 0; at < args.count; at += kPair) {
    fetch_ahead(args.weight, at);
    fetch_ahead(args.low, at);
    if (args.gradient_type == MP_F32) {
      fetch_ahead(static_cast<const float*>(args.gradient), at);
    } else {
      fetch_ahead(static_cast<const uint16_t*>(args.gradient), at);
    }
    fetch_ahead(args.mean, at);
    fetch_ahead(args.square, at);
    const Pair gradient = args.gradient_type == MP_F32
                              ? load_values<MP_F32>(advance(args.gradient, 4 * at))
                              : load_values<MP_BF16>(advance(args.gradient, 2 * at));
    Pair weight = load_values<MP_BF16>(args.weight + at);
    if (args.low != nullptr) {
      weight = {join_weight(weight.low, load_widened_u16(args.low + at)),
                join_weight(weight.high, load_widened_u16(args.low + at + kLanes))};
    }
    const U32 first = storable_bits(step_lanes<Rule>(args, at, weight.low, gradient.low));
    const U32 last = storable_bits(step_lanes<Rule>(args, at + kLanes, weight.high, gradient.high));
    if (args.low != nullptr) {
      store(args.low + at, narrow_to_u16(first & 0xFFFF, last & 0xFFFF));
      store_upper_halves(args.weight + at, first + 0x8000, last + 0x8000);
    } else {
      const uint32_t noise = args.noise + static_cast<uint32_t>(at);
      store_upper_halves(args.weight + at, first + rounding_noise(noise),
                         last + rounding_noise(noise + kLanes));
    }
  }
}

// The ragged end of an array, in a padded copy that is written back when it goes out of scope.
template <class T>
class PaddedEnd {
 public:
  PaddedEnd(T* array, int64_t first, int64_t count)
      : end_(array == nullptr ? nullptr : array + first), bytes_(count * sizeof(T)) {
    if (end_ != nullptr) __builtin_memcpy(copy_, end_, bytes_);
  }
  ~PaddedEnd() {
    if (end_ != nullptr) __builtin_memcpy(end_, copy_, bytes_);
  }
  PaddedEnd(const PaddedEnd&) = delete;
  PaddedEnd& operator=(const PaddedEnd&) = delete;

  T* data() { return end_ == nullptr ? nullptr : copy_; }

 private:
  T* end_;
  uint64_t bytes_;
  T copy_[kPair] = {};
};

inline void update(const mp_update_args* given) {
  const auto run = given->rule == MP_SGD       ? update_pairs<MP_SGD>
                   : given->rule == MP_ADAGRAD ? update_pairs<MP_ADAGRAD>
                                               : update_pairs<MP_ADAM>;
  const int64_t rest = given->count % kPair;
  const int64_t whole = given->count - rest;
  mp_update_args args = *given;
  args.count = whole;
  run(args);
  if (rest == 0) return;

  const int64_t gradient_bytes = size_of(args.gradient_type);
  float gradient[kPair] = {};
  __builtin_memcpy(gradient, advance(args.gradient, whole * gradient_bytes), rest * gradient_bytes);
  PaddedEnd<uint16_t> weight(args.weight, whole, rest);
  PaddedEnd<int16_t> low(args.low, whole, rest);
  PaddedEnd<float> mean(args.mean, whole, rest);
  PaddedEnd<float> square(args.square, whole, rest);
  PaddedEnd<float> peak(args.peak, whole, rest);
  args.weight = weight.data();
  args.low = low.data();
  args.gradient = gradient;
  args.mean = mean.data();
  args.square = square.data();
  args.peak = peak.data();
  args.noise += static_cast<uint32_t>(whole);
  args.count = kPair;
  run(args);
}

}  // namespace
}  // namespace mp
