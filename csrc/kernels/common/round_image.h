// The `round_image` entry: an image's codes, channels last, and the counts that judge their scale.
#pragma once

#include "kernels/common/round_i8.h"

namespace mp {
namespace {

template <mp_dtype Type>
class ImageRounder {
 public:
  explicit ImageRounder(const mp_round_image_args& args)
      : args_(args),
        least_(splat<F32>(static_cast<float>(-128 - args.zero))),
        most_(least_ + 255.0F) {}

  static void run(const mp_round_image_args& args) {
    ImageRounder rounder(args);
    args.src.transposed != 0 ? rounder.round_planes() : rounder.round_positions();
    mp_code_counts& counts = *args.counts;
    counts.values += rounder.seen_ - sum_lanes(rounder.zero_values_);
    counts.codes += rounder.seen_ - sum_lanes(rounder.zero_codes_);
    counts.energy += sum_lanes(rounder.energy_);
    counts.faults += max_lanes(rounder.largest_) >= kInfinityBits ? 1 : 0;
  }

 private:
  // The low byte of each lane is its code.
  MP_INLINE U32 round(F32 values) {
    const I32 magnitudes = magnitude_bits(values);
    const F32 held = lane_min(lane_max(values / args_.scale, least_), most_);
    const U32 codes = as<U32>(held + kRounder) - as<uint32_t>(kRounder);
    largest_ = lane_max(largest_, magnitudes);
    zero_values_ -= as<U32>(magnitudes == 0);
    zero_codes_ -= as<U32>(codes == 0);
    energy_ += codes * codes;
    seen_ += kLanes;
    return (codes + static_cast<uint32_t>(args_.zero)) & 0xFF;
  }

  static MP_INLINE F32 read(const char* from, int64_t count) {
    if (count >= kLanes) return load_vector<Type>(from);
    const U32 rest = load_partial(from, count * size_of(Type));
    return load_vector<Type>(&rest);
  }

  MP_INLINE void round_positions() {
    const mp_block& src = args_.src;
    const bool is_one_run = src.stride == src.depth && args_.dst_stride == src.depth;
    const int64_t count = is_one_run ? src.rows * src.depth : src.depth;
    for (int64_t row = 0; row < (is_one_run ? 1 : src.rows); ++row) {
      const char* const from = advance(src.data, row * src.stride * size_of(Type));
      int8_t* const to = args_.dst + row * args_.dst_stride;
      int64_t k = 0;
      for (; k + kPair <= count; k += kPair) {
        __builtin_prefetch(from + k * size_of(Type) + 2048);
        const Pair values = load_values<Type>(from + k * size_of(Type));
        store_narrowed_u8(to + k, round(values.low), round(values.high));
      }
      if (k == count) continue;
      Tail tail = load_tail<Type>(from + k * size_of(Type), count - k);
      const Pair values = load_values<Type>(&tail);
      store_narrowed_u8(&tail, round(values.low), round(values.high));
      store_tail<MP_I8>(to + k, tail, count - k);
    }
  }

  // Four channels are joined in a word before they are transposed, which saves most shuffles.
  MP_INLINE void round_planes() {
    const mp_block& src = args_.src;
    const int64_t plane_bytes = src.stride * size_of(Type);
    for (int64_t first = 0; first < src.depth; first += kVectorBytes) {
      const int64_t channels = min(kVectorBytes, src.depth - first);
      for (int64_t row = 0; row < src.rows; row += kLanes) {
        const int64_t rows = src.rows - row;
        const char* from = advance(src.data, first * plane_bytes + row * size_of(Type));
        const auto next = [&]() MP_INLINE_LAMBDA {
          // The positions that follow these are likely the next call's.
          __builtin_prefetch(from + src.rows * size_of(Type), 0, 2);
          return round(read(step_past(from, plane_bytes), rows));
        };
        U32 words[kLanes] = {};
        for (int64_t word = 0; word < channels / 4; ++word) {
          U32 joined = next();
          MP_UNROLL
          for (int shift = 8; shift < 32; shift += 8) joined |= next() << shift;
          words[word] = joined;
        }
        for (int i = 0; i < channels % 4; ++i) words[channels / 4] |= next() << 8 * i;
        transpose_lanes(words);
        int8_t* to = args_.dst + row * args_.dst_stride + first;
        MP_UNROLL
        for (int64_t i = 0; i < kLanes; ++i) {
          if (i < rows) store_partial(step_past(to, args_.dst_stride), words[i], channels);
        }
      }
    }
  }

  const mp_round_image_args args_;
  const F32 least_, most_;
  I32 largest_{};
  U32 zero_values_{}, zero_codes_{}, energy_{};
  int64_t seen_ = 0;  // with the zeros that pad a vector
};

inline void round_image(const mp_round_image_args* args) {
  with_type(args->src.type, [&](auto src) {
    if constexpr (size_of(decltype(src)::kType) > 1) ImageRounder<decltype(src)::kType>::run(*args);
  });
}

}  // namespace
}  // namespace mp
