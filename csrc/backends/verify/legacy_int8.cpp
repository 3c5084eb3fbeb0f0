// Checks `finish_i8` and `gemm_i8` against scalar code. Both must match it exactly.
#include <algorithm>
#include <cinttypes>
#include <cmath>

#include "backends/verify/checks.h"
#include "backends/verify/grid.h"
#include "base/arithmetic.h"

namespace mp {
namespace {

constexpr int64_t kBlockGroups = MP_INT8_BLOCK / MP_INT8_GROUP;

int32_t signed_code(const Grid& codes, int64_t row, int64_t k) { return *codes.at<int8_t>(row, k); }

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
