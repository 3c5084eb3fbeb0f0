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

// The vector units' work during one block: finishing the block before it.
class Int8Chores {
 public:
  MP_INLINE Int8Chores(const mp_multiply_codes_args& args, int64_t steps)
      : codes_(args),
        args_(args.sink),
        sink_(args.sink),
        rows_(args.sink.rows),
        rows_each_step_(ceil_div(rows_, steps)),
        upcoming_(args.upcoming, args.upcoming_bytes, steps * ceil_div(args_.cols, kBlockSide)),
        row_(rows_) {}

  MP_INLINE void begin(const BlockSums& sums, const TileOperand& b, int64_t col) {
    sums_ = &sums;
    // A block of one panel has no right half to read.
    weights_ = {b.first, args_.cols - col > kTileSide ? b.to_second : 0};
    col_ = col;
    row_ = 0;
    is_usual_ = col + kBlockSide <= args_.cols && args_.dst_type != MP_I32;
    if (is_usual_) sink_.begin(col);
  }

  MP_INLINE void prefetch() { upcoming_.fetch(); }

  MP_INLINE void finish_rows() { finish_rows(rows_each_step_); }

  MP_INLINE void finish_rows(int64_t count) {
    for (const int64_t end = min(row_ + count, rows_); row_ < end; ++row_) {
      U32 sums[2] = {load<U32>((*sums_)[0][row_]), load<U32>((*sums_)[0][row_] + kLanes)};
      if (codes_.header.is_wide) {
        MP_UNROLL
        for (int64_t v = 0; v < 2; ++v) sums[v] += load<U32>((*sums_)[1][row_] + v * kLanes) << 8;
      }
      codes_.add_rest<VnniUnit>(sums, row_, weights_);
      if (is_usual_) {
        sink_.finish({__builtin_convertvector(as<I32>(sums[0]), F32),
                      __builtin_convertvector(as<I32>(sums[1]), F32)},
                     row_);
        continue;
      }
      alignas(64) int32_t finished[kBlockSide];
      store(finished, sums[0]);
      store(finished + kLanes, sums[1]);
      sink_sums(&args_, finished, 0, {row_, 1, col_, min(kBlockSide, args_.cols - col_)});
    }
  }

 private:
  const TileCodes<kBlockSide> codes_;
  const mp_sink_args& args_;
  BlockSink sink_;
  const int64_t rows_, rows_each_step_;
  Prefetcher upcoming_;
  const BlockSums* sums_ = nullptr;
  TileWeights weights_{};
  bool is_usual_ = false;
  int64_t col_ = 0, row_;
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
    chores.begin(block, product.b, col);
    product.b.first += 2 * args->b_panel_bytes;
  }
  chores.finish_rows(sink.rows);
}

}  // namespace
}  // namespace mp
