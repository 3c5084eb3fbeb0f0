// AVX-VNNI: the block-integer route on 256-bit vpdpwssd, and int8 on vpdpbusd.
#include "kernels/avx2/simd.h"

// The bodies below build on simd.h.
#include "kernels/common/code_tiles.h"
#include "kernels/common/microkernel.h"
#include "kernels/tables.h"
#include "kernels/x86/integer_units.h"

namespace mp {
namespace {

constexpr mp_gemm_kernel kGemmI16 =
    gemm_kernel<PairUnit<VnniUnit>, 6, 16>("gemm_i16_6x16_avx_vnni", 512);
constexpr mp_codes_kernel kGemmI8 = CodeKernel<VnniUnit, 6, 16, 64>::table("gemm_i8_6x16_avx_vnni");

}  // namespace
}  // namespace mp

constexpr mp_backend mp_backend_avx_vnni = mp::with_int4<mp::VnniUnit>(
    mp::extension_table("avx_vnni", &mp_backend::gemm_i16, &mp::kGemmI16, &mp::kGemmI8));
