// The scale of a block, and the quick way through fp8 for scales that are powers of two: the values
// then only lose bits, so nothing is divided.
#pragma once

#include "kernels/common/bf16_lanes.h"
#include "kernels/common/codec.h"

namespace mp {
namespace {

template <mp_dtype Format>
MP_INLINE F32 block_scale(F32 amax, bool power_of_two) {
  // Within these limits, every fp8 value times a power of two is a finite bf16 value.
  constexpr float kMax = Format == MP_E4M3 ? 0x1p119F : 0x1p112F;
  F32 scale = amax / fp8_layout(Format).max;
  scale = lane_min(lane_max(scale, splat<F32>(0x1p-110F)), splat<F32>(kMax));
  if (power_of_two) scale = as<F32>((as<I32>(scale) + 0x7FFFFF) & 0x7F800000);
  return amax == 0.0F ? splat<F32>(1.0F) : scale;
}

// kPair values. `Peaks` are the largest magnitudes in each of their places.
template <mp_dtype Src>
struct GridValues;

template <>
struct GridValues<MP_BF16> {
  using Peaks = I16;

  MP_INLINE GridValues(const char* from, int64_t count)
      : words(count == kPair ? load<U32>(from) : load_partial(from, 2 * count)) {}

  MP_INLINE void raise(Peaks& peaks) const { peaks = lane_max(peaks, bf16_magnitudes(words)); }

  static MP_INLINE Pair widened(Peaks peaks) { return split_bf16(as<U32>(peaks)); }

  template <mp_dtype Format>
  [[nodiscard]] MP_INLINE U32 rounded(Pair least) const {
    const Pair values = split_bf16(words);
    return join_bf16({round_to_grid<Format>(values.low, least.low),
                      round_to_grid<Format>(values.high, least.high)},
                     words);
  }

  U32 words;
};

template <>
struct GridValues<MP_F32> {
  struct Peaks {
    I32 low, high;
  };

  MP_INLINE GridValues(const char* from, int64_t count)
      : values(count == kPair ? load_values<MP_F32>(from)
                              : as<Pair>(load_tail<MP_F32>(from, count))) {}

  MP_INLINE void raise(Peaks& peaks) const {
    peaks = {lane_max(peaks.low, magnitude_bits(values.low)),
             lane_max(peaks.high, magnitude_bits(values.high))};
  }

  static MP_INLINE Pair widened(Peaks peaks) { return {as<F32>(peaks.low), as<F32>(peaks.high)}; }

  template <mp_dtype Format>
  [[nodiscard]] MP_INLINE U32 rounded(Pair least) const {
    const auto round = [](F32 some, F32 own_least) MP_INLINE_LAMBDA {
      return (as<U32>(round_to_grid<Format>(some, own_least)) | (as<U32>(some) & 0x80000000)) >> 16;
    };
    return as<U32>(narrow_to_u16(round(values.low, least.low), round(values.high, least.high)));
  }

  Pair values;
};

// Into bf16. Both functions return false at a value that is too large for that, or not finite.
template <mp_dtype Src, mp_dtype Format>
class GridRounder {
 public:
  explicit GridRounder(const mp_block_cast_args& args) : args_(args) {}

  [[nodiscard]] bool round_columns() const {
    constexpr int64_t kRun = 512;
    for (int64_t first = 0; first < args_.cols; first += kRun) {
      const int64_t cols = min(kRun, args_.cols - first);
      Peaks peaks[kRun / kPair] = {};
      for_each(first, cols, [&](int64_t, int64_t col, Values values, int64_t) MP_INLINE_LAMBDA {
        values.raise(peaks[col / kPair]);
      });
      Pair least[kRun / kPair];
      for (int64_t v = 0; v * kPair < cols; ++v) {
        const Pair amax = Values::widened(peaks[v]);
        if (is_too_large(larger_half(amax))) return false;
        least[v] = {least_normal(amax.low), least_normal(amax.high)};
      }
      round(first, cols, [&](int64_t col) { return least[col / kPair]; });
    }
    return true;
  }

  [[nodiscard]] bool round_runs() const {
    const int64_t width = args_.block_cols;
    for (int64_t first = 0; first < args_.cols; first += kLanes * width) {
      const int64_t blocks = min(kLanes, ceil_div(args_.cols - first, width));
      U32 peaks[kLanes] = {};
      for (int64_t block = 0, col = first; block < blocks; ++block, col += width) {
        Peaks own{};
        for_each(col, min(width, args_.cols - col),
                 [&](int64_t, int64_t, Values values, int64_t)
                     MP_INLINE_LAMBDA { values.raise(own); });
        peaks[block] = larger_half(Values::widened(own));
      }
      transpose_lanes(peaks);
      MP_UNROLL
      for (int64_t lane = 1; lane < kLanes; ++lane) peaks[0] = lane_max(peaks[0], peaks[lane]);
      if (is_too_large(peaks[0])) return false;
      float least[kLanes];
      store(least, least_normal(as<F32>(peaks[0])));
      for (int64_t block = 0, col = first; block < blocks; ++block, col += width) {
        const F32 own = splat<F32>(least[block]);
        round(col, min(width, args_.cols - col), [&](int64_t) { return Pair{own, own}; });
      }
    }
    return true;
  }

 private:
  using Values = GridValues<Src>;
  using Peaks = typename Values::Peaks;

  // By their bits, so that NaN is the largest.
  static MP_INLINE U32 larger_half(Pair peaks) {
    return lane_max(as<U32>(peaks.low), as<U32>(peaks.high));
  }

  static MP_INLINE bool is_too_large(U32 peaks) {
    return max_lanes(as<I32>(peaks)) >= as<int32_t>(0x1p100F);
  }

  // The least normal value of the format, times the scale.
  static MP_INLINE F32 least_normal(F32 amax) {
    return block_scale<Format>(amax, true) * as<float>(fp8_layout(Format).min_exponent << 23);
  }

  // Calls visit(their offset, their column from `first` on, kPair values, how many are real).
  template <class Visit>
  MP_INLINE void for_each(int64_t first, int64_t cols, Visit visit) const {
    const mp_block_cast_args args = args_;
    const int64_t ahead = args.rows > 1 ? 4 * args.stride * size_of(Src) : 2048;
    for (int64_t row = 0, at = first; row < args.rows; ++row, at += args.stride) {
      const auto take = [&](int64_t col, int64_t count) MP_INLINE_LAMBDA {
        const char* const from = advance(args.src, (at + col) * size_of(Src));
        __builtin_prefetch(from + ahead);
        if constexpr (kPair * size_of(Src) > 64) __builtin_prefetch(from + ahead + 64);
        visit(at + col, col, Values(from, count), count);
      };
      int64_t col = 0;
      for (; col + kPair <= cols; col += kPair) take(col, kPair);
      if (col < cols) take(col, cols - col);
    }
  }

  template <class Least>
  MP_INLINE void round(int64_t first, int64_t cols, Least least_at) const {
    char* const to = static_cast<char*>(args_.dst);
    for_each(first, cols,
             [&](int64_t at, int64_t col, Values values, int64_t count) MP_INLINE_LAMBDA {
               store_bf16_words(to + 2 * at, values.template rounded<Format>(least_at(col)), count);
             });
  }

  const mp_block_cast_args args_;
};

}  // namespace
}  // namespace mp
