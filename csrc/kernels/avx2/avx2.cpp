// AVX2: FMA, and the block-integer route on vpmaddwd.
#include "kernels/avx2/simd.h"

// The bodies below build on simd.h.
#include "kernels/common/table.h"

namespace mp {
namespace {

struct MaddUnit {
  using Sum = I32;
  static constexpr int64_t kElementBytes = 2;
  // One statement, or the compiler reorders the pair and spills sums to make room.
  static MP_INLINE I32 step(I32 sum, U32 a, U32 b) {
    I32 product;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(product) : "x"(a), "x"(b));
    return sum;
  }
};

constexpr mp_gemm_kernel kGemmF32 = gemm_kernel<FmaUnit, 6, 16>("gemm_f32_6x16_avx2", 384);
constexpr mp_gemm_kernel kGemmI16 = gemm_kernel<MaddUnit, 6, 16>("gemm_i16_6x16_avx2", 512);

}  // namespace
}  // namespace mp

constexpr mp_backend mp_backend_avx2 = mp::full_table("avx2", &mp::kGemmF32, &mp::kGemmI16);
