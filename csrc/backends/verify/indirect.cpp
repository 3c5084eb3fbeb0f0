// Checks `indirect_bf16` and `depthwise_bf16`.
#include <cinttypes>

#include "backends/verify/checks.h"
#include "backends/verify/grid.h"
#include "base/arithmetic.h"
#include "gemm/sink.h"

namespace mp {
namespace {

constexpr int64_t kPanel = MP_INDIRECT_COLS;
constexpr uint16_t kTiny = 0x0003;  // a subnormal

void fill(Trial& trial, Grid& grid) {
  grid.each(
      [&](int64_t row, int64_t col) { grid.set(row, col, static_cast<float>(trial.integer(9))); });
}

// Rows of A are read forwards or backwards, and go to every second row of the results. Each run
// reads the row after the last one's.
class IndirectCase {
 public:
  IndirectCase(Trial& trial, int64_t rows, int64_t cols, int64_t a_cols, int64_t runs)
      : a(trial, MP_BF16, rows + runs, a_cols, 3, Fill::kNan),
        run_count(rows == 4 ? 0 : runs),
        trial_(trial),
        results_(trial, (rows + cols) % 2 == 0 ? MP_BF16 : MP_F32, 2 * rows - 1, cols, 5,
                 Fill::kMark),
        bias_(trial, MP_F32, 1, cols, 0, Fill::kNan) {
    trial.begin(printed("%" PRId64 " rows, %" PRId64 " columns", rows, cols));
    for (Grid* grid : {&a, &results_, &bias_}) fill(trial, *grid);
    for (int64_t row = 0; row < rows; ++row) {
      starts_.push_back(2 * source(row, rows) * a.stride);
      targets_.push_back(2 * row);
    }
  }

  // `sum(row of A, run, column)` gives one run's share.
  template <class Sum>
  void check(void (*kernel)(const mp_indirect_args*), const void* b, const mp_run* runs,
             int64_t step_bytes, int64_t panel_bytes, Sum sum) const {
    const auto rows = static_cast<int64_t>(starts_.size());
    mp_sink_args sink =
        sink_into(results_.at(), results_.type, rows, results_.cols, results_.stride);
    const bool is_plain = results_.cols % 3 == 0;
    if (!is_plain) {
      sink.scale[0] = 2;
      sink.scale[1] = 0.125F;
      sink.col_bias = bias_.at<float>();
      if (results_.type == MP_F32) sink.addend = results_.at<float>();
      sink.addend_stride = results_.stride;
    }
    std::vector<float> expected;
    results_.each([&](int64_t row, int64_t col) {
      const float old = results_.get(row, col);
      float total = 0;
      for (int64_t run = 0; run < run_count; ++run)
        total += sum(source(row / 2, rows) + run, run, col);
      if (!is_plain) total = total / 4 + (sink.addend != nullptr ? old : 0) + bias_.get(0, col);
      expected.push_back(row % 2 != 0 ? old : reference::round(results_.type, total));
    });
    const mp_indirect_args args{
        a.at(),     b,           starts_.data(), targets_.data(), runs, run_count,
        step_bytes, panel_bytes, sink,           a.at<char>(),    64};
    kernel(&args);
    results_.each([&](int64_t row, int64_t col) {
      trial_.expect("result", row, col, results_.get(row, col),
                    expected[row * results_.cols + col]);
    });
  }

  Grid a;
  const int64_t run_count;

 private:
  static int64_t source(int64_t row, int64_t rows) { return rows % 3 == 0 ? rows - 1 - row : row; }

