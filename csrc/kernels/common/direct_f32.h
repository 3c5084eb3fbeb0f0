// The `direct_f32` entry: the FMA microkernel on rows of A that are not packed. A narrow product
// uses each of their values so few times that packing would take a third as long as multiplying.
#pragma once

#include "kernels/common/microkernel.h"

namespace mp {
namespace {

constexpr int64_t kDirectRows = 6;  // more would run out of registers for their addresses

// `args` are those of the tile's rows.
template <int64_t NR, int64_t Rows, int64_t Vectors, bool Transposed>
MP_INLINE void multiply_direct_tile(const mp_multiply_args& args, int64_t stride, int64_t col,
                                    Upcoming& upcoming) {
  prefetch_hint<NR, Rows>(args, col);
  const auto* a = static_cast<const float*>(args.a);
  const float* lower = a + 3 * stride;
  const char* b = advance(args.b, col / NR * args.b_panel_bytes);
  F32 sums[Rows][Vectors] = {};
  const auto step = [&]() MP_INLINE_LAMBDA {
    U32 columns[Vectors];
    MP_UNROLL
    for (int64_t v = 0; v < Vectors; ++v) {
      columns[v] = load<U32>(b + v * kLanes / NR * args.b_panel_bytes + v * kLanes % NR * 4);
    }
    MP_UNROLL
    for (int64_t row = 0; row < Rows; ++row) {
      const float* from = Transposed ? a + row : (row < 3 ? a : lower) + row % 3 * stride;
      const U32 value = splat<U32>(load<uint32_t>(from));
      MP_UNROLL
      for (int64_t v = 0; v < Vectors; ++v) {
        sums[row][v] = FmaUnit::step(sums[row][v], value, columns[v]);
      }
    }
    a += Transposed ? stride : 1;
    ++lower;
    b += 4 * NR;
  };
  for (const char* const end = b + (args.depth & ~3) * 4 * NR; b != end;) {
    // Or GCC keeps a pointer for each row, and runs out of registers.
    asm("" : "+r"(a), "+r"(lower));
    upcoming.fetch();
    MP_UNROLL
    for (int i = 0; i < 4; ++i) step();
  }
  for (int64_t left = args.depth & 3; left > 0; --left) step();
  MP_UNROLL
  for (int64_t row = 0; row < Rows; ++row) {
    MP_UNROLL
    for (int64_t v = 0; v < Vectors; ++v) {
      finish(sums[row][v], args, row, 0, args.c + row * args.c_stride + col + v * kLanes);
    }
  }
}

// Does `count` times Rows rows, and moves `given` past them.
template <int64_t NR, int64_t Rows, bool Transposed>
__attribute__((noinline)) void multiply_direct_rows(mp_multiply_args& given, int64_t stride,
                                                    int64_t count, Upcoming& to_fetch) {
  constexpr int64_t kVectors = NR / kLanes;
  mp_multiply_args args = given;
  Upcoming upcoming = to_fetch;
  for (; count > 0; --count) {
    int64_t col = 0;
    if constexpr (kRegisters >= 2 * kVectors * (Rows + 1) + 1) {
      for (; args.cols - col > NR; col += 2 * NR) {
        multiply_direct_tile<NR, Rows, 2 * kVectors, Transposed>(args, stride, col, upcoming);
      }
    }
    for (; args.cols - col > kLanes; col += NR) {
      multiply_direct_tile<NR, Rows, kVectors, Transposed>(args, stride, col, upcoming);
    }
    if (col < args.cols) multiply_direct_tile<NR, Rows, 1, Transposed>(args, stride, col, upcoming);
    args.a = advance(args.a, 4 * Rows * (Transposed ? 1 : stride));
    args.c += Rows * args.c_stride;
    if (args.hint != nullptr) args.hint += Rows * args.hint_row_bytes;
  }
  given = args;
  to_fetch = upcoming;
}

template <int64_t NR, bool Transposed>
void multiply_direct(mp_multiply_args args, int64_t stride) {
  Upcoming upcoming(args);
  const int64_t whole = (args.rows + 1) / kDirectRows;
  const int64_t rest = args.rows - whole * kDirectRows;
  multiply_direct_rows<NR, kDirectRows, Transposed>(args, stride, whole, upcoming);
  if (rest > 0) multiply_direct_rows<NR, 4, Transposed>(args, stride, 1, upcoming);
}

template <int64_t MR, int64_t NR>
void direct_f32(const mp_direct_f32_args* args) {
  static_assert(MR % kDirectRows == 0);
  args->a_transposed != 0 ? multiply_direct<NR, true>(args->product, args->a_stride)
                          : multiply_direct<NR, false>(args->product, args->a_stride);
}

}  // namespace
}  // namespace mp
