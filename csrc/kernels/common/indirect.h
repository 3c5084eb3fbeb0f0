// The `depthwise_bf16` entry, and what `indirect_bf16` shares with it. Sums go from registers to
// their place.
#pragma once

#include <utility>

#include "kernels/common/codec.h"

namespace mp {
namespace {

constexpr int64_t kIndirectRows = kRegisters == 32 ? 6 : 4;

// Takes a lane of each in turn.
template <class Vector, int... Lane>
MP_INLINE Pair interleave(Vector even, Vector odd, std::integer_sequence<int, Lane...> /*lanes*/) {
  const auto from = [&](auto first) MP_INLINE_LAMBDA {
#ifdef __clang__
    return as<F32>(__builtin_shufflevector(even, odd, (first() + Lane / 2 + Lane % 2 * kLanes)...));
#else  // GCC has that only since version 12
    return as<F32>(__builtin_shuffle(even, odd, I32{(first() + Lane / 2 + Lane % 2 * kLanes)...}));
#endif
  };
  return {from(std::integral_constant<int, 0>{}), from(std::integral_constant<int, kLanes / 2>{})};
}

template <class Vector>
MP_INLINE Pair interleave(Vector even, Vector odd) {
  return interleave(even, odd, std::make_integer_sequence<int, kLanes>{});
}

// Stores kPair columns of `count` rows, or the fewer that are left unless it `IsWhole`.
template <bool IsWhole, int64_t Rows>
MP_INLINE void finish_rows(const mp_sink_args& sink, const int64_t* targets, int64_t count,
                           int64_t col, Pair (&sums)[Rows]) {
  const int64_t cols = sink.cols - col;
  const auto read = [&](const float* from) MP_INLINE_LAMBDA {
    if constexpr (IsWhole) return load_values<MP_F32>(from);
    const Tail tail = load_tail<MP_F32>(from, cols);
    return load_values<MP_F32>(&tail);
  };
  const auto each_row = [&](auto visit) MP_INLINE_LAMBDA {
    MP_UNROLL
    for (int64_t row = 0; row < Rows; ++row) {
      if (row == 0 || row < count) visit(sums[row], targets[row] * sink.dst_stride + col);
    }
  };
  if (sink.scale[0] != 1.0F || sink.scale[1] != 1.0F) {
    each_row([&](Pair& sum, int64_t) MP_INLINE_LAMBDA {
      sum = {sum.low * sink.scale[0] * sink.scale[1], sum.high * sink.scale[0] * sink.scale[1]};
    });
  }
  const Pair bias = sink.col_bias != nullptr ? read(sink.col_bias + col) : Pair{};
  const auto write = [&](auto type) MP_INLINE_LAMBDA {
    constexpr mp_dtype kType = decltype(type)::kType;
    each_row([&](Pair sum, int64_t at) MP_INLINE_LAMBDA {
      if (kType == MP_F32 && sink.addend != nullptr) {
        const Pair addend = read(sink.addend + at);
        sum = {sum.low + addend.low, sum.high + addend.high};
      }
      sum = {sum.low + bias.low, sum.high + bias.high};
      char* const to = advance(sink.dst, at * size_of(kType));
      Tail tail{};
      store_values<kType>(IsWhole ? static_cast<void*>(to) : &tail, sum, sum);
      if constexpr (!IsWhole) store_tail<kType>(to, tail, cols);
    });
  };
  sink.dst_type == MP_BF16 ? write(TypeTag<MP_BF16>{}) : write(TypeTag<MP_F32>{});
}

// A tile that is short of rows repeats its last.
template <int64_t Rows>
MP_INLINE void find_rows(const mp_indirect_args& args, int64_t first, const char* (&rows)[Rows]) {
  MP_UNROLL
  for (int64_t row = 0; row < Rows; ++row) {
    rows[row] = advance(args.a, args.a_row_bytes[min(first + row, args.sink.rows - 1)]);
  }
}

// Fetches the place of the results of the tile after the next.
template <int64_t Rows, int64_t Cols>
MP_INLINE void prefetch_targets(const mp_indirect_args& args, int64_t first, int64_t col) {
  const mp_sink_args& sink = args.sink;
  if (first + 3 * Rows > sink.rows) return;
  const int64_t bytes = sink.dst_type == MP_BF16 ? 2 : 4;
  const int64_t row_bytes = sink.dst_stride * bytes;
  const char* const start = advance(sink.dst, col * bytes);
  MP_UNROLL
  for (int64_t row = 2 * Rows; row < 3 * Rows; ++row) {
    const char* const place = start + args.targets[first + row] * row_bytes;
    MP_UNROLL
    for (int64_t at = 0; at < Cols; at += 32) __builtin_prefetch(place + at * bytes, 1);
  }
}

// Memory to fetch into L2, a little at each step.
struct Lookahead {
  const char* next;
  int64_t step_bytes;
};

// Even and odd channels are summed apart, since they widen with no shuffle. It takes `Taps` runs at
// a time, which read neighbouring pixels, as the rows do, and so share their loads.
template <int64_t Rows, int64_t Taps, bool IsWhole>
MP_INLINE void depthwise_tile(const mp_indirect_args& args, const char* const (&rows)[Rows],
                              int64_t first, int64_t col, Lookahead& ahead) {
  for (const char* const end = ahead.next + ahead.step_bytes; ahead.next < end; ahead.next += 64)
    __builtin_prefetch(ahead.next, 0, 2);
  prefetch_targets<Rows, kPair>(args, first, col);
  Pair sums[Rows] = {};
  for (const mp_run* run = args.runs; run != args.runs + args.run_count; run += Taps) {
    Pair own[Taps];
    MP_UNROLL
    for (int64_t tap = 0; tap < Taps; ++tap) {
      const char* const weights = advance(args.b, run[tap].b_bytes + 2 * col);
      own[tap] = {load<F32>(weights), load<F32>(weights + args.b_panel_bytes)};
    }
    MP_UNROLL
    for (int64_t pixel = 0; pixel < Rows + Taps - 1; ++pixel) {
      const int64_t last_row = min(pixel, Rows - 1);
      const char* const from = rows[last_row] + (run[pixel - last_row].a_bytes + 2 * col);
      F32 words =
          as<F32>(IsWhole ? load<U32>(from) : load_partial(from, 2 * (args.sink.cols - col)));
      keep_in_register(words);
      const Pair values = split_bf16(as<U32>(words));
      MP_UNROLL
      for (int64_t tap = 0; tap < Taps; ++tap) {
        if (pixel < tap || pixel - tap >= Rows) continue;
        Pair& sum = sums[pixel - tap];
        sum = {multiply_add(values.low, own[tap].low, sum.low),
               multiply_add(values.high, own[tap].high, sum.high)};
      }
    }
  }
  MP_UNROLL
  for (Pair& sum : sums) sum = interleave(sum.low, sum.high);
  finish_rows<IsWhole>(args.sink, args.targets + first, args.sink.rows - first, col, sums);
}

template <int64_t Rows, int64_t Taps>
__attribute__((noinline)) void depthwise_rows(const mp_indirect_args& __restrict args,
                                              int64_t first, Lookahead& ahead) {
  const char* rows[Rows];
  find_rows(args, first, rows);
  int64_t col = 0;
  for (; col + kPair <= args.sink.cols; col += kPair)
    depthwise_tile<Rows, Taps, true>(args, rows, first, col, ahead);
  if (col < args.sink.cols) depthwise_tile<Rows, Taps, false>(args, rows, first, col, ahead);
}

// How far apart the runs are within each three, or 0 unless that is always the same.
inline int64_t spacing_of_threes(const mp_indirect_args& args) {
  if (kRegisters < 32 || args.run_count == 0 || args.run_count % 3 != 0) return 0;
  const int64_t spacing = args.runs[1].a_bytes - args.runs[0].a_bytes;
  for (int64_t i = 1; i < args.run_count; ++i) {
    if (i % 3 != 0 && args.runs[i].a_bytes - args.runs[i - 1].a_bytes != spacing) return 0;
  }
  return spacing;
}

inline void depthwise_bf16(const mp_indirect_args* args) {
  const int64_t rows = args->sink.rows;
  const int64_t spacing = spacing_of_threes(*args);
  const int64_t tiles = ceil_div(rows, kIndirectRows) * ceil_div(args->sink.cols, kPair);
  Lookahead ahead{args->upcoming, args->upcoming_bytes / tiles};
  int64_t row = 0;
  for (; rows - row > kIndirectRows / 2; row += kIndirectRows) {
    bool shares = spacing != 0 && row + kIndirectRows <= rows;
    for (int64_t i = row + 1; shares && i < row + kIndirectRows; ++i)
      shares = args->a_row_bytes[i] - args->a_row_bytes[i - 1] == spacing;
    shares ? depthwise_rows<kIndirectRows, 3>(*args, row, ahead)
           : depthwise_rows<kIndirectRows, 1>(*args, row, ahead);
  }
  if (row < rows) depthwise_rows<kIndirectRows / 2, 1>(*args, row, ahead);
}

}  // namespace
}  // namespace mp
