// Checks `rescale`.
#include <cinttypes>

#include "backends/verify/checks.h"
#include "backends/verify/grid.h"

namespace mp {
namespace {

struct RescaleCase {
  mp_dtype src_type, dst_type;
  int64_t rows, cols;
  bool scales_rows, scales_cols;
};

void check_case(Trial& trial, const mp_backend& table, const RescaleCase& test) {
  trial.begin(printed("%" PRId64 " x %" PRId64 ", %s to %s%s%s", test.rows, test.cols,
                      reference::name(test.src_type), reference::name(test.dst_type),
                      test.scales_rows ? ", row scales" : "",
                      test.scales_cols ? ", column scales" : ""));
  Grid src(trial, test.src_type, test.rows, test.cols, 3, Fill::kNan);
  Grid dst(trial, test.dst_type, test.rows, test.cols, 5, Fill::kMark);
  Grid row_scales(trial, MP_F32, 1, test.rows, 0, Fill::kNan);
  Grid col_scales(trial, MP_F32, 1, test.cols, 0, Fill::kNan);
  const bool narrow = test.dst_type == MP_BF16;
  src.each([&](int64_t row, int64_t col) {
    if (size_of(src.type) == 1) return src.set_code(row, col, (row * test.cols + col) % 256);
    src.set(
        row, col,
        narrow ? static_cast<float>(trial.integer(255)) : reference::round(src.type, trial.real()));
  });
  for (Grid* scales : {&row_scales, &col_scales}) {
    scales->each([&](int64_t, int64_t col) {
      scales->set(
          0, col,
          narrow ? static_cast<float>(reference::power_of_two(trial.integer(20))) : trial.real());
    });
  }
  mp_rescale_args args{src.at(),
                       dst.at(),
                       test.rows,
                       test.cols,
                       src.stride,
                       dst.stride,
                       src.type,
                       dst.type,
                       test.scales_rows ? row_scales.at<float>() : nullptr,
                       test.scales_cols ? col_scales.at<float>() : nullptr};
  table.rescale(&args);
  dst.each([&](int64_t row, int64_t col) {
    float expected = src.get(row, col);
    if (test.scales_rows) expected *= row_scales.get(0, row);
    if (test.scales_cols) expected *= col_scales.get(0, col);
    trial.expect("dst", row, col, dst.get(row, col), expected);
  });
  if (src.type != dst.type) return;
  args.dst = src.at();
  args.dst_stride = src.stride;
  table.rescale(&args);
  src.each([&](int64_t row, int64_t col) {
    trial.expect("in place, dst", row, col, src.get(row, col), dst.get(row, col));
  });
}

}  // namespace

void check_rescale(Trial& trial, const mp_backend& table) {
  for (const mp_dtype src_type : {MP_F32, MP_BF16, MP_F16, MP_E4M3, MP_E5M2, MP_I8}) {
    for (const mp_dtype dst_type : {MP_F32, MP_BF16}) {
      check_case(trial, table,
                 {src_type, dst_type, size_of(src_type) == 1 ? 7 : 2, 37, true, false});
      for (const int64_t cols : trial.sizes(67, {35})) {
        check_case(trial, table, {src_type, dst_type, 2, cols, cols % 2 == 1, cols % 3 != 0});
      }
    }
  }
}

}  // namespace mp
