// The `round_image` entry: an image's codes, channels last, and the counts that judge their scale.
#pragma once

#include "kernels/common/round_i8.h"

namespace mp {
namespace {

// Of the values that each lane has seen.
struct LaneCounts {
  // By masks, which are -1.
  MP_INLINE void take(I32 magnitudes, U32 codes) {
    largest = lane_max(largest, magnitudes);
    values -= as<U32>(magnitudes > 0);
    nonzero_codes -= as<U32>(as<I32>(codes * codes) > 0);
    energy += codes * codes;
  }

  MP_INLINE void add_to(mp_code_counts& counts) const {
    counts.values += sum_lanes(values);
    counts.codes += sum_lanes(nonzero_codes);
    counts.energy += sum_lanes(energy);
    counts.faults += max_lanes(largest) >= kInfinityBits ? 1 : 0;
  }

  // The lanes are channels, from `first` on.
  MP_INLINE void add_by_channel(const mp_round_image_args& args, int64_t first) const {
    mp_code_counts* counts = args.counts + first / args.group_depth;
    int64_t left = args.group_depth - first % args.group_depth;
    for (int64_t i = 0; i < min(kLanes, args.src.depth - first); ++i) {
      counts->values += values[i];
      counts->codes += nonzero_codes[i];
      counts->energy += energy[i];
      counts->faults += largest[i] >= kInfinityBits ? 1 : 0;
      if (--left > 0) continue;
      left = args.group_depth;
      ++counts;
    }
  }

  I32 largest{};
  U32 values{}, nonzero_codes{}, energy{};
};

template <mp_dtype Type>
class ImageRounder {
 public:
  explicit ImageRounder(const mp_round_image_args& args)
      : args_(args),
        least_(splat<F32>(static_cast<float>(-128 - args.zero))),
        most_(least_ + 255.0F) {}

  static void run(const mp_round_image_args& args) {
    const ImageRounder rounder(args);
    const bool is_grouped = args.group_depth < args.src.depth;
    if (args.src.transposed != 0) {
      is_grouped ? rounder.round_planes<true>() : rounder.round_planes<false>();
    } else {
      is_grouped ? rounder.round_strips() : rounder.round_positions();
    }
  }

 private:
  // The low byte of each lane is its code.
  MP_INLINE U32 round(F32 values, LaneCounts& counts) const {
    const F32 held = lane_min(lane_max(values / args_.scale, least_), most_);
    const U32 codes = as<U32>(held + kRounder) - as<uint32_t>(kRounder);
    counts.take(magnitude_bits(values), codes);
    return (codes + static_cast<uint32_t>(args_.zero)) & 0xFF;
  }

  // Up to kPair channels of a position.
  MP_INLINE void round_pair(const char* from, int8_t* to, int64_t count, LaneCounts& low,
                            LaneCounts& high) const {
    Tail tail;
    if (count < kPair) tail = load_tail<Type>(from, count);
    const Pair values = load_values<Type>(count < kPair ? static_cast<const void*>(&tail) : from);
    store_narrowed_u8(count < kPair ? static_cast<void*>(&tail) : to, round(values.low, low),
                      round(values.high, high));
    if (count < kPair) store_tail<MP_I8>(to, tail, count);
  }

  static MP_INLINE F32 read(const char* from, int64_t count) {
    if (count >= kLanes) return load_vector<Type>(from);
    const U32 rest = load_partial(from, count * size_of(Type));
    return load_vector<Type>(&rest);
  }

  MP_INLINE void round_positions() const {
    const mp_block& src = args_.src;
    const bool is_one_run = src.stride == src.depth && args_.dst_stride == src.depth;
    const int64_t count = is_one_run ? src.rows * src.depth : src.depth;
    LaneCounts counts;
    for (int64_t row = 0; row < (is_one_run ? 1 : src.rows); ++row) {
      const char* const from = advance(src.data, row * src.stride * size_of(Type));
      int8_t* const to = args_.dst + row * args_.dst_stride;
      int64_t k = 0;
      for (; k + kPair <= count; k += kPair) {
        __builtin_prefetch(from + k * size_of(Type) + 2048);
        round_pair(from + k * size_of(Type), to + k, kPair, counts, counts);
      }
      if (k < count) round_pair(from + k * size_of(Type), to + k, count - k, counts, counts);
    }
    counts.add_to(*args_.counts);
  }

  // Down the positions, so that each lane stays with one channel.
  MP_INLINE void round_strips() const {
    const mp_block& src = args_.src;
    for (int64_t k = 0; k < src.depth; k += kPair) {
      LaneCounts low;
      LaneCounts high;
      for (int64_t row = 0; row < src.rows; ++row) {
        round_pair(advance(src.data, (row * src.stride + k) * size_of(Type)),
                   args_.dst + row * args_.dst_stride + k, src.depth - k, low, high);
      }
      low.add_by_channel(args_, k);
      high.add_by_channel(args_, k + kLanes);
    }
  }

  // Four channels are joined in a word before they are transposed, which saves most shuffles.
  template <bool IsGrouped>
  MP_INLINE void round_planes() const {
    const mp_block& src = args_.src;
    const int64_t plane_bytes = src.stride * size_of(Type);
    LaneCounts all;
    for (int64_t first = 0; first < src.depth; first += kVectorBytes) {
      const int64_t channels = min(kVectorBytes, src.depth - first);
      LaneCounts by_channel[IsGrouped ? kVectorBytes : 1];
      for (int64_t row = 0; row < src.rows; row += kLanes) {
        const int64_t rows = src.rows - row;
        const char* from = advance(src.data, first * plane_bytes + row * size_of(Type));
        LaneCounts* own = by_channel;
        const auto next = [&]() MP_INLINE_LAMBDA {
          // The positions that follow these are likely the next call's.
          __builtin_prefetch(from + src.rows * size_of(Type), 0, 2);
          return round(read(step_past(from, plane_bytes), rows), IsGrouped ? *own++ : all);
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
        // A whole vector is quicker to store, if later rows overwrite its excess.
        if (channels == args_.dst_stride && (rows - kLanes + 1) * channels >= kVectorBytes) {
          MP_UNROLL
          for (const U32 word : words) store(step_past(to, channels), word);
          continue;
        }
        MP_UNROLL
        for (int64_t i = 0; i < kLanes; ++i) {
          if (i < rows) store_partial(step_past(to, args_.dst_stride), words[i], channels);
        }
      }
      for (int64_t i = 0; IsGrouped && i < channels; ++i) {
        by_channel[i].add_to(args_.counts[(first + i) / args_.group_depth]);
      }
    }
    if (!IsGrouped) all.add_to(*args_.counts);
  }

  const mp_round_image_args args_;
  const F32 least_, most_;
};

inline void round_image(const mp_round_image_args* args) {
  with_type(args->src.type, [&](auto src) {
    if constexpr (size_of(decltype(src)::kType) > 1) ImageRounder<decltype(src)::kType>::run(*args);
  });
}

}  // namespace
}  // namespace mp
