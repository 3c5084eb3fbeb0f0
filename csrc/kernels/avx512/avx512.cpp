// AVX-512 without VNNI: FMA, the block-integer route on vpmaddwd, and int8 on vpmaddubsw.
#include "kernels/avx512/simd.h"

// The bodies below build on simd.h.
#include "kernels/common/code_tiles.h"
#include "kernels/common/direct_f32.h"
#include "kernels/common/table.h"
#include "kernels/x86/integer_units.h"

namespace mp {
namespace {

constexpr mp_gemm_kernel kGemmF32 = gemm_kernel<FmaUnit, 12, 32>("gemm_f32_12x32_avx512", 384);
constexpr mp_gemm_kernel kGemmI16 =
    gemm_kernel<PairUnit<MaddUnit>, 12, 32>("gemm_i16_12x32_avx512", 512);
constexpr mp_codes_kernel kGemmI8 = CodeKernel<MaddUnit, 8, 32, 64>::table("gemm_i8_8x32_avx512");

}  // namespace
}  // namespace mp

constexpr mp_backend mp_backend_avx512 = mp::with_int4<mp::MaddUnit>(
    mp::full_table("avx512", &mp::kGemmF32, &mp::kGemmI16, &mp::kGemmI8, mp::direct_f32<12, 32>));
