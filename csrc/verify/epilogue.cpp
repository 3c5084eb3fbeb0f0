// Checks `epilogue`.
#include <cinttypes>
#include <cmath>

#include "kernels/tables.h"
#include "verify/checks.h"
#include "verify/grid.h"

namespace mp {
namespace {

enum class Bias : uint8_t { kNone, kRow, kCol };
enum class Sums : uint8_t { kIntegers, kOneRow, kSpecials, kTinyScales, kHugeScales, kReals };

constexpr const char* kBiasNames[] = {"no", "row", "column"};
constexpr const char* kSumsNames[] = {"integers",    "a stride of 0", "specials",
                                      "tiny scales", "huge scales",   "reals"};

float draw_sum(Trial& trial, Sums kind) {
  constexpr float kSpecials[] = {NAN, INFINITY, -INFINITY, 0.0F, 0x1p20F, -0x1p20F, 0x3p-26F};
  if (kind == Sums::kReals) return trial.real();
  if (kind == Sums::kSpecials) return kSpecials[trial.bits() % std::size(kSpecials)];
  const auto integer = static_cast<float>(trial.integer(4000));
  if (kind == Sums::kTinyScales) return integer * 0x1p110F;
  return kind == Sums::kHugeScales ? integer * 0x1p-126F : integer;
}

void check_case(Trial& trial, const mp_backend& table, mp_dtype type, Bias bias_kind, Sums kind,
                int64_t rows, int64_t cols) {
  trial.begin(printed("%" PRId64 " x %" PRId64 " to %s, %s bias, %s", rows, cols,
                      reference::name(type), kBiasNames[static_cast<int>(bias_kind)],
                      kSumsNames[static_cast<int>(kind)]));
  Grid sums(trial, MP_F32, kind == Sums::kOneRow ? 1 : rows, cols, 3, Fill::kNan);
  Grid bias(trial, MP_F32, 1, bias_kind == Bias::kRow ? rows : cols, 0, Fill::kNan);
  const Grid dst(trial, type, rows, cols, 5, Fill::kMark);
  const Grid portable(trial, type, rows, cols, 5, Fill::kMark);
  sums.each([&](int64_t row, int64_t col) { sums.set(row, col, draw_sum(trial, kind)); });
  bias.each([&](int64_t, int64_t i) { bias.set(0, i, static_cast<float>(trial.integer(999))); });

  mp_epilogue_args args{};
  args.sums = sums.at<float>();
  args.dst = dst.at();
  args.rows = rows;
  args.cols = cols;
  args.sums_stride = kind == Sums::kOneRow ? 0 : sums.stride;
  args.dst_stride = dst.stride;
  args.dst_type = type;
  args.scale[0] = 0.5F;
  args.scale[1] = kind == Sums::kReals ? 1234.567F : 3.0F;
  if (kind == Sums::kTinyScales) args.scale[0] = args.scale[1] = 0x1p-80F;
  if (kind == Sums::kHugeScales) args.scale[0] = args.scale[1] = 0x1p64F;
  if (bias_kind == Bias::kRow) args.row_bias = bias.at<float>();
  if (bias_kind == Bias::kCol) args.col_bias = bias.at<float>();
  table.epilogue(&args);
  args.dst = portable.at();
  mp_backend_portable.epilogue(&args);

  dst.each([&](int64_t row, int64_t col) {
    const float actual = dst.get(row, col);
    if (kind == Sums::kReals) {  // the multiply and the add may or may not fuse
      const float expected = portable.get(row, col);
      return trial.expect("against portable, dst", row, col, actual, expected,
                          reference::spacing(type, expected) + 0x1p-13);
    }
    double value = double{sums.get(row % sums.rows, col)} * args.scale[0] * args.scale[1];
    if (bias_kind != Bias::kNone) value += bias.get(0, bias_kind == Bias::kRow ? row : col);
    trial.expect("dst", row, col, actual, reference::round(type, reference::round(MP_F32, value)));
  });
}

}  // namespace

void check_epilogue(Trial& trial, const mp_backend& table) {
  for (const mp_dtype type : {MP_F32, MP_BF16, MP_F16}) {
    for (const Bias bias : {Bias::kNone, Bias::kRow, Bias::kCol}) {
      for (const int64_t cols : trial.sizes(67, {37})) {
        check_case(trial, table, type, bias, Sums::kIntegers, 1 + cols % 7, cols);
      }
    }
    for (const Sums kind : {Sums::kSpecials, Sums::kTinyScales, Sums::kHugeScales}) {
      check_case(trial, table, type, Bias::kNone, kind, 2, 35);
    }
    for (const Sums kind : {Sums::kOneRow, Sums::kReals}) {
      check_case(trial, table, type, Bias::kCol, kind, 2, 67);
    }
  }
}

}  // namespace mp
