// The entries that serve the block-integer route and its guard: `quantize` and
// `quantize_transposed`, which round bf16 to int16 and have nothing to do with mixprec.quantize,
// and `measure`.
#pragma once

#include "kernels/common/vector.h"

namespace mp {
namespace {

struct RowScale {
  float step, energy;
};

MP_INLINE float power_of_two(int32_t exponent) { return as<float>((exponent + 127) << 23); }

// `peak` holds the bits of the largest bf16 magnitude.
MP_INLINE RowScale scale_of(int32_t peak, float energy) {
  const int32_t peak_exponent = (peak >> 7) - 127;
  if (peak == 0) return {0.0F, 0.0F};
  if (peak_exponent < -45 || peak_exponent >= 45) return {0.0F, __builtin_inff()};
  // 46300 leaves room for a rounding of 1 in each of 512 values, under sqrt(2^31) = 46341.
  const int32_t square_exponent = (as<int32_t>(energy * (1 / 46300.0F / 46300.0F)) >> 23) - 127;
  const int32_t for_norm = (square_exponent + 2) >> 1;
  return {power_of_two(static_cast<int32_t>(max(for_norm, peak_exponent - 14))), energy};
}

MP_INLINE RowScale scale_row(const uint16_t* row, int64_t depth) {
  F32 squares[4] = {};
  U16 peaks{};
  const auto take = [&](U32 words, int chain) MP_INLINE_LAMBDA {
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

  return scale_of(max_lanes(as<I32>(lane_max(as<U32>(peaks) & 0xFFFF, as<U32>(peaks) >> 16))),
                  sum_lanes((squares[0] + squares[1]) + (squares[2] + squares[3])));
}

// What rounds a vector of values: the inverse of their steps, and the square.
struct Steps {
  F32 inverse, square;
};

MP_INLINE Steps steps_of(F32 step) { return {as<F32>((254 << 23) - as<I32>(step)), step * step}; }

// Rounds the even and the odd values of `words`, and adds to the sums of each half.
MP_INLINE U32 round_words(U32 words, const float* dither, const Steps& even, const Steps& odd,
                          F32 (&energy)[2], F32 (&residual)[2]) {
  constexpr float kMagic = 0x1.8p23F;  // adding it leaves the rounded integer in the low bits
  const Pair values = split_bf16(words);
  U32 integers[2];
  MP_UNROLL
  for (int half = 0; half < 2; ++half) {
    const F32 x = half == 0 ? values.low : values.high;
    const Steps& steps = half == 0 ? even : odd;
    const F32 biased = multiply_add(x, steps.inverse, load<F32>(dither + half * kLanes)) + kMagic;
    const F32 error = multiply_add(x, steps.inverse, kMagic - biased);
    energy[half] = multiply_add(x, x, energy[half]);
    residual[half] = multiply_add(as<F32>(magnitude_bits(error)), steps.square, residual[half]);
    integers[half] = as<U32>(biased);
  }
  return (integers[0] & 0xFFFF) | (integers[1] << 16);
}

// Rows go in twos, which halves the traffic to the per-k sums.
template <int Rows>
MP_INLINE void round_rows_i16(const mp_quantize_args& args, int64_t first) {
  const uint16_t* src[Rows];
  int16_t* dst[Rows];
  const float* dither[Rows];
  Steps steps[Rows];
  static constexpr uint16_t kZeros[MP_INTEGER_BLOCK] = {};
  MP_UNROLL
  for (int i = 0; i < Rows; ++i) {
    const int64_t row = first + i;
    const float step = args.step[row];
    src[i] = step == 0.0F ? kZeros : args.src + row * args.src_stride;
    dst[i] = args.dst + row * args.dst_stride;
    dither[i] = args.dither + ((16 * (args.phase + row)) & (MP_DITHER_PERIOD - 1));
    steps[i] = steps_of(splat<F32>(step));
  }
  float* const k_energy = args.k_energy;
  float* const k_residual = args.k_residual;
  const int64_t depth = args.depth;

  const auto round_pair = [&](int64_t k, auto read) MP_INLINE_LAMBDA {
    F32 energy[2] = {load<F32>(k_energy + k), load<F32>(k_energy + k + kLanes)};
    F32 residual[2] = {load<F32>(k_residual + k), load<F32>(k_residual + k + kLanes)};
    MP_UNROLL
    for (int i = 0; i < Rows; ++i) {
      store(dst[i] + k,
            round_words(read(src[i] + k), dither[i] + k, steps[i], steps[i], energy, residual));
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

inline void quantize(const mp_quantize_args* args) {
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

// Rows lie along the lanes here, so their sums need no reduction, and those for each k do.
class TransposedQuantizer {
 public:
  explicit TransposedQuantizer(const mp_quantize_args& args)
      : args_(args), vectors_(ceil_div(args.rows, kPair)) {}

  void run() {
    for (int64_t v = 0; v < vectors_; ++v) lanes_[v] = Lanes();
    int64_t k = 0;
    for (; k + 4 <= args_.depth; k += 4) copy_lines<4>(k);
    for (; k < args_.depth; ++k) copy_lines<1>(k);
    for (int64_t v = 0; v < vectors_; ++v) choose_steps(v);
    for (k = 0; k + 2 <= args_.depth; k += 2) round_lines<2>(k);
    if (k < args_.depth) round_lines<1>(k);
  }

 private:
  // Of kPair rows, the even ones first.
  struct Lanes {
    F32 squares[2];
    U16 peaks;
    U16 kept;  // all ones for the rows that have a step
    Steps steps[2];
  };

  // The source's lines lie far apart, so they are read only once.
  template <int Lines>
  MP_INLINE void copy_lines(int64_t k) {
    constexpr int64_t kAheadLines = 16;
    const int64_t src_stride = args_.src_stride;
    const int64_t dst_stride = args_.dst_stride;
    const uint16_t* const src = args_.src + k * src_stride;
    int16_t* const dst = args_.dst + k * dst_stride;
    const auto take = [&](int64_t v, auto read) MP_INLINE_LAMBDA {
      Pair squares = {lanes_[v].squares[0], lanes_[v].squares[1]};
      U16 peaks = lanes_[v].peaks;
      MP_UNROLL
      for (int line = 0; line < Lines; ++line) {
        const uint16_t* from = src + line * src_stride + v * kPair;
        __builtin_prefetch(from + kAheadLines * src_stride, 0, 2);
        const U32 words = read(from);
        const Pair values = split_bf16(words);
        squares = {multiply_add(values.low, values.low, squares.low),
                   multiply_add(values.high, values.high, squares.high)};
        peaks = lane_max(peaks, as<U16>(words) & 0x7FFF);
        store(dst + line * dst_stride + v * kPair, words);
      }
      lanes_[v].squares[0] = squares.low;
      lanes_[v].squares[1] = squares.high;
      lanes_[v].peaks = peaks;
    };
    const int64_t whole = args_.rows / kPair;
    for (int64_t v = 0; v < whole; ++v) take(v, [](const void* from) { return load<U32>(from); });
    if (whole == vectors_) return;
    take(whole, [&](const void* from) { return load_partial(from, args_.rows % kPair * 2); });
  }

  void choose_steps(int64_t v) {
    Lanes& lanes = lanes_[v];
    float steps[2][kLanes];
    uint16_t kept[kPair];
    for (int64_t i = 0; i < kPair; ++i) {
      const RowScale scale = scale_of(lanes.peaks[i], lanes.squares[i % 2][i / 2]);
      steps[i % 2][i / 2] = scale.step;
      kept[i] = scale.step != 0.0F ? 0xFFFF : 0;
      if (v * kPair + i >= args_.rows) continue;
      args_.step[v * kPair + i] = scale.step;
      args_.energy[v * kPair + i] = scale.energy;
    }
    lanes.kept = load<U16>(kept);
    for (int half = 0; half < 2; ++half) lanes.steps[half] = steps_of(load<F32>(steps[half]));
  }

  template <int Lines>
  MP_INLINE void round_lines(int64_t k) const {
    F32 energy[Lines][2] = {};
    F32 residual[Lines][2] = {};
    const float* dither[Lines];
    int16_t* words[Lines];
    MP_UNROLL
    for (int line = 0; line < Lines; ++line) {
      dither[line] = args_.dither + ((16 * args_.phase + 17 * (k + line)) & (MP_DITHER_PERIOD - 1));
      words[line] = args_.dst + (k + line) * args_.dst_stride;
    }
    for (int64_t v = 0; v < vectors_; ++v) {
      const Lanes& lanes = lanes_[v];
      MP_UNROLL
      for (int line = 0; line < Lines; ++line) {
        int16_t* const at = words[line] + v * kPair;
        store(at, round_words(as<U32>(load<U16>(at) & lanes.kept), dither[line] + v * kPair,
                              lanes.steps[0], lanes.steps[1], energy[line], residual[line]));
      }
    }
    MP_UNROLL
    for (int line = 0; line < Lines; ++line) {
      const uint64_t at = k + line;
      const uint64_t place =
          at / kPair * kPair + at % 2 * kLanes + at % kPair / 2;  // as `quantize`
      args_.k_energy[place] += sum_lanes(energy[line][0] + energy[line][1]);
      args_.k_residual[place] += sum_lanes(residual[line][0] + residual[line][1]);
    }
  }

  const mp_quantize_args args_;
  const int64_t vectors_;
  Lanes lanes_[MP_INTEGER_BLOCK / kPair];
};

inline void quantize_transposed(const mp_quantize_args* args) { TransposedQuantizer(*args).run(); }

template <int Rows>
MP_INLINE void measure_rows(const mp_measure_args args, int64_t first) {
  const I32 lane = lane_numbers();
  F32 row_energy[Rows] = {};
  const auto take = [&](int64_t col, I32 keep) MP_INLINE_LAMBDA {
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
