// int8 weights, read in place, times a few rows. Widening the weights to int16 leaves no sum that
// could saturate, and costs little where memory is the limit.
//
// A Unit has `add_pairs(sum, a, b)`, which adds the products of int16 lanes into 32-bit ones.
#pragma once

#include "kernels/common/vector.h"

namespace mp {
namespace {

// One vector of a dot product. `at` counts values of the input, and `excess` is what the sum for
// a span and a row comes out too large by.
template <class Unit>
struct WideningStep {
  static constexpr int64_t kDepth = kPair;

  static MP_INLINE U32 weights(const void* from) { return as<U32>(load_widened_i8(from)); }
  static MP_INLINE U32 add(U32 sum, U32 weights, const mp_few_rows_i8_args& args, int64_t at) {
    return Unit::add_pairs(sum, weights, load<U32>(args.x + at));
  }
  static MP_INLINE uint32_t excess(const mp_few_rows_i8_args& /*args*/, int64_t /*part*/) {
    return 0;
  }
};

template <class Step, int64_t Rows, int64_t Channels>
MP_INLINE void dot_channels(const mp_few_rows_i8_args& args, int64_t channel) {
  constexpr int64_t kLine = 64;
  const int64_t stride = args.weights_stride;
  const int8_t* const weights = args.weights + channel * stride;
  // Far enough ahead to hide memory's latency, also where rows are short.
  const int64_t ahead = Channels * stride * (stride < 1024 ? 2 : 1);
  int64_t part = 0;
  for (int64_t first = 0; first < args.depth; first += args.span) {
    U32 sums[Rows][Channels] = {};
    const auto step = [&](int64_t k, auto fetch) __attribute__((always_inline)) {
      MP_UNROLL
      for (int64_t c = 0; c < Channels; ++c) {
        const U32 fetched = fetch(weights + c * stride + k);
        MP_UNROLL
        for (int64_t row = 0; row < Rows; ++row) {
          sums[row][c] = Step::add(sums[row][c], fetched, args, row * args.x_stride + k);
        }
      }
    };
    const int64_t end = min(args.depth, first + args.span);
    int64_t k = first;
    for (; k + kLine <= end; k += kLine) {
      MP_UNROLL
      for (int64_t c = 0; c < Channels; ++c) __builtin_prefetch(weights + c * stride + k + ahead);
      MP_UNROLL
      for (int64_t i = 0; i < kLine; i += Step::kDepth) {
        step(k + i, [](const int8_t* from) { return Step::weights(from); });
      }
    }
    for (; k < end; k += Step::kDepth) {
      step(k, [&](const int8_t* from) {
        const U32 rest = load_partial(from, end - k);
        return Step::weights(&rest);
      });
    }
    MP_UNROLL
    for (int64_t row = 0; row < Rows; ++row, ++part) {
      MP_UNROLL
      for (int64_t c = 0; c < Channels; ++c) {
        const auto sum = reduce<uint32_t>(sums[row][c], [](auto a, auto b) { return a + b; });
        store(args.sums + part * args.sums_stride + channel + c, sum - Step::excess(args, part));
      }
    }
  }
}

template <class Step, int64_t Rows>
void dot_rows(const mp_few_rows_i8_args args) {
  constexpr int64_t kChannels = 8 * Rows <= kRegisters ? 4 : 2;
  int64_t channel = 0;
  for (; channel + kChannels <= args.channels; channel += kChannels) {
    dot_channels<Step, Rows, kChannels>(args, channel);
  }
  for (; channel < args.channels; ++channel) dot_channels<Step, Rows, 1>(args, channel);
}

template <class Step>
void gemv_by_dots(const mp_few_rows_i8_args* args) {
  switch (args->rows) {
    case 1:
      return dot_rows<Step, 1>(*args);
    case 2:
      return dot_rows<Step, 2>(*args);
    case 3:
      return dot_rows<Step, 3>(*args);
    default:
      return dot_rows<Step, 4>(*args);
  }
}

template <class Unit>
void gemv_i8(const mp_few_rows_i8_args* args) {
  gemv_by_dots<WideningStep<Unit>>(args);
}

}  // namespace
}  // namespace mp
