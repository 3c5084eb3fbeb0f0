// SDOT by element: four channels' weights times one word of a vector of codes.
#if defined(__aarch64__)  // linters open this file on x86 too

#include "kernels/neon/simd.h"

// The bodies below build on simd.h.
#include "kernels/neon/int8.h"
#include "kernels/tables.h"

namespace mp {
namespace {

struct DotUnit : NeonUnit<DotUnit> {
  using Partial = U32;
  static constexpr int kRegistersPerPartial = 2;

  static MP_INLINE U32 add_nibbles(U32 sum, U32 weights, U32 codes) {
    asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(weights), "w"(codes));
    return sum;
  }
  static MP_INLINE I32 total(U32 sum) { return as<I32>(sum); }

  template <int Word, int64_t Rows, int64_t Vectors>
  static MP_INLINE void add_from(U32 (&sums)[Rows][Vectors], const U32 (&rows)[Rows],
                                 const TileWeights& weights) {
    MP_UNROLL
    for (int64_t v = 0; v < Vectors; ++v) {
      const U32 four = signed_weights(weights, v, Word);
      MP_UNROLL
      for (int64_t row = 0; row < Rows; ++row) {
        asm volatile("sdot %0.4s, %1.16b, %2.4b[%c3]"
                     : "+w"(sums[row][v])
                     : "w"(four), "w"(rows[row]), "i"(Word));
      }
    }
    if constexpr (Word + 1 < kStepWords) add_from<Word + 1>(sums, rows, weights);
  }

  template <int64_t Rows, int64_t Vectors>
  static MP_INLINE void add_words(U32 (&sums)[Rows][Vectors], const char* codes,
                                  const TileWeights& weights) {
    U32 rows[Rows];
    MP_UNROLL
    for (int64_t row = 0; row < Rows; ++row) rows[row] = load<U32>(codes + row * kChunkBytes);
    add_from<0>(sums, rows, weights);
  }
};

constexpr mp_codes_kernel kGemmI8 =
    CodeKernel<DotUnit, 8, 8, 32>::table("gemm_i8_8x8_neon_dotprod");

}  // namespace
}  // namespace mp

constexpr mp_backend mp_backend_neon_dotprod =
    mp::with_int4<mp::DotUnit>(mp::extension_table("neon_dotprod", &mp::kGemmI8));

#endif
