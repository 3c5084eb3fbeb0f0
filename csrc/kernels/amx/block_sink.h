// The `sink` entry for a block of full width, row by row. The tiles leave the vector units only a
// few cycles for a row, so all that depends on the columns is prepared once.
#pragma once

#include "kernels/amx/block.h"
#include "kernels/common/sink.h"

namespace mp {
namespace {

static_assert(kBlockSide == kPair);

class BlockSink {
 public:
  MP_INLINE explicit BlockSink(const mp_sink_args& args)
      : args_(args), row_bytes_(args.dst_stride * size_of(args.dst_type)) {}

  MP_INLINE void begin(int64_t col) {
    const auto read = [&](const float* values, float otherwise) MP_INLINE_LAMBDA {
      return values != nullptr ? load_values<MP_F32>(values + col)
                               : Pair{splat<F32>(otherwise), splat<F32>(otherwise)};
    };
    scales_ = read(args_.col_scales, args_.scale[0]);
    bias_ = read(args_.col_bias, 0.0F);
    to_ = advance(args_.dst, col * size_of(args_.dst_type));
    addend_ = args_.addend != nullptr ? args_.addend + col : nullptr;
  }

  // Rows come in their order.
  MP_INLINE void finish(Pair sums, int64_t row) {
    const F32 scale =
        splat<F32>(args_.row_scales != nullptr ? args_.row_scales[row] : args_.scale[1]);
    Pair value = {sums.low * scales_.low * scale, sums.high * scales_.high * scale};
    if (addend_ != nullptr) {
      const Pair addend = load_values<MP_F32>(addend_ + row * args_.addend_stride);
      value = {value.low + addend.low, value.high + addend.high};
    }
    if (args_.row_bias != nullptr) bias_.low = bias_.high = splat<F32>(args_.row_bias[row]);
    value = {value.low + bias_.low, value.high + bias_.high};
    char* const to = step_past(to_, row_bytes_);
    // The next block's part of this row.
    __builtin_prefetch(to + 4 * kBlockSide, 1, 2);
    if (args_.dst_type == MP_BF16) return store_values<MP_BF16>(to, value, value);
    __builtin_prefetch(to + 6 * kBlockSide, 1, 2);
    args_.dst_type == MP_F32 ? store_values<MP_F32>(to, value, value)
                             : store_values<MP_F16>(to, value, value);
  }

 private:
  const mp_sink_args args_;
  const int64_t row_bytes_;
  Pair scales_{}, bias_{};
  char* to_ = nullptr;
  const float* addend_ = nullptr;
};

}  // namespace
}  // namespace mp
