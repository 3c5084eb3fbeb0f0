// Checks `quantize`, `quantize_transposed` and `measure`.
#include <algorithm>
#include <array>
#include <cinttypes>
#include <cmath>

#include "backends/verify/checks.h"
#include "backends/verify/grid.h"
#include "base/arithmetic.h"

namespace mp {
namespace {

constexpr int64_t kGroup = 32;  // within which the kernel orders k as it likes
using Order = std::array<int64_t, kGroup>;

enum class Row : uint8_t { kMixed, kRuns, kEqual, kZeros, kOutOfRange, kInRange, kCount };

std::vector<float> draw_row(Trial& trial, Row kind, int64_t depth) {
  // Not constexpr, since Windows's NAN is no constant expression.
  const float outside[] = {0x1p45F, -0x1.FEp-46F, INFINITY, NAN, 0x1p-133F};
  constexpr float kInside[] = {-0x1.FEp44F, 0x1p-45F};
  std::vector<float> row(depth, 0.0F);
  float& one = row[trial.bits() % depth];
  if (kind == Row::kMixed) {
    for (float& value : row) {
      value = reference::round(MP_BF16, trial.real() * reference::power_of_two(trial.integer(8)));
    }
  } else if (kind == Row::kRuns) {  // a spike sets the step to 1, and leaves runs of fractions
    for (int64_t k = 0; k < depth; ++k) {
      row[k] = k % kGroup != 0 ? row[k - 1] : static_cast<float>(trial.integer(255)) / 64.0F;
    }
    row[0] = 16384.0F;
  } else if (kind == Row::kEqual) {  // the norm sets the step
    std::fill(row.begin(), row.end(), reference::round(MP_BF16, 1.5 + 0.5 * trial.real()));
  } else if (kind == Row::kOutOfRange) {
    one = outside[trial.bits() % std::size(outside)];
  } else if (kind == Row::kInRange) {
    one = kInside[trial.bits() % std::size(kInside)];
  }
  return row;
}

enum class Form : uint8_t { kApart, kInPlace, kTransposed };

// One call of `quantize` or its transposed form, with all its buffers.
struct Quantization {
  Quantization(Trial& trial, const mp_backend& table, const std::vector<std::vector<float>>& values,
               Form form, float initial_sum)
      : transposed(form == Form::kTransposed),
        rows(static_cast<int64_t>(values.size())),
        depth(static_cast<int64_t>(values[0].size())),
        phase(trial.bits() % 5000),
        src(trial, MP_BF16, transposed ? depth : rows, transposed ? rows : depth, 3, Fill::kLarge),
        dst(trial, MP_BF16, src.rows, round_up(src.cols, kGroup), 5, Fill::kMark),
        dither(trial, MP_F32, 1, MP_DITHER_PERIOD + MP_INTEGER_BLOCK, 0, Fill::kNan),
        step(trial, MP_F32, 1, rows, 0, Fill::kMark),
        energy(trial, MP_F32, 1, rows, 0, Fill::kMark),
        k_energy(trial, MP_F32, 1, round_up(depth, kGroup), 0, Fill::kMark),
        k_residual(trial, MP_F32, 1, k_energy.cols, 0, Fill::kMark) {
    Grid& input = form == Form::kInPlace ? dst : src;
    src.each(
        [&](int64_t i, int64_t j) { input.set(i, j, transposed ? values[j][i] : values[i][j]); });
    dither.each([&](int64_t, int64_t i) {
      const auto level = static_cast<float>((i * (i + 1) / 2 * 37) % 512 ^ (i % 1024 / 2));
      dither.set(0, i, (level + 0.5F) / 512.0F - 0.5F);
    });
    std::fill_n(k_energy.at<float>(), k_energy.cols, initial_sum);
    std::fill_n(k_residual.at<float>(), k_energy.cols, initial_sum);
    const mp_quantize_args args{input.at<uint16_t>(),
                                dst.at<int16_t>(),
                                rows,
                                depth,
                                input.stride,
                                dst.stride,
                                dither.at<float>(),
                                phase,
                                step.at<float>(),
                                energy.at<float>(),
                                k_energy.at<float>(),
                                k_residual.at<float>()};
    (transposed ? table.quantize_transposed : table.quantize)(&args);
  }

