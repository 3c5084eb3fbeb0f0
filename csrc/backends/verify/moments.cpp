// Checks `moments`.
#include <algorithm>
#include <cmath>

#include "backends/verify/checks.h"
#include "backends/verify/grid.h"

namespace mp {
namespace {

void check_block(Trial& trial, const mp_backend& table, bool is_signed, int exponent) {
  trial.begin(printed("%s values near 2^%d", is_signed ? "signed" : "unsigned", exponent));
  constexpr int64_t kCount = 2 * int64_t{MP_MOMENT_BLOCK};
  Grid values(trial, MP_F32, 1, kCount, 0, Fill::kNan);
  const Grid decoded(trial, MP_F32, 1, kCount, 0, Fill::kMark);
  const Grid codes(trial, MP_I8, 1, kCount, 0, Fill::kMark);
  const Grid tops(trial, MP_F32, 1, 2, 0, Fill::kMark);
  values.each([&](int64_t, int64_t i) {
    const float value = i % 50 == 0 ? 0.0F : std::ldexp(trial.real(), exponent + trial.integer(19));
    values.set(0, i, is_signed ? value : std::fabs(value));
  });
  if (exponent > 0) values.set(0, kCount - 2, NAN);
  mp_moments_args args{
      values.at<float>(), codes.at<uint8_t>(), tops.at<float>(), 2, is_signed ? 1 : 0, 1,
      trial.bits()};
  table.moments(&args);
  args.values = decoded.at<float>();
  args.encodes = 0;
  table.moments(&args);
  const auto bits_of = [&](int64_t i) { return values.code(0, i) & 0x7FFFFFFF; };
  for (int64_t first = 0; first < kCount; first += MP_MOMENT_BLOCK) {
    int64_t top = 0;
    for (int64_t i = first; i < first + MP_MOMENT_BLOCK; ++i)
      top = std::max<int64_t>(top, (bits_of(i) + 0xFFFFF) >> 20);
    trial.expect("tops", 0, first, tops.code(0, first / MP_MOMENT_BLOCK),
                 static_cast<double>(top << 20));
    const int64_t base = top - (is_signed ? 127 : 255);
    for (int64_t i = first; i < first + MP_MOMENT_BLOCK; ++i) {
      int64_t level =
          (bits_of(i) + 16 * reference::noise(args.noise + static_cast<uint32_t>(i))) >> 20;
      if (!is_signed && bits_of(i) != 0) level = std::max<int64_t>({level, base + 1, 1});
      const auto magnitude =
          __builtin_bit_cast(float, static_cast<uint32_t>(level > base ? level << 20 : 0));
      trial.expect("values", 0, i, decoded.get(0, i), std::copysign(magnitude, values.get(0, i)));
      trial.expect("codes", 0, i, codes.code(0, i) & (is_signed ? 127 : 255),
                   static_cast<double>(bits_of(i) == 0 ? 0 : std::max<int64_t>(level - base, 0)));
    }
  }
}

}  // namespace

void check_moments(Trial& trial, const mp_backend& table) {
  for (const bool is_signed : {false, true}) {
    for (const int exponent : {-122, 3}) check_block(trial, table, is_signed, exponent);
  }
}

}  // namespace mp
