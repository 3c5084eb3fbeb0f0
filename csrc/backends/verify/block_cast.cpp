// Checks `block_cast` and `block_encode`.
#include <algorithm>
#include <cinttypes>
#include <cmath>

#include "backends/verify/checks.h"
#include "backends/verify/grid.h"
#include "base/arithmetic.h"

namespace mp {
namespace {

float expected_scale(const Grid& src, int64_t first, const mp_block_cast_args& args) {
  float amax = 0.0F;
  for (int64_t row = 0; row < src.rows; ++row) {
    for (int64_t col = first; col < std::min(first + args.block_cols, src.cols); ++col) {
      if (std::isfinite(src.get(row, col))) amax = std::max(amax, std::fabs(src.get(row, col)));
    }
  }
  if (amax == 0.0F) return 1.0F;
  const float scale = amax / fp8_layout(args.format).max;
  if (args.power_of_two == 0) return scale;
  int exponent = 0;
  return std::frexp(scale, &exponent) == 0.5F ? scale : std::ldexp(1.0F, exponent);
}

// From here on all values are finite, which lets a kernel keep to its quickest way.
constexpr int64_t kFiniteCols = 602;

// Some values are subnormal in fp8, and some blocks have one that is not finite.
void fill_blocks(Trial& trial, Grid& src) {
  src.each([&](int64_t row, int64_t col) {
    const int exponent =
        col % 7 == 3 ? -static_cast<int>(col % 23) : static_cast<int>(col % 61 / 6);
    const double value = trial.real() * reference::power_of_two(exponent);
    src.set(row, col,
            col == 5 && src.rows != 1 && src.cols < kFiniteCols
                ? INFINITY
                : reference::round(src.type, value));
  });
}

void check_encoding(Trial& trial, const mp_backend& table, mp_dtype src_type, mp_dtype format,
                    int64_t cols) {
  constexpr int64_t kBlock = 32;
  trial.begin(printed("%" PRId64 " columns of %s to %s", cols, reference::name(src_type),
                      reference::name(format)));
  Grid src(trial, src_type, 1 + cols % 3, cols, 3, Fill::kLarge);
  fill_blocks(trial, src);
  const Grid codes(trial, format, src.rows, cols, 3, Fill::kMark);
  const Grid scales(trial, MP_F32, 1, ceil_div(cols, kBlock), 0, Fill::kMark);
  const mp_block_cast_args args{src.at(),
                                codes.at(),
                                scales.at<float>(),
                                src.rows,
                                cols,
                                src.stride,
                                kBlock,
                                src_type,
                                format,
                                format,
                                static_cast<int>((cols + src_type) % 2)};
  table.block_encode(&args);
  scales.each([&](int64_t, int64_t block) {
    trial.expect("scales", 0, block, scales.get(0, block),
                 expected_scale(src, block * kBlock, args));
  });
  src.each([&](int64_t row, int64_t col) {
    trial.expect("dst", row, col, codes.get(row, col),
                 reference::round(format, src.get(row, col) / scales.get(0, col / kBlock)));
  });
}

void check_case(Trial& trial, const mp_backend& table, mp_dtype src_type, mp_dtype format,
                int64_t block_cols, int64_t cols) {
  const bool power_of_two = (cols + src_type) % 2 == 0;
  const mp_dtype wide = power_of_two ? MP_BF16 : MP_F32;
  trial.begin(printed("%" PRId64 " columns of %s through %s in blocks of %" PRId64, cols,
                      reference::name(src_type), reference::name(format), block_cols));
  Grid src(trial, src_type, 1 + cols % 3, cols, 3, Fill::kLarge);
  fill_blocks(trial, src);
  const Grid rounded(trial, wide, src.rows, cols, 3, Fill::kMark);
  mp_block_cast_args args{src.at(),
                          rounded.at(),
                          nullptr,
                          src.rows,
                          cols,
                          src.stride,
                          block_cols,
                          src_type,
                          format,
                          wide,
                          power_of_two ? 1 : 0};
  table.block_cast(&args);
  float scale = 0.0F;
  src.each([&](int64_t row, int64_t col) {
    if (col % block_cols == 0) scale = expected_scale(src, col, args);
    const float expected = reference::round(format, src.get(row, col) / scale) * scale;
    trial.expect("rounded", row, col, rounded.get(row, col), expected);
  });
  if (block_cols > 1) return;

  const Grid codes(trial, format, src.rows, cols, 3, Fill::kMark);
  const Grid scales(trial, MP_F32, 1, cols, 0, Fill::kMark);
  const Grid decoded(trial, wide, src.rows, cols, 3, Fill::kMark);
  args.scales = scales.at<float>();
  args.dst = codes.at();
  args.dst_type = format;
  table.block_cast(&args);
  args.src = codes.at();
  args.src_type = format;
  args.dst = decoded.at();
  args.dst_type = wide;
  table.block_cast(&args);
  src.each([&](int64_t row, int64_t col) {
    trial.expect("decoded", row, col, decoded.get(row, col), rounded.get(row, col));
  });
}

}  // namespace

void check_block_encode(Trial& trial, const mp_backend& table) {
  for (const mp_dtype format : {MP_E4M3, MP_E5M2}) {
    for (const mp_dtype src_type : {MP_F32, MP_BF16, MP_F16}) {
      for (const int64_t cols : trial.sizes(35, {45}))
        check_encoding(trial, table, src_type, format, cols);
      if (trial.thorough()) check_encoding(trial, table, src_type, format, 601);
    }
  }
}

void check_block_cast(Trial& trial, const mp_backend& table) {
  for (const mp_dtype format : {MP_E4M3, MP_E5M2}) {
    for (const mp_dtype src_type : {MP_F32, MP_BF16, MP_F16}) {
      for (const int64_t block_cols : {1, 32}) {
        for (const int64_t cols : trial.sizes(35, {45})) {
          check_case(trial, table, src_type, format, block_cols, cols);
        }
        if (!trial.thorough()) continue;
        for (const int64_t cols : {kFiniteCols - 1, kFiniteCols, kFiniteCols + 3}) {
          check_case(trial, table, src_type, format, block_cols, cols);
        }
      }
    }
  }
}

}  // namespace mp
