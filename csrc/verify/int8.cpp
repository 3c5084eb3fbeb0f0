// Checks `round_i8`, `finish_i8` and `gemm_i8` against scalar code. All must match it exactly.
#include <algorithm>
#include <cinttypes>
#include <cmath>

#include "runtime/arithmetic.h"
#include "verify/checks.h"
#include "verify/grid.h"

namespace mp {
namespace {

constexpr int64_t kBlockGroups = MP_INT8_BLOCK / MP_INT8_GROUP;

int32_t signed_code(const Grid& codes, int64_t row, int64_t k) { return *codes.at<int8_t>(row, k); }

float step_of(const Grid& src, int64_t row, int64_t first, int64_t count) {
  const int64_t end = min(src.cols, first + count);
  float peak = 0.0F;
  for (int64_t k = first; k < end; k += 2) {
    const float a = src.get(row, k) / 4;
    const float b = k + 1 < end ? src.get(row, k + 1) / 4 : 0.0F;
    if (!std::isfinite(a + b)) return NAN;
    peak = std::max(peak, (std::abs(a) + std::abs(b)) + std::abs(a + b));
  }
  return peak / 63.0F;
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
  const Grid multipliers(trial, MP_F32, kRows, blocks * kBlockGroups, 2, Fill::kMark);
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

// `options` has a bit each for transposed, accumulate, offset and bias, and no dst.
void check_finishing(Trial& trial, const mp_backend& table, mp_dtype type, int64_t channels,
                     int64_t rows, int options) {
  trial.begin(printed("%" PRId64 " x %" PRId64 " to type %d with options %d", channels, rows, type,
                      options));
  const bool transposed = (options & 1) != 0;
  const bool accumulates = (options & 2) != 0;
  const bool shifts = (options & 4) != 0;
  const bool stores = (options & 8) == 0;
  Grid sums(trial, MP_F32, channels, rows + 32, 0, Fill::kMark);
  Grid partial(trial, MP_F32, channels, rows + 32, 0, Fill::kNan);
  Grid terms(trial, MP_F32, 3, channels, 0, Fill::kNan);  // offset, scale and bias
  Grid input_scale(trial, MP_F32, 1, rows + 32, 0, Fill::kNan);
  const Grid dst(trial, type, transposed ? rows : channels, transposed ? channels : rows, 3,
                 Fill::kMark);
  std::vector<float> expected;
  for (int64_t row = 0; row < rows; ++row) input_scale.set(0, row, trial.real());
  for (int64_t n = 0; n < channels; ++n) {
    const int32_t offset = trial.integer(1 << 29);
    terms.set_code(0, n, offset);
    terms.set(1, n, trial.real() * 0x1p-20F);
    terms.set(2, n, trial.real());
    for (int64_t row = 0; row < rows; ++row) {
      const int32_t sum = trial.integer(1 << 29);
      sums.set_code(n, row, sum);
      partial.set(n, row, trial.real());
      float value = static_cast<float>(sum + (shifts ? offset : 0)) * terms.get(1, n) *
                    input_scale.get(0, row);
      if (accumulates) value += partial.get(n, row);
      expected.push_back(stores && shifts ? value + terms.get(2, n) : value);
    }
  }
  const mp_finish_i8_args args{sums.at<int32_t>(),
                               partial.at<float>(),
                               stores ? dst.at() : nullptr,
                               channels,
                               rows,
                               sums.stride,
                               dst.stride,
                               type,
                               transposed ? 1 : 0,
                               accumulates ? 1 : 0,
                               shifts ? terms.at<int32_t>(0) : nullptr,
                               terms.at<float>(1),
                               input_scale.at<float>(),
                               shifts ? terms.at<float>(2) : nullptr};
  table.finish_i8(&args);
  for (int64_t n = 0; n < channels; ++n) {
    for (int64_t row = 0; row < rows; ++row) {
      const float value = expected[n * rows + row];
      if (stores) {
        trial.expect("dst", n, row, transposed ? dst.get(row, n) : dst.get(n, row),
                     reference::round(type, value));
      } else {
        trial.expect("partial", n, row, partial.get(n, row), value);
      }
    }
  }
}

enum class Codes : uint8_t { kSigned, kUnsigned, kGrouped };

// Every other channel is all 127 or all -128, the worst for a sum that could saturate.
void fill_weights(Trial& trial, Grid& weights) {
  weights.each([&](int64_t n, int64_t k) {
    weights.set_code(n, k, n % 2 != 0 ? trial.bits() : n % 4 == 0 ? 0x80 : 0x7F);
  });
}

// Groups differ in size. In half of them all codes lie at or just past a power of two.
int32_t pick_code(Trial& trial, Codes kind, uint32_t style) {
  const int32_t size = 8 << style % 6;
  int32_t code = style / 6 % 2 != 0 ? trial.integer(size) : size + static_cast<int>(style / 12 % 2);
  if (kind == Codes::kUnsigned) return std::min(std::abs(code), 255);
  if (style / 24 % 2 != 0) code = -code;
  return std::clamp(code, kind == Codes::kGrouped ? -127 : -128, 127);
}

void check_panels(Trial& trial, const mp_int8_kernel& kernel, Codes kind, int64_t rows,
                  int64_t channels, int64_t depth) {
  trial.begin(printed("%" PRId64 " x %" PRId64 " x %" PRId64 " with codes of kind %d", rows,
                      channels, depth, static_cast<int>(kind)));
  const int64_t lanes = kernel.lanes;
  const int64_t panels = ceil_div(rows, lanes);
  const bool accumulates = (rows + depth) % 2 != 0;
  const Grid codes(trial, MP_I8, panels, round_up(depth, 64) * lanes, 64, Fill::kMark);
  Grid multipliers(trial, MP_F32, 1, panels * kBlockGroups * lanes, 0, Fill::kMark);
  const Grid notes(trial, MP_I8, 1, max(64, panels * kernel.note_bytes), 0, Fill::kMark);
  const Grid workspace(trial, MP_I8, MP_INT8_CHANNELS, MP_INT8_BLOCK, 0, Fill::kMark);
  const Grid state(trial, MP_I8, 1, MP_UNIT_STATE_BYTES, 0, Fill::kMark);
  Grid weights(trial, MP_I8, channels, depth, 3, Fill::kLarge);
  Grid sums(trial, MP_F32, MP_INT8_CHANNELS, panels * lanes, 16, Fill::kMark);
  fill_weights(trial, weights);

  std::vector<int32_t> values(rows * depth);
  for (int64_t first = 0; first < depth; first += MP_INT8_GROUP) {
    uint32_t style = 0;
    for (int64_t row = 0; row < rows; ++row) {
      if (row % lanes == 0) style = trial.bits();
      const uint32_t multiplier = kind == Codes::kGrouped ? 256 - trial.bits() % 256 : 1;
      multipliers.set_code(
          0, (row / lanes * kBlockGroups + first / MP_INT8_GROUP) * lanes + row % lanes,
          multiplier);
      for (int64_t k = first; k < min(depth, first + MP_INT8_GROUP); ++k) {
        const int32_t code = pick_code(trial, kind, style);
        *codes.at<uint8_t>(row / lanes, k / 4 * 4 * lanes + 4 * (row % lanes) + k % 4) =
            code & 0xFF;
        values[row * depth + k] = code * static_cast<int32_t>(multiplier);
      }
    }
  }
  const uint32_t before = sums.code(0, 0);
  const mp_multiply_i8_args args{
      {codes.at<uint8_t>(), kind == Codes::kGrouped ? multipliers.at<int32_t>() : nullptr,
       notes.at(), rows, depth, codes.stride, kind == Codes::kUnsigned ? 1 : 0},
      weights.at<int8_t>(),
      sums.at<int32_t>(),
      channels,
      weights.stride,
      sums.stride,
      accumulates ? 1 : 0,
      workspace.at(),
      weights.at<int8_t>(),
      accumulates ? sums.at<char>() : nullptr,
      4,
      4 * sums.stride};
  if (kernel.enter != nullptr) kernel.enter(state.at());
  kernel.prepare(&args.input);
  kernel.multiply(&args);
  if (kernel.leave != nullptr) kernel.leave(state.at());
  for (int64_t n = 0; n < channels; ++n) {
    const int8_t* weight = weights.at<int8_t>(n);
    for (int64_t row = 0; row < rows; ++row) {
      uint32_t sum = accumulates ? before : 0;
      for (int64_t k = 0; k < depth; ++k) sum += values[row * depth + k] * weight[k];
      trial.expect("sums", n, row, sums.code(n, row), sum);
    }
  }
}

void check_few_rows_i8(Trial& trial, const mp_int8_kernel& kernel, int64_t rows, int64_t channels,
                       int64_t depth, bool has_codes) {
  constexpr int64_t kSpan = 128;
  trial.begin(printed("few rows, %" PRId64 " x %" PRId64 " x %" PRId64, rows, channels, depth));
  Grid x(trial, MP_BF16, rows, round_up(depth, 64), 6, Fill::kLarge);
  Grid weights(trial, MP_I8, channels, depth, 3, Fill::kLarge);
  const Grid sums(trial, MP_F32, ceil_div(depth, kSpan) * rows, channels, 3, Fill::kMark);
  fill_weights(trial, weights);
  Grid codes(trial, MP_I8, rows, x.cols, x.stride - x.cols, Fill::kLarge);
  Grid multipliers(trial, MP_BF16, rows, x.cols / 2, (x.stride - x.cols) / 2, Fill::kLarge);
  std::vector<int32_t> totals(sums.rows);
  multipliers.each([&](int64_t row, int64_t pair) {
    const auto multiplier = static_cast<int32_t>(256 - trial.bits() % 256);
    multipliers.set_code(row, pair, multiplier);
    const int32_t first = trial.integer(127);
    const int32_t second = std::clamp(trial.integer(127), -128 - first, 128 - first);
    for (const int64_t k : {2 * pair, 2 * pair + 1}) {
      const int32_t code = k >= depth ? 0 : k % 2 == 0 ? first : second;
      const int32_t value = has_codes || k >= depth ? code * multiplier : trial.integer(32767);
      codes.set_code(row, k, code);
      x.set_code(row, k, value);
      totals[k / kSpan * rows + row] += value;
    }
  });
  const mp_few_rows_i8_args args{x.at<int16_t>(),
                                 weights.at<int8_t>(),
                                 sums.at<int32_t>(),
                                 rows,
                                 channels,
                                 depth,
                                 kSpan,
                                 x.stride,
                                 weights.stride,
                                 sums.stride,
                                 has_codes ? codes.at<int8_t>() : nullptr,
                                 multipliers.at<int16_t>(),
                                 totals.data()};
  kernel.few_rows(&args);
  sums.each([&](int64_t part, int64_t n) {
    uint32_t sum = 0;
    for (int64_t k = part / rows * kSpan; k < min(depth, (part / rows + 1) * kSpan); ++k) {
      sum += *x.at<int16_t>(part % rows, k) * signed_code(weights, n, k);
    }
    trial.expect("sums", part, n, sums.code(part, n), sum);
  });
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

void check_finish_i8(Trial& trial, const mp_backend& table) {
  int options = 0;
  for (const mp_dtype type : {MP_F32, MP_BF16, MP_F16}) {
    for (const int64_t size : trial.sizes(MP_INT8_CHANNELS, {2, 5, 35})) {
      check_finishing(trial, table, type, size, 37, options++ % 13);
      check_finishing(trial, table, type, 19, size, options++ % 13);
    }
  }
}

void check_gemm_i8(Trial& trial, const mp_backend& table) {
  const mp_int8_kernel& kernel = *table.gemm_i8;
  for (const Codes kind : {Codes::kSigned, Codes::kUnsigned, Codes::kGrouped}) {
    if (kind == Codes::kUnsigned && kernel.takes_unsigned == 0) continue;
    check_panels(trial, kernel, kind, kernel.lanes + 3, 5, MP_INT8_BLOCK - 9);
    for (const int64_t size : trial.sizes(MP_INT8_CHANNELS, {34})) {
      check_panels(trial, kernel, kind, size + 1, 3, size < 9 ? MP_INT8_BLOCK : 3 * size);
      check_panels(trial, kernel, kind, kernel.lanes - size % 2, size, size);
    }
  }
  for (int64_t rows = 1; rows <= 4; ++rows) {
    for (const int64_t size : trial.sizes(67, {67})) {
      for (const bool has_codes : {false, true}) {
        check_few_rows_i8(trial, kernel, rows, 1 + size % 10, 3 * size, has_codes);
      }
    }
  }
}

}  // namespace mp
