// The backend for any CPU, and the yardstick for the others.
#include "kernels/portable/simd.h"

// The bodies below build on simd.h.
#include "kernels/common/dot_i8.h"
#include "kernels/common/table.h"

namespace mp {
namespace {

constexpr mp_gemm_kernel kGemmF32 = gemm_kernel<FmaUnit, 6, 8>("gemm_f32_6x8_portable", 256);
constexpr mp_int8_kernel kGemmI8 = DotKernel<PlainInt8Unit, 8, 2>::table("gemm_i8_8x2_portable");

}  // namespace
}  // namespace mp

constexpr mp_backend mp_backend_portable =
    mp::full_table("portable", &mp::kGemmF32, nullptr, &mp::kGemmI8);
