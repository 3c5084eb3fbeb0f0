// SMMLA adds the product of two 2 x 8 matrices of int8 to a 2 x 2 one of int32.
#if defined(__aarch64__)  // linters open this file on x86 too

#include "kernels/neon/simd.h"

// The bodies below build on simd.h.
#include "kernels/neon/int8.h"
#include "kernels/tables.h"

namespace mp {
namespace {

// The sums are [pair of channels][pair of rows].
struct MatrixUnit {
  static constexpr int64_t kChannels = 8;
  static constexpr bool kPairs = true;

  static MP_INLINE void add(UnitSums& sums, const uint8_t* codes, const uint8_t* weights) {
    MP_UNROLL
    for (int64_t half = 0; half < 2; ++half) {
      U32 rows[4];
      MP_UNROLL
      for (int64_t j = 0; j < 4; ++j) rows[j] = load<U32>(codes + (4 * half + j) * kVectorBytes);
      MP_UNROLL
      for (int64_t i = 0; i < 4; ++i) {
        const U32 channels = load<U32>(weights + (2 * i + half) * MP_INT8_BLOCK);
        MP_UNROLL
        for (int64_t j = 0; j < 4; ++j) {
          asm volatile("smmla %0.4s, %1.16b, %2.16b"
                       : "+w"(sums[i][j])
                       : "w"(channels), "w"(rows[j]));
        }
      }
    }
  }

  static MP_INLINE U32 total(const UnitSums& sums, int64_t channel, int64_t v) {
    const U32 left = sums[channel / 2][2 * v];
    const U32 right = sums[channel / 2][2 * v + 1];
    return channel % 2 == 0 ? join_low_halves(left, right) : join_high_halves(left, right);
  }
};

constexpr mp_int8_kernel kGemmI8 = NeonKernel<MatrixUnit>::table("gemm_i8_8x8_neon_i8mm");

}  // namespace
}  // namespace mp

constexpr mp_backend mp_backend_neon_i8mm = mp::extension_table("neon_i8mm", &mp::kGemmI8);

#endif
