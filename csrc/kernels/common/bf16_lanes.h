// bf16 values as they lie in memory, 16 bits to a lane. Work on them takes half the steps that
// widened values would, as long as they are finite.
#pragma once

#include "kernels/common/vector.h"

namespace mp {
namespace {

constexpr int32_t kBf16Infinity = 0x7F80;

MP_INLINE I16 bf16_magnitudes(U32 words) { return as<I16>(words) & 0x7FFF; }

MP_INLINE float bf16_value(int32_t bits) { return as<float>(bits << 16); }

// Calls visit(their place, kPair values, how many are real) along a run. Zeros pad the last.
template <class Visit>
MP_INLINE void for_each_bf16(const char* from, int64_t count, Visit visit) {
  int64_t i = 0;
  for (; i + kPair <= count; i += kPair) visit(i, load<U32>(from + 2 * i), kPair);
  if (i < count) visit(i, load_partial(from + 2 * i, 2 * (count - i)), count - i);
}

MP_INLINE void store_bf16_words(char* to, U32 words, int64_t count) {
  count == kPair ? store(to, words) : store_partial(to, words, 2 * count);
}

// Rounds to as many bits as the fp8 format has, and to no finer a step than values of the size
// `least` have. Each value must be under 2^100 in magnitude. Zeros lose their sign.
template <mp_dtype Format>
MP_INLINE F32 round_to_grid(F32 values, F32 least) {
  // 1.5 times a power of two, so that either sign leaves the sum's exponent as it is.
  constexpr int32_t kMagic = ((23 - fp8_layout(Format).mantissa_bits) << 23) + (1 << 22);
  const F32 magic = as<F32>(lane_max(as<I32>(values) & 0x7F800000, as<I32>(least)) + kMagic);
  return values + magic - magic;
}

// The values, which fit bf16, in the places and with the signs of `original`.
MP_INLINE U32 join_bf16(Pair values, U32 original) {
  return as<U32>(values.low) >> 16 | as<U32>(values.high) | (original & 0x80008000);
}

}  // namespace
}  // namespace mp
