#include "int8/tally.h"

#include <cstring>

#include "formats/formats.h"
#include "runtime/arithmetic.h"

namespace mp {
namespace {

using U8x16 = uint8_t __attribute__((vector_size(16)));
using I16x8 = int16_t __attribute__((vector_size(16)));
using U16x8 = uint16_t __attribute__((vector_size(16)));
using U32x4 = uint32_t __attribute__((vector_size(16)));

// No lane of a count can overflow within this many rows.
constexpr int64_t kTallyRows = 32;

template <class Value>
Value load_from(const void* from) {
  Value value;
  std::memcpy(&value, from, sizeof(value));
  return value;
}

template <class Vector>
int64_t sum_lanes(Vector vector) {
  int64_t total = 0;
  for (size_t lane = 0; lane < sizeof(vector) / sizeof(vector[0]); ++lane) total += vector[lane];
  return total;
}

// `Bits` holds a value, and `Vector` several. Inlined, a whole stretch has loops of known length.
template <class Bits, class Vector>
[[gnu::always_inline]] inline Tally tally_rows(const mp_block& values, int64_t count,
                                               const uint8_t* codes, int64_t codes_stride) {
  constexpr int64_t kLanes = sizeof(Vector) / sizeof(Bits);
  Vector zero_values{};
  U8x16 zero_codes{};
  U32x4 energy{};
  int64_t last_zeros = 0;
  for (int64_t row = 0; row < values.rows; ++row) {
    const Bits* from = static_cast<const Bits*>(values.data) + row * values.stride;
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) {  // The shift drops the sign.
      zero_values -= __builtin_bit_cast(Vector, (load_from<Vector>(from + i) << 1) == 0);
    }
    for (; i < count; ++i) last_zeros += static_cast<Bits>(load_from<Bits>(from + i) << 1) == 0;
    for (i = 0; i < count; i += sizeof(U8x16)) {
      const auto pairs = load_from<U16x8>(codes + row * codes_stride + i);
      const I16x8 even = __builtin_bit_cast(I16x8, pairs << 8) >> 8;
      const I16x8 odd = __builtin_bit_cast(I16x8, pairs) >> 8;
      const auto squares = __builtin_bit_cast(
          U32x4, __builtin_bit_cast(U16x8, even * even) + __builtin_bit_cast(U16x8, odd * odd));
      energy += (squares & 0xFFFF) + (squares >> 16);
      zero_codes -= __builtin_bit_cast(U8x16, __builtin_bit_cast(U8x16, pairs) == 0);
    }
  }
  return {values.rows * count - sum_lanes(zero_values) - last_zeros,
          values.rows * round_up(count, sizeof(U8x16)) - sum_lanes(zero_codes), sum_lanes(energy)};
}

template <class Bits, class Vector>
Tally tally_as(const mp_block& values, const uint8_t* codes, int64_t codes_stride) {
  Tally total;
  for (int64_t row = 0; row < values.rows; row += kTallyRows) {
    mp_block part = values;
    part.data = static_cast<const Bits*>(values.data) + row * values.stride;
    part.rows = min(kTallyRows, values.rows - row);
    const uint8_t* first = codes + row * codes_stride;
    total += part.depth == kStretch
                 ? tally_rows<Bits, Vector>(part, kStretch, first, codes_stride)
                 : tally_rows<Bits, Vector>(part, part.depth, first, codes_stride);
  }
  return total;
}

}  // namespace

Tally& Tally::operator+=(const Tally& other) {
  values += other.values;
  codes += other.codes;
  energy += other.energy;
  return *this;
}

Tally tally(const mp_block& values, const uint8_t* codes, int64_t codes_stride) {
  return values.type == MP_F32 ? tally_as<uint32_t, U32x4>(values, codes, codes_stride)
                               : tally_as<uint16_t, U16x8>(values, codes, codes_stride);
}

}  // namespace mp
