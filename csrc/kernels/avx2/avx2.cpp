// AVX2: FMA, the block-integer route on vpmaddwd, and int8 on vpmaddubsw.
#include "kernels/avx2/simd.h"

// The bodies below build on simd.h.
#include "kernels/common/code_tiles.h"
#include "kernels/common/direct_f32.h"
#include "kernels/common/table.h"
#include "kernels/x86/integer_units.h"

namespace mp {
namespace {

constexpr mp_gemm_kernel kGemmF32 = gemm_kernel<FmaUnit, 6, 16>("gemm_f32_6x16_avx2", 384);
constexpr mp_gemm_kernel kGemmI16 =
    gemm_kernel<PairUnit<MaddUnit>, 6, 16>("gemm_i16_6x16_avx2", 512);
constexpr mp_codes_kernel kGemmI8 = CodeKernel<MaddUnit, 4, 16, 64>::table("gemm_i8_4x16_avx2");

}  // namespace
}  // namespace mp

constexpr mp_backend mp_backend_avx2 = mp::with_int4<mp::MaddUnit>(
    mp::full_table("avx2", &mp::kGemmF32, &mp::kGemmI16, &mp::kGemmI8, mp::direct_f32<6, 16>));
