// The `depthwise` and `depthwise_gradient` entries. Lanes are channels.
#pragma once

#include "kernels/common/vector.h"

namespace mp {
namespace {

// `Run` taps at a time, which read neighbouring columns and so share their loads.
template <int64_t Cols, int64_t Run>
MP_INLINE void filter_cols(const mp_depthwise_args& args, const float* input, const float* weights,
                           float* output) {
  F32 sums[Cols] = {};
  for (int64_t tap = 0; tap < args.taps; tap += Run) {
    F32 own[Run];
    MP_UNROLL
    for (int64_t i = 0; i < Run; ++i) own[i] = load<F32>(weights + args.weight_offsets[tap + i]);
    const float* from = input + args.input_offsets[tap];
    MP_UNROLL
    for (int64_t col = 0; col < Cols + Run - 1; ++col, from += args.input_col_stride) {
      F32 value = load<F32>(from);
      if constexpr (Run > 1) keep_in_register(value);
      MP_UNROLL
      for (int64_t i = 0; i < Run; ++i) {
        if (col >= i && col - i < Cols) sums[col - i] = multiply_add(value, own[i], sums[col - i]);
      }
    }
  }
  MP_UNROLL
  for (int64_t col = 0; col < Cols; ++col, output += args.output_col_stride)
    store(output, sums[col]);
}

// The last group of a row overlaps the one before it, so there is no ragged end.
template <int64_t Cols, int64_t Run>
void filter_rows(const mp_depthwise_args args) {
  if constexpr (Cols > 1) {
    if (args.cols < Cols) return filter_rows<Cols / 2, Run>(args);
  }
  for (int64_t row = 0; row < args.rows; ++row) {
    for (int64_t next = 0; next < args.cols; next += Cols) {
      const int64_t col = min(next, args.cols - Cols);
      const float* input = args.input + row * args.input_row_stride + col * args.input_col_stride;
      float* output = args.output + row * args.output_row_stride + col * args.output_col_stride;
      for (int64_t lane = 0; lane < args.channels; lane += kLanes) {
        filter_cols<Cols, Run>(args, input + lane, args.weights + lane, output + lane);
      }
    }
  }
}

inline bool has_runs_of(const mp_depthwise_args& args, int64_t run) {
  for (int64_t tap = 1; tap < args.taps; ++tap) {
    const int64_t step = args.input_offsets[tap] - args.input_offsets[tap - 1];
    if (tap % run != 0 && step != args.input_col_stride) return false;
  }
  return args.taps % run == 0;
}

// Images are often a multiple of 7 wide.
template <int64_t Run>
void filter_with_runs(const mp_depthwise_args& args) {
  args.cols % 7 == 0 ? filter_rows<7, Run>(args) : filter_rows<8, Run>(args);
}

inline void depthwise(const mp_depthwise_args* args) {
  if (has_runs_of(*args, 3)) return filter_with_runs<3>(*args);
  if (has_runs_of(*args, 5)) return filter_with_runs<5>(*args);
  has_runs_of(*args, 7) ? filter_with_runs<7>(*args) : filter_with_runs<1>(*args);
}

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
