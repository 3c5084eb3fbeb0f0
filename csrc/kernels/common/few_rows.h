// The two `few_rows` entries. Memory is the limit here, so weights are decoded in registers.
#pragma once

#include "kernels/common/codec.h"

namespace mp {
namespace {

constexpr int64_t kFewRowsTile = 4;
constexpr int64_t kDotLines = kRegisters == 32 ? 4 : 3;

// What a tile knows of scales: nothing, or where those of its lines are.
struct Unscaled {
  template <int64_t Cols>
  void next_lines() {}
};

class LineScales {
 public:
  explicit LineScales(const mp_few_rows_scaled_args& args)
      : first_end(args.block_depth - args.first_k % args.block_depth),
        block_depth(args.block_depth),
        args_(args),
        next_(args.scales + args.first_row / args.block_rows * args.scales_stride +
              args.first_k / args.block_depth),
        rows_left_(args.block_rows - args.first_row % args.block_rows) {}

  template <int64_t Cols>
  MP_INLINE void next_lines() {
    MP_UNROLL
    for (int64_t col = 0; col < Cols; ++col) {
      lines[col] = next_;
      if (--rows_left_ > 0) continue;
      rows_left_ = args_.block_rows;
      next_ += args_.scales_stride;
    }
  }

  const float* lines[kDotLines] = {};
  const int64_t first_end, block_depth;

 private:
  const mp_few_rows_scaled_args& args_;
  const float* next_;
  int64_t rows_left_;
};

// Weights contiguous along K: Rows x Cols dot products from `k` to `end`, short of the sum over
// lanes and of kDecodeFactor.
template <mp_dtype Type, int64_t Rows, int64_t Cols>
MP_INLINE void dot_span(const float* x, int64_t x_stride, const char* w, int64_t w_bytes, int64_t k,
                        int64_t end, F32 (&result)[Rows][Cols]) {
  // With one row there are too few sums to hide the latency of an FMA.
  constexpr int64_t kChains = Rows == 1 ? 2 : 1;
  F32 sums[Rows][Cols][kChains] = {};
  const auto take = [&](int64_t col, Pair weights) __attribute__((always_inline)) {
    MP_UNROLL
    for (int64_t row = 0; row < Rows; ++row) {
      const Pair values = load_values<MP_F32>(x + row * x_stride + k);
      auto& sum = sums[row][col];
      sum[0] = multiply_add(values.low, weights.low, sum[0]);
      sum[kChains - 1] = multiply_add(values.high, weights.high, sum[kChains - 1]);
    }
  };
  for (; k + kPair <= end; k += kPair) {
    MP_UNROLL
    for (int64_t col = 0; col < Cols; ++col) {
      const char* from = w + col * w_bytes + k * size_of(Type);
      __builtin_prefetch(from + Cols * w_bytes, 0, 2);
      take(col, load_unscaled<Type>(from));
    }
  }
  if (k < end) {
    MP_UNROLL
    for (int64_t col = 0; col < Cols; ++col) {
      const Tail tail = load_tail<Type>(w + col * w_bytes + k * size_of(Type), end - k);
      take(col, load_unscaled<Type>(&tail));
    }
  }
  MP_UNROLL
  for (int64_t i = 0; i < Rows * Cols; ++i) {
    const auto& sum = sums[i / Cols][i % Cols];
    result[i / Cols][i % Cols] = kChains == 1 ? sum[0] : sum[0] + sum[kChains - 1];
  }
}

template <mp_dtype Type, int64_t Rows, int64_t Cols, class Scales>
void dot_tile(const mp_few_rows_args& args, const Scales& scales, int64_t first_row,
              int64_t first_col) {
  const int64_t depth = args.w.depth;
  const int64_t w_bytes = args.w.stride * size_of(Type);
  const char* w = advance(args.w.data, first_col * w_bytes);
  const float* x = args.x + first_row * args.x_stride;
  F32 totals[Rows][Cols] = {};
  if constexpr (__is_same(Scales, Unscaled)) {
    dot_span<Type>(x, args.x_stride, w, w_bytes, 0, depth, totals);
  } else {
    for (int64_t block = 0, k = 0, end = scales.first_end; k < depth;
         ++block, k = end, end += scales.block_depth) {
      F32 sums[Rows][Cols];
      dot_span<Type>(x, args.x_stride, w, w_bytes, k, lesser(end, depth), sums);
      MP_UNROLL
      for (int64_t i = 0; i < Rows * Cols; ++i) {
        F32& total = totals[i / Cols][i % Cols];
        total = multiply_add(sums[i / Cols][i % Cols] * kDecodeFactor<Type>,
                             splat<F32>(scales.lines[i % Cols][block]), total);
      }
    }
  }
  constexpr float kFactor = __is_same(Scales, Unscaled) ? kDecodeFactor<Type> : 1.0F;
  MP_UNROLL
  for (int64_t i = 0; i < Rows * Cols; ++i) {
    args.sums[(first_row + i / Cols) * args.sums_stride + first_col + i % Cols] +=
        sum_lanes(totals[i / Cols][i % Cols]) * kFactor;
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

template <mp_dtype Type, bool Transposed, int64_t Width, int64_t Rows = kFewRowsTile, class Scales>
void sweep_rows(const mp_few_rows_args& args, const Scales& scales, int64_t row, int64_t position) {
  for (; row + Rows <= args.rows; row += Rows) {
    if constexpr (Transposed) {
      axpy_tile<Type, Rows, Width>(args, row, position);
    } else {
      dot_tile<Type, Rows, Width>(args, scales, row, position);
    }
  }
  if constexpr (Rows > 1)
    sweep_rows<Type, Transposed, Width, Rows / 2>(args, scales, row, position);
}

// Takes Width lines of the weights at a time, so later rows find them in the L1 cache.
template <mp_dtype Type, bool Transposed, int64_t Width, class Scales>
void sweep_lines(const mp_few_rows_args& args, Scales scales) {
  const int64_t lines = Transposed ? args.w.depth : args.w.rows;
  int64_t line = 0;
  for (; line + Width <= lines; line += Width) {
    scales.template next_lines<Width>();
    sweep_rows<Type, Transposed, Width>(args, scales, 0, line);
  }
  for (; line < lines; ++line) {
    scales.template next_lines<1>();
    sweep_rows<Type, Transposed, 1>(args, scales, 0, line);
  }
}

inline void few_rows(const mp_few_rows_args* args) {
  with_type(args->w.type, [&](auto type) {
    constexpr mp_dtype kType = decltype(type)::kType;
    if (args->w.transposed != 0) {
      sweep_lines<kType, true, 4>(*args, Unscaled{});
    } else {
      sweep_lines<kType, false, kDotLines>(*args, Unscaled{});
    }
  });
}

inline void few_rows_scaled(const mp_few_rows_scaled_args* args) {
  with_type_or_int8(args->product.w.type, [&](auto type) {
    constexpr mp_dtype kType = decltype(type)::kType;
    if constexpr (size_of(kType) == 1) {
      sweep_lines<kType, false, kDotLines>(args->product, LineScales(*args));
    }
  });
}

}  // namespace
}  // namespace mp
