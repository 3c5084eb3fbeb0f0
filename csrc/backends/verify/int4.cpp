// Checks the entries for 4-bit weights. All but the float product must match exactly.
#include <algorithm>
#include <cinttypes>
#include <cmath>

#include "backends/verify/checks.h"
#include "backends/verify/grid.h"
#include "base/arithmetic.h"

namespace mp {
namespace {

// Random weights. Channel 0 has the largest codes, the worst for a sum that could overflow.
class Int4Case {
 public:
  Int4Case(Trial& trial, int64_t panels, int64_t depth, int64_t group_depth, mp_dtype scale_type)
      : channels(panels * MP_PANEL_COLS),
        groups_(ceil_div(depth, group_depth)),
        codes_(trial, MP_I8, panels, MP_INT4_PANEL_BYTES(groups_, depth), 0, Fill::kLarge),
        scales_(trial, scale_type, panels, groups_ * MP_PANEL_COLS, 0, Fill::kNan),
        weights_{codes_.at<uint8_t>(), scales_.at(), panels, depth, group_depth, scales_.type} {
    codes_.each([&](int64_t panel, int64_t at) {
      codes_.set_code(panel, at, at % 64 < 4 ? 0xFF : trial.bits());
    });
    scales_.each([&](int64_t panel, int64_t at) {
      scales_.set(panel, at, reference::round(scales_.type, at % 16 == 5 ? 0 : trial.real()));
    });
  }

  [[nodiscard]] const mp_int4_panels& weights() const { return weights_; }
  [[nodiscard]] int code(int64_t n, int64_t k) const {
    const int64_t at = MP_INT4_ZERO_BYTES(groups_) + k / 8 * 64 + n % MP_PANEL_COLS * 4 + k % 4;
    return static_cast<int>(codes_.code(n / MP_PANEL_COLS, at) >> (k & 4) & 15);
  }
  [[nodiscard]] float zero(int64_t n, int64_t k) const {
    return static_cast<float>(codes_.code(n / MP_PANEL_COLS, place(n, k))) / 16;
  }
  [[nodiscard]] float scale(int64_t n, int64_t k) const {
    return scales_.get(n / MP_PANEL_COLS, place(n, k));
  }

  const int64_t channels;

 private:
  [[nodiscard]] int64_t place(int64_t n, int64_t k) const {
    return k / weights_.group_depth * MP_PANEL_COLS + n % MP_PANEL_COLS;
  }

  const int64_t groups_;
  Grid codes_, scales_;
  const mp_int4_panels weights_;
};

// Calls check(the case, a number of rows).
template <class Check>
void for_each_int4_case(Trial& trial, Check check) {
  for (const int64_t size : trial.sizes(40, {7, 9, 12})) {
    const int64_t depth = 9 * size + 5 * (size % 2);
    const int64_t group_depth = 32 * (1 + size % 3);
    trial.begin(printed("a depth of %" PRId64 " in groups of %" PRId64, depth, group_depth));
    // Panels change with each cycle of rows, and scales' types with each cycle of groups.
    const Int4Case weights(trial, 1 + size / MP_INT4_ROWS % 2, depth, group_depth,
                           reference::kTypes[size / 3 % 3]);
    check(weights, 1 + (size - 1) % MP_INT4_ROWS);
  }
}

void check_int4_product(Trial& trial, void (*multiply)(const mp_multiply_i4_args*), mp_dtype type) {
  for_each_int4_case(trial, [&](const Int4Case& w, int64_t rows) {
    const int64_t depth = w.weights().depth;
    const int64_t pieces = ceil_div(depth, 32);
    Grid x(trial, type, rows, 32 * pieces, 3, Fill::kLarge);
    Grid totals(trial, MP_F32, rows, pieces, 0, Fill::kNan);
    Grid steps(trial, MP_F32, rows, pieces, 0, Fill::kNan);
    const Grid sums(trial, MP_F32, rows, w.channels, 5, Fill::kMark);
    steps.each([&](int64_t row, int64_t piece) {
      steps.set(row, piece, type == MP_I8 ? trial.real() : 1.0F);
      totals.set(row, piece, 0.0F);
    });
    std::vector<float> values(rows * x.cols);
    x.each([&](int64_t row, int64_t k) {
      const int32_t code = k >= depth ? 0
                           : k < 32   ? (row % 2 != 0 ? -127 : 127)
                                      : trial.integer(127);
      const float value = values[row * x.cols + k] = static_cast<float>(code);
      type == MP_I8 ? x.set_code(row, k, code) : x.set(row, k, value);
      totals.set(row, k / 32, totals.get(row, k / 32) + value / 16);
    });
    const mp_multiply_i4_args args{
        w.weights(),      x.at(), totals.at<float>(), type == MP_I8 ? steps.at<float>() : nullptr,
        sums.at<float>(), rows,   x.stride,           sums.stride};
    multiply(&args);
    sums.each([&](int64_t row, int64_t n) {
      float sum = 0;
      for (int64_t first = 0; first < depth; first += 32) {
        const float zero = w.zero(n, first);
        float own = 0;
        for (int64_t k = first; k < first + 32; ++k) {
          own += values[row * x.cols + k] * (static_cast<float>(w.code(n, k)) - zero);
        }
        sum += own * (w.scale(n, first) * steps.get(row, first / 32));
      }
      trial.expect("sums", row, n, sums.get(row, n), sum, type == MP_I8 ? 0.0 : 0.1);
    });
  });
}

}  // namespace

void check_multiply_i4(Trial& trial, const mp_backend& table) {
  check_int4_product(trial, table.multiply_i4, MP_I8);
}

void check_few_rows_i4(Trial& trial, const mp_backend& table) {
  check_int4_product(trial, table.few_rows_i4, MP_F32);
}

void check_widen_i4(Trial& trial, const mp_backend& table) {
  for_each_int4_case(trial, [&](const Int4Case& w, int64_t /*rows*/) {
    const int64_t depth = w.weights().depth;
    const int64_t padded = round_up(depth, 64);
    const Grid bytes(trial, MP_I8, w.weights().panels, MP_PANEL_COLS * padded, 64, Fill::kMark);
    const Grid steps(trial, MP_F32, 1, w.channels, 0, Fill::kMark);
    const mp_widen_i4_args args{w.weights(), bytes.at<uint8_t>(), bytes.stride, steps.at<float>()};
    table.widen_i4(&args);
    for (int64_t n = 0; n < w.channels; ++n) {
      float step = 0x1p-126F;
      for (int64_t k = 0; k < depth; k += 32) {
        const float reach = std::max(w.zero(n, k), 15 - w.zero(n, k));
        step = std::max(step, std::abs(w.scale(n, k)) * reach / 127);
      }
      trial.expect("steps", 0, n, steps.get(0, n), step);
      for (int64_t k = 0; k < padded; ++k) {
        const float ratio = k < depth ? w.scale(n, k) / step * 256 : 0;
        const int64_t byte =
            k >= depth
                ? 128
                : (w.code(n, k) * std::lrint(ratio) + std::lrint(32896 - ratio * w.zero(n, k))) /
                      256;
        trial.expect("weights", n, k,
                     bytes.code(n / MP_PANEL_COLS, k / 4 * 64 + n % MP_PANEL_COLS * 4 + k % 4),
                     static_cast<double>(byte));
      }
    }
  });
}

}  // namespace mp
