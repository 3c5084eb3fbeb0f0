// The `epilogue` entry: scale, bias and the output's rounding.
#pragma once

#include "kernels/common/codec.h"

namespace mp {
namespace {

template <mp_dtype Dst>
void finish_rows(const mp_epilogue_args args) {
  const F32 first_scale = splat<F32>(args.scale[0]);
  const F32 second_scale = splat<F32>(args.scale[1]);
  for (int64_t row = 0; row < args.rows; ++row) {
    const float* sums = args.sums + row * args.sums_stride;
    char* to = advance(args.dst, row * args.dst_stride * size_of(Dst));
    const F32 row_bias = splat<F32>(args.row_bias != nullptr ? args.row_bias[row] : 0.0F);
    const auto finish_pair = [&](const void* from, const void* col_bias,
                                 void* out) __attribute__((always_inline)) {
      const Pair sum = load_values<MP_F32>(from);
      const Pair bias =
          args.col_bias != nullptr ? load_values<MP_F32>(col_bias) : Pair{row_bias, row_bias};
      const Pair result = {multiply_add(sum.low * first_scale, second_scale, bias.low),
                           multiply_add(sum.high * first_scale, second_scale, bias.high)};
      store_values<Dst>(out, result, result);
    };
    const float* col_bias = args.col_bias != nullptr ? args.col_bias : sums;
    int64_t col = 0;
    for (; col + kPair <= args.cols; col += kPair) {
      finish_pair(sums + col, col_bias + col, to + col * size_of(Dst));
    }
    if (col < args.cols) {
      Tail tail = load_tail<MP_F32>(sums + col, args.cols - col);
      const Tail bias = load_tail<MP_F32>(col_bias + col, args.cols - col);
      finish_pair(&tail, &bias, &tail);
      store_tail<Dst>(to + col * size_of(Dst), tail, args.cols - col);
    }
  }
}

inline void epilogue(const mp_epilogue_args* args) {
  with_type(args->dst_type, [&](auto dst) {
    if constexpr (!is_fp8(decltype(dst)::kType)) finish_rows<decltype(dst)::kType>(*args);
  });
}

}  // namespace
}  // namespace mp
