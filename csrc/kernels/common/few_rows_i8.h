// int8 weights, read in place, times a few rows of int16. Memory is the limit here, so widening
// the weights costs nothing, and it leaves no sum that could saturate.
//
// A Unit has `add_pairs(sum, a, b)`, which adds the products of int16 lanes into 32-bit ones.
#pragma once

#include "kernels/common/vector.h"

namespace mp {
namespace {

template <class Unit, int64_t Rows, int64_t Channels>
MP_INLINE void dot_channels(const mp_few_rows_i8_args& args, int64_t channel) {
  constexpr int64_t kLine = 64;
  const int64_t stride = args.weights_stride;
  const int8_t* const weights = args.weights + channel * stride;
  // Far enough ahead to hide memory's latency, also where rows are short.
  const int64_t ahead = Channels * stride * (stride < 1024 ? 2 : 1);
  int32_t* out = args.sums + channel;
  for (int64_t first = 0; first < args.depth; first += args.span) {
    U32 sums[Rows][Channels] = {};
    const auto step = [&](int64_t k, auto fetch) __attribute__((always_inline)) {
      MP_UNROLL
      for (int64_t c = 0; c < Channels; ++c) {
        const U32 wide = as<U32>(fetch(weights + c * stride + k));
        MP_UNROLL
        for (int64_t row = 0; row < Rows; ++row) {
          sums[row][c] =
              Unit::add_pairs(sums[row][c], wide, load<U32>(args.x + row * args.x_stride + k));
        }
      }
    };
    const int64_t end = lesser(args.depth, first + args.span);
    int64_t k = first;
    for (; k + kLine <= end; k += kLine) {
      MP_UNROLL
      for (int64_t c = 0; c < Channels; ++c) __builtin_prefetch(weights + c * stride + k + ahead);
      MP_UNROLL
      for (int64_t part = 0; part < kLine; part += kPair) {
        step(k + part, [](const int8_t* from) { return load_widened_i8(from); });
      }
    }
    for (; k < end; k += kPair) {
      step(k, [&](const int8_t* from) {
        const U32 rest = load_partial(from, end - k);
        return load_widened_i8(&rest);
      });
    }
    MP_UNROLL
    for (int64_t row = 0; row < Rows; ++row, out += args.sums_stride) {
      MP_UNROLL
      for (int64_t c = 0; c < Channels; ++c) {
        store(out + c, reduce<uint32_t>(sums[row][c], [](auto a, auto b) { return a + b; }));
      }
    }
  }
}

template <class Unit, int64_t Rows>
void dot_rows(const mp_few_rows_i8_args args) {
  constexpr int64_t kChannels = 8 * Rows <= kRegisters ? 4 : 2;
  int64_t channel = 0;
  for (; channel + kChannels <= args.channels; channel += kChannels) {
    dot_channels<Unit, Rows, kChannels>(args, channel);
  }
  for (; channel < args.channels; ++channel) dot_channels<Unit, Rows, 1>(args, channel);
}

template <class Unit>
void few_rows_i8(const mp_few_rows_i8_args* args) {
  switch (args->rows) {
    case 1:
      return dot_rows<Unit, 1>(*args);
    case 2:
      return dot_rows<Unit, 2>(*args);
    case 3:
      return dot_rows<Unit, 3>(*args);
    default:
      return dot_rows<Unit, 4>(*args);
  }
}

}  // namespace
}  // namespace mp
