// The `finish_i8` entry: int32 sums to real values. Nothing fuses, so all backends agree.
#pragma once

#include "kernels/common/codec.h"

namespace mp {
namespace {

// The real values of one channel.
class ChannelValues {
 public:
  MP_INLINE ChannelValues(const mp_finish_i8_args& args, int64_t channel)
      : sums_(args.sums + channel * args.sums_stride),
        partial_(args.accumulate != 0 ? args.partial + channel * args.sums_stride : nullptr),
        input_scale_(args.input_scale),
        offset_(splat<U32>(args.offset != nullptr ? uint32_t(args.offset[channel]) : 0U)),
        scale_(splat<F32>(args.weight_scale[channel])),
        bias_(splat<F32>(args.bias != nullptr ? args.bias[channel] : 0.0F)) {}

  [[nodiscard]] MP_INLINE F32 unbiased(int64_t row) const {
    const F32 sum = __builtin_convertvector(as<I32>(load<U32>(sums_ + row) + offset_), F32);
    const F32 value = sum * scale_ * load<F32>(input_scale_ + row);
    return partial_ != nullptr ? value + load<F32>(partial_ + row) : value;
  }
  [[nodiscard]] MP_INLINE F32 at(int64_t row) const { return unbiased(row) + bias_; }

 private:
  const int32_t* sums_;
  const float* partial_;
  const float* input_scale_;
  U32 offset_;
  F32 scale_, bias_;
};

// Stores `count` values, of which values(i) gives kLanes.
template <mp_dtype Dst, class Values>
MP_INLINE void store_run(char* to, int64_t count, Values values) {
  int64_t i = 0;
  for (; i + kPair <= count; i += kPair) {
    const Pair pair = {values(i), values(i + kLanes)};
    store_values<Dst>(to + i * size_of(Dst), pair, pair);
  }
  if (i == count) return;
  const Pair pair = {values(i), values(i + kLanes)};
  Tail tail{};
  store_values<Dst>(&tail, pair, pair);
  store_tail<Dst>(to + i * size_of(Dst), tail, count - i);
}

template <mp_dtype Dst>
void finish_by_channel(const mp_finish_i8_args args) {
  for (int64_t channel = 0; channel < args.channels; ++channel) {
    const ChannelValues values(args, channel);
    store_run<Dst>(advance(args.dst, channel * args.dst_stride * size_of(Dst)), args.rows,
                   [&](int64_t row) { return values.at(row); });
  }
}

template <mp_dtype Dst>
void finish_by_row(const mp_finish_i8_args args) {
  for (int64_t row = 0; row < args.rows; row += kLanes) {
    U32 rows[kLanes][MP_INT8_CHANNELS / kLanes];
    for (int64_t first = 0; first < round_up(args.channels, kPair); first += kLanes) {
      U32 square[kLanes];
      MP_UNROLL
      for (int64_t i = 0; i < kLanes; ++i) {
        square[i] = as<U32>(ChannelValues(args, min(first + i, args.channels - 1)).at(row));
      }
      transpose_lanes(square);
      MP_UNROLL
      for (int64_t i = 0; i < kLanes; ++i) rows[i][first / kLanes] = square[i];
    }
    for (int64_t i = 0; i < min(kLanes, args.rows - row); ++i) {
      store_run<Dst>(advance(args.dst, (row + i) * args.dst_stride * size_of(Dst)), args.channels,
                     [&](int64_t channel) { return as<F32>(rows[i][channel / kLanes]); });
    }
  }
}

inline void keep_partial(const mp_finish_i8_args args) {
  for (int64_t channel = 0; channel < args.channels; ++channel) {
    const ChannelValues values(args, channel);
    for (int64_t row = 0; row < args.rows; row += kLanes) {
      store(args.partial + channel * args.sums_stride + row, values.unbiased(row));
    }
  }
}

inline void finish_i8(const mp_finish_i8_args* args) {
  if (args->dst == nullptr) return keep_partial(*args);
  with_type(args->dst_type, [&](auto dst) {
    constexpr mp_dtype kDst = decltype(dst)::kType;
    if constexpr (size_of(kDst) > 1) {
      args->transposed != 0 ? finish_by_row<kDst>(*args) : finish_by_channel<kDst>(*args);
    }
  });
}

}  // namespace
}  // namespace mp
