// The backend for any CPU, and the yardstick for the others.
#include "kernels/portable/simd.h"

// The bodies below build on simd.h.
#include "kernels/common/table.h"

namespace mp {
namespace {

constexpr mp_gemm_kernel kGemmF32 = gemm_kernel<FmaUnit, 6, 8>("gemm_f32_6x8_portable", 256);

}  // namespace
}  // namespace mp

constexpr mp_backend mp_backend_portable = mp::full_table("portable", &mp::kGemmF32, nullptr);