  [[nodiscard]] double integer(int64_t row, int64_t k) const {
    return *(transposed ? dst.at<int16_t>(k, row) : dst.at<int16_t>(row, k));
  }
  [[nodiscard]] double noise(int64_t row, int64_t k) const {
    if (transposed) return dither.get(0, (16 * phase + 17 * k) % MP_DITHER_PERIOD + row);
    return dither.get(0, 16 * (phase + row) % MP_DITHER_PERIOD + k);
  }

  const bool transposed;
  const int64_t rows, depth, phase;
  Grid src, dst, dither, step, energy, k_energy, k_residual;
};

// Where the per-k sums of each k of a group lie.
Order find_order(Trial& trial, const mp_backend& table) {
  trial.begin("the order of k");
  std::vector<float> row(kGroup);
  for (int64_t k = 0; k < kGroup; ++k) row[k] = static_cast<float>(k + 1);
  const Quantization call(trial, table, {row}, Form::kApart, 0.0F);
  const float* sums = call.k_energy.at<float>();
  Order order{};
  for (int64_t k = 0; k < kGroup; ++k) {
    order[k] = std::find(sums, sums + kGroup, row[k] * row[k]) - sums;
    if (order[k] == kGroup) trial.fail(printed("k_energy lacks the square of %g", row[k]));
    order[k] %= kGroup;
  }
  return order;
}

// Returns the step that the row got, or 0 if it should have none.
double check_step(Trial& trial, const Quantization& call, int64_t row,
                  const std::vector<float>& values) {
  double peak = 0.0;
  double energy = 0.0;
  for (const double value : values) {
    peak = std::isnan(value) ? HUGE_VAL : std::max(peak, std::abs(value));
    energy += value * value;
  }
  double step = 0.0;
  if (peak >= 0x1p-45 && peak < 0x1p45) {
    step = reference::power_of_two(std::ilogb(peak) - 14);
    // Within fp32's rounding of the limit, either step will do.
    const double slack = call.step.get(0, row) > step ? -1.0 : 1.0;
    while (std::sqrt(energy) / step >= 46300.0 + slack) step *= 2;
  } else if (peak != 0.0) {
    energy = HUGE_VAL;
  }
  trial.expect("step", 0, row, call.step.get(0, row), step);
  trial.expect("energy", 0, row, call.energy.get(0, row), energy, 1e-4 * energy);
  return step;
}

// The order of the dither within a group is free, but in a run of equal values it cannot change
// how many round up.
void check_dither(Trial& trial, const Quantization& call, int64_t row,
                  const std::vector<float>& values) {
  for (int64_t first = kGroup; first + kGroup <= call.depth; first += kGroup) {
    double actual = 0.0;
    double expected = 0.0;
    for (int64_t k = first; k < first + kGroup; ++k) {
      actual += call.integer(row, k);
      expected += std::rint(values[k] + call.noise(row, k));
    }
    trial.expect("the dithered sum of 32 from dst", row, first, actual, expected);
  }
}

void check_block(Trial& trial, const mp_backend& table, const Order& order, int64_t rows,
                 int64_t depth, Form form, bool has_extremes) {
  trial.begin(printed("%" PRId64 " x %" PRId64 "%s%s", rows, depth,
                      form == Form::kInPlace ? ", in place" : "",
                      has_extremes ? ", extreme rows" : ""));
  const auto kind = [&](int64_t row) {
    return static_cast<Row>((row + depth) %
                            static_cast<int>(has_extremes ? Row::kCount : Row::kInRange));
  };
  std::vector<std::vector<float>> values(rows);
  for (int64_t row = 0; row < rows; ++row) values[row] = draw_row(trial, kind(row), depth);
  constexpr float kInitialSum = 0.125F;
  const Quantization call(trial, table, values, form, kInitialSum);

  std::vector<double> k_energy(call.k_energy.cols, kInitialSum);
  std::vector<double> k_residual(call.k_energy.cols, kInitialSum);
  for (int64_t row = 0; row < rows; ++row) {
    const double step = check_step(trial, call, row, values[row]);
    for (int64_t k = 0; k < depth; ++k) {
      const double exact = step == 0.0 ? 0.0 : values[row][k] / step;
      trial.expect("dst", row, k, call.integer(row, k), exact, 1.0 - 0x1p-11);
      k_energy[k] += exact * exact * step * step;
      k_residual[k] += std::abs(exact - call.integer(row, k)) * step * step;
    }
    if (kind(row) == Row::kRuns && !call.transposed) check_dither(trial, call, row, values[row]);
  }
  for (int64_t k = 0; k < call.k_energy.cols; ++k) {
    const int64_t place = k / kGroup * kGroup + order[k % kGroup];
    trial.expect("k_energy", 0, k, call.k_energy.get(0, place), k_energy[k], 1e-5 * k_energy[k]);
    trial.expect("k_residual", 0, k, call.k_residual.get(0, place), k_residual[k],
                 1e-5 * k_residual[k]);
  }
}

void check_sums(Trial& trial, const mp_backend& table, int64_t rows, int64_t cols, bool has_nan) {
  trial.begin(printed("%" PRId64 " x %" PRId64 "%s", rows, cols, has_nan ? ", one NaN" : ""));
  Grid sums(trial, MP_F32, rows, round_up(cols, 16), 3, Fill::kNan);
  Grid row_energy(trial, MP_F32, 1, rows, 0, Fill::kMark);
  Grid col_energy(trial, MP_F32, 1, sums.cols, 0, Fill::kMark);
  std::fill_n(row_energy.at<float>(), rows, 7.0F);
  std::fill_n(col_energy.at<float>(), sums.cols, 9.0F);
  std::vector<double> by_row(rows, 7.0);
  std::vector<double> by_col(sums.cols, 9.0);
  sums.each([&](int64_t row, int64_t col) {
    if (col >= cols) return;
    const bool is_nan = has_nan && row == rows / 2 && col == cols / 2;
    const float value = is_nan ? NAN : static_cast<float>(trial.integer(200));
    sums.set(row, col, value);
    by_row[row] += value * value;
    by_col[col] += value * value;
  });
  const mp_measure_args args{sums.at<float>(),      rows, cols, sums.stride, row_energy.at<float>(),
                             col_energy.at<float>()};
  table.measure(&args);
  for (int64_t row = 0; row < rows; ++row) {
    trial.expect("row_energy", 0, row, row_energy.get(0, row), by_row[row]);
  }
  for (int64_t col = 0; col < sums.cols; ++col) {
    trial.expect("col_energy", 0, col, col_energy.get(0, col), by_col[col]);
  }
}

}  // namespace

void check_quantize(Trial& trial, const mp_backend& table) {
  const Order order = find_order(trial, table);
  for (const int64_t depth : trial.sizes(99, {37})) {
    check_block(trial, table, order, 6, depth, depth % 2 == 0 ? Form::kInPlace : Form::kApart,
                depth % 3 == 1);
  }
  for (const int64_t rows : trial.sizes(19, {11})) {
    check_block(trial, table, order, rows, 70, Form::kInPlace, false);
  }
  check_block(trial, table, order, trial.thorough() ? 70 : 5, MP_INTEGER_BLOCK, Form::kApart,
              false);
}

void check_quantize_transposed(Trial& trial, const mp_backend& table) {
  const Order order = find_order(trial, table);
  for (const int64_t size : trial.sizes(67, {37})) {
    check_block(trial, table, order, 6, size, Form::kTransposed, size % 3 == 1);
    check_block(trial, table, order, size, 35, Form::kTransposed, false);
  }
  if (trial.thorough())
    check_block(trial, table, order, 100, MP_INTEGER_BLOCK, Form::kTransposed, false);

  // Rows are all alike here, so the order of the dither within 32 cannot change how many round up.
  trial.begin("the dither");
  const std::vector<float> row = draw_row(trial, Row::kRuns, 2 * kGroup);
  const Quantization call(trial, table, std::vector(kGroup, row), Form::kTransposed, 0.0F);
  for (int64_t k = 0; k < call.depth; ++k) {
    double excess = 0.0;
    for (int64_t i = 0; i < kGroup; ++i)
      excess += call.integer(i, k) - std::rint(row[k] + call.noise(i, k));
    trial.expect("the excess of 32 dithered rows in dst", k, 0, excess, 0.0);
  }
}

void check_measure(Trial& trial, const mp_backend& table) {
  for (const int64_t cols : trial.sizes(35, {3, 35})) check_sums(trial, table, 7, cols, false);
  for (const int64_t rows : trial.sizes(33, {13})) check_sums(trial, table, rows, 21, false);
  check_sums(trial, table, 3, 256, true);
}

}  // namespace mp
