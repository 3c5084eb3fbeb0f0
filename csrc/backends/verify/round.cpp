// Checks `round_i8` and `round_i16` against scalar code. Both must match it exactly.
#include <algorithm>
#include <cinttypes>
#include <cmath>

#include "backends/verify/checks.h"
#include "backends/verify/grid.h"
#include "base/arithmetic.h"

namespace mp {
namespace {

float half_peak_of(const Grid& src, int64_t row, int64_t first, int64_t count) {
  const int64_t end = min(src.cols, first + count);
  float peak = 0.0F;
  for (int64_t k = first; k < end; k += 2) {
    const float a = src.get(row, k) / 4;
    const float b = k + 1 < end ? src.get(row, k + 1) / 4 : 0.0F;
    if (!std::isfinite(a + b)) return NAN;
    peak = std::max(peak, (std::abs(a) + std::abs(b)) + std::abs(a + b));
  }
  return peak;
}

float step_of(const Grid& src, int64_t row, int64_t first, int64_t count) {
  return half_peak_of(src, row, first, count) / 63.0F;
}

void check_rounding(Trial& trial, const mp_backend& table, mp_dtype type, mp_int8_rule rule,
                    int64_t depth) {
  constexpr int64_t kRows = 4;  // of which one is zeros, and one not finite
  trial.begin(printed("rule %d on %" PRId64 " values of type %d", rule, depth, type));
  const int64_t blocks = rule == MP_GROUP_SCALES ? ceil_div(depth, MP_INT8_BLOCK) : 1;
  const int64_t span = rule == MP_GROUP_SCALES ? MP_INT8_BLOCK : depth;
  Grid src(trial, type, kRows, depth, 3, Fill::kNan);
  const Grid dst(trial, MP_I8, kRows, round_up(depth, MP_INT8_GROUP), 5, Fill::kMark);
  const Grid scales(trial, MP_F32, blocks, kRows, 1, Fill::kMark);
  const Grid multipliers(trial, MP_F32, kRows, blocks * (MP_INT8_BLOCK / MP_INT8_GROUP), 2,
                         Fill::kMark);
  src.each([&](int64_t row, int64_t k) {
    const int exponent = static_cast<int>(k / MP_INT8_GROUP * 5 % 11);
    src.set(row, k,
            row == 1 ? 0.0F : std::ldexp(static_cast<float>(trial.integer(255)), -exponent));
  });
  src.set(2, trial.bits() % depth, depth % 2 != 0 ? NAN : -INFINITY);
  const int32_t least = depth % 2 != 0 ? 0 : -128;
  const int32_t zero = rule == MP_GIVEN_SCALE ? least + 70 : 0;
  const mp_round_i8_args args{src.at(),
                              dst.at<uint8_t>(),
                              kRows,
                              depth,
                              src.stride,
                              dst.stride,
                              type,
                              rule,
                              0.75F,
                              zero,
                              rule == MP_GIVEN_SCALE ? least : -128,
                              scales.at<float>(),
                              multipliers.at<int32_t>(),
                              scales.stride,
                              multipliers.stride};
  table.round_i8(&args);

  for (int64_t row = 0; row < kRows; ++row) {
    for (int64_t first = 0; first < depth; first += span) {
      const float step = step_of(src, row, first, span);
      const float chosen = std::max(rule == MP_GROUP_SCALES ? step / 256 : step, 0x1p-126F);
      const float scale = std::isnan(step) ? NAN : rule == MP_GIVEN_SCALE ? args.scale : chosen;
      trial.expect("scales", first / span, row, scales.get(first / span, row), scale);
      if (std::isnan(scale)) continue;
      float multiplier = 1.0F;
      for (int64_t k = first; k < min(dst.cols, round_up(first + span, MP_INT8_GROUP)); ++k) {
        if (rule == MP_GROUP_SCALES && k % MP_INT8_GROUP == 0) {
          multiplier =
              std::clamp(std::ceil(step_of(src, row, k, MP_INT8_GROUP) / scale), 1.0F, 256.0F);
          trial.expect("multipliers", row, k / MP_INT8_GROUP,
                       multipliers.code(row, k / MP_INT8_GROUP), multiplier);
        }
        const float x = k < depth ? src.get(row, k) : 0.0F;
        const float scaled = rule == MP_GIVEN_SCALE ? x / scale : x * (1 / (multiplier * scale));
        const int32_t code = std::clamp(static_cast<int32_t>(std::nearbyint(scaled)) + zero,
                                        args.least, args.least + 255);
        trial.expect("dst", row, k, *dst.at<uint8_t>(row, k), code & 0xFF);
      }
    }
  }
}

// Halves of the peaks stand in for them, since they cannot overflow.
float wide_scale(const Grid& src, int64_t row) {
  const float largest = half_peak_of(src, row, 0, src.cols);
  if (std::isnan(largest)) return NAN;
  const float top = std::max(largest, 0x1p-116F);
  uint32_t count = 0;
  uint32_t ratios = 0;
  uint32_t squares = 0;
  uint32_t upper_bits = 0;
  for (int64_t k = 0; k < src.cols; k += MP_INT8_GROUP) {
    const float peak = half_peak_of(src, row, k, MP_INT8_GROUP);
    if (peak == 0.0F) continue;
    const uint32_t ratio = static_cast<uint32_t>(peak * (1024 / top)) + 1;
    ++count;
    ratios += ratio;
    squares += ratio * ratio;
    upper_bits += __builtin_bit_cast(uint32_t, peak) >> 16;
  }
  if (count == 0) return 0x1p-126F;
  const float quadratic =
      std::sqrt(static_cast<float>(squares) / static_cast<float>(count)) * (top / 1024);
  const float typical =
      std::min({quadratic, 1.25F * reference::decode(MP_BF16, upper_bits / count), top});
  const float finest = std::max({top / (MP_INT16_LIMIT / 2.0F),
                                 static_cast<float>(ratios) / 250000 * (top / 1024), 0x1p-126F});
  float scale = std::max(typical / 64, finest);
  for (int tries = 0; tries < 4; ++tries, scale *= 1.25F) {
    int64_t outliers = 0;
    for (int64_t k = 0; k < src.cols; ++k) {
      outliers += std::abs(std::nearbyint(src.get(row, k) * (1 / scale))) > 128 ? 1 : 0;
    }
    if (32 * outliers <= src.cols) return scale;
  }
  return finest;
}

void check_wide_rounding(Trial& trial, const mp_backend& table, mp_dtype type, int64_t depth) {
  enum Kind : uint8_t {
    kEven,
    kZeros,
    kNotFinite,
    kSpikes,
    kLoudGroups,
    kHugeSpike,
    kSparse,
    kKinds
  };
  trial.begin(printed("%" PRId64 " values of type %d", depth, type));
  Grid src(trial, type, kKinds, depth, 3, Fill::kNan);
  const Grid dst(trial, MP_I16, kKinds, round_up(depth, MP_INT8_GROUP), 5, Fill::kMark);
  const Grid scales(trial, MP_F32, 1, kKinds, 0, Fill::kMark);
  src.each([&](int64_t row, int64_t k) {
    const bool is_loud =
        row == kSpikes ? k % 97 == 5 : row == kLoudGroups && k / MP_INT8_GROUP % 3 == 0;
    const bool is_zero = row == kZeros || (row == kSparse && k / MP_INT8_GROUP % 2 != 0);
    src.set(row, k,
            is_zero ? 0.0F
                    : static_cast<float>(trial.integer(255)) * (is_loud          ? 1
                                                                : depth % 2 == 0 ? 0x1p-5F
                                                                                 : 0.5F));
  });
  src.set(kNotFinite, trial.bits() % depth, depth % 2 != 0 ? NAN : -INFINITY);
  src.set(kHugeSpike, trial.bits() % depth, -49152.0F);
  const mp_round_i16_args args{src.at(),   dst.at<int16_t>(), kKinds, depth,
                               src.stride, dst.stride,        type,   scales.at<float>()};
  table.round_i16(&args);
  for (int64_t row = 0; row < kKinds; ++row) {
    const float scale = wide_scale(src, row);
    trial.expect("scales", 0, row, scales.get(0, row), scale);
    for (int64_t k = 0; k < dst.cols; ++k) {
      const bool is_zero = k >= depth || std::isnan(scale);
      trial.expect("dst", row, k, *dst.at<int16_t>(row, k),
                   is_zero ? 0.0F : std::nearbyint(src.get(row, k) * (1 / scale)));
    }
  }
}

}  // namespace

void check_round_i8(Trial& trial, const mp_backend& table) {
  for (const mp_dtype type : {MP_F32, MP_BF16, MP_F16}) {
    for (const mp_int8_rule rule : {MP_GIVEN_SCALE, MP_ROW_SCALE, MP_GROUP_SCALES}) {
      for (const int64_t depth : trial.sizes(67, {37})) {
        check_rounding(trial, table, type, rule, depth);
      }
      if (trial.thorough() || type == MP_F32) check_rounding(trial, table, type, rule, 586);
    }
  }
}

void check_round_i16(Trial& trial, const mp_backend& table) {
  for (const mp_dtype type : {MP_F32, MP_BF16, MP_F16}) {
    for (const int64_t depth : trial.sizes(67, {37}))
      check_wide_rounding(trial, table, type, depth);
    if (trial.thorough() || type == MP_F32) check_wide_rounding(trial, table, type, 586);
  }
}

}  // namespace mp
