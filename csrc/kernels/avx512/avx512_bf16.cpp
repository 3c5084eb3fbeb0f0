// AVX512-BF16: vdpbf16ps, which has twice the FMA rate on AMD and half of it on Intel, and
// rounding to bf16 in hardware.
#define MP_CONVERTS_BF16
#include "kernels/avx512/simd.h"

// The bodies below build on simd.h.
#include "kernels/avx512/indirect_bf16.h"
#include "kernels/common/batch_norm.h"
#include "kernels/common/code_tiles.h"
#include "kernels/common/convert.h"
#include "kernels/common/microkernel.h"
#include "kernels/common/sink.h"
#include "kernels/tables.h"
#include "kernels/x86/integer_units.h"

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

constexpr int64_t kMr = 12;
constexpr int64_t kNr = 32;
constexpr mp_gemm_kernel kGemmBf16 =
    gemm_kernel<DotUnit, kMr, kNr>("gemm_bf16_12x32_avx512_bf16", 1024);

// Half the rows by twice the columns: twelve rows in place could all fall into one cache set.
void multiply_in_place(mp_multiply_args args, int64_t a_row_bytes) {
  constexpr int64_t kRows = kMr / 2;
  Upcoming upcoming(args);
  // Six sums alone would wait for each step.
  if (args.cols <= kLanes && a_row_bytes % 4096 != 0)
    return multiply_tile<DotUnit, 0, kNr, kMr, 1>(&args, 0, upcoming, a_row_bytes);
  for (int64_t row = 0; row < args.rows; row += kRows) {
    int64_t col = 0;
    for (; args.cols - col > kNr; col += 2 * kNr) {
      multiply_tile<DotUnit, 0, kNr, kRows, 4>(&args, col, upcoming, a_row_bytes);
    }
    if (args.cols - col > kLanes) {
      multiply_tile<DotUnit, 0, kNr, kRows, 2>(&args, col, upcoming, a_row_bytes);
    } else if (args.cols > col) {
      multiply_tile<DotUnit, 0, kNr, kRows, 1>(&args, col, upcoming, a_row_bytes);
    }
    args.a = advance(args.a, kRows * a_row_bytes);
    args.c += kRows * args.c_stride;
    if (args.hint != nullptr) args.hint += kRows * args.hint_row_bytes;
  }
}

void multiply_directly(const mp_direct_args* args) {
  const mp_multiply_args& product = args->product;
  args->a_stride != 0 ? multiply_in_place(product, 2 * args->a_stride)
                      : kGemmBf16.multiply(&product);
  if (args->sink == nullptr) return;
  sink_sums(args->sink, product.c, product.c_stride, {0, product.rows, 0, product.cols});
}

constexpr mp_direct_kernel kDirect = {scan_rows, multiply_directly};
constexpr mp_indirect_kernel kIndirect = indirect_kernel<DotUnit>();

// Only AMD's cores choose this backend, and Zen 4 reads one stream faster than several short ones.
constexpr mp_codes_kernel kGemmI8 =
    CodeKernel<VnniUnit, 8, 32, 64, 8, 32768>::table("gemm_i8_8x32_avx512_bf16");

constexpr mp_backend make_table() {
  mp_backend table = extension_table("avx512_bf16", &mp_backend::gemm_bf16, &kGemmBf16, &kGemmI8);
  table.direct_bf16 = &kDirect;
  table.convert = convert;
  table.sink = sink;
  table.batch_norm = batch_norm;
  table.indirect_bf16 = &kIndirect;
  table.depthwise_bf16 = depthwise_bf16;
  return table;
}

}  // namespace
}  // namespace mp

constexpr mp_backend mp_backend_avx512_bf16 = mp::make_table();
