// Checks the GEMM kernels, by packing and multiplying as the driver does.
#include <algorithm>
#include <cinttypes>
#include <cmath>

#include "backends/verify/checks.h"
#include "backends/verify/sink_case.h"
#include "base/arithmetic.h"
#include "kernels/tables.h"

namespace mp {
namespace {

enum class Operands : uint8_t { kF32, kI16, kBf16 };
enum class Data : uint8_t { kIntegers, kSpecials, kWideA, kWideB, kSubnormals, kLimit, kReals };

constexpr const char* kDataNames[] = {"integers",   "NaN and infinity",      "wide A", "wide B",
                                      "subnormals", "sums at int32's limit", "reals"};

struct Kernel {
  const mp_gemm_kernel& code;
  Operands operands;

  [[nodiscard]] mp_dtype feed() const { return operands == Operands::kF32 ? MP_F32 : MP_BF16; }
  [[nodiscard]] int64_t max_depth() const {
    return min(code.depth_block, operands == Operands::kI16 ? MP_INTEGER_BLOCK : INT32_MAX);
  }
};

struct GemmCase {
  int64_t rows, cols, depth;
  uint32_t variant;
  Data data = Data::kIntegers;

  [[nodiscard]] bool transposed(bool is_a) const { return (variant & (is_a ? 1 : 2)) != 0; }
  [[nodiscard]] bool piecewise() const { return (variant & 4) != 0; }
  [[nodiscard]] bool accumulates() const { return (variant & 8) != 0; }
};
constexpr uint32_t kVariants = 16;

// Row by row. Apart from kReals and kLimit, every partial sum is exact in fp32.
std::vector<float> draw_operand(Trial& trial, const Kernel& kernel, const GemmCase& test,
                                bool is_a) {
  const int64_t rows = is_a ? test.rows : test.cols;
  const auto root = [&](double total) {
    return static_cast<int32_t>(std::sqrt(total / static_cast<double>(test.depth)));
  };
  int32_t limit = std::min(255, root(0x1p22));
  if (test.data == Data::kWideA || test.data == Data::kWideB) {
    const auto wide =
        static_cast<int32_t>(kernel.operands == Operands::kI16 ? 32767 : (1 << 23) / test.depth);
    limit = is_a == (test.data == Data::kWideA) ? wide : 1;
  }
  if (test.data == Data::kLimit) limit = std::min(32767, root(INT32_MAX));
  std::vector<float> values(rows * test.depth);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t k = 0; k < test.depth; ++k) {
      float& value = values[row * test.depth + k];
      value = static_cast<float>(trial.integer(limit));
      if (test.data == Data::kReals) value = reference::round(kernel.feed(), trial.real());
      if (test.data == Data::kSubnormals && is_a) value *= 0x1p-140F;
      if (test.data == Data::kLimit) {
        value = static_cast<float>((row % 2 == 0 ? 1 : -1) * (limit - 1 + trial.integer(1)));
      }
    }
  }
  if (test.data == Data::kSpecials) values[values.size() / 2] = is_a ? INFINITY : NAN;
  return values;
}

// Packs `values` into `panels`, which has one row for each panel.
void pack(Trial& trial, const Kernel& kernel, const GemmCase& test, bool is_a,
          const std::vector<float>& values, const Grid& panels) {
  const int64_t rows = is_a ? test.rows : test.cols;
  const int64_t width = is_a ? kernel.code.mr : kernel.code.nr;
  const bool transposed = test.transposed(is_a);
  Grid src(trial, kernel.feed(), transposed ? test.depth : rows, transposed ? rows : test.depth, 3,
           Fill::kNan);
  uint16_t smallest = test.depth % 4 == 0 ? 0x3F81 : 0x7F00;
  uint16_t expected_smallest = smallest;
  src.each([&](int64_t line, int64_t i) {
    const float value = values[transposed ? i * test.depth + line : line * test.depth + i];
    const uint32_t code = kernel.operands == Operands::kI16 ? static_cast<int32_t>(value)
                                                            : reference::encode(src.type, value);
    src.set_code(line, i, code);
    if (value != 0.0F) expected_smallest = std::min<uint16_t>(expected_smallest, code & 0x7FFF);
  });

  const bool takes_smallest = kernel.operands == Operands::kBf16;
  const int64_t piece_rows = test.piecewise() ? 2 * width : rows;
  const int64_t piece_depth = test.piecewise() ? 32 : test.depth;
  for (int64_t row = 0; row < rows; row += piece_rows) {
    // Backwards, so that a piece that spills over spoils one that is done.
    for (int64_t k = (test.depth - 1) / piece_depth * piece_depth; k >= 0; k -= piece_depth) {
      const mp_pack_args args{
          {transposed ? src.at(k, row) : src.at(row, k), min(piece_rows, rows - row),
           min(piece_depth, test.depth - k), src.stride, src.type, transposed ? 1 : 0},
          panels.at(row / width, k * width),
          panels.stride * size_of(panels.type),
          takes_smallest ? &smallest : nullptr};
      (is_a ? kernel.code.pack_a : kernel.code.pack_b)(&args);
    }
  }
  if (takes_smallest && smallest != expected_smallest) {
    trial.fail(printed("pack_%c left smallest at 0x%04X, not 0x%04X", is_a ? 'a' : 'b', smallest,
                       expected_smallest));
  }
}

