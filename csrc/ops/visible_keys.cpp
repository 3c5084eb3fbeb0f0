#include "ops/visible_keys.h"

#include <cstring>

namespace mp {
namespace {

template <class Bits>
Bits bits_at(const char* row, int64_t byte) {
  Bits bits;
  std::memcpy(&bits, row + byte, sizeof(bits));
  return bits;
}

// `hides(key)` speaks for that key and the `width` - 1 after it.
template <class Hides>
Keys trim(Keys keys, int64_t width, Hides hides) {
  while (keys.end - keys.first >= width && hides(keys.end - width)) keys.end -= width;
  while (keys.end - keys.first >= width && hides(keys.first)) keys.first += width;
  return keys;
}

}  // namespace

Keys visible_keys(const char* row, mp_dtype type, int64_t end) {
  const Keys all{0, end};
  if (type == MP_I8) {
    const Keys rough = trim(all, 8, [&](int64_t key) { return bits_at<uint64_t>(row, key) == 0; });
    return trim(rough, 1, [&](int64_t key) { return row[key] == 0; });
  }
  // Minus infinity, or a number under -1e30, which many models use in its place.
  const Keys found = trim(all, 1, [&](int64_t key) {
    if (type == MP_F16) return bits_at<uint16_t>(row, 2 * key) == 0xFC00;
    const uint32_t bits = type == MP_F32 ? bits_at<uint32_t>(row, 4 * key)
                                         : uint32_t{bits_at<uint16_t>(row, 2 * key)} << 16;
    return bits >= 0xF14A0000 && bits <= 0xFF800000;
  });
  // Such numbers hide nothing from each other.
  return found.is_empty() ? all : found;
}

}  // namespace mp
