// AVX-512 without VNNI: FMA, and the block-integer route on vpmaddwd.
#include "kernels/avx512/simd.h"

// The bodies below build on simd.h.
#include "kernels/common/table.h"

namespace mp {
namespace {

struct MaddUnit {
  using Sum = I32;
  static constexpr int64_t kElementBytes = 2;
  // One statement, or the compiler reorders the pair and spills sums to make room.
  static MP_INLINE I32 step(I32 sum, U32 a, U32 b) {
#ifdef MP_EMULATED
    return sum + as<I32>(_mm512_madd_epi16(as<__m512i>(a), as<__m512i>(b)));
#else
    I32 product;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(product) : "v"(a), "v"(b));
    return sum;
#endif
  }
};

constexpr mp_gemm_kernel kGemmF32 = gemm_kernel<FmaUnit, 12, 32>("gemm_f32_12x32_avx512", 384);
constexpr mp_gemm_kernel kGemmI16 = gemm_kernel<MaddUnit, 12, 32>("gemm_i16_12x32_avx512", 512);

}  // namespace
}  // namespace mp

constexpr mp_backend mp_backend_avx512 = mp::full_table("avx512", &mp::kGemmF32, &mp::kGemmI16);
