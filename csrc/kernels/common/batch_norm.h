// The `batch_norm` entry: one pass that sums each channel, or that scales and shifts it.
#pragma once

#include "kernels/common/codec.h"

namespace mp {
namespace {

template <class Function, class... Pairs>
MP_INLINE Pair pairwise(Function function, Pairs... pairs) {
  return {function(pairs.low...), function(pairs.high...)};
}

// kPair values of a row or, unless `Whole`, its last `count`. A branch on each operand's type costs
// less than memory does, and spares a loop for each mix of types.
template <bool Whole>
struct BatchSpan {
  int64_t count;

  [[nodiscard]] MP_INLINE Pair read(const void* data, mp_dtype type, int64_t at) const {
    Pair values;
    with_wide_type(type, [&](auto tag) MP_INLINE_LAMBDA {
      constexpr mp_dtype kType = decltype(tag)::kType;
      const char* const from = advance(data, at * size_of(kType));
      if constexpr (Whole) {
        values = load_values<kType>(from);
      } else {
        const Tail tail = load_tail<kType>(from, count);
        values = load_values<kType>(&tail);
      }
    });
    return values;
  }

  // From memory. Several streams at once are too many for the hardware prefetcher to run far ahead.
  [[nodiscard]] MP_INLINE Pair stream(const void* data, mp_dtype type, int64_t at) const {
    with_wide_type(type, [&](auto tag) MP_INLINE_LAMBDA {
      constexpr int64_t kBytes = size_of(decltype(tag)::kType);
      for (int64_t line = 0; line < kPair * kBytes; line += 64)
        __builtin_prefetch(advance(data, at * kBytes + line + kAheadBytes));
    });
    return read(data, type, at);
  }

  MP_INLINE void write(void* data, mp_dtype type, int64_t at, Pair values) const {
    with_wide_type(type, [&](auto tag) MP_INLINE_LAMBDA {
      constexpr mp_dtype kType = decltype(tag)::kType;
      char* const to = advance(data, at * size_of(kType));
      Tail tail{};
      store_values<kType>(Whole ? static_cast<void*>(to) : &tail, values, values);
      if constexpr (!Whole) store_tail<kType>(to, tail, count);
    });
  }

  // With zeros past the row's end.
  [[nodiscard]] MP_INLINE Pair inside(Pair values) const {
    if constexpr (Whole) return values;
    return {lane_numbers() < static_cast<int32_t>(count) ? values.low : F32{},
            lane_numbers() < static_cast<int32_t>(count - kLanes) ? values.high : F32{}};
  }
};

template <bool Across, bool Sums>
void batch_norm_rows(const mp_batch_norm_args args) {
  for (int64_t row = 0; row < args.rows; ++row) {
    Pair total{};
    Pair product{};
    const auto step = [&](auto span, int64_t col) MP_INLINE_LAMBDA {
      const int64_t at = row * args.stride + col;
      const auto of_channel = [&](const float* vector) MP_INLINE_LAMBDA {
        return Across ? span.read(vector, MP_F32, col)
                      : Pair{splat<F32>(vector[row]), splat<F32>(vector[row])};
      };
      const auto add = [](F32 a, F32 b) MP_INLINE_LAMBDA { return a + b; };
      const auto add_product = [](F32 a, F32 b, F32 c)
                                   MP_INLINE_LAMBDA { return multiply_add(a, b, c); };
      const Pair d = span.inside(pairwise([](F32 x, F32 c) MP_INLINE_LAMBDA { return x - c; },
                                          span.stream(args.input, args.input_type, at),
                                          of_channel(args.centres)));
      Pair t = args.other != nullptr ? span.stream(args.other, args.other_type, at) : d;
      if (args.gate != nullptr) {
        t = pairwise([](F32 x, F32 gate) MP_INLINE_LAMBDA { return gate <= 0 ? F32{} : x; }, t,
                     span.stream(args.gate, args.gate_type, at));
      }
      if constexpr (Sums) {
        if (args.dst != nullptr) span.write(args.dst, args.dst_type, at, t);
        total = pairwise(add, t, Across ? of_channel(args.totals) : total);
        product = pairwise(add_product, t, d, Across ? of_channel(args.products) : product);
        if constexpr (Across) {
          span.write(args.totals, MP_F32, col, total);
          span.write(args.products, MP_F32, col, product);
        }
      } else {
        Pair y = pairwise(add_product, d, of_channel(args.slopes), of_channel(args.offsets));
        if (args.other != nullptr) {
          y = pairwise([](F32 a, F32 b, F32 c) MP_INLINE_LAMBDA { return (a + b) * c; }, y, t,
                       of_channel(args.weights));
        }
        if (args.has_relu != 0) {
          y = pairwise([](F32 x) MP_INLINE_LAMBDA { return x < 0 ? F32{} : x; }, y);
        }
        span.write(args.dst, args.dst_type, at, y);
      }
    };
    int64_t col = 0;
    for (; col + kPair <= args.cols; col += kPair) step(BatchSpan<true>{kPair}, col);
    if (col < args.cols) step(BatchSpan<false>{args.cols - col}, col);
    if constexpr (Sums && !Across) {
      args.totals[row] += sum_lanes(total.low + total.high);
      args.products[row] += sum_lanes(product.low + product.high);
    }
  }
}

inline void batch_norm(const mp_batch_norm_args* args) {
  const bool sums = args->totals != nullptr;
  if (args->across != 0) {
    return sums ? batch_norm_rows<true, true>(*args) : batch_norm_rows<true, false>(*args);
  }
  sums ? batch_norm_rows<false, true>(*args) : batch_norm_rows<false, false>(*args);
}

}  // namespace
}  // namespace mp