  Trial& trial_;
  Grid results_, bias_;
  std::vector<int64_t> starts_, targets_;
};

// Each step skips a pair of A. The second run comes first in B, and is shorter.
void check_product(Trial& trial, const mp_indirect_kernel& kernel, int64_t rows, int64_t cols) {
  const int64_t steps = 2 + cols % 3;
  const int64_t depth = 4 * steps - 3;  // so that packing pads the last pair
  const IndirectCase test(trial, rows, cols, 4 * steps - 2, 2);
  const int transposed = static_cast<int>(rows % 2);
  Grid b(trial, MP_BF16, transposed != 0 ? depth : cols, transposed != 0 ? cols : depth, 1,
         Fill::kNan);
  fill(trial, b);
  const Grid panels(trial, MP_BF16, ceil_div(cols, kPanel), 32 * kPanel, 32, Fill::kMark);
  const mp_pack_args packing{{b.at(), cols, depth, b.stride, MP_BF16, transposed},
                             panels.at(),
                             2 * panels.stride,
                             nullptr};
  kernel.pack_b(&packing);
  const mp_run runs[] = {{0, (steps - 1) * 4 * kPanel, steps}, {2 * test.a.stride, 0, steps - 1}};
  test.check(kernel.multiply, panels.at(), runs, 8, packing.panel_bytes,
             [&](int64_t row, int64_t run, int64_t col) {
               float sum = 0;
               for (int64_t i = 0; i < 2 * runs[run].count; ++i) {
                 const int64_t k = runs[run].b_bytes / (2 * kPanel) + i;
                 if (k == depth) continue;
                 sum += test.a.get(row, i / 2 * 4 + i % 2) *
                        (transposed != 0 ? b.get(k, col) : b.get(col, k));
               }
               return sum;
             });
}

// The three that read an operand also find its least magnitude.
void check_readers(Trial& trial, const mp_indirect_kernel& kernel, int64_t cols) {
  constexpr int64_t kRows = 3;
  trial.begin(printed("reading %" PRId64 " columns", cols));
  Grid first(trial, MP_BF16, kRows, cols, 2, Fill::kLarge);
  Grid second(trial, MP_BF16, kRows, cols, 2, Fill::kLarge);
  for (Grid* grid : {&first, &second}) fill(trial, *grid);
  Grid& marked = cols % 2 == 0 ? first : second;
  marked.set_code(kRows - 1, cols - 1, 0x8000 | kTiny);
  const Grid words(trial, MP_F32, ceil_div(cols, kPanel) * kRows, kPanel, 3, Fill::kMark);
  const uint32_t mark = words.code(0, 0);
  uint16_t smallest[] = {0x7F00, 0x7F00, 0x7F00};
  const mp_pair_args args{
      first.at<uint16_t>(), second.at<uint16_t>(), words.at<uint32_t>(), kRows,   cols,
      first.stride,         words.stride,          kRows * words.stride, smallest};
  kernel.pair(&args);
  words.each([&](int64_t line, int64_t lane) {
    const int64_t row = line % kRows;
    const int64_t col = line / kRows * kPanel + lane;
    trial.expect("pair", row, col, words.code(line, lane),
                 col < cols ? first.code(row, col) | second.code(row, col) << 16 : mark);
  });
  const mp_block block{marked.at(), kRows, cols, marked.stride, MP_BF16, 0};
  const mp_block last_row{marked.at(kRows - 1), 1, cols, 1, MP_BF16, 0};
  kernel.scan(cols % 4 < 2 ? &block : &last_row, smallest + 1);
  const Grid panel(trial, MP_BF16, 1, kPanel * round_up(cols, 32), 0, Fill::kMark);
  const mp_pack_args packing{block, panel.at(), 2 * panel.stride, smallest + 2};
  kernel.pack_b(&packing);
  for (int64_t i = 0; i < 3; ++i) trial.expect("smallest", 0, i, smallest[i], kTiny);
}

}  // namespace

void check_indirect_bf16(Trial& trial, const mp_backend& table) {
  for (const int64_t cols : trial.sizes(130, {7, 32, 41, 64, 69})) {
    check_product(trial, *table.indirect_bf16, 1 + cols * 7 % 13, cols);
    check_readers(trial, *table.indirect_bf16, cols);
  }
}

void check_depthwise_bf16(Trial& trial, const mp_backend& table) {
  for (const int64_t cols : trial.sizes(70, {7, 32, 44, 53})) {
    const int64_t count = cols % 4 == 0 ? 2 : 3;
    const IndirectCase test(trial, 1 + cols * 7 % 13, cols, cols, count);
    // The even channels of all runs, from the last to the first, and then the odd ones.
    Grid b(trial, MP_F32, 2 * count, round_up(cols, kPanel) / 2, 1, Fill::kNan);
    fill(trial, b);
    std::vector<mp_run> runs(count);
    for (int64_t i = 0; i < count; ++i)
      runs[i] = {2 * i * test.a.stride, 4 * (count - 1 - i) * b.stride, 1};
    test.check(table.depthwise_bf16, b.at(), runs.data(), 0, 4 * count * b.stride,
               [&](int64_t row, int64_t run, int64_t col) {
                 return test.a.get(row, col) * b.get(col % 2 * count + count - 1 - run, col / 2);
               });
  }
}

}  // namespace mp
