// Checks `transpose`.
#include <cinttypes>

#include "backends/verify/checks.h"
#include "backends/verify/grid.h"

namespace mp {
namespace {

void check_shape(Trial& trial, const mp_backend& table, mp_dtype type, int64_t rows, int64_t cols) {
  trial.begin(printed("%" PRId64 " x %" PRId64 " of %" PRId64 " bytes", rows, cols, size_of(type)));
  Grid src(trial, type, rows, cols, 3, Fill::kNan);
  const Grid dst(trial, type, cols, rows, 5, Fill::kMark);
  src.each([&](int64_t row, int64_t col) { src.set_code(row, col, trial.bits()); });
  const mp_transpose_args args{src.at(),   dst.at(),   rows,         cols,
                               src.stride, dst.stride, size_of(type)};
  table.transpose(&args);
  dst.each([&](int64_t row, int64_t col) {
    trial.expect("the bits of dst", row, col, dst.code(row, col), src.code(col, row));
  });
}

}  // namespace

void check_transpose(Trial& trial, const mp_backend& table) {
  for (const mp_dtype type : {MP_BF16, MP_F32}) {
    for (const int64_t size : trial.sizes(67, {35})) {
      for (const int64_t other : {3, 32, 41}) {
        check_shape(trial, table, type, size, other);
        check_shape(trial, table, type, other, size);
      }
    }
  }
}

}  // namespace mp
