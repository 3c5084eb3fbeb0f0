// The int8 kernel on tiles: one tile product for all but a wide panel. The vector units add each
// block's outliers and finish it while the next one multiplies.
#pragma once

#include "kernels/amx/block.h"
#include "kernels/x86/integer_units.h"

namespace mp {
namespace {

struct TileCodesUnit : VnniUnit {
  // An outlier takes about 1.2 cycles for 16 channels, in which the tiles do 77 values of K. Those
  // that fit beside the first product are free.
  static constexpr int64_t kValuesPerOutlier = 40;
  static constexpr bool kClamps = true;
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

// A block of sums that the tiles have stored.
struct StoredBlock {
  const mp_multiply_codes_args& args;
  const TileCodes<kBlockSide> codes;
  const BlockSums* sums;
  const char* weights;
  int64_t col;
};

enum class Codes : uint8_t { kSmallOutliers, kAnyOutliers, kWide };

// Gives the whole sums of each row in turn.
template <Codes Kind>
class BlockRows {
 public:
  MP_INLINE BlockRows(const StoredBlock& block, int64_t first, int64_t to_right)
      : sums_((*block.sums)[0][first]),
        start_(block.codes.header.start + first),
        end_(block.codes.header.ends + first),
        outliers_(reinterpret_cast<const Outlier*>(block.codes.second)),
        next_(outliers_ + (first == 0 ? 0 : block.codes.header.ends[first - 1])),
        left_(block.weights),
        right_(block.weights + to_right) {}

  MP_INLINE void read(U32& left, U32& right) {
    left = load<U32>(sums_) + *start_;
    right = load<U32>(sums_ + kLanes) + *start_;
    if constexpr (Kind == Codes::kWide) {
      left += load<U32>(sums_ + kBlockSide * kBlockSide) << 8;
      right += load<U32>(sums_ + kBlockSide * kBlockSide + kLanes) << 8;
    } else {
      for (const Outlier* end = outliers_ + *end_; next_ != end; ++next_) {
        left = add(left, load<U32>(left_ + next_->offset));
        right = add(right, load<U32>(right_ + next_->offset));
      }
    }
    sums_ += kBlockSide;
    ++start_;
    ++end_;
  }

 private:
  [[nodiscard]] MP_INLINE U32 add(U32 sum, U32 weights) const {
    return Kind == Codes::kSmallOutliers
               ? VnniUnit::add_quads(sum, weights, splat<U32>(next_->selector))
               : VnniUnit::add_outlier(sum, weights, *next_);
  }

  const int32_t* sums_;
  const uint32_t* start_;
  const uint32_t* end_;
  const Outlier* const outliers_;
  const Outlier* next_;
  const char* const left_;
  const char* const right_;
};

// The tiles leave the vector units only 24 cycles for a row at a depth of 768, so each common case
// has a loop with no choice left in it.
template <Codes Kind, mp_dtype Dst>
void finish_block_rows(const StoredBlock& block, int64_t first, int64_t count) {
  mp_sink_args sink = block.args.sink;
  sink.addend = sink.row_bias = nullptr;
  if (sink.row_scales == nullptr) __builtin_unreachable();
  BlockRows<Kind> rows(block, first, block.args.b_panel_bytes);
  const char* place = advance(sink.dst, (first * sink.dst_stride + block.col) * size_of(Dst));
  sink_strip<Dst, false, true>(
      sink, {first, count, block.col, kBlockSide}, [&](auto) MP_INLINE_LAMBDA {
        prefetch_place(step_past(place, sink.dst_stride * size_of(Dst)), Dst);
        U32 left;
        U32 right;
        rows.read(left, right);
        return integers_to_floats(left, right);
      });
}

using RowFinisher = void (*)(const StoredBlock&, int64_t, int64_t);

// Null for the rare cases.
inline RowFinisher finisher_for(const mp_sink_args& sink, const CodeHeader& header) {
  RowFinisher found = nullptr;
  if (sink.addend != nullptr || sink.row_bias != nullptr || sink.row_scales == nullptr)
    return found;
  with_type(sink.dst_type, [&](auto dst) {
    if constexpr (constexpr mp_dtype kDst = decltype(dst)::kType; !is_fp8(kDst)) {
      found = header.is_wide     ? finish_block_rows<Codes::kWide, kDst>
              : header.has_large ? finish_block_rows<Codes::kAnyOutliers, kDst>
                                 : finish_block_rows<Codes::kSmallOutliers, kDst>;
    }
  });
  return found;
}

// For those, and for a narrow block.
__attribute__((noinline)) void finish_at_once(const mp_multiply_codes_args& args, BlockSums& sums,
                                              const char* weights, int64_t col) {
  const int64_t cols = min(kBlockSide, args.sink.cols - col);
  const StoredBlock block{args, TileCodes<kBlockSide>(args), &sums, weights, col};
  const auto complete = [&](auto rows) {
    for (int64_t row = 0; row < args.sink.rows; ++row) {
      U32 left;
      U32 right;
      rows.read(left, right);
      store(sums[0][row], left);
      store(sums[0][row] + kLanes, right);
    }
  };
  // A block of one panel has no right half to read.
  const int64_t to_right = cols > kTileSide ? args.b_panel_bytes : 0;
  block.codes.header.is_wide ? complete(BlockRows<Codes::kWide>(block, 0, to_right))
                             : complete(BlockRows<Codes::kAnyOutliers>(block, 0, to_right));
  sink_sums(&args.sink, sums[0][0], kBlockSide, {0, args.sink.rows, col, cols});
}

// The vector units' work during one block: finishing the block before it.
class Int8Chores {
 public:
  MP_INLINE Int8Chores(const mp_multiply_codes_args& args, int64_t steps)
      : block_{args, TileCodes<kBlockSide>(args), nullptr, nullptr, 0},
        finish_(finisher_for(args.sink, block_.codes.header)),
        rows_(args.sink.rows),
        rows_each_step_(round_up(ceil_div(rows_, steps), kChoreRows<true>)),
        upcoming_(args.upcoming, args.upcoming_bytes, steps * ceil_div(args.sink.cols, kBlockSide)),
        row_(rows_) {}

  [[nodiscard]] MP_INLINE bool can_finish() const { return finish_ != nullptr; }

  MP_INLINE void begin(const BlockSums& sums, const char* weights, int64_t col) {
    block_.sums = &sums;
    block_.weights = weights;
    block_.col = col;
    row_ = 0;
  }

  MP_INLINE void prefetch() { upcoming_.fetch(); }

  MP_INLINE void finish_rows() { finish_rows(rows_each_step_); }

  MP_INLINE void finish_rows(int64_t count) {
    if (row_ >= rows_) return;
    finish_(block_, row_, min(count, rows_ - row_));
    row_ += count;
  }

 private:
  StoredBlock block_;
  const RowFinisher finish_;
  const int64_t rows_, rows_each_step_;
  Prefetcher upcoming_;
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
    if (col + kBlockSide <= sink.cols && chores.can_finish()) {
      chores.begin(block, product.b.first, col);
    } else {
      finish_at_once(*args, block, product.b.first, col);
    }
    product.b.first += 2 * args->b_panel_bytes;
  }
  chores.finish_rows(sink.rows);
}

}  // namespace
}  // namespace mp
