// One optimizer step on split or stochastically rounded bf16 weights.
#pragma once

#include "kernels/common/codec.h"

namespace mp {
namespace {

MP_INLINE F32 join_weight(F32 weight, U32 low_bits) {
  const I32 low = as<I32>(low_bits << 16) >> 16;
  const I32 magnitude = magnitude_bits(weight);
  // The user may have written a zero or an infinity since the low bits were stored.
  const I32 usable = lane_min(low, magnitude ^ 0x7F800000) & (magnitude != 0);
  return as<F32>(as<U32>(weight) + as<U32>(usable));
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
MP_INLINE void fetch_ahead(const T* pair) {
  constexpr int64_t kAhead = 512;
  MP_UNROLL
  for (uint64_t byte = 0; byte < kPair * sizeof(T); byte += 64) {
    __builtin_prefetch(advance(pair + kAhead, static_cast<int64_t>(byte)));
  }
}

MP_INLINE void read_weights(const uint16_t* weight, const int16_t* low, int64_t count, float* to) {
  for (int64_t at = 0; at < count; at += kPair) {
    fetch_ahead(weight + at);
    Pair values = load_values<MP_BF16>(weight + at);
    if (low != nullptr) {
      fetch_ahead(low + at);
      values = {join_weight(values.low, load_widened_u16(low + at)),
                join_weight(values.high, load_widened_u16(low + at + kLanes))};
    }
    store_values<MP_F32>(to + at, values, values);
  }
}

MP_INLINE void write_weights(const float* from, int64_t count, uint16_t* weight, int16_t* low,
                             uint32_t noise) {
  for (int64_t at = 0; at < count; at += kPair, noise += kPair) {
    const U32 first = storable_bits(load<F32>(from + at));
    const U32 last = storable_bits(load<F32>(from + at + kLanes));
    if (low != nullptr) {
      store(low + at, narrow_to_u16(first & 0xFFFF, last & 0xFFFF));
      store_upper_halves(weight + at, first + 0x8000, last + 0x8000);
    } else {
      store_upper_halves(weight + at, first + rounding_noise(noise),
                         last + rounding_noise(noise + kLanes));
    }
  }
}

// `args` is a copy, so that no store can seem to change it. Its count is a multiple of kPair.
// Three short loops over a block keep their constants in registers, which one loop cannot.
template <mp_update_rule Rule, class Gradient>
void update_pairs(const mp_update_args args) {
  constexpr int64_t kBlock = 128;
  constexpr mp_dtype kGradientType = sizeof(Gradient) == 4 ? MP_F32 : MP_BF16;
  const auto* gradients = static_cast<const Gradient*>(args.gradient);
  alignas(64) float weights[kBlock];
  for (int64_t first = 0; first < args.count; first += kBlock) {
    const int64_t count = min(kBlock, args.count - first);
    int16_t* low = args.low == nullptr ? nullptr : args.low + first;
    read_weights(args.weight + first, low, count, weights);
    for (int64_t i = 0, at = first; i < count; i += kPair, at += kPair) {
      fetch_ahead(gradients + at);
      if (Rule == MP_ADAM || args.mean != nullptr) fetch_ahead(args.mean + at);
      if (Rule != MP_SGD) fetch_ahead(args.square + at);
      const Pair gradient = load_values<kGradientType>(gradients + at);
      const Pair weight = load_values<MP_F32>(weights + i);
      store(weights + i, step_lanes<Rule>(args, at, weight.low, gradient.low));
      store(weights + i + kLanes, step_lanes<Rule>(args, at + kLanes, weight.high, gradient.high));
    }
    write_weights(weights, count, args.weight + first, low,
                  args.noise + static_cast<uint32_t>(first));
  }
}

template <class Gradient>
auto update_for(mp_update_rule rule) -> void (*)(mp_update_args) {
  if (rule == MP_SGD) return update_pairs<MP_SGD, Gradient>;
  return rule == MP_ADAGRAD ? update_pairs<MP_ADAGRAD, Gradient> : update_pairs<MP_ADAM, Gradient>;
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
  const auto run = given->gradient_type == MP_F32 ? update_for<float>(given->rule)
                                                  : update_for<uint16_t>(given->rule);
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
