// The bf16 kernel on tiles. Each block is finished while the next one multiplies.
#pragma once

#include "kernels/amx/block_sink.h"
#include "kernels/common/upcoming.h"

namespace mp {
namespace {

// The vector units' work during one block: fetching the next one's sums, and finishing the last.
class Bf16Chores {
 public:
  MP_INLINE Bf16Chores(const mp_direct_args& args, int64_t steps)
      : product_(args.product),
        sink_(args.sink != nullptr ? *args.sink : mp_sink_args{}),
        has_sink_(args.sink != nullptr),
        rows_each_step_(ceil_div(product_.rows, steps)),
        upcoming_(product_) {}

  MP_INLINE void begin(int64_t col) {
    sums_ = product_.c + col;
    hint_ = has_sink_ || product_.hint == nullptr ? nullptr
                                                  : product_.hint + col * product_.hint_col_bytes;
    finishes_ = has_sink_ && col > 0;
    if (finishes_) sink_.begin(col - kBlockSide);
    row_ = finishes_ || hint_ != nullptr || product_.accumulate != 0 ? 0 : product_.rows;
  }

  // 16 bytes for each word of a step.
  MP_INLINE void prefetch() {
    MP_UNROLL
    for (int line = 0; line < 4; ++line) upcoming_.fetch();
  }

  MP_INLINE void finish_rows() {
    for (const int64_t end = min(row_ + rows_each_step_, product_.rows); row_ < end; ++row_) {
      const float* const sums = step_past(sums_, product_.c_stride);
      if (product_.accumulate != 0) {
        __builtin_prefetch(sums + kBlockSide);
        __builtin_prefetch(sums + kBlockSide + kTileSide);
      }
      if (finishes_) {
        sink_.finish(load_values<MP_F32>(sums - kBlockSide), row_);
      } else if (hint_ != nullptr) {
        const char* const hint = step_past(hint_, product_.hint_row_bytes);
        __builtin_prefetch(hint, 1, 2);
        __builtin_prefetch(hint + kTileSide * product_.hint_col_bytes, 1, 2);
      }
    }
  }

 private:
  const mp_multiply_args product_;
  BlockSink sink_;
  const bool has_sink_;
  const int64_t rows_each_step_;
  Upcoming upcoming_;
  const float* sums_ = nullptr;
  const char* hint_ = nullptr;
  bool finishes_ = false;
  int64_t row_ = 0;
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
