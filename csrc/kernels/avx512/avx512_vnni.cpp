// AVX512-VNNI: the block-integer route on vpdpwssd, and int8 on vpdpbusd.
#include "kernels/avx512/simd.h"

// The bodies below build on simd.h.
#include "kernels/common/code_tiles.h"
#include "kernels/common/microkernel.h"
#include "kernels/tables.h"
#include "kernels/x86/integer_units.h"

namespace mp {
namespace {

constexpr mp_gemm_kernel kGemmI16 =
    gemm_kernel<PairUnit<VnniUnit>, 12, 32>("gemm_i16_12x32_avx512_vnni", 512);
constexpr mp_codes_kernel kGemmI8 =
    CodeKernel<VnniUnit, 8, 32, 64>::table("gemm_i8_8x32_avx512_vnni");

}  // namespace
}  // namespace mp

constexpr mp_backend mp_backend_avx512_vnni = mp::with_int4<mp::VnniUnit>(
    mp::extension_table("avx512_vnni", &mp_backend::gemm_i16, &mp::kGemmI16, &mp::kGemmI8));
