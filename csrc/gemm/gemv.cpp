#include "gemm/gemv.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/scratch.h"
#include "base/threads.h"

namespace mp {
namespace {

// The fp32 inputs are meant for the L2 cache: 256 KB up to 8 rows, and 32 KB a row beyond. A row
// of sums is meant for L1, and takes 16 KB.
constexpr int64_t kMaxDepth = 8192;
constexpr int64_t kMaxInputs = 65536;  // with the fewest rows, lines are read whole
constexpr int64_t kMaxCols = 4096;
// 16 KB of fp32: half of the smallest L1 cache.
constexpr int64_t kStagedWeights = 4096;
// Three cache lines. An odd number keeps the rows from competing for the same cache sets.
constexpr int64_t kRowPadding = 48;
// Kernels take 3 or 4 lines of weights at a time.
constexpr int64_t kLineMultiple = 12;

// The few rows as fp32, padded with zeros.
void widen_rows(const Backend& backend, const Source& source, const Window& window, float* x,
                int64_t stride) {
  Scratch scratch;
  if (source.transposed) {
    constexpr int64_t kPiece = 128;
    char* staging = scratch.take<char>(staging_bytes(kPiece, window.rows));
    for (int64_t k = 0; k < window.depth; k += kPiece) {
      const Window piece{window.batch, window.row, window.rows, window.k + k,
                         min(kPiece, window.depth - k)};
      const mp_block block = source.read(backend, piece, MP_F32, staging);
      const mp_transpose_args args{block.data, x + k, block.depth, block.rows, block.stride,
                                   stride,     4};
      backend.transpose(&args);
    }
  } else {
    char* staging = scratch.take<char>(staging_bytes(window.rows, window.depth));
    const mp_block block = source.read(backend, window, MP_F32, staging);
    for (int64_t row = 0; row < window.rows; ++row) {
      std::copy_n(static_cast<const float*>(block.data) + row * block.stride, window.depth,
                  x + row * stride);
    }
  }
  for (int64_t row = 0; row < window.rows; ++row) {
    std::fill(x + row * stride + window.depth, x + row * stride + round_up(window.depth, 32), 0.0F);
  }
}

// The kernel multiplies inputs by codes first, and applies the scales to the sums. With very large
// or very small inputs, those sums could overflow or underflow although the real results do not.
bool is_extreme(const Backend& backend, const mp_few_rows_args& product, int64_t depth) {
  float amax = 0.0F;
  mp_convert_args args{};
  args.src = product.x;
  args.rows = product.rows;
  args.cols = depth;
  args.src_stride = product.x_stride;
  args.amax = &amax;
  backend.convert(&args);
  return amax > 0x1p96F || (amax > 0.0F && amax < 0x1p-80F);
}

void multiply_lines(const Backend& backend, const Product& product, const Tile& tile,
                    bool reads_codes) {
  const Source& weights = product.b;
  const bool staged = !reads_codes && !weights.in_place;
  const int64_t max_depth =
      even_piece(product.k, staged ? kMaxDepth : max(kMaxDepth, kMaxInputs / tile.rows), 32);
  // Weights that must be rounded first pass through L1, a few of their lines at a time.
  int64_t piece_cols = tile.cols;
  int64_t piece_depth = max_depth;
  if (staged && weights.transposed) {
    piece_depth = round_up(ceil_div(kStagedWeights, tile.cols), 4);
  } else if (staged) {
    piece_cols = min(tile.cols, round_up(ceil_div(kStagedWeights, max_depth), kLineMultiple));
  }

  Scratch scratch;
  mp_few_rows_args args{};
  args.rows = tile.rows;
  args.x_stride = max_depth + kRowPadding;
  args.sums_stride = round_up(tile.cols, 32) + kRowPadding;
  auto* x = scratch.take<float>(tile.rows * args.x_stride);
  auto* sums = scratch.take_zeroed<float>(tile.rows * args.sums_stride);
  char* staging = !staged              ? nullptr
                  : weights.transposed ? scratch.take<char>(staging_bytes(piece_depth, piece_cols))
                                       : scratch.take<char>(staging_bytes(piece_cols, piece_depth));
  for (int64_t first_k = 0; first_k < product.k; first_k += max_depth) {
    const int64_t depth = min(max_depth, product.k - first_k);
    widen_rows(backend, product.a, {tile.batch, tile.row, tile.rows, first_k, depth}, x,
               args.x_stride);
    if (reads_codes) {
      mp_few_rows_scaled_args scaled =
          weights.codes({tile.batch, tile.col, tile.cols, first_k, depth});
      scaled.product = {x, scaled.product.w, sums, tile.rows, args.x_stride, args.sums_stride};
      if (is_extreme(backend, scaled.product, depth)) {
        return multiply_lines(backend, product, tile, false);
      }
      backend.few_rows_scaled(&scaled);
      continue;
    }
    for (int64_t k = 0; k < depth; k += piece_depth) {
      for (int64_t col = 0; col < tile.cols; col += piece_cols) {
        const Window piece{tile.batch, tile.col + col, min(piece_cols, tile.cols - col),
                           first_k + k, min(piece_depth, depth - k)};
        args.w = weights.read(backend, piece, weights.cheapest_type, staging);
        args.x = x + k;
        args.sums = sums + col;
        backend.few_rows(&args);
      }
    }
  }
  product.out.store(backend, tile, sums, args.sums_stride);
}

}  // namespace

void run_gemv(const Backend& backend, const Plan& plan, const Product& product, const Tile& region,
              int64_t batches) {
  const int64_t shares = plan.cols.tasks();
  parallel_for(batches * shares, plan.team, [&](int64_t index) {
    const int64_t first = index % shares * plan.cols.task;
    const int64_t end = min(first + plan.cols.task, region.cols);
    const int64_t cols = even_piece(end - first, kMaxCols, 32);
    for (int64_t col = first; col < end; col += cols) {
      multiply_lines(backend, product,
                     {region.batch + index / shares, region.row, region.rows, region.col + col,
                      min(cols, end - col)},
                     product.b.has_codes);
    }
  });
}

}  // namespace mp
