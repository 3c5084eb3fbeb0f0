// Partial loads and stores for instruction sets that have no byte masks.
#pragma once

#include "kernels/common/vector.h"

namespace mp {
namespace {

// Up to 32 bytes as two overlapping moves, which is far cheaper than a call of memcpy.
template <int64_t Piece = 16>
MP_INLINE void copy_short(void* to, const void* from, int64_t bytes) {
  if (bytes >= Piece) {
    __builtin_memcpy(to, from, Piece);
    __builtin_memcpy(advance(to, bytes - Piece), advance(from, bytes - Piece), Piece);
  } else if constexpr (Piece > 1) {
    copy_short<Piece / 2>(to, from, bytes);
  }
}

#ifndef MP_HAS_LOAD_PARTIAL
// The first `bytes` (which may be out of range either way), then zeros.
inline U32 load_partial(const void* from, int64_t bytes) {
  if (bytes >= kVectorBytes) return load<U32>(from);
  U32 value{};
  copy_short<kVectorBytes / 2>(&value, from, bytes);
  return value;
}
#endif

inline void store_partial(void* to, U32 value, int64_t bytes) {
  if (bytes >= kVectorBytes) {
    store(to, value);
  } else {
    copy_short<kVectorBytes / 2>(to, &value, bytes);
  }
}

}  // namespace
}  // namespace mp
