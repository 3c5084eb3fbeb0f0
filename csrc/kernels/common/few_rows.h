// The `few_rows` entry. Memory is the limit here, so weights are decoded in registers.
#pragma once

#include "kernels/common/codec.h"

namespace mp {
namespace {

constexpr int64_t kFewRowsTile = 4;

// Weights contiguous along K: Rows x Cols dot products.
template <mp_dtype Type, int64_t Rows, int64_t Cols>
void dot_tile(const mp_few_rows_args& args, int64_t first_row, int64_t first_col) {
  const int64_t depth = args.w.depth;
  const int64_t w_bytes = args.w.stride * size_of(Type);
  const int64_t x_stride = args.x_stride;
  const char* w = advance(args.w.data, first_col * w_bytes);
  const float* x = args.x + first_row * x_stride;
  // With one row there are too few sums to hide the latency of an FMA.
  constexpr int64_t kChains = Rows == 1 ? 2 : 1;
  F32 sums[Rows][Cols][kChains] = {};
  const auto take = [&](int64_t k, int64_t col, Pair weights) __attribute__((always_inline)) {
    MP_UNROLL
    for (int64_t row = 0; row < Rows; ++row) {
      const Pair values = load_values<MP_F32>(x + row * x_stride + k);
      auto& sum = sums[row][col];
      sum[0] = multiply_add(values.low, weights.low, sum[0]);
      sum[kChains - 1] = multiply_add(values.high, weights.high, sum[kChains - 1]);
    }
  };
  int64_t k = 0;
  for (; k + kPair <= depth; k += kPair) {
    MP_UNROLL
    for (int64_t col = 0; col < Cols; ++col) {
      const char* from = w + col * w_bytes + k * size_of(Type);
      __builtin_prefetch(from + Cols * w_bytes, 0, 2);
      take(k, col, load_unscaled<Type>(from));
    }
  }
  if (k < depth) {
    MP_UNROLL
    for (int64_t col = 0; col < Cols; ++col) {
      const Tail tail = load_tail<Type>(w + col * w_bytes + k * size_of(Type), depth - k);
      take(k, col, load_unscaled<Type>(&tail));
    }
  }
  MP_UNROLL
  for (int64_t row = 0; row < Rows; ++row) {
    MP_UNROLL
    for (int64_t col = 0; col < Cols; ++col) {
      const F32 sum =
          kChains == 1 ? sums[row][col][0] : sums[row][col][0] + sums[row][col][kChains - 1];
      args.sums[(first_row + row) * args.sums_stride + first_col + col] +=
          sum_lanes(sum) * kDecodeFactor<Type>;
    }
  }
}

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
  const auto take = [&](int64_t col, auto read) __attribute__((always_inline)) {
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

template <mp_dtype Type, bool Transposed, int64_t Width, int64_t Rows = kFewRowsTile>
void sweep_rows(const mp_few_rows_args& args, int64_t row, int64_t position) {
  for (; row + Rows <= args.rows; row += Rows) {
    if constexpr (Transposed) {
      axpy_tile<Type, Rows, Width>(args, row, position);
    } else {
      dot_tile<Type, Rows, Width>(args, row, position);
    }
  }
  if constexpr (Rows > 1) sweep_rows<Type, Transposed, Width, Rows / 2>(args, row, position);
}

// Takes Width lines of the weights at a time, so later rows find them in the L1 cache.
template <mp_dtype Type, bool Transposed, int64_t Width>
void sweep_lines(const mp_few_rows_args& args) {
  const int64_t lines = Transposed ? args.w.depth : args.w.rows;
  int64_t line = 0;
  for (; line + Width <= lines; line += Width) sweep_rows<Type, Transposed, Width>(args, 0, line);
  for (; line < lines; ++line) sweep_rows<Type, Transposed, 1>(args, 0, line);
}

inline void few_rows(const mp_few_rows_args* args) {
  with_type(args->w.type, [&](auto type) {
    constexpr mp_dtype kType = decltype(type)::kType;
    if (args->w.transposed != 0) {
      sweep_lines<kType, true, 4>(*args);
    } else {
      sweep_lines<kType, false, kRegisters == 32 ? 4 : 3>(*args);
    }
  });
}

}  // namespace
}  // namespace mp