// Powers of two, as the steps of `quantize` are, and now and then 0.
float scale_of(const Kernel& kernel, const GemmCase& test, int64_t index) {
  constexpr float kScales[] = {1.0F, 0.25F, 2.0F, 0.5F, 4.0F, 0.0F, 0.125F};
  // The pattern does not repeat from panel to panel, and its zeros move from case to case.
  const int64_t place = (index + index / 7 + test.variant) % 7;
  return kernel.operands == Operands::kI16 ? kScales[place] : 1.0F;
}

float initial_sum(int64_t row, int64_t col) { return static_cast<float>(5 * row - 3 * col); }

// Returns rows x cols results.
std::vector<float> run(Trial& trial, const Kernel& kernel, const GemmCase& test,
                       const std::vector<float>& a, const std::vector<float>& b) {
  const mp_gemm_kernel& code = kernel.code;
  const int64_t padded_depth = round_up(test.depth, 32);
  const int64_t padded_cols = round_up(test.cols, code.nr);
  const Grid a_panels(trial, kernel.feed(), ceil_div(test.rows, code.mr), code.mr * padded_depth,
                      32, Fill::kNan);
  const Grid b_panels(trial, kernel.feed(), padded_cols / code.nr, code.nr * padded_depth, 32,
                      Fill::kNan);
  Grid c(trial, MP_F32, a_panels.rows * code.mr, padded_cols, 3, Fill::kLarge);
  Grid a_scale(trial, MP_F32, 1, c.rows, 0, Fill::kNan);
  Grid b_scale(trial, MP_F32, 1, c.cols, 0, Fill::kNan);
  const Grid state(trial, MP_E4M3, 1, MP_UNIT_STATE_BYTES, 0, Fill::kMark);
  for (int64_t row = 0; row < test.rows; ++row) a_scale.set(0, row, scale_of(kernel, test, row));
  for (int64_t col = 0; col < test.cols; ++col)
    b_scale.set(0, col, scale_of(kernel, test, col + 2));
  c.each([&](int64_t row, int64_t col) {
    c.set(row, col, test.accumulates() ? initial_sum(row, col) : NAN);
  });

  if (code.enter != nullptr) code.enter(state.at());
  pack(trial, kernel, test, true, a, a_panels);
  pack(trial, kernel, test, false, b, b_panels);
  mp_multiply_args args{};
  args.b = b_panels.at();
  args.cols = test.cols;
  args.depth = test.depth;
  args.b_panel_bytes = b_panels.stride * size_of(b_panels.type);
  args.c_stride = c.stride;
  args.accumulate = test.accumulates() ? 1 : 0;
  args.upcoming = static_cast<const char*>(args.b);
  // The hint points at the margin after a buffer: it may be prefetched, but not touched.
  if (test.piecewise()) args.hint = state.at<char>(0, MP_UNIT_STATE_BYTES);
  for (int64_t panel = a_panels.rows - 1; panel >= 0; --panel) {
    const int64_t row = panel * code.mr;
    args.a = a_panels.at(panel);
    args.c = c.at<float>(row);
    args.rows = min(code.mr, test.rows - row);
    if (kernel.operands == Operands::kI16) {
      args.a_scale = a_scale.at<float>(0, row);
      args.b_scale = b_scale.at<float>();
    }
    code.multiply(&args);
  }
  if (code.leave != nullptr) code.leave(state.at());

  std::vector<float> results(test.rows * test.cols);
  for (int64_t row = 0; row < test.rows; ++row) {
    std::copy_n(c.at<float>(row), test.cols, &results[row * test.cols]);
  }
  return results;
}

