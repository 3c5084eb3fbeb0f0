// The bf16 kernel on tiles. Each block is finished while the next one multiplies.
#pragma once

#include "kernels/amx/block.h"
#include "kernels/common/sink.h"
#include "kernels/common/upcoming.h"

namespace mp {
namespace {

// The vector units' work on some rows while the block at `col` multiplies: fetching the next one's
// sums, and finishing the last.
__attribute__((noinline)) void tend_rows(const mp_direct_args& args, int64_t col, int64_t first,
                                         int64_t count) {
  const mp_multiply_args& product = args.product;
  const int64_t stride = product.c_stride;
  const float* sums = product.c + first * stride + col;
  for (int64_t row = 0; product.accumulate != 0 && row < count; ++row) {
    __builtin_prefetch(sums + row * stride + kBlockSide);
    __builtin_prefetch(sums + row * stride + kBlockSide + kTileSide);
  }
  if (args.sink == nullptr) {
    for (int64_t row = first; product.hint != nullptr && row < first + count; ++row) {
      const char* hint = product.hint + row * product.hint_row_bytes + col * product.hint_col_bytes;
      __builtin_prefetch(hint, 1, 2);
      __builtin_prefetch(hint + kTileSide * product.hint_col_bytes, 1, 2);
    }
    return;
  }
  if (col == 0) return;
  const mp_sink_args sink = *args.sink;
  with_type(sink.dst_type, [&](auto dst) MP_INLINE_LAMBDA {
    if constexpr (constexpr mp_dtype kDst = decltype(dst)::kType; !is_fp8(kDst)) {
      const SinkPart part{first, count, col - kBlockSide, kBlockSide};
      const char* place = advance(sink.dst, (first * sink.dst_stride + part.col) * size_of(kDst));
      sink_strip<kDst, false, true>(sink, part, [&](auto read) MP_INLINE_LAMBDA {
        prefetch_place(step_past(place, sink.dst_stride * size_of(kDst)), kDst);
        return read(step_past(sums, stride) - kBlockSide);
      });
    }
  });
}

class Bf16Chores {
 public:
  MP_INLINE Bf16Chores(const mp_direct_args& args, int64_t steps)
      : args_(args),
        rows_(args.product.rows),
        rows_each_step_(round_up(ceil_div(rows_, steps), kChoreRows<false>)),
        upcoming_(args.product) {}

  MP_INLINE void begin(int64_t col) {
    col_ = col;
    row_ = 0;
  }

  // 16 bytes for each word of a step.
  MP_INLINE void prefetch() {
    MP_UNROLL
    for (int line = 0; line < 4; ++line) upcoming_.fetch();
  }

  MP_INLINE void finish_rows() {
    if (row_ >= rows_) return;
    tend_rows(args_, col_, row_, min(rows_each_step_, rows_ - row_));
    row_ += rows_each_step_;
  }

 private:
  const mp_direct_args& args_;
  const int64_t rows_, rows_each_step_;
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
