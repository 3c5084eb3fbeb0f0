// The entries that serve the block-integer route and its guard: `quantize`, which rounds bf16 to
// int16 and has nothing to do with mixprec.quantize, and `measure`.
#pragma once

#include "kernels/common/vector.h"

namespace mp {
namespace {

// bf16 values at even and at odd k, which widen with no shuffle.
MP_INLINE Pair split_bf16(U32 words) { return {as<F32>(words << 16), as<F32>(words & 0xFFFF0000)}; }

struct RowScale {
  float step, energy;
};

MP_INLINE float power_of_two(int32_t exponent) { return as<float>((exponent + 127) << 23); }

MP_INLINE RowScale scale_row(const uint16_t* row, int64_t depth) {
  F32 squares[4] = {};
  U16 peaks{};
  const auto take = [&](U32 words, int chain) __attribute__((always_inline)) {
    const Pair values = split_bf16(words);
    squares[chain] = multiply_add(values.low, values.low, squares[chain]);
    squares[chain + 1] = multiply_add(values.high, values.high, squares[chain + 1]);
    peaks = lane_max(peaks, as<U16>(words) & 0x7FFF);
  };
  int64_t k = 0;
  for (; k + 2 * kPair <= depth; k += 2 * kPair) {
    take(load<U32>(row + k), 0);
    take(load<U32>(row + k + kPair), 2);
  }
  for (; k < depth; k += kPair) take(load_partial(row + k, 2 * (depth - k)), 0);

  const int32_t peak = max_lanes(as<I32>(lane_max(as<U32>(peaks) & 0xFFFF, as<U32>(peaks) >> 16)));
  const int32_t peak_exponent = (peak >> 7) - 127;
  if (peak == 0) return {0.0F, 0.0F};
  if (peak_exponent < -45 || peak_exponent >= 45) return {0.0F, __builtin_inff()};
  const float energy = sum_lanes((squares[0] + squares[1]) + (squares[2] + squares[3]));
  // 46300 leaves room for a rounding of 1 in each of 512 values, under sqrt(2^31) = 46341.
  const int32_t square_exponent = (as<int32_t>(energy * (1 / 46300.0F / 46300.0F)) >> 23) - 127;
  const int32_t for_norm = (square_exponent + 2) >> 1;
  const auto exponent = static_cast<int32_t>(max(for_norm, peak_exponent - 14));
  return {power_of_two(exponent), energy};
}

// Rows go in twos, which halves the traffic to the per-k sums.
template <int Rows>
MP_INLINE void round_rows_i16(const mp_quantize_args& args, int64_t first) {
  constexpr float kMagic = 0x1.8p23F;  // adding it leaves the rounded integer in the low bits
  const uint16_t* src[Rows];
  int16_t* dst[Rows];
  const float* dither[Rows];
  F32 inverse[Rows];
  F32 step_squared[Rows];
  static constexpr uint16_t kZeros[MP_INTEGER_BLOCK] = {};
  MP_UNROLL
  for (int i = 0; i < Rows; ++i) {
    const int64_t row = first + i;
    const float step = args.step[row];
    src[i] = step == 0.0F ? kZeros : args.src + row * args.src_stride;
    dst[i] = args.dst + row * args.dst_stride;
    dither[i] = args.dither + ((16 * (args.phase + row)) & (MP_DITHER_PERIOD - 1));
    inverse[i] = splat<F32>(as<float>((254 << 23) - as<int32_t>(step)));
    step_squared[i] = splat<F32>(step * step);
  }
  float* const k_energy = args.k_energy;
  float* const k_residual = args.k_residual;
  const int64_t depth = args.depth;

  const auto round_pair = [&](int64_t k, auto read) __attribute__((always_inline)) {
    F32 energy[2] = {load<F32>(k_energy + k), load<F32>(k_energy + k + kLanes)};
    F32 residual[2] = {load<F32>(k_residual + k), load<F32>(k_residual + k + kLanes)};
    MP_UNROLL
    for (int i = 0; i < Rows; ++i) {
      const Pair values = split_bf16(read(src[i] + k));
      U32 integers[2];
      MP_UNROLL
      for (int half = 0; half < 2; ++half) {
        const F32 x = half == 0 ? values.low : values.high;
        const F32 noise = load<F32>(dither[i] + k + half * kLanes);
        const F32 biased = multiply_add(x, inverse[i], noise) + kMagic;
        const F32 error = multiply_add(x, inverse[i], kMagic - biased);
        energy[half] = multiply_add(x, x, energy[half]);
        residual[half] =
            multiply_add(as<F32>(magnitude_bits(error)), step_squared[i], residual[half]);
        integers[half] = as<U32>(biased);
      }
      store(dst[i] + k, (integers[0] & 0xFFFF) | (integers[1] << 16));
    }
    MP_UNROLL
    for (int half = 0; half < 2; ++half) {
      store(k_energy + k + half * kLanes, energy[half]);
      store(k_residual + k + half * kLanes, residual[half]);
    }
  };
  int64_t k = 0;
  for (; k + kPair <= depth; k += kPair) {
    round_pair(k, [](const uint16_t* from) { return load<U32>(from); });
  }
  if (k < depth) {
    round_pair(k, [&](const uint16_t* from) { return load_partial(from, 2 * (depth - k)); });
  }
}

inline void round_i16(const mp_quantize_args* args) {
  // Scales first, several at a time, so that their long reductions overlap.
  constexpr int64_t kGroup = 8;
  for (int64_t first = 0; first < args->rows; first += kGroup) {
    const int64_t end = min(first + kGroup, args->rows);
    for (int64_t row = first; row < end; ++row) {
      const RowScale scale = scale_row(args->src + row * args->src_stride, args->depth);
      args->step[row] = scale.step;
      args->energy[row] = scale.energy;
    }
    int64_t row = first;
    for (; row + 2 <= end; row += 2) round_rows_i16<2>(*args, row);
    if (row < end) round_rows_i16<1>(*args, row);
  }
}

template <int Rows>
MP_INLINE void measure_rows(const mp_measure_args args, int64_t first) {
  I32 lane{};
  MP_UNROLL
  for (int i = 0; i < kLanes; ++i) lane[i] = i;
  F32 row_energy[Rows] = {};
  const auto take = [&](int64_t col, I32 keep) __attribute__((always_inline)) {
    F32 col_energy = load<F32>(args.col_energy + col);
    MP_UNROLL
    for (int i = 0; i < Rows; ++i) {
      const F32 sum = as<F32>(load<I32>(args.sums + (first + i) * args.stride + col) & keep);
      row_energy[i] = multiply_add(sum, sum, row_energy[i]);
      col_energy = multiply_add(sum, sum, col_energy);
    }
    store(args.col_energy + col, col_energy);
  };
  int64_t col = 0;
  for (; col + kLanes <= args.cols; col += kLanes) take(col, ~I32{});
  if (col < args.cols) take(col, lane < static_cast<int32_t>(args.cols - col));
  MP_UNROLL
  for (int i = 0; i < Rows; ++i) args.row_energy[first + i] += sum_lanes(row_energy[i]);
}

inline void measure(const mp_measure_args* args) {
  int64_t row = 0;
  for (; row + 6 <= args->rows; row += 6) measure_rows<6>(*args, row);
  for (; row < args->rows; ++row) measure_rows<1>(*args, row);
}

}  // namespace
}  // namespace mp
