// Checks `batch_norm` on small integers, for which only the rounding to `dst` is inexact.
#include <cinttypes>
#include <cmath>

#include "backends/verify/checks.h"
#include "backends/verify/grid.h"

namespace mp {
namespace {

// `options` has a bit each for `across`, sums, `other`, `gate`, and a ReLU or else the sums' `dst`.
void check_batch_pass(Trial& trial, const mp_backend& table, int64_t cols, int64_t options) {
  trial.begin(printed("%" PRId64 " columns, options %" PRId64, cols, options));
  const auto has = [&](int bit) { return (options >> bit & 1) != 0; };
  const bool across = has(0);
  const bool sums = has(1);
  const bool has_relu = has(4) && !sums;
  const bool stores = has(4) || !sums;
  constexpr int64_t kRows = 3;
  const auto any_type = [&] { return reference::kTypes[trial.bits() % 3]; };
  Grid input(trial, any_type(), kRows, cols, 3, Fill::kNan);
  Grid other(trial, any_type(), kRows, cols, 3, Fill::kNan);
  Grid gate(trial, any_type(), kRows, cols, 3, Fill::kNan);
  const Grid dst(trial, any_type(), kRows, cols, 3, Fill::kMark);
  // Centres, slopes, offsets, weights, totals and products.
  Grid vectors(trial, MP_F32, 6, across ? cols : kRows, 3, Fill::kNan);
  for (Grid* grid : {&input, &other, &gate, &vectors}) {
    grid->each([&](int64_t row, int64_t col) {
      grid->set(row, col, static_cast<float>(trial.integer(40)));
    });
  }
  gate.set(0, 0, NAN);
  input.set(1, 0, has_relu ? NAN : 1.0F);
  if (cols > 2) {  // A closed gate hides what is not finite, and an open one does not.
    gate.set(0, 1, 0.0F);
    other.set(0, 1, has(3) ? INFINITY : 1.0F);
    gate.set(2, 2, 1.0F);
    other.set(2, 2, NAN);
  }
  std::vector<double> wanted;
  vectors.each([&](int64_t row, int64_t col) { wanted.push_back(vectors.get(row, col)); });
  const mp_batch_norm_args args{input.at(),
                                has(2) ? other.at() : nullptr,
                                has(3) ? gate.at() : nullptr,
                                stores ? dst.at() : nullptr,
                                input.type,
                                other.type,
                                gate.type,
                                dst.type,
                                kRows,
                                cols,
                                input.stride,
                                across ? 1 : 0,
                                has_relu ? 1 : 0,
                                vectors.at<float>(0),
                                sums ? nullptr : vectors.at<float>(1),
                                sums ? nullptr : vectors.at<float>(2),
                                sums ? nullptr : vectors.at<float>(3),
                                sums ? vectors.at<float>(4) : nullptr,
                                sums ? vectors.at<float>(5) : nullptr};
  table.batch_norm(&args);
  input.each([&](int64_t row, int64_t col) {
    const auto of_channel = [&](int64_t vector) -> double& {
      return wanted[vector * vectors.cols + (across ? col : row)];
    };
    const double d = input.get(row, col) - of_channel(0);
    const double ungated = has(2) ? other.get(row, col) : d;
    const double t = has(3) && gate.get(row, col) <= 0 ? 0 : ungated;
    double value = d * of_channel(1) + of_channel(2);
    if (has(2)) value = (value + t) * of_channel(3);
    if (has_relu && value < 0) value = 0;
    if (sums) {
      of_channel(4) += t;
      of_channel(5) += t * d;
      value = t;
    }
    if (stores) trial.expect("dst", row, col, dst.get(row, col), reference::round(dst.type, value));
  });
  vectors.each([&](int64_t row, int64_t col) {
    trial.expect("vectors", row, col, vectors.get(row, col), wanted[row * vectors.cols + col]);
  });
}

}  // namespace

void check_batch_norm(Trial& trial, const mp_backend& table) {
  for (const int64_t cols : trial.sizes(67, {37})) {
    for (const int64_t options : trial.sizes(32, {2, 12, 13, 20, 30, 31})) {
      check_batch_pass(trial, table, cols, options % 32);
    }
  }
}

}  // namespace mp
