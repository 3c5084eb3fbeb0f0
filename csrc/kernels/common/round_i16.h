// The `round_i16` entry: activations to integers with one scale for each row.
//
// The scale suits a row's typical group and not its largest value. The few values that then
// outgrow a byte cost a kernel one extra step each. A row with too many takes 16 bits throughout.
#pragma once

#include "kernels/common/round_i8.h"

namespace mp {
namespace {

constexpr int kMaxRaises = 3;  // of a scale, by a quarter each
constexpr int64_t kMaxGroups = MP_INT8_DEPTH / MP_INT8_GROUP;

// Writes the bits of half of each group's peak, padded with zeros to whole vectors.
template <mp_dtype Type>
MP_INLINE int32_t find_peaks(const char* from, int64_t depth, int32_t* peaks) {
  I32 largest{};
  for (int64_t k = 0; k < depth; k += kLanes * MP_INT8_GROUP, peaks += kLanes) {
    U32 lanes[kLanes];
    MP_UNROLL
    for (U32& lane : lanes)
      lane = U32{};  // as a block, GCC would clear them with a slow `rep stos`
    for_each_group<Type>(from + k * size_of(Type), min(depth - k, kLanes * MP_INT8_GROUP),
                         [&](int64_t group, const auto& values) {
                           lanes[group] = as<U32>(half_peak(values, I32{}));
                         });
    transpose_lanes(lanes);
    I32 peak{};
    MP_UNROLL
    for (const U32 lane : lanes) peak = lane_max(peak, as<I32>(lane));
    store(peaks, peak);
    largest = lane_max(largest, peak);
  }
  return max_lanes(largest);
}

struct RowScales {
  float typical, finest;
};

// All that is summed is an integer, so the order of the lanes does not matter.
inline RowScales scales_for(const int32_t* half_peaks, int64_t groups, float half_largest) {
  const float top = half_largest > 0x1p-116F ? half_largest : 0x1p-116F;
  U32 count{};
  U32 ratios{};
  U32 squares{};
  U32 logarithms{};
  for (int64_t group = 0; group < groups; group += kLanes) {
    const U32 bits = load<U32>(half_peaks + group);
    const U32 counts = as<U32>(bits != 0);
    const U32 ratio =
        as<U32>(__builtin_convertvector(as<F32>(bits) * (1024.0F / top), I32) + 1) & counts;
    count -= counts;
    ratios += ratio;
    squares += ratio * ratio;
    logarithms += bits >> 16;
  }
  const uint32_t n = sum_lanes(count);
  if (n == 0) return {0x1p-126F, 0x1p-126F};
  const auto least = [](float a, float b) { return a < b ? a : b; };
  const auto most = [](float a, float b) { return a < b ? b : a; };
  const float unit = top / 1024;
  const float quadratic =
      __builtin_sqrtf(static_cast<float>(sum_lanes(squares)) / static_cast<float>(n)) * unit;
  const float geometric = as<float>(sum_lanes(logarithms) / n << 16);
  const float typical = least(least(quadratic, 1.25F * geometric), top) / 64;
  const float for_sums = static_cast<float>(sum_lanes(ratios)) / 250000 * unit;
  const float finest = most(top / (MP_INT16_LIMIT / 2.0F), most(for_sums, 0x1p-126F));
  return {most(typical, finest), finest};
}

// Returns how many codes exceed 128 in magnitude. It fetches the values `ahead` bytes on.
template <mp_dtype Type>
MP_INLINE int64_t round_wide(const char* from, int64_t ahead, int16_t* to, int64_t depth,
                             float scale) {
  constexpr int64_t kGroupBytes = MP_INT8_GROUP * size_of(Type);
  const F32 inverse = splat<F32>(1.0F / scale);
  U16 outliers{};
  for_each_group<Type>(from, depth, [&](int64_t group, const auto& values) {
    MP_UNROLL
    for (int64_t at = 0; at < kGroupBytes; at += 64)
      __builtin_prefetch(from + group * kGroupBytes + ahead + at);
    MP_UNROLL
    for (int64_t i = 0; i < kGroupPairs; ++i) {
      const U16 codes = narrow_to_u16(as<U32>(values[i].low * inverse + kRounder) & 0xFFFF,
                                      as<U32>(values[i].high * inverse + kRounder) & 0xFFFF);
      outliers -= as<U16>(codes + 128 > 256);
      store(to + group * MP_INT8_GROUP + i * kPair, codes);
    }
  });
  return sum_lanes((as<U32>(outliers) & 0xFFFF) + (as<U32>(outliers) >> 16));
}

template <mp_dtype Type>
void round_rows_wide(const mp_round_i16_args args) {
  int32_t peaks[kMaxGroups];
  const int64_t groups = ceil_div(args.depth, MP_INT8_GROUP);
  const int64_t row_bytes = args.src_stride * size_of(Type);
  const int64_t ahead = row_bytes * ceil_div(2048, max(args.depth * size_of(Type), 1));
  for (int64_t row = 0; row < args.rows; ++row) {
    const char* from = advance(args.src, row * row_bytes);
    int16_t* to = args.dst + row * args.dst_stride;
    const int32_t largest = find_peaks<Type>(from, args.depth, peaks);
    if (largest >= kInfinityBits) {
      __builtin_memset(to, 0, groups * MP_INT8_GROUP * sizeof(*to));
      args.scales[row] = __builtin_nanf("");
      continue;
    }
    const RowScales scales = scales_for(peaks, groups, as<float>(largest));
    float scale = scales.typical;
    for (int raises = 0; 32 * round_wide<Type>(from, ahead, to, args.depth, scale) > args.depth &&
                         raises <= kMaxRaises;
         ++raises) {
      scale = raises < kMaxRaises ? scale * 1.25F : scales.finest;
    }
    args.scales[row] = scale;
  }
}

inline void round_i16(const mp_round_i16_args* args) {
  with_type(args->src_type, [&](auto src) {
    if constexpr (size_of(decltype(src)::kType) > 1) round_rows_wide<decltype(src)::kType>(*args);
  });
}

}  // namespace
}  // namespace mp
