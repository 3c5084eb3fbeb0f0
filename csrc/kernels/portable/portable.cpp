// The backend for any CPU, and the yardstick for the others.
#include "kernels/portable/simd.h"

// The bodies below build on simd.h.
#include "kernels/common/code_tiles.h"
#include "kernels/common/table.h"

namespace mp {
namespace {

// In plain vector arithmetic, for CPUs with no instruction for it.
struct PlainInt8Unit : QuadUnit<PlainInt8Unit> {
  static constexpr bool kSignedWeights = true;

  using Partial = U16;
  static constexpr int kRegistersPerPartial = 8;

  static MP_INLINE U16 even(U32 bytes) { return as<U16>(as<I16>(as<U16>(bytes) << 8) >> 8); }
  static MP_INLINE U16 odd(U32 bytes) { return as<U16>(as<I16>(bytes) >> 8); }

  static MP_INLINE U16 add_nibbles(U16 sum, U32 weights, U32 codes) {
    return sum + even(weights) * even(codes) + odd(weights) * odd(codes);
  }
  static MP_INLINE I32 total(U16 halves) {
    return (as<I32>(as<U32>(halves) << 16) >> 16) + (as<I32>(halves) >> 16);
  }

  static MP_INLINE U32 add_quads(U32 sum, U32 weights, U32 codes) {
    weights ^= kSignBits;
    // Two products lie from -32512 to 32768, so one less fits int16.
    return sum + as<U32>(total(even(weights) * even(codes) + odd(weights) * odd(codes) - 1) + 2);
  }
};

constexpr mp_gemm_kernel kGemmF32 = gemm_kernel<FmaUnit, 6, 8>("gemm_f32_6x8_portable", 256);
constexpr mp_codes_kernel kGemmI8 =
    CodeKernel<PlainInt8Unit, 2, 16, 16>::table("gemm_i8_2x16_portable");

}  // namespace
}  // namespace mp

constexpr mp_backend mp_backend_portable = mp::with_int4<mp::PlainInt8Unit>(
    mp::full_table("portable", &mp::kGemmF32, nullptr, &mp::kGemmI8));
