// AVX512-BF16: vdpbf16ps, which has twice the FMA rate on AMD and half of it on Intel.
#include "kernels/avx512/simd.h"

// The bodies below build on simd.h.
#include "kernels/common/microkernel.h"
#include "kernels/tables.h"

namespace mp {
namespace {

struct DotUnit {
  using Sum = F32;
  static constexpr int64_t kElementBytes = 2;
  // The operand type of the intrinsic differs between compilers.
  static MP_INLINE F32 step(F32 sum, U32 a, U32 b) {
#ifdef MP_EMULATED
    return as<F32>(_mm512_dpbf16_ps(as<__m512>(sum), as<__m512bh>(a), as<__m512bh>(b)));
#else
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#endif
  }
};

constexpr mp_gemm_kernel kGemmBf16 =
    gemm_kernel<DotUnit, 12, 32>("gemm_bf16_12x32_avx512_bf16", 1024);

}  // namespace
}  // namespace mp

constexpr mp_backend mp_backend_avx512_bf16 =
    mp::extension_table("avx512_bf16", &mp_backend::gemm_bf16, &mp::kGemmBf16);
