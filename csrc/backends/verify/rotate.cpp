// Checks `rotate`, bit for bit.
#include <algorithm>
#include <cinttypes>
#include <cmath>

#include "backends/verify/checks.h"
#include "backends/verify/grid.h"
#include "base/arithmetic.h"

namespace mp {
namespace {

// Returns the step.
float rotate_row(std::vector<float>& row, bool as_weights) {
  for (size_t k = 0; k < row.size(); ++k)
    row[k] *= (MP_ROTATION_SIGNS >> k % 32 & 1) != 0 ? -0x1p-6F : 0x1p-6F;
  for (size_t distance = 1; distance < 32; distance *= 2) {
    for (size_t k = 0; k < row.size(); ++k) {
      if ((k & distance) != 0) continue;
      const float difference = row[k] - row[k + distance];
      row[k] += row[k + distance];
      row[k + distance] = difference;
    }
  }
  float peak = 0;
  for (size_t k = 0; k < row.size(); ++k) {
    if (!std::isfinite(row[k])) return NAN;
    peak = std::max({peak, std::fabs(row[k]), as_weights ? 0.0F : std::fabs(row[k] + row[k ^ 1])});
  }
  return std::max(peak / (as_weights ? 127.0F : 126.0F), 0x1p-126F);
}

void check_block(Trial& trial, const mp_backend& table, int64_t rows, int64_t depth, mp_dtype type,
                 bool transposed, bool as_weights) {
  trial.begin(printed("%" PRId64 " x %" PRId64 " of type %d%s%s", rows, depth, type,
                      transposed ? ", transposed" : "", as_weights ? ", as weights" : ""));
  Grid src(trial, type, transposed ? depth : rows, transposed ? rows : depth, 3, Fill::kNan);
  src.each([&](int64_t line, int64_t i) {
    const int64_t row = transposed ? i : line;
    src.set(line, i,
            row == 2 ? 0.0F : std::ldexp(static_cast<float>(trial.integer(200)), trial.integer(3)));
  });
  if (rows > 1) src.set(transposed ? depth - 1 : 1, transposed ? 1 : depth - 1, INFINITY);
  const int64_t padded = round_up(depth, 64);
  const Grid dst(trial, MP_I8, as_weights ? ceil_div(rows, MP_PANEL_COLS) : rows,
                 as_weights ? padded * MP_PANEL_COLS : padded, 64, Fill::kMark);
  const Grid scales(trial, MP_F32, 1, rows, 0, Fill::kMark);
  const Grid workspace(trial, MP_F32, 1, int64_t{MP_ROTATED_ROWS} * MP_ROTATED_DEPTH, 0,
                       Fill::kNan);
  const mp_rotate_args args{{src.at(), rows, depth, src.stride, type, transposed ? 1 : 0},
                            dst.at(),
                            dst.stride,
                            as_weights ? 1 : 0,
                            scales.at<float>(),
                            workspace.at<float>()};
  table.rotate(&args);
  for (int64_t row = 0; row < (as_weights ? dst.rows * MP_PANEL_COLS : rows); ++row) {
    std::vector<float> values(padded);
    for (int64_t k = 0; k < depth && row < rows; ++k)
      values[k] = transposed ? src.get(k, row) : src.get(row, k);
    const float step = rotate_row(values, as_weights);
    if (row < rows)
      trial.expect("scales", row, 0, scales.get(0, row), step * (as_weights ? 16.0F : 8.0F));
    for (int64_t k = 0; k < padded; ++k) {
      const uint32_t byte =
          as_weights
              ? dst.code(row / MP_PANEL_COLS, k / 4 * 64 + row % MP_PANEL_COLS * 4 + k % 4) ^ 0x80
              : dst.code(row, k);
      trial.expect("dst", row, k, static_cast<int8_t>(byte),
                   std::isnan(step) ? 0.0F : std::nearbyint(values[k] * (1 / step)));
    }
  }
}

}  // namespace

void check_rotate(Trial& trial, const mp_backend& table) {
  for (const int64_t rows : trial.sizes(MP_ROTATED_ROWS, {19})) {
    const int64_t depth = rows == MP_ROTATED_ROWS ? MP_ROTATED_DEPTH : 1 + rows * 37 % 133;
    for (int variant = 0; variant < 4; ++variant) {
      check_block(trial, table, rows, depth, static_cast<mp_dtype>((rows + variant) % 3),
                  (variant & 1) != 0, (variant & 2) != 0);
    }
  }
}

}  // namespace mp
