// GEMV, and products with a few more rows: the `few_rows` and `few_rows_scaled` entries. Memory is
// the limit here, so weights are decoded in registers.
#pragma once

#include "kernels/common/dot_tile.h"

namespace mp {
namespace {

constexpr int64_t kGemvTileRows = 4;

// Weights contiguous along N: adds Steps lines of them into Rows rows of sums.
template <mp_dtype Type, int64_t Rows, int64_t Steps>
void axpy_tile(const mp_few_rows_args& args, int64_t first_row, int64_t first_k) {
  const int64_t cols = args.w.rows;
  const int64_t w_bytes = args.w.stride * size_of(Type);
  const int64_t x_stride = args.x_stride;
  const int64_t sums_stride = args.sums_stride;
  const char* w = advance(args.w.data, first_k * w_bytes);
  const float* x = args.x + first_row * x_stride + first_k;
  float* const out = args.sums + first_row * sums_stride;
  const auto take = [&](int64_t col, auto read) MP_INLINE_LAMBDA {
    Pair sums[Rows];
    MP_UNROLL
    for (int64_t row = 0; row < Rows; ++row) {
      sums[row] = load_values<MP_F32>(out + row * sums_stride + col);
    }
    MP_UNROLL
    for (int64_t step = 0; step < Steps; ++step) {
      const char* from = w + step * w_bytes + col * size_of(Type);
      __builtin_prefetch(from + Steps * w_bytes, 0, 2);
      const Pair weights = read(from);
      MP_UNROLL
      for (int64_t row = 0; row < Rows; ++row) {
        const F32 value = splat<F32>(x[row * x_stride + step]);
        sums[row] = {multiply_add(value, weights.low, sums[row].low),
                     multiply_add(value, weights.high, sums[row].high)};
      }
    }
    MP_UNROLL
    for (int64_t row = 0; row < Rows; ++row) {
      store_values<MP_F32>(out + row * sums_stride + col, sums[row], sums[row]);
    }
  };
  int64_t col = 0;
  for (; col + kPair <= cols; col += kPair) {
    take(col, [](const char* from) { return load_values<Type>(from); });
  }
  if (col < cols) {
    take(col, [&](const char* from) {
      const Tail tail = load_tail<Type>(from, cols - col);
      return load_values<Type>(&tail);
    });
  }
}

template <int64_t Count>
struct RowCount {
  static constexpr int64_t kRows = Count;
};

// Calls tile(RowCount, first row) for all rows, so that later ones find the weights in L1.
template <int64_t Rows = kGemvTileRows, class Tile>
MP_INLINE void sweep_rows(int64_t row, int64_t rows, Tile tile) {
  for (; row + Rows <= rows; row += Rows) tile(RowCount<Rows>{}, row);
  if constexpr (Rows > 1) sweep_rows<Rows / 2>(row, rows, tile);
}

template <mp_dtype Type, int64_t Steps>
void sweep_axpy(const mp_few_rows_args& args, int64_t k) {
  for (; k + Steps <= args.w.depth; k += Steps) {
    sweep_rows(0, args.rows, [&](auto count, int64_t row) {
      axpy_tile<Type, decltype(count)::kRows, Steps>(args, row, k);
    });
  }
  if constexpr (Steps > 1) sweep_axpy<Type, 1>(args, k);
}

// Takes lines from `first` on, as long as they fill a tile. Returns the next line.
template <mp_dtype Type, template <int64_t> class Scales, int64_t MaxRows, int64_t Cols, class Args>
int64_t sweep_lines(const mp_few_rows_args& product, const Args& args, const float* shuffled,
                    int64_t first) {
  const int64_t gap = (product.w.rows - first) / Cols;
  if (gap == 0) return first;
  Scales<Cols> scales(args, {first, gap});
  for (int64_t line = first; line < first + gap; ++line, scales.next()) {
    sweep_rows<MaxRows>(0, product.rows, [&](auto count, int64_t row) {
      DotTile<Type, decltype(count)::kRows, Cols>::run(product, shuffled, scales, row, {line, gap});
    });
  }
  return first + gap * Cols;
}

template <mp_dtype Type, template <int64_t> class Scales, class Args>
void sweep_dots(const mp_few_rows_args& product, const Args& args, const float* shuffled) {
  const int64_t done = kRegisters == 32 || product.rows > 1
                           ? sweep_lines<Type, Scales, kGemvTileRows, kRegisters == 32 ? 4 : 3>(
                                 product, args, shuffled, 0)
                           : sweep_lines<Type, Scales, 1, 4>(product, args, shuffled, 0);
  sweep_lines<Type, Scales, kGemvTileRows, 1>(product, args, shuffled, done);
}

// Calls sweep(a piece of the product, its first k, its shuffled inputs or null).
template <mp_dtype Type, class Sweep>
MP_INLINE void with_shuffled_inputs(const mp_few_rows_args& whole, Sweep sweep) {
  constexpr int64_t kMaxDepth = 16384;
  if (Type != MP_E4M3 || whole.rows > 1) return sweep(whole, 0, nullptr);
  alignas(64) float shuffled[Type == MP_E4M3 ? kMaxDepth : 1];
  const int64_t depth = even_piece(whole.w.depth, kMaxDepth, 64);
  for (int64_t k = 0; k < whole.w.depth; k += depth) {
    mp_few_rows_args piece = whole;
    piece.x += k;
    piece.w.data = advance(whole.w.data, k);
    piece.w.depth = min(depth, whole.w.depth - k);
    shuffle_inputs(piece.x, piece.w.depth, shuffled);
    sweep(piece, k, shuffled);
  }
}

inline void gemv(const mp_few_rows_args* args) {
  with_type(args->w.type, [&](auto type) {
    constexpr mp_dtype kType = decltype(type)::kType;
    if (args->w.transposed != 0) return sweep_axpy<kType, 4>(*args, 0);
    with_shuffled_inputs<kType>(*args, [](const auto& piece, int64_t, const float* shuffled) {
      sweep_dots<kType, Unscaled>(piece, piece, shuffled);
    });
  });
}

inline void gemv_scaled(const mp_few_rows_scaled_args* args) {
  with_type_or_int8(args->product.w.type, [&](auto type) {
    constexpr mp_dtype kType = decltype(type)::kType;
    if constexpr (size_of(kType) == 1) {
      with_shuffled_inputs<kType>(args->product,
                                  [&](const auto& piece, int64_t k, const float* shuffled) {
                                    mp_few_rows_scaled_args scaled = *args;
                                    scaled.first_k += k;
                                    sweep_dots<kType, LineScales>(piece, scaled, shuffled);
                                  });
    }
  });
}

}  // namespace
}  // namespace mp
