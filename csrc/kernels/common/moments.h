// The `moments` entry. Codes are bits of the values themselves, so a block's changing top rounds
// nothing again. With a scale, that noise would swamp a second moment's slow decay.
#pragma once

#include "kernels/common/update.h"

namespace mp {
namespace {

constexpr int kLevelShift = 20;

template <bool IsSigned>
constexpr int32_t kTopCode = IsSigned ? 127 : 255;

MP_INLINE I32 moment_bits(F32 value) {
  return lane_min(magnitude_bits(value), splat<I32>(0x7FC00000));
}

template <bool IsSigned>
MP_INLINE void decode_moments(const uint8_t* codes, float top, float* values) {
  const int32_t base = (as<int32_t>(top) >> kLevelShift) - kTopCode<IsSigned>;
  for (int64_t i = 0; i < MP_MOMENT_BLOCK; i += kLanes) {
    const I32 bytes = load_i8_as_i32(codes + i);
    const I32 code = bytes & kTopCode<IsSigned>;
    const U32 bits = as<U32>(code + base) << kLevelShift & as<U32>(code != 0);
    store(values + i, IsSigned ? bits | (as<U32>(bytes) & 0x80000000) : bits);
  }
}

template <bool IsSigned>
MP_INLINE float encode_moments(const float* values, uint32_t noise, uint8_t* codes) {
  I32 peak{};
  for (int64_t i = 0; i < MP_MOMENT_BLOCK; i += kLanes)
    peak = lane_max(peak, moment_bits(load<F32>(values + i)));
  const int32_t top = (max_lanes(peak) + (1 << kLevelShift) - 1) >> kLevelShift;
  const int32_t base = top - kTopCode<IsSigned>;
  const I32 least = splat<I32>(IsSigned ? 0 : base < 0 ? 1 - base : 1);
  const auto encode = [&](int64_t i) MP_INLINE_LAMBDA {
    const F32 value = load<F32>(values + i);
    const I32 bits = moment_bits(value);
    const I32 draw = as<I32>(rounding_noise(noise + static_cast<uint32_t>(i)) << 4);
    const I32 code = lane_max(((bits + draw) >> kLevelShift) - base, least) & (bits != 0);
    return IsSigned ? as<U32>(code) | (as<U32>(value) >> 24 & 0x80) : as<U32>(code);
  };
  for (int64_t i = 0; i < MP_MOMENT_BLOCK; i += kPair)
    store_narrowed_u8(codes + i, encode(i), encode(i + kLanes));
  return as<float>(top << kLevelShift);
}

template <bool IsSigned>
void recode_moments(const mp_moments_args args) {
  for (int64_t block = 0; block < args.blocks; ++block) {
    const int64_t at = block * MP_MOMENT_BLOCK;
    if (args.encodes == 0) {
      decode_moments<IsSigned>(args.codes + at, args.tops[block], args.values + at);
    } else {
      const uint32_t noise = args.noise + static_cast<uint32_t>(at);
      args.tops[block] = encode_moments<IsSigned>(args.values + at, noise, args.codes + at);
    }
  }
}

inline void moments(const mp_moments_args* args) {
  args->is_signed != 0 ? recode_moments<true>(*args) : recode_moments<false>(*args);
}

}  // namespace
}  // namespace mp
