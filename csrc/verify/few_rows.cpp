// Checks `few_rows`.
#include <cinttypes>
#include <cmath>

#include "kernels/tables.h"
#include "runtime/arithmetic.h"
#include "verify/checks.h"
#include "verify/grid.h"

namespace mp {
namespace {

enum class Data : uint8_t { kIntegers, kEveryCode, kReals };

constexpr const char* kDataNames[] = {"integers", "every code", "reals"};

struct Case {
  mp_dtype type;
  bool transposed;
  int64_t rows, cols, depth;
  Data data = Data::kIntegers;
};

// kEveryCode gives each column one nonzero weight, so that its sums are exact.
float draw_weight(Trial& trial, const Case& test, int64_t col, int64_t k) {
  if (test.data == Data::kReals) return reference::round(test.type, trial.real());
  if (test.data == Data::kIntegers) return static_cast<float>(trial.integer(8));
  if (k != col % test.depth) return 0.0F;
  if (col == 0 && !is_fp8(test.type)) return INFINITY;
  // The code's top byte counts up, and any lower ones are random.
  const uint32_t code = static_cast<uint32_t>(col) << 24 | trial.bits() >> 8;
  return reference::decode(test.type, code >> (32 - 8 * size_of(test.type)));
}

void check_case(Trial& trial, const mp_backend& table, const Case& test) {
  const auto [type, transposed, rows, cols, depth, data] = test;
  trial.begin(printed("%" PRId64 " x %" PRId64 " x %" PRId64 " (M, N, K), %s%s, %s", rows, cols,
                      depth, transposed ? "transposed " : "", reference::name(type),
                      kDataNames[static_cast<int>(data)]));
  Grid x(trial, MP_F32, rows, round_up(depth, 32), 3, Fill::kNan);
  Grid w(trial, type, transposed ? depth : cols, transposed ? cols : depth, 5, Fill::kNan);
  Grid sums(trial, MP_F32, rows, round_up(cols, 32), 7, Fill::kMark);
  Grid portable(trial, MP_F32, rows, sums.cols, 7, Fill::kMark);
  x.each([&](int64_t row, int64_t k) {
    float value = static_cast<float>(trial.integer(1000));
    if (test.data != Data::kIntegers) value = test.data == Data::kReals ? trial.real() : -1.0F;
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
    return test.data == Data::kIntegers ? static_cast<float>(3 * row - col) : 0.0F;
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
  if (data == Data::kReals) mp_backend_portable.few_rows(&args);

  sums.each([&](int64_t row, int64_t col) {
    const float actual = sums.get(row, col);
    if (col >= test.cols) {
      if (!test.transposed) trial.expect("the padding of sums", row, col, actual, before(row, col));
    } else if (test.data == Data::kReals) {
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

}  // namespace

void check_few_rows(Trial& trial, const mp_backend& table) {
  for (const mp_dtype type : reference::kTypes) {
    for (const bool transposed : {false, true}) {
      // Lines are what the weights are stored in: vectors run along them.
      const auto check = [&](int64_t rows, int64_t lines, int64_t length, Data data) {
        check_case(trial, table,
                   {type, transposed, rows, transposed ? length : lines,
                    transposed ? lines : length, data});
      };
      for (const int64_t length : trial.sizes(67, {37})) {
        check(1 + (length + 3) % 3, 5, length, Data::kIntegers);
      }
      for (const int64_t rows : trial.sizes(13, {7})) {
        for (const int64_t lines : trial.sizes(9, {5})) check(rows, lines, 35, Data::kIntegers);
      }
      if (trial.thorough()) check(2, 17, 1000, Data::kIntegers);
      check(1, 9, 67, Data::kReals);
      check_case(trial, table,
                 {type, transposed, 1, 256, trial.thorough() ? 35 : 1, Data::kEveryCode});
    }
  }
}

}  // namespace mp
