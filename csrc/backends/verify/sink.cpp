// Checks `sink`, and `epilogue`, which is a simpler one.
#include <cinttypes>
#include <cmath>

#include "backends/verify/checks.h"
#include "backends/verify/sink_case.h"

namespace mp {
namespace {

enum class Bias : uint8_t { kNone, kRow, kCol };
enum class Sums : uint8_t { kIntegers, kOneRow, kSpecials, kTinyScales, kHugeScales, kReals };

constexpr const char* kBiasNames[] = {"no", "row", "column"};
constexpr const char* kSumsNames[] = {"integers",    "a stride of 0", "specials",
                                      "tiny scales", "huge scales",   "reals"};

float draw_sum(Trial& trial, Sums kind) {
  // Not constexpr, since Windows's NAN is no constant expression.
  const float specials[] = {NAN, INFINITY, -INFINITY, 0.0F, 0x1p20F, -0x1p20F, 0x3p-26F};
  if (kind == Sums::kReals) return trial.real();
  if (kind == Sums::kSpecials) return specials[trial.bits() % std::size(specials)];
  const auto integer = static_cast<float>(trial.integer(4000));
  if (kind == Sums::kTinyScales) return integer * 0x1p110F;
  return kind == Sums::kHugeScales ? integer * 0x1p-126F : integer;
}

template <class Finish>
void check_finish(Trial& trial, Finish finish, mp_dtype type, Bias bias_kind, Sums kind,
                  int64_t rows, int64_t cols) {
  trial.begin(printed("%" PRId64 " x %" PRId64 " to %s, %s bias, %s", rows, cols,
                      reference::name(type), kBiasNames[static_cast<int>(bias_kind)],
                      kSumsNames[static_cast<int>(kind)]));
  Grid sums(trial, MP_F32, kind == Sums::kOneRow ? 1 : rows, cols, 3, Fill::kNan);
  Grid bias(trial, MP_F32, 1, bias_kind == Bias::kRow ? rows : cols, 0, Fill::kNan);
  const Grid dst(trial, type, rows, cols, 5, Fill::kMark);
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
  finish(args);

  dst.each([&](int64_t row, int64_t col) {
    double value = double{sums.get(row % sums.rows, col)} * args.scale[0] * args.scale[1];
    if (bias_kind != Bias::kNone) value += bias.get(0, bias_kind == Bias::kRow ? row : col);
    const float expected = reference::round(type, reference::round(MP_F32, value));
    // The multiply and the add may or may not fuse.
    const double tolerance =
        kind == Sums::kReals ? reference::spacing(type, expected) + 0x1p-13 : 0.0;
    trial.expect("dst", row, col, dst.get(row, col), expected, tolerance);
  });
}

template <class Finish>
void check_scale_and_bias(Trial& trial, Finish finish) {
  for (const mp_dtype type : {MP_F32, MP_BF16, MP_F16}) {
    for (const Bias bias : {Bias::kNone, Bias::kRow, Bias::kCol}) {
      for (const int64_t cols : trial.sizes(67, {37})) {
        check_finish(trial, finish, type, bias, Sums::kIntegers, 1 + cols % 7, cols);
      }
    }
    for (const Sums kind : {Sums::kSpecials, Sums::kTinyScales, Sums::kHugeScales}) {
      check_finish(trial, finish, type, Bias::kNone, kind, 2, 35);
    }
    for (const Sums kind : {Sums::kOneRow, Sums::kReals}) {
      check_finish(trial, finish, type, Bias::kCol, kind, 2, 67);
    }
  }
}

}  // namespace

SinkCase::SinkCase(Trial& trial, mp_dtype type, int64_t rows, int64_t cols, int options)
    : trial_(trial),
      dst_(trial, type, rows, cols, 5, Fill::kMark),
      addend_(trial, MP_F32, rows, cols, 3, Fill::kNan),
      of_cols_(trial, MP_F32, 2, cols, 0, Fill::kNan),
      of_rows_(trial, MP_F32, 2, rows, 0, Fill::kNan) {
  for (Grid* grid : {&addend_, &of_cols_, &of_rows_}) {
    grid->each([&](int64_t row, int64_t col) { grid->set(row, col, trial.real() / 64); });
  }
  args.dst = dst_.at();
  args.rows = rows;
  args.cols = cols;
  args.dst_stride = dst_.stride;
  args.addend_stride = addend_.stride;
  args.dst_type = type;
  args.scale[0] = 0.013F;
  args.scale[1] = 0.0027F;
  if ((options & 1) != 0) args.col_scales = of_cols_.at<float>(0);
  if ((options & 2) != 0) args.row_scales = of_rows_.at<float>(0);
  if ((options & 4) != 0) args.addend = addend_.at<float>();
  if ((options & 8) != 0) args.col_bias = of_cols_.at<float>(1);
  if ((options & 24) == 16) args.row_bias = of_rows_.at<float>(1);
}

void SinkCase::expect(int64_t row, int64_t col, double sum) const {
  if (dst_.type == MP_I32) {
    const auto total = static_cast<uint32_t>(static_cast<int64_t>(sum));
    const uint32_t addend = args.addend != nullptr ? addend_.code(row, col) : 0;
    return trial_.expect("dst", row, col, dst_.code(row, col), total + addend);
  }
  float value =
      static_cast<float>(sum) * (args.col_scales != nullptr ? args.col_scales[col] : args.scale[0]);
  value *= args.row_scales != nullptr ? args.row_scales[row] : args.scale[1];
  if (args.addend != nullptr) value += addend_.get(row, col);
  if (args.col_bias != nullptr) value += args.col_bias[col];
  if (args.row_bias != nullptr) value += args.row_bias[row];
  trial_.expect("dst", row, col, dst_.get(row, col), reference::round(dst_.type, value));
}

void check_epilogue(Trial& trial, const mp_backend& table) {
  check_scale_and_bias(trial, [&](const mp_epilogue_args& args) { table.epilogue(&args); });
}

void check_sink(Trial& trial, const mp_backend& table) {
  check_scale_and_bias(trial, [&](const mp_epilogue_args& given) {
    const mp_sink_args args{given.sums,
                            given.dst,
                            given.rows,
                            given.cols,
                            given.sums_stride,
                            given.dst_stride,
                            0,
                            given.dst_type,
                            {given.scale[0], given.scale[1]},
                            nullptr,
                            nullptr,
                            nullptr,
                            given.row_bias,
                            given.col_bias};
    table.sink(&args);
  });
  int options = 7;
  for (const mp_dtype type : {MP_F32, MP_BF16, MP_F16}) {
    for (const int64_t cols : trial.sizes(67, {5, 37})) {
      options = (options + 11) % SinkCase::kOptions;
      trial.begin(printed("%" PRId64 " columns to %s with options %d", cols, reference::name(type),
                          options));
      SinkCase test(trial, type, 3, cols, options);
      Grid sums(trial, MP_F32, 3, cols, 3, Fill::kNan);
      // One row makes results that are subnormal in bf16, unless something is added.
      sums.each([&](int64_t row, int64_t col) {
        sums.set(row, col, trial.real() * (row == 1 ? 0x1p-113F : 4096));
      });
      test.args.sums = sums.at<float>();
      test.args.sums_stride = sums.stride;
      table.sink(&test.args);
      sums.each([&](int64_t row, int64_t col) { test.expect(row, col, sums.get(row, col)); });
    }
  }
}

}  // namespace mp
