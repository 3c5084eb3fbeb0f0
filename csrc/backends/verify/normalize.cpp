// Checks `normalize` and its gradient against float64.
#include <cinttypes>
#include <cmath>

#include "backends/verify/checks.h"
#include "backends/verify/grid.h"
#include "base/arithmetic.h"

namespace mp {
namespace {

void check_norm(Trial& trial, const mp_backend& table, int64_t cols, bool centres) {
  trial.begin(printed("%" PRId64 " columns%s", cols, centres ? ", centred" : ""));
  Grid src(trial, MP_F32, 3, cols, 3, Fill::kNan);
  const Grid dst(trial, MP_F32, 3, cols, 5, Fill::kMark);
  const Grid factors(trial, MP_F32, 1, 3, 0, Fill::kMark);
  // A variance from the squares of the values themselves would cancel in the last row.
  src.each([&](int64_t row, int64_t col) {
    src.set(row, col, trial.real() + (row == 2 ? 300.0F : 0.5F));
  });
  const mp_normalize_args args{src.at<float>(),    dst.at<float>(), 3,     cols,
                               src.stride,         dst.stride,      0.25F, centres ? 1 : 0,
                               factors.at<float>()};
  table.normalize(&args);
  for (int64_t row = 0; row < src.rows; ++row) {
    double mean = 0;
    double variance = 0;
    const auto count = static_cast<double>(cols);
    for (int64_t col = 0; centres && col < cols; ++col) mean += src.get(row, col) / count;
    for (int64_t col = 0; col < cols; ++col)
      variance += std::pow(src.get(row, col) - mean, 2) / count;
    trial.expect("factors", row, 0, factors.get(0, row), 1 / std::sqrt(variance + args.epsilon),
                 1e-5);
    for (int64_t col = 0; col < cols; ++col) {
      trial.expect("dst", row, col, dst.get(row, col),
                   (src.get(row, col) - mean) / std::sqrt(variance + args.epsilon),
                   2e-6 + 2e-7 * std::fabs(mean));
    }
  }
}

void check_gradient(Trial& trial, const mp_backend& table, int64_t cols, bool centres) {
  trial.begin(printed("%" PRId64 " columns%s", cols, centres ? ", centred" : ""));
  // Two rows each of gradients and results, the weight, and the two totals.
  Grid all(trial, MP_F32, 7, round_up(cols, 16), 16, Fill::kNan);
  all.each([&](int64_t row, int64_t col) { all.set(row, col, col < cols ? trial.real() : 0.0F); });
  std::vector<double> old;
  all.each([&](int64_t row, int64_t col) { old.push_back(all.get(row, col)); });
  const auto was = [&](int64_t row, int64_t col) { return old[row * all.cols + col]; };
  const float factors[] = {0.5F, 3.0F};
  const mp_normalize_gradient_args args{
      all.at<float>(0), all.at<float>(2), factors, all.at<float>(4),
      all.at<float>(5), all.at<float>(6), 2,       cols,
      all.stride,       centres ? 1 : 0};
  table.normalize_gradient(&args);
  for (int64_t row = 0; row < 2; ++row) {
    double mean = 0;
    double slope = 0;
    for (int64_t col = 0; col < cols; ++col) {
      const double share = was(row, col) * was(4, col) / static_cast<double>(cols);
      mean += centres ? share : 0;
      slope += share * was(2 + row, col);
    }
    for (int64_t col = 0; col < all.cols; ++col) {
      const double value = was(row, col) * was(4, col) - was(2 + row, col) * slope - mean;
      trial.expect("gradient", row, col, all.get(row, col), col < cols ? value * factors[row] : 0,
                   2e-6);
    }
  }
  for (int64_t col = 0; col < cols; ++col) {
    trial.expect("weight_totals", 0, col, all.get(5, col),
                 was(5, col) + was(0, col) * was(2, col) + was(1, col) * was(3, col), 1e-6);
    trial.expect("bias_totals", 0, col, all.get(6, col), was(6, col) + was(0, col) + was(1, col),
                 1e-6);
  }
}

}  // namespace

void check_normalize_gradient(Trial& trial, const mp_backend& table) {
  for (const int64_t cols : trial.sizes(67, {37})) {
    for (const bool centres : {false, true}) check_gradient(trial, table, cols, centres);
  }
}

void check_normalize(Trial& trial, const mp_backend& table) {
  for (const int64_t cols : trial.sizes(131, {83})) {
    for (const bool centres : {false, true}) check_norm(trial, table, cols, centres);
  }
}

}  // namespace mp
