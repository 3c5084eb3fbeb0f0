// AVX512-VNNI: the block-integer route on vpdpwssd.
#include "kernels/avx512/simd.h"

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
    return as<I32>(_mm512_dpwssd_epi32(as<__m512i>(sum), as<__m512i>(a), as<__m512i>(b)));
#else
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#endif
  }
};

constexpr mp_gemm_kernel kGemmI16 =
    gemm_kernel<VnniUnit, 12, 32>("gemm_i16_12x32_avx512_vnni", 512);

}  // namespace
}  // namespace mp

constexpr mp_backend mp_backend_avx512_vnni =
    mp::extension_table("avx512_vnni", &mp_backend::gemm_i16, &mp::kGemmI16);
