// SDOT by element: four rows' codes times one word of a vector of weights.
#if defined(__aarch64__)  // linters open this file on x86 too

#include "kernels/neon/simd.h"

// The bodies below build on simd.h.
#include "kernels/neon/int8.h"
#include "kernels/tables.h"

namespace mp {
namespace {

struct DotUnit {
  static constexpr int64_t kChannels = 8;
  static constexpr bool kPairs = false;

  static MP_INLINE U32& total(UnitSums& sums, int64_t channel, int64_t v) {
    return sums[channel / 2][channel % 2 * 2 + v];
  }

  template <int Word = 0>
  static MP_INLINE void add_words(UnitSums& sums, const uint8_t* codes,
                                  const U32 (&weights)[kChannels]) {
    MP_UNROLL
    for (int64_t v = 0; v < 2; ++v) {
      const U32 rows = load<U32>(codes + Word * kWordBytes + v * kVectorBytes);
      MP_UNROLL
      for (int64_t c = 0; c < kChannels; ++c) {
        asm volatile("sdot %0.4s, %1.16b, %2.4b[%c3]"
                     : "+w"(total(sums, c, v))
                     : "w"(rows), "w"(weights[c]), "i"(Word));
      }
    }
    if constexpr (Word < 3) add_words<Word + 1>(sums, codes, weights);
  }

  static MP_INLINE void add(UnitSums& sums, const uint8_t* codes, const uint8_t* weights) {
    U32 channels[kChannels];
    MP_UNROLL
    for (int64_t c = 0; c < kChannels; ++c) channels[c] = load<U32>(weights + c * MP_INT8_BLOCK);
    add_words(sums, codes, channels);
  }
};

constexpr mp_int8_kernel kGemmI8 = NeonKernel<DotUnit>::table("gemm_i8_8x8_neon_dotprod");

}  // namespace
}  // namespace mp

constexpr mp_backend mp_backend_neon_dotprod = mp::extension_table("neon_dotprod", &mp::kGemmI8);

#endif
