// Checks `pointwise` against the C library, in float64.
#include <algorithm>
#include <cinttypes>
#include <cmath>

#include "backends/verify/checks.h"
#include "backends/verify/grid.h"

namespace mp {
namespace {

constexpr double kPi = 3.14159265358979323846;

double exact_function(mp_function function, double a, double b) {
  switch (function) {
    case MP_ADD:
      return a + b;
    case MP_SUBTRACT:
      return a - b;
    case MP_MULTIPLY:
      return a * b;
    case MP_DIVIDE:
      return a / b;
    case MP_MAXIMUM:
      return std::max(a, b);
    case MP_MINIMUM:
      return std::min(a, b);
    case MP_RSQRT:
      return 1 / std::sqrt(a);
    case MP_SIGMOID:
      return 1 / (1 + std::exp(-a));
    case MP_TANH:
      return std::tanh(a);
    case MP_SILU:
      return a / (1 + std::exp(-a));
    case MP_GELU:
      return a * std::erfc(-a / std::sqrt(2.0)) / 2;
    case MP_GELU_TANH:
      return a * (1 + std::tanh(std::sqrt(2 / kPi) * (a + 0.044715 * a * a * a))) / 2;
    case MP_SILU_SLOPE:
    case MP_GELU_SLOPE:
    case MP_GELU_TANH_SLOPE:
      break;
  }
  const auto primitive = static_cast<mp_function>(function - MP_SILU_SLOPE + MP_SILU);
  const double step = 1e-5 * std::max(1.0, std::fabs(a));
  return (exact_function(primitive, a + step, b) - exact_function(primitive, a - step, b)) /
         (2 * step);
}

void check_function(Trial& trial, const mp_backend& table, mp_function function, int64_t cols,
                    int64_t b_step) {
  trial.begin(printed("function %d on %" PRId64 " columns, with a step of %" PRId64, function, cols,
                      b_step));
  Grid a(trial, MP_F32, 2, cols, 3, Fill::kNan);
  Grid b(trial, MP_F32, 2, b_step != 0 ? cols : 1, 1, Fill::kNan);
  const Grid dst(trial, MP_F32, 2, cols, 5, Fill::kMark);
  a.each([&](int64_t row, int64_t col) {
    a.set(row, col, std::ldexp(trial.real(), trial.integer(7)));
  });
  b.each([&](int64_t row, int64_t col) { b.set(row, col, trial.real()); });
  a.set(1, cols / 2, NAN);
  a.set(1, cols / 3, cols % 2 == 0 ? 1e30F : -1e30F);
  const mp_pointwise_args args{a.at<float>(), b.at<float>(), dst.at<float>(), 2,      cols,
                               a.stride,      b.stride,      dst.stride,      b_step, function};
  table.pointwise(&args);
  dst.each([&](int64_t row, int64_t col) {
    const double x = a.get(row, col);
    const double exact = exact_function(function, x, b.get(row, col * b_step));
    if (function < MP_RSQRT)
      return trial.expect("dst", row, col, dst.get(row, col), static_cast<float>(exact));
    const double floor = function >= MP_SILU_SLOPE ? 5
                         : function >= MP_SILU     ? std::fabs(x)
                         : function == MP_RSQRT    ? 0
                                                   : 1;
    trial.expect("dst", row, col, dst.get(row, col), exact, 1e-6 * std::fabs(exact) + 2e-7 * floor);
  });
}

}  // namespace

void check_pointwise(Trial& trial, const mp_backend& table) {
  for (int function = MP_ADD; function <= MP_GELU_TANH_SLOPE; ++function) {
    for (const int64_t cols : trial.sizes(67, {37})) {
      for (int64_t b_step = 0; b_step < (function < MP_RSQRT ? 2 : 1); ++b_step) {
        check_function(trial, table, static_cast<mp_function>(function), cols, b_step);
      }
    }
  }
}

}  // namespace mp
