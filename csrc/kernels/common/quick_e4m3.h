// Decodes a whole vector of E4M3 codes by moving their bits, which takes about half the time of the
// way through fp16. It is right only for normal values, which nearly all weights are.
#pragma once

#include "kernels/common/vector.h"

namespace mp {
namespace {

// The least of these keys is under kNormalKey if any code is a zero, subnormal or NaN.
MP_INLINE U8 normal_key(U8 codes) { return codes + codes + 2; }
constexpr uint8_t kNormalKey = 18;

// Calls visit(j, values) for the codes at places 4i + j. As in load_unscaled, the values are 256
// times too small.
template <class Visit>
MP_INLINE void decode_normal(U8 codes, Visit visit) {
  MP_UNROLL
  for (int parity = 0; parity < 2; ++parity) {
    const I16 high = as<I16>(parity == 0 ? as<U16>(codes) << 8 : as<U16>(codes));
    const Pair values = split_bf16(as<U32>((as<U16>(high >> 4) & 0x87F0) | 0x3800));
    visit(parity, values.low);
    visit(parity + 2, values.high);
  }
}

// Copies the whole vectors' worth of inputs, in the order in which `decode_normal` visits them.
inline void shuffle_inputs(const float* from, int64_t count, float* to) {
  for (int64_t k = 0; k + kVectorBytes <= count; k += kVectorBytes) {
    MP_UNROLL
    for (int64_t j = 0; j < 4; ++j) {
      F32 values;
      MP_UNROLL
      for (int64_t i = 0; i < kLanes; ++i) values[i] = from[k + 4 * i + j];
      store(to + k + j * kLanes, values);
    }
  }
}

}  // namespace
}  // namespace mp
