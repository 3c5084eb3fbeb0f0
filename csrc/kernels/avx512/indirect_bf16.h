// The `indirect_bf16` entry.
#pragma once

#include "kernels/common/indirect.h"
#include "kernels/common/pack.h"

namespace mp {
namespace {

static_assert(kPair == MP_INDIRECT_COLS);

template <class Unit, int64_t Rows, int64_t Vectors>
__attribute__((noinline)) void indirect_tile(const mp_indirect_args& __restrict args, int64_t first,
                                             int64_t col, Lookahead& to_fetch) {
  constexpr int64_t kPanels = ceil_div(Vectors, 2);
  const char* rows[Rows];
  find_rows(args, first, rows);
  const int64_t panel_bytes = args.b_panel_bytes;
  const int64_t step_bytes = args.a_step_bytes;
  const char* const panels = advance(args.b, col / kPair * panel_bytes);
  Lookahead ahead = to_fetch;
  prefetch_targets<Rows, Vectors * kLanes>(args, first, col);
  Pair sums[kPanels][Rows] = {};
  for (const mp_run* run = args.runs; run != args.runs + args.run_count; ++run) {
    const char* b = panels + run->b_bytes;
    const char* const end = b + run->count * 4 * kPair;
    int64_t a = run->a_bytes;
    const auto step = [&](bool is_second) MP_INLINE_LAMBDA {
      __builtin_prefetch(step_past(ahead.next, ahead.step_bytes), 0, 2);
      U32 columns[Vectors];
      MP_UNROLL
      for (int64_t v = 0; v < Vectors; ++v) {
        columns[v] = load<U32>(b + v / 2 * panel_bytes + v % 2 * kVectorBytes);
      }
      MP_UNROLL
      for (int64_t row = 0; row < Rows; ++row) {
        const U32 value = splat<U32>(load<uint32_t>(rows[row] + a));
        MP_UNROLL
        for (int64_t v = 0; v < Vectors; ++v) {
          F32& sum = v % 2 == 0 && !is_second ? sums[v / 2][row].low : sums[v / 2][row].high;
          sum = Unit::step(sum, value, columns[v]);
        }
      }
      a += step_bytes;
      asm("" : "+r"(a));  // or each row would get a pointer to step
      b += 4 * kPair;
    };
    // One sum for each row would wait for each step, so two take turns.
    while (Vectors == 1 && end - b > 4 * kPair) {
      step(false);
      step(true);
    }
    while (b != end) step(false);
  }
  to_fetch = ahead;
  if constexpr (Vectors == 1) {
    MP_UNROLL
    for (Pair& sum : sums[0]) sum = {sum.low + sum.high, F32{}};
  }
  const int64_t count = args.sink.rows - first;
  MP_UNROLL
  for (int64_t panel = 0; panel < kPanels; ++panel, col += kPair) {
    if (2 * panel + 1 < Vectors && (panel + 1 < kPanels || col + kPair <= args.sink.cols)) {
      finish_rows<true>(args.sink, args.targets + first, count, col, sums[panel]);
    } else {
      finish_rows<false>(args.sink, args.targets + first, count, col, sums[panel]);
    }
  }
}

template <class Unit, int64_t Rows>
MP_INLINE void indirect_rows(const mp_indirect_args& args, int64_t row, Lookahead& ahead) {
  for (int64_t col = 0; col < args.sink.cols; col += 4 * kLanes) {
    switch (ceil_div(args.sink.cols - col, kLanes)) {
      case 1:
        return indirect_tile<Unit, Rows, 1>(args, row, col, ahead);
      case 2:
        return indirect_tile<Unit, Rows, 2>(args, row, col, ahead);
      case 3:
        return indirect_tile<Unit, Rows, 3>(args, row, col, ahead);
      default:
        indirect_tile<Unit, Rows, 4>(args, row, col, ahead);
    }
  }
}

template <class Unit>
void multiply_indirectly(const mp_indirect_args* args) {
  constexpr int64_t kHalf = kIndirectRows / 2;
  int64_t steps = 0;
  for (int64_t i = 0; i < args->run_count; ++i) steps += args->runs[i].count;
  steps *= ceil_div(args->sink.rows, kIndirectRows) * ceil_div(args->sink.cols, 4 * kLanes);
  Lookahead ahead{args->upcoming, ceil_div(args->upcoming_bytes, max(steps, 1))};
  int64_t row = 0;
  for (; args->sink.rows - row > kHalf; row += kIndirectRows) {
    indirect_rows<Unit, kIndirectRows>(*args, row, ahead);
  }
  if (row < args->sink.rows) indirect_rows<Unit, kHalf>(*args, row, ahead);
}

inline void pair_rows(const mp_pair_args* given) {
  const mp_pair_args args = *given;
  SmallestBf16 smallest;
  for (int64_t row = 0; row < args.rows; ++row) {
    const int64_t start = row * args.src_stride;
    for (int64_t col = 0; col < args.cols; col += kPair) {
      const int64_t count = args.cols - col;
      const auto read = [&](const uint16_t* values) MP_INLINE_LAMBDA {
        const uint16_t* const from = values + start + col;
        __builtin_prefetch(from + kAheadBytes / 2, 0, 2);
        return smallest.note(count >= kPair ? load<U32>(from) : load_partial(from, 2 * count));
      };
      const U32 low = read(args.first);
      const U32 high = read(args.second);
      const Pair words = interleave((low & 0xFFFF) | high << 16, low >> 16 | (high & 0xFFFF0000));
      uint32_t* const to = args.dst + col / kPair * args.panel_stride + row * args.dst_stride;
      count >= kPair ? store(to, words) : store_tail<MP_F32>(to, as<Tail>(words), count);
    }
  }
  smallest.lower(*args.smallest);
}

template <class Unit>
constexpr mp_indirect_kernel indirect_kernel() {
  return {scan_rows, pack_b<2, MP_INDIRECT_COLS>, pair_rows, multiply_indirectly<Unit>};
}

}  // namespace
}  // namespace mp
