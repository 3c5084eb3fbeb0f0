// The int8 kernel on tiles: one tile product for all but a wide panel. The vector units add each
// block's outliers and finish it while the next one multiplies.
#pragma once

#include "kernels/amx/block_sink.h"
#include "kernels/x86/integer_units.h"

namespace mp {
namespace {

struct TileCodesUnit : VnniUnit {
  // An outlier takes about 1.2 cycles for 16 channels, in which the tiles do 77 values of K. Those
  // that fit beside the first product are free.
  static constexpr int64_t kValuesPerOutlier = 40;
};

using BlockSums = int32_t[2][kBlockSide][kBlockSide];  // of the first plane, and of the second

// Spreads prefetches over the steps: all at once, they would take up the buffers
// that tile loads need.
class Prefetcher {
 public:
  MP_INLINE Prefetcher(const char* first, int64_t bytes, int64_t steps)
      : next_(first), lines_(first == nullptr ? 0 : min(kMaxLines, ceil_div(bytes, 64 * steps))) {}

  MP_INLINE void fetch() {
    for (int64_t i = 0; i < lines_; ++i, next_ += 64) __builtin_prefetch(next_, 0, 2);
  }

 private:
  static constexpr int64_t kMaxLines = 16;

  const char* next_;
  const int64_t lines_;
};

// The whole sums of one row of a block.
MP_INLINE void complete_row(U32 (&sums)[2], const BlockSums& block, int64_t row,
                            const TileCodes<kBlockSide>& codes, const TileWeights& weights) {
  MP_UNROLL
  for (int64_t v = 0; v < 2; ++v) {
    sums[v] = load<U32>(block[0][row] + v * kLanes);
    if (codes.header.is_wide) sums[v] += load<U32>(block[1][row] + v * kLanes) << 8;
  }
  codes.add_rest<VnniUnit>(sums, row, weights);
}

// For a block that BlockSink does not take: a narrow one, or one that stays integer.
__attribute__((noinline)) void finish_at_once(const mp_multiply_codes_args& args, BlockSums& block,
                                              const char* weights, int64_t col) {
  const int64_t cols = min(kBlockSide, args.sink.cols - col);
  for (int64_t row = 0; row < args.sink.rows; ++row) {
    U32 sums[2];
    // A block of one panel has no right half to read.
    complete_row(sums, block, row, TileCodes<kBlockSide>(args),
                 {weights, cols > kTileSide ? args.b_panel_bytes : 0});
    store(block[0][row], sums[0]);
    store(block[0][row] + kLanes, sums[1]);
  }
  sink_sums(&args.sink, block[0][0], kBlockSide, {0, args.sink.rows, col, cols});
}

// The vector units' work during one block: finishing the block before it.
class Int8Chores {
 public:
  MP_INLINE Int8Chores(const mp_multiply_codes_args& args, int64_t steps)
      : codes_(args),
        sink_(args.sink),
        rows_(args.sink.rows),
        rows_each_step_(ceil_div(rows_, steps)),
        upcoming_(args.upcoming, args.upcoming_bytes, steps * ceil_div(args.sink.cols, kBlockSide)),
        row_(rows_) {}

  MP_INLINE void begin(const BlockSums& sums, const TileOperand& b, int64_t col) {
    sums_ = &sums;
    weights_ = {b.first, b.to_second};
    sink_.begin(col);
    row_ = 0;
  }

  MP_INLINE void prefetch() { upcoming_.fetch(); }

  MP_INLINE void finish_rows() { finish_rows(rows_each_step_); }

  MP_INLINE void finish_rows(int64_t count) {
    for (const int64_t end = min(row_ + count, rows_); row_ < end; ++row_) {
      U32 sums[2];
      complete_row(sums, *sums_, row_, codes_, weights_);
      sink_.finish({__builtin_convertvector(as<I32>(sums[0]), F32),
                    __builtin_convertvector(as<I32>(sums[1]), F32)},
                   row_);
    }
  }

 private:
  const TileCodes<kBlockSide> codes_;
  BlockSink sink_;
  const int64_t rows_, rows_each_step_;
  Prefetcher upcoming_;
  const BlockSums* sums_ = nullptr;
  TileWeights weights_{};
  int64_t row_;
};

inline void multiply_int8(const mp_multiply_codes_args* args) {
  // A few rows would leave most of a tile empty, and memory is their limit.
  constexpr int64_t kFewRows = 4;
  const mp_sink_args& sink = args->sink;
  if (sink.rows <= kFewRows)
    return CodeKernel<VnniUnit, kFewRows, 64, 64, kBlockSide>::multiply(args);

  const TileCodes<kBlockSide> codes(*args);
  TileProduct product{{nullptr, kTileBytes, 2 * kTileBytes, kChunkBytes},
                      {advance(args->b, 0), args->b_panel_bytes, kTileBytes, kChunkBytes},
                      ceil_div(args->depth, kChunkBytes),
                      nullptr,
                      4 * kBlockSide,
                      false};
  Int8Chores chores(*args, product.steps);
  alignas(64) BlockSums sums[2];
  for (int64_t col = 0; col < sink.cols; col += kBlockSide) {
    BlockSums& block = sums[col / kBlockSide % 2];
    for (int plane = 0; plane < (codes.header.is_wide ? 2 : 1); ++plane) {
      product.a.first = plane == 0 ? codes.first : codes.second;
      product.sums = block[plane];
      multiply_block<true>(product, sink.rows, sink.cols - col, chores);
    }
    if (col + kBlockSide <= sink.cols && sink.dst_type != MP_I32) {
      chores.begin(block, product.b, col);
    } else {
      finish_at_once(*args, block, product.b.first, col);
    }
    product.b.first += 2 * args->b_panel_bytes;
  }
  chores.finish_rows(sink.rows);
}

}  // namespace
}  // namespace mp
