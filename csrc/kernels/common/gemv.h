// GEMV, and products with a few more rows: the `few_rows` and `few_rows_scaled` entries. Memory is
// the limit here, so weights are decoded in registers.
#pragma once

#include "kernels/common/codec.h"

namespace mp {
namespace {

constexpr int64_t kGemvTileRows = 4;

// Lines of weights that a tile multiplies together, `gap` apart. Each is then part of a stream of
// its own, and several streams come from memory faster than one.
struct DotLines {
  int64_t first, gap;
};

template <int64_t Cols>
struct Unscaled {
  static constexpr bool kScaled = false;

  Unscaled(const mp_few_rows_args& /*args*/, DotLines /*lines*/) {}
  void next() {}
};

// The scales of a tile's lines, found with no division as the tile moves on.
template <int64_t Cols>
class LineScales {
 public:
  static constexpr bool kScaled = true;

  LineScales(const mp_few_rows_scaled_args& args, DotLines lines)
      : first_end(args.block_depth - args.first_k % args.block_depth),
        block_depth(args.block_depth),
        block_rows_(args.block_rows),
        stride_(args.scales_stride) {
    for (int64_t col = 0; col < Cols; ++col) {
      const int64_t row = args.first_row + lines.first + col * lines.gap;
      of_line[col] = args.scales + row / block_rows_ * stride_ + args.first_k / block_depth;
      rows_left_[col] = block_rows_ - row % block_rows_;
    }
  }

  MP_INLINE void next() {
    MP_UNROLL
    for (int64_t col = 0; col < Cols; ++col) {
      if (--rows_left_[col] > 0) continue;
      rows_left_[col] = block_rows_;
      of_line[col] += stride_;
    }
  }

  const float* of_line[Cols];
  const int64_t first_end, block_depth;

 private:
  const int64_t block_rows_, stride_;
  int64_t rows_left_[Cols];
};

// Weights contiguous along K: Rows x Cols dot products.
template <mp_dtype Type, int64_t Rows, int64_t Cols>
class DotTile {
 public:
  template <class Scales>
  __attribute__((noinline)) static void run(const mp_few_rows_args& args, const Scales& scales,
                                            int64_t first_row, DotLines lines) {
    DotTile tile(args, first_row, lines);
    F32 totals[Rows][Cols] = {};
    if constexpr (Scales::kScaled) {
      for (int64_t block = 0, k = 0, end = scales.first_end; k < tile.depth_;
           ++block, k = end, end += scales.block_depth) {
        tile.sum_span(
            k, min(end, tile.depth_), [&](int64_t row, int64_t col, F32 sum) MP_INLINE_LAMBDA {
              totals[row][col] =
                  multiply_add(sum, splat<F32>(scales.of_line[col][block]), totals[row][col]);
            });
      }
    } else {
      tile.sum_span(0, tile.depth_, [&](int64_t row, int64_t col, F32 sum) MP_INLINE_LAMBDA {
        totals[row][col] = sum;
      });
    }
    float* const out = args.sums + first_row * args.sums_stride + lines.first;
    MP_UNROLL
    for (int64_t i = 0; i < Rows * Cols; ++i) {
      out[i / Cols * args.sums_stride + i % Cols * lines.gap] +=
          sum_lanes(totals[i / Cols][i % Cols]);
    }
    if constexpr (kWatchesNan) tile.restore_nan(out, lines.gap);
  }

 private:
  using Bytes = uint8_t __attribute__((vector_size(MP_VECTOR_BYTES)));

  // A single sum would wait for each FMA.
  static constexpr int64_t kChains = Rows == 1 && Cols == 1 ? 2 : 1;
  // Compilers would load the inputs again for each line, even with registers to spare.
  static constexpr bool kHoldsInputs = Rows * (Cols * kChains + 2) + 4 <= kRegisters;
  // One row is bound by the decode, so it takes whole vectors of codes.
  static constexpr bool kTakesVectors = Rows == 1 && Cols > 1 &&
                                        size_of(Type) == 1 && kVectorBytes > 16;
  // Looking out for E4M3's NaN in those is cheaper than decoding it.
  static constexpr bool kWatchesNan = kTakesVectors && Type == MP_E4M3;
  // What a stream of 10 bytes a nanosecond consumes during a miss to memory of 100 nanoseconds.
  static constexpr int64_t kAheadBytes = 1024;

  MP_INLINE DotTile(const mp_few_rows_args& args, int64_t first_row, DotLines lines)
      : x_(args.x + first_row * args.x_stride),
        w_(advance(args.w.data, lines.first * args.w.stride * size_of(Type))),
        x_stride_(args.x_stride),
        gap_bytes_(lines.gap * args.w.stride * size_of(Type)),
        depth_(args.w.depth) {}

  [[nodiscard]] MP_INLINE const char* weights(int64_t col, int64_t k) const {
    return w_ + col * gap_bytes_ + k * size_of(Type);
  }

  MP_INLINE void prefetch(int64_t k) const {
    MP_UNROLL
    for (int64_t col = 0; col < Cols; ++col) {
      __builtin_prefetch(weights(col, k) + kAheadBytes);
      if constexpr (kPair * size_of(Type) > 64)
        __builtin_prefetch(weights(col, k) + kAheadBytes + 64);
    }
  }

