// The register-blocked multiply, for any unit that adds the product of two vectors of words.
//
// A Unit has a type `Sum` (F32, or I32 for the block-integer route), `kElementBytes`, and
// `step(sum, a, b)`.
#pragma once

#include "kernels/common/pack.h"
#include "kernels/common/upcoming.h"

namespace mp {
namespace {

struct FmaUnit {
  using Sum = F32;
  static constexpr int64_t kElementBytes = 4;
  static MP_INLINE F32 step(F32 sum, U32 a, U32 b) {
#if defined(__FMA__) && !defined(MP_EMULATED)
    // Left to choose, GCC 12 overwrites a factor and spills a sum.
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return multiply_add(as<F32>(a), as<F32>(b), sum);
#endif
  }
};

MP_INLINE void finish(F32 sum, const mp_multiply_args& args, int64_t /*row*/, int64_t /*col*/,
                      float* c) {
  store(c, args.accumulate != 0 ? sum + load<F32>(c) : sum);
}

MP_INLINE void finish(I32 sum, const mp_multiply_args& args, int64_t row, int64_t col, float* c) {
  const F32 scaled = __builtin_convertvector(sum, F32) * load<F32>(args.b_scale + col);
  const F32 a_scale = splat<F32>(args.a_scale[row]);
  store(c, args.accumulate != 0 ? multiply_add(scaled, a_scale, load<F32>(c)) : scaled * a_scale);
}

template <int64_t NR, int64_t Rows>
MP_INLINE void prefetch_hint(const mp_multiply_args& args, int64_t col) {
  if (args.hint == nullptr) return;
  const char* hint = args.hint + col * args.hint_col_bytes;
  MP_UNROLL
  for (int64_t row = 0; row < Rows; ++row, hint += args.hint_row_bytes) {
    __builtin_prefetch(hint);
    if constexpr (NR > 16) __builtin_prefetch(hint + 16 * args.hint_col_bytes);
  }
}

// Computes Rows x Vectors of sums from column `col` on. A is a panel of MR rows or, if MR is 0,
// rows that lie `a_row_bytes` apart.
template <class Unit, int64_t MR, int64_t NR, int64_t Rows, int64_t Vectors>
__attribute__((noinline)) void multiply_tile(const mp_multiply_args* given, int64_t col,
                                             Upcoming& to_fetch,
                                             int64_t a_row_bytes = kChunkBytes) {
  constexpr int64_t kUnroll = 4;
  [[maybe_unused]] constexpr int64_t kRowsAhead = 24;
  if constexpr (MR > 0) a_row_bytes = kChunkBytes;
  const uint64_t words = ceil_div(given->depth * Unit::kElementBytes, 4);
  const char* const a_panel = static_cast<const char*>(given->a);
  const int64_t b_panel_bytes = given->b_panel_bytes;
  const char* b = advance(given->b, col / NR * b_panel_bytes);
  Upcoming upcoming = to_fetch;
  if (given->accumulate != 0) {
    MP_UNROLL
    for (int64_t row = 0; row < Rows; ++row) {
      MP_UNROLL
      for (int64_t lane = 0; lane < Vectors * kLanes; lane += 16) {
        __builtin_prefetch(given->c + row * given->c_stride + col + lane);
      }
    }
  }
  prefetch_hint<NR, Rows>(*given, col);

  typename Unit::Sum sums[Rows][Vectors] = {};
  for (uint64_t word = 0; word < words; word += kUnroll) {
    const char* a =
        a_panel + word / kChunkWords * (max(MR, 1) * kChunkBytes) + word % kChunkWords * 4;
    if constexpr (MR == 0 && Vectors <= 2) {
      // So few columns are bound by memory. Each turn fetches its share of a chunk of later rows.
      constexpr int64_t kShare = ceil_div(Rows * kUnroll, kChunkWords);
      const char* const later =
          a + (kRowsAhead + word % kChunkWords / kUnroll * kShare) * a_row_bytes;
      MP_UNROLL
      for (int64_t row = 0; row < kShare; ++row)
        __builtin_prefetch(later + row * a_row_bytes, 0, 2);
    } else {
      upcoming.fetch();
    }
    // Many rows in place go in two halves, which share their offsets and so leave enough registers.
    constexpr int64_t kHalf = MR == 0 && Rows > 6 ? (Rows + 1) / 2 : Rows;
    const char* second = a;
    if constexpr (kHalf < Rows) step_past(second, kHalf * a_row_bytes);
    MP_UNROLL
    for (int64_t step = 0; step < kUnroll; ++step, b += 4 * NR) {
      U32 columns[Vectors];
      MP_UNROLL
      for (int64_t v = 0; v < Vectors; ++v) {
        columns[v] = load<U32>(b + v * kLanes / NR * b_panel_bytes + v * kLanes % NR * 4);
      }
      MP_UNROLL
      for (int64_t row = 0; row < Rows; ++row) {
        const char* const line = (row < kHalf ? a : second) + row % kHalf * a_row_bytes;
        const U32 value = splat<U32>(load<uint32_t>(line + step * 4));
        MP_UNROLL
        for (int64_t v = 0; v < Vectors; ++v) {
          sums[row][v] = Unit::step(sums[row][v], value, columns[v]);
        }
      }
    }
  }

  to_fetch = upcoming;
  const mp_multiply_args args = *given;  // a copy, which the stores below cannot alias
  MP_UNROLL
  for (int64_t row = 0; row < Rows; ++row) {
    MP_UNROLL
    for (int64_t v = 0; v < Vectors; ++v) {
      const int64_t first = col + v * kLanes;
      finish(sums[row][v], args, row, first, args.c + row * args.c_stride + first);
    }
  }
}

template <class Unit, int64_t MR, int64_t NR, int64_t Rows>
void multiply_rows(const mp_multiply_args* args) {
  Upcoming upcoming(*args);
  for (int64_t col = 0; col < args->cols; col += NR) {
    if (args->cols - col > kLanes) {
      multiply_tile<Unit, MR, NR, Rows, NR / kLanes>(args, col, upcoming);
    } else {
      multiply_tile<Unit, MR, NR, Rows, 1>(args, col, upcoming);
    }
  }
}

template <class Unit, int64_t MR, int64_t NR>
void multiply(const mp_multiply_args* args) {
  if (args->rows > 2 * MR / 3) {
    multiply_rows<Unit, MR, NR, MR>(args);
  } else if (args->rows > MR / 3) {
    multiply_rows<Unit, MR, NR, 2 * MR / 3>(args);
  } else {
    multiply_rows<Unit, MR, NR, MR / 3>(args);
  }
}

template <class Unit, int64_t MR, int64_t NR>
constexpr mp_gemm_kernel gemm_kernel(const char* name, int64_t depth_block) {
  return {name,
          MR,
          NR,
          depth_block,
          pack_a<Unit::kElementBytes, MR>,
          pack_b<Unit::kElementBytes, NR>,
          multiply<Unit, MR, NR>,
          nullptr,
          nullptr};
}

}  // namespace
}  // namespace mp
