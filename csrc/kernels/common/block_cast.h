// The `block_cast` and `block_encode` entries: fp8 with a scale for each block of a matrix.
#pragma once

#include "kernels/common/block_grid.h"
#include "kernels/common/convert.h"

namespace mp {
namespace {

template <mp_dtype Src, mp_dtype Format, mp_dtype Dst>
class BlockCaster {
 public:
  explicit BlockCaster(const mp_block_cast_args& args) : args_(args) {}

  // Blocks that run down the columns: each lane has its own scale. A run of columns goes row by
  // row, since a walk down one column would miss the cache at every step.
  void cast_columns() const {
    constexpr int64_t kRun = 256;
    for (int64_t first = 0; first < args_.cols; first += kRun) {
      const int64_t end = min(first + kRun, args_.cols);
      Pair scales[kRun / kPair];
      if constexpr (is_fp8(Src)) {
        for (int64_t col = first; col < end; col += kPair) {
          scales[(col - first) / kPair] = read<MP_F32>(args_.scales, col, end - col);
        }
      } else {
        choose_column_scales(first, end, scales);
      }
      for (int64_t row = 0; row < args_.rows; ++row) {
        for (int64_t col = first; col < end; col += kPair) {
          cast(row, col, end - col, scales[(col - first) / kPair]);
        }
      }
    }
  }

  // Blocks that run along the rows. The scales of kLanes blocks are chosen in one vector.
  void cast_runs() const {
    const int64_t width = args_.block_cols;
    for (int64_t first = 0; first < args_.cols; first += kLanes * width) {
      const int64_t blocks = min(kLanes, ceil_div(args_.cols - first, width));
      const auto for_each_pair = [&](int64_t block, auto visit) MP_INLINE_LAMBDA {
        const int64_t end = min(first + (block + 1) * width, args_.cols);
        for (int64_t row = 0; row < args_.rows; ++row) {
          for (int64_t col = first + block * width; col < end; col += kPair) {
            visit(row, col, end - col);
          }
        }
      };
      U32 peaks[kLanes] = {};
      for (int64_t block = 0; block < blocks; ++block) {
        FiniteAmax amax;
        for_each_pair(block, [&](int64_t row, int64_t col, int64_t count) {
          amax.take(source(row, col, count));
        });
        peaks[block] = as<U32>(amax.lanes());
      }
      transpose_lanes(peaks);
      MP_UNROLL
      for (int64_t lane = 1; lane < kLanes; ++lane) peaks[0] = lane_max(peaks[0], peaks[lane]);
      float scales[kLanes];
      store(scales, block_scale<Format>(as<F32>(peaks[0]), args_.power_of_two != 0));
      for (int64_t block = 0; block < blocks; ++block) {
        if constexpr (is_fp8(Dst)) args_.scales[first / width + block] = scales[block];
        const F32 scale = splat<F32>(scales[block]);
        for_each_pair(block, [&](int64_t row, int64_t col, int64_t count) {
          cast(row, col, count, {scale, scale});
        });
      }
    }
  }

 private:
  template <mp_dtype Type>
  static MP_INLINE Pair read(const void* data, int64_t index, int64_t count) {
    const char* from = advance(data, index * size_of(Type));
    if (count >= kPair) return load_values<Type>(from);
    const Tail tail = load_tail<Type>(from, count);
    return load_values<Type>(&tail);
  }

  template <mp_dtype Type>
  static MP_INLINE void write(void* data, int64_t index, int64_t count, Pair values,
                              Pair original) {
    char* to = advance(data, index * size_of(Type));
    Tail tail;
    store_values<Type>(count >= kPair ? static_cast<void*>(to) : &tail, values, original);
    if (count < kPair) store_tail<Type>(to, tail, count);
  }

  [[nodiscard]] MP_INLINE Pair source(int64_t row, int64_t col, int64_t count) const {
    return read<Src>(args_.src, row * args_.stride + col, count);
  }

  void choose_column_scales(int64_t first, int64_t end, Pair* scales) const {
    FiniteAmax peaks[256 / kLanes];
    for (int64_t row = 0; row < args_.rows; ++row) {
      for (int64_t col = first; col < end; col += kPair) {
        const Pair values = source(row, col, end - col);
        peaks[(col - first) / kLanes].take({values.low, values.low});
        peaks[(col - first) / kLanes + 1].take({values.high, values.high});
      }
    }
    for (int64_t col = first; col < end; col += kPair) {
      const FiniteAmax* peak = peaks + (col - first) / kLanes;
      const Pair scale = {block_scale<Format>(peak[0].lanes(), args_.power_of_two != 0),
                          block_scale<Format>(peak[1].lanes(), args_.power_of_two != 0)};
      scales[(col - first) / kPair] = scale;
      if constexpr (is_fp8(Dst)) write<MP_F32>(args_.scales, col, end - col, scale, scale);
    }
  }

  MP_INLINE void cast(int64_t row, int64_t col, int64_t count, Pair scale) const {
    const Pair original = source(row, col, count);
    Pair values = original;
    if constexpr (!is_fp8(Src)) values = {values.low / scale.low, values.high / scale.high};
    if constexpr (!is_fp8(Src) && !is_fp8(Dst)) values = round_values<Format>(values, original);
    if constexpr (!is_fp8(Dst)) values = {values.low * scale.low, values.high * scale.high};
    write<Dst>(args_.dst, row * args_.stride + col, count, values, original);
  }

  const mp_block_cast_args args_;
};

template <mp_dtype Src, mp_dtype Format, mp_dtype Dst>
void cast_blocks(const mp_block_cast_args& args) {
  if constexpr ((Src == MP_BF16 || Src == MP_F32) && Dst == MP_BF16) {
    const GridRounder<Src, Format> rounder(args);
    if (args.power_of_two != 0 && args.src != args.dst &&
        (args.block_cols > 1 ? rounder.round_runs() : rounder.round_columns()))
      return;
  }
  const BlockCaster<Src, Format, Dst> caster(args);
  if constexpr (!is_fp8(Src)) {
    if (args.block_cols > 1) return caster.cast_runs();
  }
  caster.cast_columns();
}

template <mp_dtype Format>
void cast_blocks_to(const mp_block_cast_args& args) {
  with_type(args.src_type, [&](auto src) {
    constexpr mp_dtype kSrc = decltype(src)::kType;
    if constexpr (!is_fp8(kSrc)) {
      if (args.dst_type == Format) return cast_blocks<kSrc, Format, Format>(args);
    }
    if constexpr (!is_fp8(kSrc) || kSrc == Format) {
      if (args.dst_type == MP_BF16) return cast_blocks<kSrc, Format, MP_BF16>(args);
      cast_blocks<kSrc, Format, MP_F32>(args);
    }
  });
}

inline void block_cast(const mp_block_cast_args* args) {
  if (args->format == MP_E4M3) {
    cast_blocks_to<MP_E4M3>(*args);
  } else {
    cast_blocks_to<MP_E5M2>(*args);
  }
}

}  // namespace
}  // namespace mp