void check_case(Trial& trial, const Kernel& kernel, const GemmCase& test) {
  trial.begin(printed(
      "%" PRId64 " x %" PRId64 " x %" PRId64 " (M, N, K), %s%s%s%s%s", test.rows, test.cols,
      test.depth, kDataNames[static_cast<int>(test.data)],
      test.transposed(true) ? ", A transposed" : "", test.transposed(false) ? ", B transposed" : "",
      test.piecewise() ? ", packed piecewise" : "", test.accumulates() ? ", accumulating" : ""));
  const std::vector<float> a = draw_operand(trial, kernel, test, true);
  const std::vector<float> b = draw_operand(trial, kernel, test, false);
  const std::vector<float> c = run(trial, kernel, test, a, b);
  std::vector<float> portable;
  if (test.data == Data::kReals) {
    portable = run(trial, {*mp_backend_portable.gemm_f32, Operands::kF32}, test, a, b);
  }
  for (int64_t row = 0; row < test.rows; ++row) {
    for (int64_t col = 0; col < test.cols; ++col) {
      const int64_t i = row * test.cols + col;
      if (test.data == Data::kReals) {
        trial.expect("against portable, c", row, col, c[i], portable[i], 2e-5);
        continue;
      }
      double sum = 0.0;
      for (int64_t k = 0; k < test.depth; ++k) {
        sum += double{a[row * test.depth + k]} * b[col * test.depth + k];
      }
      float expected =
          static_cast<float>(sum) * scale_of(kernel, test, row) * scale_of(kernel, test, col + 2);
      if (test.accumulates()) expected += initial_sum(row, col);
      trial.expect("c", row, col, c[i], expected);
    }
  }
}

// A subnormal in each row and at each k: the guard relies on `smallest` to find it.
void check_smallest(Trial& trial, const Kernel& kernel, bool is_a, uint32_t variant) {
  const int64_t width = is_a ? kernel.code.mr : kernel.code.nr;
  const GemmCase test{width + 1, width + 1, 35, variant | 4};
  trial.begin(printed("one subnormal%s", test.transposed(is_a) ? ", transposed" : ""));
  const Grid panels(trial, MP_BF16, 2, width * 64, 0, Fill::kNan);
  const Grid state(trial, MP_E4M3, 1, MP_UNIT_STATE_BYTES, 0, Fill::kMark);
  if (kernel.code.enter != nullptr) kernel.code.enter(state.at());
  for (const int64_t i : trial.sizes(max(test.rows, test.depth), {test.depth})) {
    std::vector<float> values(test.rows * test.depth, i % 2 == 0 ? -0.0F : -3.0F);
    values[(i - 1) % test.rows * test.depth + (i - 1) % test.depth] = -0x5p-133F;
    pack(trial, kernel, test, is_a, values, panels);
  }
  if (kernel.code.leave != nullptr) kernel.code.leave(state.at());
}

void check_kernel(Trial& trial, const Kernel& kernel) {
  const int64_t mr = kernel.code.mr;
  const int64_t nr = kernel.code.nr;
  const auto check = [&](int64_t rows, int64_t cols, int64_t depth, uint32_t variant, Data data) {
    check_case(trial, kernel, {rows, cols, min(depth, kernel.max_depth()), variant, data});
  };
  const auto check_any = [&](int64_t rows, int64_t cols, int64_t depth) {
    check(rows, cols, depth, trial.bits() % kVariants, Data::kIntegers);
  };
  for (const int64_t rows : trial.sizes(2 * mr + 1, {mr / 2 + 1})) {
    for (const int64_t cols : {int64_t{1}, nr / 2 + 1, nr + 1}) check_any(rows, cols, 5);
  }
  for (const int64_t cols : trial.sizes(2 * nr + 1, {})) {
    for (const int64_t rows : {int64_t{1}, mr / 2 + 1, mr}) check_any(rows, cols, 6);
  }
  for (const int64_t depth : trial.sizes(67, {})) {
    for (const uint32_t orientation : {0, 3}) {
      check(3, 5, depth, orientation | (trial.bits() & 12), Data::kIntegers);
    }
  }
  for (uint32_t variant = 0; variant < kVariants; ++variant) {
    if (trial.thorough()) {
      check(2 * mr + 1, 2 * nr + 3, 37, variant, Data::kIntegers);
    } else if (variant == 0 || variant == kVariants - 1) {
      check(mr + 1, nr + 3, 37, variant, Data::kIntegers);
    }
  }
  const int64_t rows = trial.thorough() ? mr : 2;
  const int64_t cols = trial.thorough() ? nr + 1 : 3;
  const Data deepest = kernel.operands == Operands::kI16 ? Data::kLimit : Data::kIntegers;
  check(rows, cols, kernel.max_depth(), 0, deepest);
  if (trial.thorough()) {
    check(rows, cols, kernel.max_depth() - 1, kVariants - 1, deepest);
    check(rows, round_up(256, nr), 3, 0, Data::kIntegers);
  }

  if (kernel.operands != Operands::kBf16) {
    check(rows, cols, 2, 0, Data::kWideA);
    check(rows, cols, 2, 3, Data::kWideB);
  }
  if (kernel.operands == Operands::kI16) return check(rows, cols, 2, 0, Data::kLimit);
  if (kernel.operands == Operands::kF32) check(2, 3, 3, 0, Data::kSubnormals);
  check(rows + 1, cols, 7, 0, Data::kSpecials);
  check(rows, cols, 32, 0, Data::kReals);
}

