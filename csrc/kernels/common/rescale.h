// The `rescale` entry: scales for rows and columns, on 8-bit weights or on sums.
#pragma once

#include "kernels/common/codec.h"

namespace mp {
namespace {

template <mp_dtype Src, mp_dtype Dst, bool ScalesCols>
void rescale_rows(const mp_rescale_args args) {
  const int64_t src_bytes = args.src_stride * size_of(Src);
  // Short runs end before the hardware prefetcher has caught on.
  const int64_t ahead = args.rows > 1 ? src_bytes * ceil_div(4096, args.cols * size_of(Src)) : 4096;
  for (int64_t row = 0; row < args.rows; ++row) {
    const char* from = advance(args.src, row * src_bytes);
    char* to = advance(args.dst, row * args.dst_stride * size_of(Dst));
    const float row_scale = args.row_scales != nullptr ? args.row_scales[row] : 1.0F;
    const auto scale_pair = [&](const void* source, const void* col_scales,
                                void* out) MP_INLINE_LAMBDA {
      Pair values = load_values<Src>(source);
      values = {values.low * row_scale, values.high * row_scale};
      if constexpr (ScalesCols) {
        const Pair scales = load_values<MP_F32>(col_scales);
        values = {values.low * scales.low, values.high * scales.high};
      }
      if constexpr (Dst == MP_BF16) {
        store_upper_halves(out, as<U32>(values.low), as<U32>(values.high));
      } else {
        store_values<MP_F32>(out, values, values);
      }
    };
    int64_t col = 0;
    for (; col + kPair <= args.cols; col += kPair) {
      if constexpr (Src != MP_F32) __builtin_prefetch(from + col * size_of(Src) + ahead, 0, 2);
      scale_pair(from + col * size_of(Src), ScalesCols ? args.col_scales + col : nullptr,
                 to + col * size_of(Dst));
    }
    if (col < args.cols) {
      Tail tail = load_tail<Src>(from + col * size_of(Src), args.cols - col);
      const Tail scales =
          ScalesCols ? load_tail<MP_F32>(args.col_scales + col, args.cols - col) : Tail{};
      scale_pair(&tail, &scales, &tail);
      store_tail<Dst>(to + col * size_of(Dst), tail, args.cols - col);
    }
  }
}

template <mp_dtype Src, mp_dtype Dst>
void rescale_to(const mp_rescale_args& args) {
  if (args.col_scales != nullptr) return rescale_rows<Src, Dst, true>(args);
  rescale_rows<Src, Dst, false>(args);
}

inline void rescale(const mp_rescale_args* args) {
  with_type_or_int8(args->src_type, [&](auto src) {
    constexpr mp_dtype kSrc = decltype(src)::kType;
    if (args->dst_type == MP_BF16) return rescale_to<kSrc, MP_BF16>(*args);
    rescale_to<kSrc, MP_F32>(*args);
  });
}

}  // namespace
}  // namespace mp
