// The `round_i8` entry: activations to 8-bit codes.
//
// Scales that it chooses keep the sum of each pair of codes within 128. vpmaddubsw then cannot
// saturate on any weights, at the price of half a bit where 7-bit codes would cost a whole one.
#pragma once

#include "kernels/common/codec.h"

namespace mp {
namespace {

constexpr int64_t kGroupPairs = MP_INT8_GROUP / kPair;
constexpr int64_t kBlockGroups = MP_INT8_BLOCK / MP_INT8_GROUP;
// Even, so that a row of equal values is held exactly. Rounding adds at most 1 to a pair.
constexpr float kPeakCode = 126.0F;
constexpr float kMaxMultiplier = 256.0F;
constexpr int32_t kInfinityBits = 0x7F800000;
// Adding it to a magnitude under 2^22 leaves the nearest integer in the low bits.
constexpr float kRounder = 0x1.8p23F;

// Calls visit(index of the group, its values), with zeros beyond `count`.
template <mp_dtype Type, class Visit>
MP_INLINE void for_each_group(const char* from, int64_t count, Visit visit) {
  constexpr int64_t kPairBytes = kPair * size_of(Type);
  Pair values[kGroupPairs];
  int64_t group = 0;
  for (; count >= MP_INT8_GROUP; count -= MP_INT8_GROUP, ++group) {
    MP_UNROLL
    for (int64_t i = 0; i < kGroupPairs; ++i, from += kPairBytes) {
      values[i] = load_values<Type>(from);
    }
    visit(group, values);
  }
  if (count == 0) return;
  MP_UNROLL
  for (int64_t i = 0; i < kGroupPairs; ++i) {
    const Tail tail = load_tail<Type>(from + i * kPairBytes, count - i * kPair);
    values[i] = load_values<Type>(&tail);
  }
  visit(group, values);
}

// The bits of half the peak, in which NaN and infinity are the largest.
MP_INLINE I32 half_peak(F32 values) {
  using U64 = uint64_t __attribute__((vector_size(MP_VECTOR_BYTES)));
  const auto add_pairs = [](F32 v) { return v + as<F32>(as<U64>(v) >> 32); };
  const F32 quarter = values * 0.25F;
  return magnitude_bits(add_pairs(as<F32>(magnitude_bits(quarter))) +
                        as<F32>(magnitude_bits(add_pairs(quarter))));
}

MP_INLINE I32 half_peak(const Pair (&values)[kGroupPairs], I32 peak) {
  MP_UNROLL
  for (const Pair& pair : values) {
    peak = lane_max(peak, lane_max(half_peak(pair.low), half_peak(pair.high)));
  }
  return peak;
}

MP_INLINE float scale_for(int32_t half_peak_bits, float levels) {
  if (half_peak_bits >= kInfinityBits) return __builtin_nanf("");
  const float scale = as<float>(half_peak_bits) / (kPeakCode / 2) / levels;
  return scale > 0x1p-126F ? scale : 0x1p-126F;
}

// `code` maps values to lanes whose low byte is their code.
template <class Code>
MP_INLINE void store_codes(uint8_t* to, const Pair (&values)[kGroupPairs], Code code) {
  MP_UNROLL
  for (int64_t i = 0; i < kGroupPairs; ++i) {
    store_narrowed_u8(to + i * kPair, code(values[i].low) & 0xFF, code(values[i].high) & 0xFF);
  }
}

template <mp_dtype Type>
MP_INLINE void round_by(const char* from, uint8_t* to, int64_t count, const float* inverses,
                        int64_t inverse_stride) {
  for_each_group<Type>(from, count, [&](int64_t group, const auto& values) {
    const F32 inverse = splat<F32>(inverses[group * inverse_stride]);
    store_codes(to + group * MP_INT8_GROUP, values,
                [&](F32 value) { return as<U32>(value * inverse + kRounder); });
  });
}

MP_INLINE float clear_codes(uint8_t* to, int64_t count, float scale) {
  __builtin_memset(to, 0, round_up(count, MP_INT8_GROUP));
  return scale;
}

// These three return the scale.
template <mp_dtype Type>
float round_to_given(const char* from, uint8_t* to, const mp_round_i8_args& args) {
  const F32 scale = splat<F32>(args.scale);
  const F32 least = splat<F32>(static_cast<float>(args.least - args.zero));
  const F32 most = least + 255.0F;
  const U32 zero = splat<U32>(static_cast<uint32_t>(args.zero));
  I32 largest{};
  for_each_group<Type>(from, args.depth, [&](int64_t group, const auto& values) {
    store_codes(to + group * MP_INT8_GROUP, values, [&](F32 value) {
      largest = lane_max(largest, magnitude_bits(value));
      return as<U32>(lane_min(lane_max(value / scale, least), most) + kRounder) + zero;
    });
  });
  return max_lanes(largest) < kInfinityBits ? args.scale : __builtin_nanf("");
}

template <mp_dtype Type>
float round_row(const char* from, uint8_t* to, int64_t count) {
  I32 peak{};
  for_each_group<Type>(from, count,
                       [&](int64_t, const auto& values) { peak = half_peak(values, peak); });
  const float scale = scale_for(max_lanes(peak), 1.0F);
  if (__builtin_isnan(scale)) return clear_codes(to, count, scale);
  const float inverse = 1.0F / scale;
  round_by<Type>(from, to, count, &inverse, 0);
  return scale;
}

template <mp_dtype Type>
float round_block(const char* from, uint8_t* to, int64_t count, int32_t* multipliers) {
  constexpr int64_t kVectors = kBlockGroups / kLanes;
  U32 lanes[kVectors][kLanes];
  for_each_group<Type>(from, count, [&](int64_t group, const auto& values) {
    lanes[group / kLanes][group % kLanes] = as<U32>(half_peak(values, I32{}));
  });
  for (int64_t group = ceil_div(count, MP_INT8_GROUP); group < kBlockGroups; ++group) {
    lanes[group / kLanes][group % kLanes] = U32{};
  }
  I32 peaks[kVectors] = {};  // one lane for each group
  I32 largest{};
  for (int64_t v = 0; v < kVectors; ++v) {
    transpose_lanes(lanes[v]);
    MP_UNROLL
    for (const U32 lane : lanes[v]) peaks[v] = lane_max(peaks[v], as<I32>(lane));
    largest = lane_max(largest, peaks[v]);
  }
  const float scale = scale_for(max_lanes(largest), kMaxMultiplier);
  float inverses[kBlockGroups];
  for (int64_t v = 0; v < kVectors; ++v) {
    const F32 ratio = as<F32>(peaks[v]) / (kPeakCode / 2) / scale;
    const F32 held = lane_min(lane_max(ratio, splat<F32>(1.0F)), splat<F32>(kMaxMultiplier));
    const F32 nearest = held + kRounder - kRounder;
    const F32 multiplier = nearest < held ? nearest + 1.0F : nearest;
    store(multipliers + v * kLanes, __builtin_convertvector(multiplier, I32));
    store(inverses + v * kLanes, 1.0F / (multiplier * scale));
  }
  if (__builtin_isnan(scale)) return clear_codes(to, count, scale);
  round_by<Type>(from, to, count, inverses, 1);
  return scale;
}

template <mp_dtype Type>
void round_rows_i8(const mp_round_i8_args args) {
  for (int64_t row = 0; row < args.rows; ++row) {
    const char* from = advance(args.src, row * args.src_stride * size_of(Type));
    uint8_t* to = args.dst + row * args.dst_stride;
    if (args.rule == MP_GIVEN_SCALE) {
      args.scales[row] = round_to_given<Type>(from, to, args);
    } else if (args.rule == MP_ROW_SCALE) {
      args.scales[row] = round_row<Type>(from, to, args.depth);
    } else {
      for (int64_t k = 0; k < args.depth; k += MP_INT8_BLOCK) {
        args.scales[k / MP_INT8_BLOCK * args.scales_stride + row] =
            round_block<Type>(from + k * size_of(Type), to + k, min(MP_INT8_BLOCK, args.depth - k),
                              args.multipliers + row * args.multipliers_stride + k / MP_INT8_GROUP);
      }
    }
  }
}

inline void round_i8(const mp_round_i8_args* args) {
  with_type(args->src_type, [&](auto src) {
    if constexpr (size_of(decltype(src)::kType) > 1) round_rows_i8<decltype(src)::kType>(*args);
  });
}

}  // namespace
}  // namespace mp
