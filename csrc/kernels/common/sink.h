// The `sink` entry: scales, addend, bias and the output's rounding. Kernels that finish their own
// sums use its parts. Nothing fuses, so all backends agree.
#pragma once

#include "kernels/common/codec.h"

namespace mp {
namespace {

template <class Sum>
MP_INLINE Pair load_sums(const void* from) {
  const Pair bits = load_values<MP_F32>(from);
  if constexpr (Sum(0.5) != 0) return bits;
  return {__builtin_convertvector(as<I32>(bits.low), F32),
          __builtin_convertvector(as<I32>(bits.high), F32)};
}

// Finishes `count` sums of one row, which start at column `first`. `IsPlain`: only a bias applies.
template <mp_dtype Dst, bool IsPlain, class Sum>
MP_INLINE void sink_row(const mp_sink_args& args, const Sum* sums, int64_t row, int64_t first,
                        int64_t count) {
  const F32 col_scale = splat<F32>(args.scale[0]);
  const F32 row_scale =
      splat<F32>(args.row_scales != nullptr ? args.row_scales[row] : args.scale[1]);
  const F32 row_bias = splat<F32>(args.row_bias != nullptr ? args.row_bias[row] : 0.0F);
  const auto finish = [&](Pair value, int64_t col, auto read) MP_INLINE_LAMBDA {
    if constexpr (!IsPlain) {
      const Pair scales =
          args.col_scales != nullptr ? read(args.col_scales + col) : Pair{col_scale, col_scale};
      value = {value.low * scales.low * row_scale, value.high * scales.high * row_scale};
      if (args.addend != nullptr) {
        const Pair addend = read(args.addend + row * args.addend_stride + col);
        value = {value.low + addend.low, value.high + addend.high};
      }
    }
    const Pair bias =
        args.col_bias != nullptr ? read(args.col_bias + col) : Pair{row_bias, row_bias};
    return Pair{value.low + bias.low, value.high + bias.high};
  };
  char* const to = advance(args.dst, (row * args.dst_stride + first) * size_of(Dst));
  int64_t i = 0;
  for (; i + kPair <= count; i += kPair) {
    const Pair result = finish(load_sums<Sum>(sums + i), first + i,
                               [](const float* from) { return load_values<MP_F32>(from); });
    store_values<Dst>(to + i * size_of(Dst), result, result);
  }
  if (i == count) return;
  Tail tail = load_tail<MP_F32>(sums + i, count - i);
  const Pair result = finish(load_sums<Sum>(&tail), first + i, [&](const float* from) {
    const Tail rest = load_tail<MP_F32>(from, count - i);
    return load_values<MP_F32>(&rest);
  });
  store_values<Dst>(&tail, result, result);
  store_tail<Dst>(to + i * size_of(Dst), tail, count - i);
}

inline void store_integers(const mp_sink_args& args, const int32_t* sums, int64_t row,
                           int64_t first, int64_t count) {
  char* const to = advance(args.dst, 4 * (row * args.dst_stride + first));
  for (int64_t i = 0; i < count; i += kLanes) {
    const int64_t bytes = 4 * (count - i);
    U32 value = load_partial(sums + i, bytes);
    if (args.addend != nullptr) {
      value += load_partial(args.addend + row * args.addend_stride + first + i, bytes);
    }
    store_partial(to + 4 * i, value, bytes);
  }
}

// Some of the sink's rows and columns.
struct SinkPart {
  int64_t row, rows, col, cols;
};

// `sums` start at the part's corner.
template <bool IsPlain = false, class Sum>
MP_INLINE void sink_part(const mp_sink_args& args, const Sum* sums, int64_t stride, SinkPart part) {
  if constexpr (Sum(0.5) == 0) {
    for (int64_t i = 0; args.dst_type == MP_I32 && i < part.rows; ++i) {
      store_integers(args, sums + i * stride, part.row + i, part.col, part.cols);
    }
  }
  with_type(args.dst_type, [&](auto dst) MP_INLINE_LAMBDA {
    if constexpr (constexpr mp_dtype kDst = decltype(dst)::kType; !is_fp8(kDst)) {
      for (int64_t i = 0; i < part.rows; ++i) {
        sink_row<kDst, IsPlain>(args, sums + i * stride, part.row + i, part.col, part.cols);
      }
    }
  });
}

template <class Sum>
__attribute__((noinline)) void sink_sums(const mp_sink_args* given, const Sum* sums, int64_t stride,
                                         SinkPart part) {
  const mp_sink_args args = *given;  // a copy, which the stores cannot alias
  if constexpr (Sum(0.5) != 0) {
    const bool has_arrays =
        args.col_scales != nullptr || args.row_scales != nullptr || args.addend != nullptr;
    if (!has_arrays && args.scale[0] == 1.0F && args.scale[1] == 1.0F)
      return sink_part<true>(args, sums, stride, part);
  }
  sink_part(args, sums, stride, part);
}

inline void sink(const mp_sink_args* args) {
  sink_sums(args, args->sums, args->sums_stride, {0, args->rows, 0, args->cols});
}

}  // namespace
}  // namespace mp