double exact_sum(const GemmCase& test, const std::vector<float>& a, const std::vector<float>& b,
                 int64_t row, int64_t col) {
  double sum = test.accumulates() ? initial_sum(row, col) : 0.0;
  for (int64_t k = 0; k < test.depth; ++k) {
    sum += double{a[row * test.depth + k]} * b[col * test.depth + k];
  }
  return sum;
}

// One panel of A, which stays in place if it is whole and the depth allows.
void check_direct(Trial& trial, const mp_backend& table, const GemmCase& test, bool has_sink) {
  const Kernel kernel{*table.gemm_bf16, Operands::kBf16};
  const mp_gemm_kernel& code = kernel.code;
  const bool in_place = test.rows == code.mr && test.depth % 32 == 0;
  trial.begin(printed("%" PRId64 " x %" PRId64 " x %" PRId64 " (M, N, K)%s%s%s", test.rows,
                      test.cols, test.depth, in_place ? ", A in place" : "",
                      has_sink ? ", to a sink" : "", test.accumulates() ? ", accumulating" : ""));
  const std::vector<float> a = draw_operand(trial, kernel, test, true);
  const std::vector<float> b = draw_operand(trial, kernel, test, false);
  const int64_t padded_depth = round_up(test.depth, 32);
  Grid rows(trial, MP_BF16, test.rows, test.depth, 3, Fill::kNan);
  const Grid a_panel(trial, MP_BF16, 1, code.mr * padded_depth, 0, Fill::kNan);
  const Grid b_panels(trial, MP_BF16, ceil_div(test.cols, code.nr), code.nr * padded_depth, 32,
                      Fill::kNan);
  Grid c(trial, MP_F32, code.mr, round_up(test.cols, code.nr), 3, Fill::kLarge);
  const Grid state(trial, MP_E4M3, 1, MP_UNIT_STATE_BYTES, 0, Fill::kMark);
  const SinkCase sink(trial, test.cols % 2 == 0 ? MP_F32 : MP_BF16, test.rows, test.cols,
                      static_cast<int>(trial.bits() % SinkCase::kOptions));
  rows.each([&](int64_t row, int64_t k) { rows.set(row, k, a[row * test.depth + k]); });
  c.each([&](int64_t row, int64_t col) {
    c.set(row, col, test.accumulates() ? initial_sum(row, col) : NAN);
  });

  if (code.enter != nullptr) code.enter(state.at());
  pack(trial, kernel, test, true, a, a_panel);
  pack(trial, kernel, test, false, b, b_panels);
  const mp_direct_args args{
      {in_place ? rows.at() : a_panel.at(), b_panels.at(), c.at<float>(), test.rows, test.cols,
       test.depth, 2 * b_panels.stride, c.stride, nullptr, nullptr, test.accumulates() ? 1 : 0,
       nullptr, 0, 0, b_panels.at<char>(), 0, 0},
      in_place ? rows.stride : 0,
      has_sink ? &sink.args : nullptr};
  table.direct_bf16->multiply(&args);
  rows.set_code(trial.bits() % test.rows, trial.bits() % test.depth, 0x8005);
  uint16_t smallest = 0x7F00;
  const mp_block scanned{rows.at(), test.rows, test.depth, rows.stride, MP_BF16, 0};
  table.direct_bf16->scan(&scanned, &smallest);
  if (code.leave != nullptr) code.leave(state.at());

  trial.expect("smallest", 0, 0, smallest, 5);
  for (int64_t row = 0; row < test.rows; ++row) {
    for (int64_t col = 0; col < test.cols; ++col) {
      const double sum = exact_sum(test, a, b, row, col);
      has_sink ? sink.expect(row, col, sum) : trial.expect("c", row, col, c.get(row, col), sum);
    }
  }
}

