// Checks `softmax` against float64.
#include <algorithm>
#include <cinttypes>
#include <cmath>

#include "backends/verify/checks.h"
#include "backends/verify/grid.h"
#include "base/arithmetic.h"

namespace mp {
namespace {

struct SoftmaxCase {
  mp_dtype mask_type;
  int64_t rows, cols;
  float cap;
};

// Rows differ in their mask, their end and their state. The mask of row 3 hides every key.
void check_block(Trial& trial, const mp_backend& table, const SoftmaxCase& test) {
  trial.begin(printed("%" PRId64 " x %" PRId64 " with a mask of %s%s", test.rows, test.cols,
                      reference::name(test.mask_type), test.cap != 0 ? " and a cap" : ""));
  constexpr int64_t kSums = 19;
  Grid scores(trial, MP_F32, test.rows, round_up(test.cols, 32), 3, Fill::kNan);
  Grid sums(trial, MP_F32, test.rows, round_up(kSums, 32), 5, Fill::kMark);
  Grid mask(trial, test.mask_type, test.rows, test.cols, 1, Fill::kNan);
  std::vector<mp_softmax_row> queries;
  std::vector<std::vector<double>> logits(test.rows);
  for (int64_t row = 0; row < test.rows; ++row) {
    const bool is_first = row % 2 == 1;
    const int64_t end = row % 3 == 2 ? trial.bits() % test.cols : test.cols;
    queries.push_back({row > 0 ? mask.at(row) : nullptr, end,
                       is_first ? -INFINITY : 4 * trial.real(), is_first ? 0.0F : 3.0F});
    logits[row].resize(scores.cols, -HUGE_VAL);
    for (int64_t col = 0; col < end; ++col) {
      scores.set(row, col, 8 * trial.real());
      const bool hides = row > 0 && (row == 3 || trial.bits() % 4 == 0);
      const float term = hides                                ? -INFINITY
                         : row > 0 && test.mask_type != MP_I8 ? static_cast<float>(trial.integer(2))
                                                              : 0.0F;
      test.mask_type == MP_I8 ? mask.set_code(row, col, hides ? 0 : 1) : mask.set(row, col, term);
      const double scaled = 0.5 * scores.get(row, col);
      logits[row][col] = (test.cap != 0 ? test.cap * std::tanh(scaled / test.cap) : scaled) + term;
    }
    for (int64_t col = 0; col < kSums; ++col) sums.set(row, col, static_cast<float>(col));
  }
  const std::vector<mp_softmax_row> before = queries;
  const mp_softmax_args args{scores.at<float>(),
                             sums.at<float>(),
                             queries.data(),
                             test.rows,
                             test.cols,
                             scores.stride,
                             kSums,
                             sums.stride,
                             0.5F,
                             test.cap,
                             test.mask_type};
  table.softmax(&args);
  const auto expect = [&](const char* what, int64_t row, int64_t col, double actual, double exact) {
    trial.expect(what, row, col, actual, exact, 1e-5 * std::fabs(exact));
  };
  for (int64_t row = 0; row < test.rows; ++row) {
    const double peak = std::max<double>(before[row].peak,
                                         *std::max_element(logits[row].begin(), logits[row].end()));
    const auto weight = [&](double logit) {
      return std::isinf(logit) ? 0 : std::exp(logit - peak);
    };
    double total = before[row].total * weight(before[row].peak);
    for (int64_t col = 0; col < scores.cols; ++col) {
      expect("scores", row, col, scores.get(row, col), weight(logits[row][col]));
      total += weight(logits[row][col]);
    }
    for (int64_t col = 0; col < kSums; ++col) {
      expect("sums", row, col, sums.get(row, col),
             static_cast<double>(col) * weight(before[row].peak));
    }
    trial.expect("peak", row, 0, queries[row].peak, peak, 1e-5);
    expect("total", row, 0, queries[row].total, total);
  }
  scores.set(0, test.cols / 2, NAN);
  table.softmax(&args);
  trial.expect("total after a NaN", 0, 0, queries[0].total, NAN);
}

}  // namespace

void check_softmax(Trial& trial, const mp_backend& table) {
  for (const mp_dtype type : {MP_I8, MP_F32, MP_BF16, MP_F16}) {
    for (const int64_t size : trial.sizes(37, {21})) {
      check_block(trial, table, {type, 6, size, (size + type) % 2 == 0 ? 3.0F : 0.0F});
      if (trial.thorough()) check_block(trial, table, {type, size, 70, 0.0F});
    }
  }
}

}  // namespace mp
