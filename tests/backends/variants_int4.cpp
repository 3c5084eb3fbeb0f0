// The entries of variants.cpp that read 4-bit weights.
#include "kernels/tables.h"
#include "variants.h"

namespace {

template <bool Rounded>
void multiply(const mp_multiply_i4_args* given) {
  mp_multiply_i4_args args = *given;
  const float zeros[1024] = {};
  if (fault == "ignores_zero") args.totals = zeros;
  if (fault == "drops_the_last_row" && args.rows > 1) --args.rows;
  if (fault == "repeats_a_row") args.x_stride = 0;
  if (fault == "reads_bf16_scales") args.weights.scale_type = MP_BF16;
  if (fault == "one_group_for_4_rows" && args.rows == 4) args.weights.group_depth = 1024;
  if (fault == "one_panel_for_4_rows" && args.rows == 4) args.weights.panels = 1;
  (Rounded ? mp_backend_portable.multiply_i4 : mp_backend_portable.few_rows_i4)(&args);
}

void widen(const mp_widen_i4_args* given) {
  mp_widen_i4_args args = *given;
  if (fault == "takes_one_group") args.weights.group_depth = 1024;
  if (fault == "reads_bf16_scales") args.weights.scale_type = MP_BF16;
  mp_backend_portable.widen_i4(&args);
  // The last byte of a panel is padding, unless the depth is a multiple of 64.
  const int64_t padded = (args.weights.depth + 63) / 64 * 64;
  if (fault == "pads_with_0" && padded > args.weights.depth) {
    args.dst[padded * MP_PANEL_COLS - 1] = 0;
  }
}

}  // namespace

void add_int4_entries(mp_backend& table) {
  table.multiply_i4 = multiply<true>;
  table.few_rows_i4 = multiply<false>;
  table.widen_i4 = widen;
}
