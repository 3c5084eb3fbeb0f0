// The bf16 kernel on tiles. Each block is finished while the next one multiplies.
#pragma once

#include "kernels/amx/block.h"
#include "kernels/common/sink.h"
#include "kernels/common/upcoming.h"

namespace mp {
namespace {

// The vector units' work during one block.
class Bf16Chores {
 public:
  MP_INLINE Bf16Chores(const mp_direct_args& args, int64_t steps)
      : product_(args.product),
        sink_(args.sink != nullptr ? *args.sink : mp_sink_args{}),
        has_sink_(args.sink != nullptr),
        rows_each_call_(ceil_div(product_.rows, 2 * steps)),
        upcoming_(product_) {}

  MP_INLINE void begin(int64_t col) {
    col_ = col;
    row_ = 0;
  }

  MP_INLINE void operator()() {
    // Half of the 16 bytes for each word of a step.
    upcoming_.fetch();
    upcoming_.fetch();
    for (const int64_t end = min(row_ + rows_each_call_, product_.rows); row_ < end; ++row_) {
      const float* const sums = product_.c + row_ * product_.c_stride + col_;
      if (product_.accumulate != 0) {
        __builtin_prefetch(sums + kBlockSide);
        __builtin_prefetch(sums + kBlockSide + kTileSide);
      }
      if (product_.hint != nullptr) {
        const char* hint =
            product_.hint + row_ * product_.hint_row_bytes + col_ * product_.hint_col_bytes;
        __builtin_prefetch(hint, 1, 2);
        __builtin_prefetch(hint + kTileSide * product_.hint_col_bytes, 1, 2);
      }
      if (has_sink_ && col_ > 0) {
        sink_part(sink_, sums - kBlockSide, 0, {row_, 1, col_ - kBlockSide, kBlockSide});
      }
    }
  }

 private:
  const mp_multiply_args product_;
  const mp_sink_args sink_;
  const bool has_sink_;
  const int64_t rows_each_call_;
  Upcoming upcoming_;
  int64_t col_ = 0, row_ = 0;
};

inline void multiply_bf16(const mp_direct_args* args) {
  const mp_multiply_args& given = args->product;
  const int64_t a_row_bytes = args->a_stride != 0 ? 2 * args->a_stride : kChunkBytes;
  TileProduct product{
      {static_cast<const char*>(given.a), kTileSide * a_row_bytes,
       args->a_stride != 0 ? kChunkBytes : 2 * kTileBytes, a_row_bytes},
      {static_cast<const char*>(given.b), kChunkBytes, 2 * kTileBytes, 4 * kBlockSide},
      ceil_div(given.depth, 2 * kChunkWords),
      nullptr,
      4 * given.c_stride,
      given.accumulate != 0};
  Bf16Chores chores(*args, product.steps);
  for (int64_t col = 0; col < given.cols; col += kBlockSide) {
    product.sums = given.c + col;
    chores.begin(col);
    multiply_block<false>(product, given.rows, given.cols - col, chores);
    product.b.first += given.b_panel_bytes;
  }
  if (args->sink == nullptr) return;
  const int64_t last = (given.cols - 1) / kBlockSide * kBlockSide;
  sink_sums(args->sink, given.c + last, given.c_stride, {0, given.rows, last, given.cols - last});
}

}  // namespace
}  // namespace mp
