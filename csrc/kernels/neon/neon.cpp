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

// Each product is widened at once: two of -128 x -128 would overflow an int16 lane.
struct LongUnit : NeonUnit<LongUnit> {
  struct Partial {
    int16x8_t low, high;
  };
  static constexpr int kRegistersPerPartial = 4;

  static MP_INLINE Partial add_nibbles(Partial sum, U32 weights, U32 codes) {
    const auto a = as<int8x16_t>(weights);
    const auto b = as<int8x16_t>(codes);
    return {vmlal_s8(sum.low, vget_low_s8(a), vget_low_s8(b)), vmlal_high_s8(sum.high, a, b)};
  }
  static MP_INLINE I32 total(Partial sum) { return vpaddlq_s16(vpaddq_s16(sum.low, sum.high)); }

  template <int64_t Rows, int64_t Vectors>
  static MP_INLINE void add_words(U32 (&sums)[Rows][Vectors], const char* codes,
                                  const TileWeights& weights) {
    MP_UNROLL
    for (int64_t v = 0; v < Vectors; ++v) {
      int8x16_t four[kStepWords];
      MP_UNROLL
      for (int64_t word = 0; word < kStepWords; ++word) {
        four[word] = as<int8x16_t>(signed_weights(weights, v, word));
      }
      MP_UNROLL
      for (int64_t row = 0; row < Rows; ++row) {
        // Two lanes for each channel, which are joined once for all the words.
        int32x4_t low{};
        int32x4_t high{};
        MP_UNROLL
        for (int64_t word = 0; word < kStepWords; ++word) {
          const auto own =
              as<int8x16_t>(splat<U32>(load<uint32_t>(codes + row * kChunkBytes + 4 * word)));
          low = vpadalq_s16(low, vmull_s8(vget_low_s8(four[word]), vget_low_s8(own)));
          high = vpadalq_s16(high, vmull_high_s8(four[word], own));
        }
        sums[row][v] += as<U32>(vpaddq_s32(low, high));
      }
    }
  }
};

constexpr mp_codes_kernel kGemmI8 = CodeKernel<LongUnit, 2, 16, 32>::table("gemm_i8_2x16_neon");

}  // namespace
}  // namespace mp

constexpr mp_backend mp_backend_neon =
    mp::with_int4<mp::LongUnit>(mp::full_table("neon", &mp::kGemmF32, nullptr, &mp::kGemmI8));

#endif
