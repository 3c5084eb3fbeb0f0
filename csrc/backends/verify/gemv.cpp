// Checks `few_rows` and `few_rows_scaled`.
#include <cinttypes>
#include <cmath>

#include "backends/verify/checks.h"
#include "backends/verify/grid.h"
#include "base/arithmetic.h"
#include "kernels/tables.h"

namespace mp {
namespace {

enum class FewRowsData : uint8_t { kIntegers, kEveryCode, kReals };

constexpr const char* kFewRowsDataNames[] = {"integers", "every code", "reals"};

struct FewRowsCase {
  mp_dtype type;
  bool transposed;
  int64_t rows, cols, depth;
  FewRowsData data = FewRowsData::kIntegers;
};

// kEveryCode gives each column one nonzero weight, so that its sums are exact.
float draw_weight(Trial& trial, const FewRowsCase& test, int64_t col, int64_t k) {
  if (test.data == FewRowsData::kReals) return reference::round(test.type, trial.real());
  if (test.data == FewRowsData::kIntegers) return static_cast<float>(trial.integer(8));
  if (k != col % test.depth) return 0.0F;
  if (col == 0 && !is_fp8(test.type)) return INFINITY;
  // The code's top byte counts up, and any lower ones are random.
  const uint32_t code = static_cast<uint32_t>(col) << 24 | trial.bits() >> 8;
  return reference::decode(test.type, code >> (32 - 8 * size_of(test.type)));
}

void check_case(Trial& trial, const mp_backend& table, const FewRowsCase& test) {
  const auto [type, transposed, rows, cols, depth, data] = test;
  trial.begin(printed("%" PRId64 " x %" PRId64 " x %" PRId64 " (M, N, K), %s%s, %s", rows, cols,
                      depth, transposed ? "transposed " : "", reference::name(type),
                      kFewRowsDataNames[static_cast<int>(data)]));
  Grid x(trial, MP_F32, rows, round_up(depth, 32), 3, Fill::kNan);
  Grid w(trial, type, transposed ? depth : cols, transposed ? cols : depth, 5, Fill::kNan);
  Grid sums(trial, MP_F32, rows, round_up(cols, 32), 7, Fill::kMark);
  Grid portable(trial, MP_F32, rows, sums.cols, 7, Fill::kMark);
  x.each([&](int64_t row, int64_t k) {
    float value = static_cast<float>(trial.integer(1000));
    if (test.data != FewRowsData::kIntegers)
      value = test.data == FewRowsData::kReals ? trial.real() : -1.0F;
    if (k >= test.depth) value = test.transposed ? NAN : 0.0F;
    x.set(row, k, value);
  });
  std::vector<float> weights(cols * depth);
  for (int64_t col = 0; col < cols; ++col) {
    for (int64_t k = 0; k < depth; ++k) {
      weights[col * depth + k] = draw_weight(trial, test, col, k);
      w.set(transposed ? k : col, transposed ? col : k, weights[col * depth + k]);
    }
  }
  const auto before = [&](int64_t row, int64_t col) {
    return test.data == FewRowsData::kIntegers ? static_cast<float>(3 * row - col) : 0.0F;
  };
  sums.each([&](int64_t row, int64_t col) {
    sums.set(row, col, before(row, col));
    portable.set(row, col, before(row, col));
  });

  mp_few_rows_args args{x.at<float>(),    {w.at(), cols, depth, w.stride, type, transposed ? 1 : 0},
                        sums.at<float>(), rows,
                        x.stride,         sums.stride};
  table.few_rows(&args);
  args.sums = portable.at<float>();
  if (data == FewRowsData::kReals) mp_backend_portable.few_rows(&args);

  sums.each([&](int64_t row, int64_t col) {
    const float actual = sums.get(row, col);
    if (col >= test.cols) {
      if (!test.transposed) trial.expect("the padding of sums", row, col, actual, before(row, col));
    } else if (test.data == FewRowsData::kReals) {
      trial.expect("against portable, sums", row, col, actual, portable.get(row, col), 1e-4);
    } else {
      double sum = before(row, col);
      for (int64_t k = 0; k < test.depth; ++k) {
        sum += double{x.get(row, k)} * weights[col * test.depth + k];
      }
      trial.expect("sums", row, col, actual, sum);
    }
  });
}

struct ScaledCase {
  mp_dtype type;
  int64_t rows, cols, depth, block_rows, block_depth;
  bool every_code = false;
};

void check_scaled_case(Trial& trial, const mp_backend& table, const ScaledCase& test) {
  constexpr int64_t kFirstRow = 4;
  constexpr int64_t kFirstK = 96;
  trial.begin(printed("%" PRId64 " x %" PRId64 " x %" PRId64 " (M, N, K), %s, blocks of %" PRId64
                      " x %" PRId64,
                      test.rows, test.cols, test.depth, reference::name(test.type), test.block_rows,
                      test.block_depth));
  Grid x(trial, MP_F32, test.rows, round_up(test.depth, 32), 3, Fill::kNan);
  Grid w(trial, test.type, test.cols, test.depth, 5, Fill::kNan);
  Grid scales(trial, MP_F32, ceil_div(kFirstRow + test.cols, test.block_rows),
              ceil_div(kFirstK + test.depth, test.block_depth), 2, Fill::kNan);
  Grid sums(trial, MP_F32, test.rows, round_up(test.cols, 32), 7, Fill::kMark);
  x.each([&](int64_t row, int64_t k) {
    x.set(row, k, k < test.depth ? static_cast<float>(2 * trial.integer(50) + 1) : 0.0F);
  });
  w.each([&](int64_t col, int64_t k) {
    if (!test.every_code) return w.set(col, k, static_cast<float>(trial.integer(8)));
    w.set_code(col, k, k == col % test.depth ? col : 0);
  });
  scales.each([&](int64_t row, int64_t col) {
    scales.set(row, col, static_cast<float>(5 + trial.integer(4)));
  });
  const auto before = [&](int64_t row, int64_t col) {
    return test.every_code ? 0.0F : static_cast<float>(3 * row - col);
  };
  sums.each([&](int64_t row, int64_t col) { sums.set(row, col, before(row, col)); });

  const mp_few_rows_args product{
      x.at<float>(),    {w.at(), test.cols, test.depth, w.stride, test.type, 0},
      sums.at<float>(), test.rows,
      x.stride,         sums.stride};
  const mp_few_rows_scaled_args args{product,         scales.at<float>(), scales.stride,
                                     test.block_rows, test.block_depth,   kFirstRow,
                                     kFirstK};
  table.few_rows_scaled(&args);

  sums.each([&](int64_t row, int64_t col) {
    double sum = before(row, col);
    for (int64_t k = 0; k < test.depth && col < test.cols; ++k) {
      sum += double{x.get(row, k)} * w.get(col, k) *
             scales.get((kFirstRow + col) / test.block_rows, (kFirstK + k) / test.block_depth);
    }
    trial.expect("sums", row, col, sums.get(row, col), sum);
  });
}

}  // namespace

void check_few_rows_scaled(Trial& trial, const mp_backend& table) {
  for (const mp_dtype type : {MP_I8, MP_E4M3, MP_E5M2}) {
    for (const int64_t depth : trial.sizes(135, {101})) {
      check_scaled_case(trial, table,
                        {type, 1 + depth % 3, 5, depth, 1 + depth % 3, 32 << (depth % 4)});
    }
    for (const int64_t rows : trial.sizes(13, {7})) {
      for (const int64_t cols : trial.sizes(9, {5})) {
        check_scaled_case(trial, table, {type, rows, cols, 35, 1, 160});
      }
    }
    if (trial.thorough()) check_scaled_case(trial, table, {type, 1, 17, 1000, 8, 128});
    check_scaled_case(trial, table, {type, 1, 256, trial.thorough() ? 135 : 1, 1, 256, true});
  }
}

void check_few_rows(Trial& trial, const mp_backend& table) {
  for (const mp_dtype type : reference::kTypes) {
    for (const bool transposed : {false, true}) {
      // Lines are what the weights are stored in: vectors run along them.
      const auto check = [&](int64_t rows, int64_t lines, int64_t length, FewRowsData data) {
        check_case(trial, table,
                   {type, transposed, rows, transposed ? length : lines,
                    transposed ? lines : length, data});
      };
      for (const int64_t length : trial.sizes(67, {37})) {
        check(1 + (length + 3) % 3, 5, length, FewRowsData::kIntegers);
      }
      for (const int64_t rows : trial.sizes(13, {7})) {
        for (const int64_t lines : trial.sizes(9, {5}))
          check(rows, lines, 35, FewRowsData::kIntegers);
      }
      if (trial.thorough()) check(2, 17, 1000, FewRowsData::kIntegers);
      check(1, 9, 67, FewRowsData::kReals);
      check_case(trial, table,
                 {type, transposed, 1, 256, trial.thorough() ? 35 : 1, FewRowsData::kEveryCode});
    }
  }
}

}  // namespace mp
