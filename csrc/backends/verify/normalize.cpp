// Checks `normalize` against float64.
#include <algorithm>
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
  // A variance from the squares of the values themselves would cancel in the last row.
  src.each([&](int64_t row, int64_t col) {
    src.set(row, col, trial.real() + (row == 2 ? 300.0F : 0.5F));
  });
  const mp_normalize_args args{src.at<float>(), dst.at<float>(), 3,     cols,
                               src.stride,      dst.stride,      0.25F, centres ? 1 : 0};
  table.normalize(&args);
  for (int64_t row = 0; row < src.rows; ++row) {
    double mean = 0;
    double variance = 0;
    const auto count = static_cast<double>(cols);
    for (int64_t col = 0; centres && col < cols; ++col) mean += src.get(row, col) / count;
    for (int64_t col = 0; col < cols; ++col)
      variance += std::pow(src.get(row, col) - mean, 2) / count;
    for (int64_t col = 0; col < cols; ++col) {
      trial.expect("dst", row, col, dst.get(row, col),
                   (src.get(row, col) - mean) / std::sqrt(variance + args.epsilon),
                   2e-6 + 2e-7 * std::fabs(mean));
    }
  }
}

}  // namespace

void check_normalize(Trial& trial, const mp_backend& table) {
  for (const int64_t cols : trial.sizes(131, {83})) {
    for (const bool centres : {false, true}) check_norm(trial, table, cols, centres);
  }
}

}  // namespace mp
