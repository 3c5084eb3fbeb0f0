// A few rows of inputs times a few lines of weights that are contiguous along K.
#pragma once

#include "kernels/common/codec.h"
#include "kernels/common/quick_e4m3.h"

namespace mp {
namespace {

// Lines of weights that a tile multiplies together, `gap` apart. Each is then part of a stream of
// its own, and several streams come from memory faster than one.
struct DotLines {
  int64_t first, gap;
};

template <int64_t Cols>
struct Unscaled {
  static constexpr int64_t first_end = INT64_MAX / 2, block_depth = 0;

  Unscaled(const mp_few_rows_args& /*args*/, DotLines /*lines*/) {}
  void next() {}
  [[nodiscard]] float at(int64_t /*col*/, int64_t /*block*/) const { return 1.0F; }
};

// The scales of a tile's lines, found with no division as the tile moves on.
template <int64_t Cols>
class LineScales {
 public:
  LineScales(const mp_few_rows_scaled_args& args, DotLines lines)
      : first_end(args.block_depth - args.first_k % args.block_depth),
        block_depth(args.block_depth),
        block_rows_(args.block_rows),
        stride_(args.scales_stride) {
    for (int64_t col = 0; col < Cols; ++col) {
      const int64_t row = args.first_row + lines.first + col * lines.gap;
      of_line_[col] = args.scales + row / block_rows_ * stride_ + args.first_k / block_depth;
      rows_left_[col] = block_rows_ - row % block_rows_;
    }
  }

  MP_INLINE void next() {
    MP_UNROLL
    for (int64_t col = 0; col < Cols; ++col) {
      if (--rows_left_[col] > 0) continue;
      rows_left_[col] = block_rows_;
      of_line_[col] += stride_;
    }
  }

  [[nodiscard]] float at(int64_t col, int64_t block) const { return of_line_[col][block]; }

  const int64_t first_end, block_depth;

 private:
  const int64_t block_rows_, stride_;
  const float* of_line_[Cols];
  int64_t rows_left_[Cols];
};

// Rows x Cols dot products. `shuffled` is null, or one row of inputs for `decode_normal`.
template <mp_dtype Type, int64_t Rows, int64_t Cols>
class DotTile {
 public:
  template <class Scales>
  static void run(const mp_few_rows_args& args, const float* shuffled, const Scales& scales,
                  int64_t first_row, DotLines lines) {
    const int64_t line_bytes = args.w.stride * size_of(Type);
    // The rows after the first few find the weights in the cache, so they fetch the next line.
    DotTile tile{args.x + first_row * args.x_stride,
                 shuffled,
                 advance(args.w.data, lines.first * line_bytes),
                 args.x_stride,
                 lines.gap * line_bytes,
                 first_row == 0 ? kAheadBytes : line_bytes};
    F32 totals[Rows][Cols] = {};
    const int64_t depth = args.w.depth;
    const int64_t whole = depth / kStep * kStep;
    float factors[Cols];
    const auto add_scaled = [&](int64_t block, int64_t k, int64_t end) MP_INLINE_LAMBDA {
      MP_UNROLL
      for (int64_t col = 0; col < Cols; ++col) factors[col] = scales.at(col, block);
      tile.add_span(k, end, factors, totals);
    };
    int64_t block = 0;
    for (int64_t k = 0, end = scales.first_end; k < whole;
         k = end, end += scales.block_depth, ++block) {
      add_scaled(block, k, min(end, whole));
      if (end > whole) break;
    }
    if (whole < depth) {
      Tail rest[Cols][kStep / kPair];
      for (int64_t col = 0; col < Cols; ++col) {
        char* const to = advance(rest[col], 0);
        for (int64_t at = 0; at < kStep * size_of(Type); at += kVectorBytes) {
          store(to + at,
                load_partial(tile.weights(col, whole) + at, (depth - whole) * size_of(Type) - at));
        }
      }
      tile = {tile.x + whole, nullptr, advance(rest, 0), tile.x_stride, sizeof(rest[0]), 0};
      add_scaled(block, 0, kStep);
    }
    float* const out = args.sums + first_row * args.sums_stride + lines.first;
    MP_UNROLL
    for (int64_t i = 0; i < Rows * Cols; ++i) {
      out[i / Cols * args.sums_stride + i % Cols * lines.gap] +=
          sum_lanes(totals[i / Cols][i % Cols]);
    }
  }

  const float* x;
  const float* shuffled;
  const char* w;
  int64_t x_stride, gap_bytes, ahead_bytes;

