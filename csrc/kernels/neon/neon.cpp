// Plain NEON. The int16 multiply-add is no faster than FMA, so there is no block-integer route.
#if defined(__aarch64__)  // linters open this file on x86 too

#include "kernels/neon/simd.h"

// The bodies below build on simd.h.
#include "kernels/common/table.h"
#include "kernels/neon/int8.h"
#include "kernels/neon/results.h"

namespace mp {
namespace {

// 24 sums, 6 vectors of A and one of B fill 31 of the 32 registers.
constexpr int64_t kTileRows = 6;
constexpr int64_t kTileCols = 16;

// One load of A serves four steps of k. The shared microkernel would broadcast each value, which
// here takes a turn on the FMA's own pipes.
template <int Lane, int64_t Rows, int64_t Vectors>
MP_INLINE void add_step(F32 (&sums)[Rows][Vectors], const F32 (&a)[Rows], const float* b) {
  MP_UNROLL
  for (int64_t v = 0; v < Vectors; ++v) {
    const F32 columns = load<F32>(b + Lane * kTileCols + v * kLanes);
    MP_UNROLL
    for (int64_t row = 0; row < Rows; ++row) {
      // Volatile keeps this order. GCC's own needs more registers than there are.
      asm volatile("fmla %0.4s, %1.4s, %2.s[%c3]"
                   : "+w"(sums[row][v])
                   : "w"(columns), "w"(a[row]), "i"(Lane));
    }
  }
}

// Computes the first Rows x Vectors of the tile at column `col`.
template <int64_t Rows, int64_t Vectors>
__attribute__((noinline)) void multiply_by_lane(const mp_multiply_args& args, int64_t col) {
  prefetch_results(args, Rows, col, kTileCols);
  F32 sums[Rows][Vectors] = {};
  const auto* const a_panel = static_cast<const float*>(args.a);
  const auto* b = static_cast<const float*>(args.b) + col / kTileCols * (args.b_panel_bytes / 4);
  const uint64_t depth = args.depth;
  for (uint64_t k = 0; k < depth; k += kLanes, b += kLanes * kTileCols) {
    const float* from = a_panel + k / kChunkWords * kTileRows * kChunkWords + k % kChunkWords;
    F32 a[Rows];
    MP_UNROLL
    for (int64_t row = 0; row < Rows; ++row) a[row] = load<F32>(from + row * kChunkWords);
    add_step<0>(sums, a, b);
    add_step<1>(sums, a, b);
    add_step<2>(sums, a, b);
    add_step<3>(sums, a, b);
  }

  const Results results(args, col);
  MP_UNROLL
  for (int64_t row = 0; row < Rows; ++row) {
    MP_UNROLL
    for (int64_t v = 0; v < Vectors; ++v) results.add(row, v * kLanes, sums[row][v]);
  }
}

template <int64_t Rows>
void multiply_panel(const mp_multiply_args& args) {
  for (int64_t col = 0; col < args.cols; col += kTileCols) {
    if (args.cols - col > kTileCols / 2) {
      multiply_by_lane<Rows, kTileCols / kLanes>(args, col);
    } else {
      multiply_by_lane<Rows, kTileCols / kLanes / 2>(args, col);
    }
  }
}

void multiply_f32(const mp_multiply_args* args) {
  if (args->rows > kTileRows / 2) {
    multiply_panel<kTileRows>(*args);
  } else {
    multiply_panel<kTileRows / 2>(*args);
  }
}

constexpr mp_gemm_kernel kGemmF32 = {
    "gemm_f32_6x16_neon", kTileRows,    kTileCols, 384,    pack_a<4, kTileRows>,
    pack_b<4, kTileCols>, multiply_f32, nullptr,   nullptr};

// Each product is widened at once: two of -128 x -128 would overflow an int16 lane. The sums are
// [channel][pair of rows], with two lanes for each row.
struct LongUnit {
  static constexpr int64_t kChannels = 4;
  static constexpr bool kPairs = false;

  static MP_INLINE void add(UnitSums& sums, const uint8_t* codes, const uint8_t* weights) {
    MP_UNROLL
    for (int64_t word = 0; word < 4; ++word) {
      U32 products[4];
      for_each_product<kPanelRows, kChannels, 2>(
          codes, weights, word, [&](int64_t c, int64_t v, U32 rows, U32 four) MP_INLINE_LAMBDA {
            asm volatile("smull %0.8h, %2.8b, %3.8b\n\tsmull2 %1.8h, %2.16b, %3.16b"
                         : "=&w"(products[2 * v]), "=w"(products[2 * v + 1])
                         : "w"(rows), "w"(four));
            if (v == 0) return;  // in-order cores would wait for the product
            MP_UNROLL
            for (int64_t j = 0; j < 4; ++j) {
              asm volatile("sadalp %0.4s, %1.8h" : "+w"(sums[c][j]) : "w"(products[j]));
            }
          });
    }
  }

  static MP_INLINE U32 total(const UnitSums& sums, int64_t channel, int64_t v) {
    return vpaddq_u32(sums[channel][2 * v], sums[channel][2 * v + 1]);
  }
};

constexpr mp_int8_kernel kGemmI8 = NeonKernel<LongUnit>::table("gemm_i8_8x4_neon");

}  // namespace
}  // namespace mp

constexpr mp_backend mp_backend_neon = mp::full_table("neon", &mp::kGemmF32, nullptr, &mp::kGemmI8);

#endif
