// The `depthwise` and `depthwise_gradient` entries. Lanes are channels.
#pragma once

#include "kernels/common/vector.h"

namespace mp {
namespace {

template <int64_t Cols>
MP_INLINE void filter_cols(const mp_depthwise_args& args, const float* input, const float* weights,
                           float* output) {
  F32 sums[Cols] = {};
  for (int64_t tap = 0; tap < args.taps; ++tap) {
    const F32 weight = load<F32>(weights + args.weight_offsets[tap]);
    const float* from = input + args.input_offsets[tap];
    MP_UNROLL
    for (int64_t col = 0; col < Cols; ++col) {
      sums[col] = multiply_add(load<F32>(from + col * args.input_col_stride), weight, sums[col]);
    }
  }
  MP_UNROLL
  for (int64_t col = 0; col < Cols; ++col) store(output + col * args.output_col_stride, sums[col]);
}

// The last group of a row overlaps the one before it, so there is no ragged end.
template <int64_t Cols>
void filter_rows(const mp_depthwise_args args) {
  if constexpr (Cols > 1) {
    if (args.cols < Cols) return filter_rows<Cols / 2>(args);
  }
  for (int64_t row = 0; row < args.rows; ++row) {
    for (int64_t next = 0; next < args.cols; next += Cols) {
      const int64_t col = min(next, args.cols - Cols);
      const float* input = args.input + row * args.input_row_stride + col * args.input_col_stride;
      float* output = args.output + row * args.output_row_stride + col * args.output_col_stride;
      for (int64_t lane = 0; lane < args.channels; lane += kLanes) {
        filter_cols<Cols>(args, input + lane, args.weights + lane, output + lane);
      }
    }
  }
}

inline void depthwise(const mp_depthwise_args* args) { filter_rows<8>(*args); }

// Takes Taps taps at a time, which share each load of the gradient.
template <int64_t Taps>
void correlate_taps(const mp_depthwise_args args, int64_t first) {
  for (; first + Taps <= args.taps; first += Taps) {
    int64_t offsets[Taps];
    MP_UNROLL
    for (int64_t tap = 0; tap < Taps; ++tap) offsets[tap] = args.input_offsets[first + tap];
    for (int64_t lane = 0; lane < args.channels; lane += kLanes) {
      F32 sums[Taps] = {};
      for (int64_t row = 0; row < args.rows; ++row) {
        const float* input = args.input + row * args.input_row_stride + lane;
        const float* output = args.output + row * args.output_row_stride + lane;
        for (int64_t col = 0; col < args.cols; ++col) {
          const F32 gradient = load<F32>(output);
          MP_UNROLL
          for (int64_t tap = 0; tap < Taps; ++tap) {
            sums[tap] = multiply_add(load<F32>(input + offsets[tap]), gradient, sums[tap]);
          }
          input += args.input_col_stride;
          output += args.output_col_stride;
        }
      }
      MP_UNROLL
      for (int64_t tap = 0; tap < Taps; ++tap) {
        float* weight = args.weights + args.weight_offsets[first + tap] + lane;
        store(weight, load<F32>(weight) + sums[tap]);
      }
    }
  }
  if constexpr (Taps > 1) correlate_taps<Taps / 2>(args, first);
}

inline void depthwise_gradient(const mp_depthwise_args* args) { correlate_taps<9>(*args, 0); }

}  // namespace
}  // namespace mp