 private:
  static constexpr int64_t kStep = 32;  // which the inputs are padded to
  static constexpr int64_t kStepBytes = kStep * size_of(Type);
  // A single sum for each line would wait for each FMA.
  static constexpr int64_t kChains = Rows == 1 ? 2 : 1;

  using Sums = F32[kChains][Rows][Cols];

  [[nodiscard]] MP_INLINE const char* weights(int64_t col, int64_t k) const {
    return w + col * gap_bytes + k * size_of(Type);
  }

  MP_INLINE void prefetch(int64_t k) const {
    MP_UNROLL
    for (int64_t col = 0; col < Cols; ++col) {
      MP_UNROLL
      for (int64_t at = 0; at < kStepBytes; at += 64)
        __builtin_prefetch(weights(col, k) + ahead_bytes + at, 0, 2);
    }
  }

  MP_INLINE void add_step(int64_t first, Sums& sums) const {
    U16 halves[Cols][kStep / kPair];
    if constexpr (is_fp8(Type)) {
      MP_UNROLL
      for (int64_t i = 0; i < Cols * kStep; i += kPair) {
        halves[i / kStep][i % kStep / kPair] =
            load_fp8_as_halves<Type>(weights(i / kStep, first + i % kStep));
      }
      asm("" : "+m"(halves));
    }
    MP_UNROLL
    for (int64_t k = 0; k < kStep; k += kLanes) {
      F32 decoded[Cols];
      MP_UNROLL
      for (int64_t col = 0; col < Cols; ++col) {
        if constexpr (is_fp8(Type)) {
          decoded[col] = load_halves(advance(halves[col], 2 * k));
        } else {
          decoded[col] = load_vector<Type>(weights(col, first + k));
        }
      }
      MP_UNROLL
      for (int64_t row = 0; row < Rows; ++row) {
        const F32 input = load<F32>(x + row * x_stride + first + k);
        MP_UNROLL
        for (int64_t col = 0; col < Cols; ++col) {
          F32& sum = sums[k / kLanes % kChains][row][col];
          sum = multiply_add(input, decoded[col], sum);
          keep_in_register(sum);
        }
      }
    }
  }

  // Adds kQuickStep values of each line, or returns false if they are not all normal.
  static constexpr int64_t kQuickStep = max(kStep, kVectorBytes);
  MP_INLINE bool add_normal(int64_t first, Sums& sums) const {
    U8 keys = ~U8{};
    MP_UNROLL
    for (int64_t i = 0; i < Cols * kQuickStep; i += kVectorBytes) {
      keys = lane_min(keys, normal_key(load<U8>(weights(i / kQuickStep, first + i % kQuickStep))));
    }
    if (__builtin_expect(any_byte_under(keys, kNormalKey), 0)) return false;
    MP_UNROLL
    for (int64_t i = 0; i < Cols * kQuickStep; i += kVectorBytes) {
      const int64_t k = first + i % kQuickStep;
      decode_normal(load<U8>(weights(i / kQuickStep, k)), [&](int j, F32 values) MP_INLINE_LAMBDA {
        F32& sum = sums[0][0][i / kQuickStep];
        sum = multiply_add(load<F32>(shuffled + k + j * kLanes), values, sum);
      });
    }
    return true;
  }

  // Apart from the rest, or the compiler would keep the sums in memory.
  __attribute__((noinline)) void add_span(int64_t k, int64_t end, const float* factors,
                                          F32 (&totals)[Rows][Cols]) const {
    const DotTile tile = *this;
    Sums sums = {};
    for (; k < end; k += kStep) {
      if constexpr (Type == MP_E4M3 && Rows == 1) {
        for (; tile.shuffled != nullptr && k % kQuickStep == 0 && k + kQuickStep <= end;
             k += kQuickStep) {
          tile.prefetch(k);
          if (!tile.add_normal(k, sums)) break;
        }
        if (k == end) break;
      }
      tile.prefetch(k);
      tile.add_step(k, sums);
    }
    MP_UNROLL
    for (int64_t i = 0; i < Rows * Cols; ++i) {
      F32 sum = sums[0][i / Cols][i % Cols];
      if constexpr (kChains > 1) sum += sums[1][i / Cols][i % Cols];
      F32& total = totals[i / Cols][i % Cols];
      total = multiply_add(sum * kDecodeFactor<Type>, splat<F32>(factors[i % Cols]), total);
    }
  }
};

}  // namespace
}  // namespace mp
