// The `dropout` entry. A value's fate is a hash of its place, so no state passes between calls.
#pragma once

#include "kernels/common/vector.h"

namespace mp {
namespace {

inline void dropout(const mp_dropout_args* given) {
  const mp_dropout_args args = *given;
  constexpr uint32_t kFirstFactor = 0x9E3779B1U;
  U32 places = (as<U32>(lane_numbers()) + (args.first + args.key[0])) * kFirstFactor;
  const auto next_gains = [&]() MP_INLINE_LAMBDA {
    U32 x = ((places ^ places >> 15) + args.key[1]) * 0x85EBCA6BU;
    x = (x ^ x >> 13) * 0xC2B2AE35U;
    places += static_cast<uint32_t>(kLanes) * kFirstFactor;
    return as<I32>(x >> 8) < static_cast<int32_t>(args.threshold) ? F32{} : splat<F32>(args.gain);
  };
  int64_t at = 0;
  for (; at + kLanes <= args.count; at += kLanes) {
    store(args.values + at, load<F32>(args.values + at) * next_gains());
  }
  if (const int64_t bytes = 4 * (args.count - at); bytes > 0) {
    const F32 rest = as<F32>(load_partial(args.values + at, bytes));
    store_partial(args.values + at, as<U32>(rest * next_gains()), bytes);
  }
}

}  // namespace
}  // namespace mp
