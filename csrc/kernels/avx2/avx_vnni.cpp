// AVX-VNNI: the block-integer route on 256-bit vpdpwssd.
#include "kernels/avx2/simd.h"

// The bodies below build on simd.h.
#include "kernels/common/microkernel.h"
#include "kernels/tables.h"

namespace mp {
namespace {

struct VnniUnit {
  using Sum = I32;
  static constexpr int64_t kElementBytes = 2;
  // GCC 12 surrounds the intrinsic with register copies.
  static MP_INLINE I32 step(I32 sum, U32 a, U32 b) {
#ifdef MP_EMULATED
    return sum + as<I32>(_mm256_madd_epi16(as<__m256i>(a), as<__m256i>(b)));
#else
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
#endif
  }
};

constexpr mp_gemm_kernel kGemmI16 = gemm_kernel<VnniUnit, 6, 16>("gemm_i16_6x16_avx_vnni", 512);

}  // namespace
}  // namespace mp

constexpr mp_backend mp_backend_avx_vnni =
    mp::extension_table("avx_vnni", &mp_backend::gemm_i16, &mp::kGemmI16);
