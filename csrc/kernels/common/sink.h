// The `sink` entry: scales, addend, bias and the output's rounding. Kernels that finish their own
// sums use its parts. Nothing fuses, so all backends agree.
#pragma once

#include "kernels/common/codec.h"

namespace mp {
namespace {

// Some of the sink's rows and columns.
struct SinkPart {
  int64_t row, rows, col, cols;
};

// Finishes a strip of kPair columns, or of fewer unless it `IsWhole`. All that depends on the
// columns is read once. `IsPlain`: only a bias applies. `next_sums(read)` gives each row's sums in
// turn, and may `read` that many words from memory.
template <mp_dtype Dst, bool IsPlain, bool IsWhole, class NextSums>
MP_INLINE void sink_strip(const mp_sink_args& args, SinkPart part, NextSums next_sums) {
  const auto read = [&](const void* from) MP_INLINE_LAMBDA {
    if constexpr (IsWhole) return load_values<MP_F32>(from);
    const Tail tail = load_tail<MP_F32>(from, part.cols);
    return load_values<MP_F32>(&tail);
  };
  const auto of_cols = [&](const float* values, float otherwise) MP_INLINE_LAMBDA {
    return values != nullptr ? read(values + part.col)
                             : Pair{splat<F32>(otherwise), splat<F32>(otherwise)};
  };
  const Pair scales = of_cols(IsPlain ? nullptr : args.col_scales, args.scale[0]);
  Pair bias = of_cols(args.col_bias, 0.0F);
  char* to = advance(args.dst, (part.row * args.dst_stride + part.col) * size_of(Dst));
  for (int64_t row = part.row; row < part.row + part.rows; ++row) {
    Pair value = next_sums(read);
    if constexpr (!IsPlain) {
      const F32 scale =
          splat<F32>(args.row_scales != nullptr ? args.row_scales[row] : args.scale[1]);
      value = {value.low * scales.low * scale, value.high * scales.high * scale};
      if (args.addend != nullptr) {
        const Pair addend = read(args.addend + row * args.addend_stride + part.col);
        value = {value.low + addend.low, value.high + addend.high};
      }
    }
    if (args.row_bias != nullptr) bias.low = bias.high = splat<F32>(args.row_bias[row]);
    value = {value.low + bias.low, value.high + bias.high};
    if constexpr (IsWhole) {
      store_values<Dst>(to, value, value);
    } else {
      Tail tail{};
      store_values<Dst>(&tail, value, value);
      store_tail<Dst>(to, tail, part.cols);
    }
    to += args.dst_stride * size_of(Dst);
  }
}

MP_INLINE Pair integers_to_floats(U32 low, U32 high) {
  return {__builtin_convertvector(as<I32>(low), F32), __builtin_convertvector(as<I32>(high), F32)};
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

template <mp_dtype Dst, bool IsPlain, bool IsWhole, class Sum>
MP_INLINE void sink_stored_strip(const mp_sink_args& args, const Sum* sums, int64_t stride,
                                 SinkPart part) {
  sink_strip<Dst, IsPlain, IsWhole>(args, part, [&](auto read) MP_INLINE_LAMBDA {
    const Pair bits = read(step_past(sums, stride));
    return Sum(0.5) != 0 ? bits : integers_to_floats(as<U32>(bits.low), as<U32>(bits.high));
  });
}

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
      const auto sink_rows = [&](int64_t first, int64_t count) MP_INLINE_LAMBDA {
        SinkPart strip{part.row + first, count, part.col, part.cols};
        const Sum* from = sums + first * stride;
        for (; strip.cols >= kPair; strip.col += kPair, strip.cols -= kPair, from += kPair) {
          sink_stored_strip<kDst, IsPlain, true>(args, from, stride, strip);
        }
        if (strip.cols > 0) sink_stored_strip<kDst, IsPlain, false>(args, from, stride, strip);
      };
      // Short rows share the work for their columns. Long ones are written in memory's order.
      constexpr int64_t kShortRows = 32;
      if (part.cols <= 2 * kPair) {
        for (int64_t i = 0; i < part.rows; i += kShortRows)
          sink_rows(i, min(kShortRows, part.rows - i));
      } else {
        for (int64_t i = 0; i < part.rows; ++i) sink_rows(i, 1);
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
