// SMMLA adds the product of two 2 x 8 matrices of int8 to a 2 x 2 one of int32.
#if defined(__aarch64__)  // linters open this file on x86 too

#include "kernels/neon/simd.h"

// The bodies below build on simd.h.
#include "kernels/neon/int8.h"
#include "kernels/tables.h"

namespace mp {
namespace {

// Of two rows' sums for four channels, the first vector holds both rows for two channels, and the
// second for the other two.
struct MatrixUnit : NeonUnit<MatrixUnit> {
  static constexpr int64_t kLeastRows = 2;

  template <int64_t Rows, int64_t Vectors>
  static MP_INLINE void add_words(U32 (&sums)[Rows][Vectors], const char* codes,
                                  const TileWeights& weights) {
    MP_UNROLL
    for (int64_t word = 0; word < kStepWords; word += 2) {
      U32 pairs[Rows / 2];
      MP_UNROLL
      for (int64_t row = 0; row < Rows; row += 2) {
        const char* const from = codes + row * kChunkBytes + 4 * word;
        pairs[row / 2] = vcombine_u32(load<uint32x2_t>(from), load<uint32x2_t>(from + kChunkBytes));
      }
      MP_UNROLL
      for (int64_t v = 0; v < Vectors; ++v) {
        const U32 first = signed_weights(weights, v, word);
        const U32 second = signed_weights(weights, v, word + 1);
        const U32 channels[2] = {vzip1q_u32(first, second), vzip2q_u32(first, second)};
        MP_UNROLL
        for (int64_t row = 0; row < Rows; ++row) {
          asm volatile("smmla %0.4s, %1.16b, %2.16b"
                       : "+w"(sums[row][v])
                       : "w"(pairs[row / 2]), "w"(channels[row % 2]));
        }
      }
    }
  }

  template <int64_t Rows, int64_t Vectors>
  static MP_INLINE void untangle(U32 (&sums)[Rows][Vectors]) {
    for_each_sum<Rows / 2, Vectors>([&](int64_t pair, int64_t v) MP_INLINE_LAMBDA {
      const U32 left = sums[2 * pair][v];
      const U32 right = sums[2 * pair + 1][v];
      sums[2 * pair][v] = join_low_halves(left, right);
      sums[2 * pair + 1][v] = join_high_halves(left, right);
    });
  }
};

constexpr mp_codes_kernel kGemmI8 =
    CodeKernel<MatrixUnit, 8, 8, 32>::table("gemm_i8_8x8_neon_i8mm");

}  // namespace
}  // namespace mp

constexpr mp_backend mp_backend_neon_i8mm = mp::extension_table("neon_i8mm", &mp::kGemmI8);

#endif
