// What the NEON units for `gemm_codes` share.
#pragma once

#include "kernels/common/int4.h"

namespace mp {
namespace {

template <class Unit>
struct NeonUnit : QuadUnit<Unit> {
  static constexpr bool kSignedWeights = true;

  static MP_INLINE U32 signed_weights(const TileWeights& weights, int64_t v, int64_t word) {
    return load<U32>(weights.at(v, word * kChunkBytes)) ^ kSignBits;
  }
};

}  // namespace
}  // namespace mp