void check_unpacked(Trial& trial, const mp_backend& table, const GemmCase& test) {
  const Kernel kernel{*table.gemm_f32, Operands::kF32};
  const mp_gemm_kernel& code = kernel.code;
  const bool transposed = test.transposed(true);
  trial.begin(printed("%" PRId64 " x %" PRId64 " x %" PRId64 " (M, N, K)%s%s", test.rows, test.cols,
                      test.depth, transposed ? ", A transposed" : "",
                      test.accumulates() ? ", accumulating" : ""));
  const std::vector<float> a = draw_operand(trial, kernel, test, true);
  const std::vector<float> b = draw_operand(trial, kernel, test, false);
  const int64_t padded = round_up(test.rows, code.mr);
  Grid rows(trial, MP_F32, transposed ? test.depth : padded, transposed ? padded : test.depth, 3,
            Fill::kNan);
  rows.each([&](int64_t line, int64_t i) {
    const int64_t row = transposed ? i : line;
    rows.set(line, i, row < test.rows ? a[row * test.depth + (transposed ? line : i)] : NAN);
  });
  const Grid b_panels(trial, MP_F32, ceil_div(test.cols, code.nr),
                      code.nr * round_up(test.depth, 32), 32, Fill::kNan);
  Grid c(trial, MP_F32, padded, round_up(test.cols, code.nr), 3, Fill::kLarge);
  c.each([&](int64_t row, int64_t col) {
    c.set(row, col, test.accumulates() ? initial_sum(row, col) : NAN);
  });
  const Grid state(trial, MP_E4M3, 1, MP_UNIT_STATE_BYTES, 0, Fill::kMark);

  if (code.enter != nullptr) code.enter(state.at());
  pack(trial, kernel, test, false, b, b_panels);
  const mp_direct_f32_args args{
      {rows.at(), b_panels.at(), c.at<float>(), test.rows, test.cols, test.depth,
       4 * b_panels.stride, c.stride, nullptr, nullptr, test.accumulates() ? 1 : 0, nullptr, 0, 0,
       b_panels.at<char>(), 0, 0},
      rows.stride,
      transposed ? 1 : 0};
  table.direct_f32(&args);
  if (code.leave != nullptr) code.leave(state.at());

  for (int64_t row = 0; row < test.rows; ++row) {
    for (int64_t col = 0; col < test.cols; ++col) {
      trial.expect("c", row, col, c.get(row, col), exact_sum(test, a, b, row, col));
    }
  }
}

}  // namespace

void check_direct_f32(Trial& trial, const mp_backend& table) {
  const mp_gemm_kernel& code = *table.gemm_f32;
  for (const uint32_t transposed : {0, 1}) {
    for (const int64_t rows : trial.sizes(2 * code.mr + 1, {code.mr - 1})) {
      check_unpacked(trial, table, {rows, code.nr + 1, 1 + rows % 9, transposed | 8});
    }
    for (const int64_t cols : trial.sizes(3 * code.nr + 1, {code.nr - 1})) {
      check_unpacked(trial, table, {code.mr + 1, cols, 6, transposed});
    }
  }
}

void check_direct_bf16(Trial& trial, const mp_backend& table) {
  const mp_gemm_kernel& code = *table.gemm_bf16;
  for (const int64_t cols : trial.sizes(3 * code.nr + 1, {2 * code.nr + 1, max(1, code.nr - 1)})) {
    check_direct(trial, table,
                 {code.mr, cols, min(cols % 3 == 0 ? 64 : 32, code.depth_block), trial.bits() & 8},
                 cols % 4 != 3);
  }
  for (const int64_t rows : trial.sizes(code.mr, {code.mr / 2 + 1})) {
    check_direct(trial, table, {rows, code.nr + 2, 21, trial.bits() & 8}, true);
  }
}

void check_gemm_f32(Trial& trial, const mp_backend& table) {
  check_kernel(trial, {*table.gemm_f32, Operands::kF32});
}

void check_gemm_i16(Trial& trial, const mp_backend& table) {
  check_kernel(trial, {*table.gemm_i16, Operands::kI16});
}

void check_gemm_bf16(Trial& trial, const mp_backend& table) {
  const Kernel kernel{*table.gemm_bf16, Operands::kBf16};
  check_kernel(trial, kernel);
  for (const bool is_a : {true, false}) {
    for (const uint32_t variant : {0, 3}) check_smallest(trial, kernel, is_a, variant);
  }
}

}  // namespace mp