  // Calls finish(row, col, the lanes of its sum from `k` to `end`).
  template <class Finish>
  MP_INLINE void sum_span(int64_t k, int64_t end, Finish finish) {
    Bytes peaks = peaks_;
    F32 sums[Rows][Cols][kChains] = {};
    const auto take = [&](int64_t at, auto read) MP_INLINE_LAMBDA {
      const auto inputs = [&](int64_t row) MP_INLINE_LAMBDA {
        return load_values<MP_F32>(x_ + row * x_stride_ + at);
      };
      Pair held[Rows];
      MP_UNROLL
      for (int64_t row = 0; row < Rows; ++row) held[row] = inputs(row);
      MP_UNROLL
      for (int64_t col = 0; col < Cols; ++col) {
        const Pair decoded = read(weights(col, at));
        MP_UNROLL
        for (int64_t row = 0; row < Rows; ++row) {
          const Pair values = kHoldsInputs ? held[row] : inputs(row);
          auto& sum = sums[row][col];
          sum[0] = multiply_add(values.low, decoded.low, sum[0]);
          sum[kChains - 1] = multiply_add(values.high, decoded.high, sum[kChains - 1]);
        }
      }
    };
    if constexpr (kTakesVectors) {
      for (; k + 2 * kPair <= end; k += 2 * kPair) {
        prefetch(k);
        take(k, [&](const char* from) MP_INLINE_LAMBDA {
          if constexpr (kWatchesNan) peaks = lane_max(peaks, load<Bytes>(from) | 0x80);
          return load_ignoring_nan(from);
        });
        take(k + kPair, [](const char* from) MP_INLINE_LAMBDA { return load_ignoring_nan(from); });
      }
      peaks_ = peaks;
    }
    for (; k + kPair <= end; k += kPair) {
      prefetch(k);
      take(k, [](const char* from) MP_INLINE_LAMBDA { return load_unscaled<Type>(from); });
    }
    if (k < end) {
      take(k, [&](const char* from) MP_INLINE_LAMBDA {
        const Tail tail = load_tail<Type>(from, end - k);
        return load_unscaled<Type>(&tail);
      });
    }
    MP_UNROLL
    for (int64_t i = 0; i < Rows * Cols; ++i) {
      const auto& sum = sums[i / Cols][i % Cols];
      finish(i / Cols, i % Cols,
             (kChains == 1 ? sum[0] : sum[0] + sum[kChains - 1]) * kDecodeFactor<Type>);
    }
  }

  static MP_INLINE Pair load_ignoring_nan(const char* from) {
    if constexpr (!kWatchesNan) return load_unscaled<Type>(from);
    return halves_to_floats((load_widened_i8(from) << 7) & 0xBFFF);
  }

  MP_INLINE void restore_nan(float* out, int64_t gap) const {
    if (max_lanes(as<I32>(as<U32>(peaks_ == 0xFF) >> 1)) == 0) return;
    for (int64_t col = 0; col < Cols; ++col) {
      for (int64_t k = 0; k < depth_; ++k) {
        if ((*weights(col, k) & 0x7F) == 0x7F) out[col * gap] = __builtin_nanf("");
      }
    }
  }

  const float* const x_;
  const char* const w_;
  const int64_t x_stride_, gap_bytes_, depth_;
  Bytes peaks_{};
};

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
int64_t sweep_lines(const mp_few_rows_args& product, const Args& args, int64_t first) {
  const int64_t gap = (product.w.rows - first) / Cols;
  if (gap == 0) return first;
  Scales<Cols> scales(args, {first, gap});
  for (int64_t line = first; line < first + gap; ++line, scales.next()) {
    sweep_rows<MaxRows>(0, product.rows, [&](auto count, int64_t row) {
      DotTile<Type, decltype(count)::kRows, Cols>::run(product, scales, row, {line, gap});
    });
  }
  return first + gap * Cols;
}

template <mp_dtype Type, template <int64_t> class Scales, class Args>
void sweep_dots(const mp_few_rows_args& product, const Args& args) {
  const int64_t done =
      kRegisters == 32 || product.rows > 1
          ? sweep_lines<Type, Scales, kGemvTileRows, kRegisters == 32 ? 4 : 3>(product, args, 0)
          : sweep_lines<Type, Scales, 1, 4>(product, args, 0);
  sweep_lines<Type, Scales, kGemvTileRows, 1>(product, args, done);
}

inline void gemv(const mp_few_rows_args* args) {
  with_type(args->w.type, [&](auto type) {
    constexpr mp_dtype kType = decltype(type)::kType;
    if (args->w.transposed != 0) return sweep_axpy<kType, 4>(*args, 0);
    sweep_dots<kType, Unscaled>(*args, *args);
  });
}

inline void gemv_scaled(const mp_few_rows_scaled_args* args) {
  with_type_or_int8(args->product.w.type, [&](auto type) {
    constexpr mp_dtype kType = decltype(type)::kType;
    if constexpr (size_of(kType) == 1) sweep_dots<kType, LineScales>(args->product, *args);
  });
}

}  // namespace
}  // namespace mp
