// Checks `gemm_codes` against scalar code, which it must match exactly.
#include <cinttypes>

#include "backends/verify/checks.h"
#include "backends/verify/sink_case.h"
#include "base/arithmetic.h"

namespace mp {
namespace {

// kEdges are mostly small, with pairs at and just past what a unit can add up or a byte can hold.
enum class Values : uint8_t { kBytes, kEdges, kOutliers, kWide, kShifted, kCount };

int32_t pick_value(Trial& trial, Values kind, int64_t k) {
  constexpr int32_t kEdges[][2] = {{64, 64},  {64, 65},    {-64, -64},  {-65, -64},   {127, 1},
                                   {-128, 0}, {128, -128}, {-129, 127}, {-128, -128}, {127, 127}};
  if (kind == Values::kBytes || kind == Values::kShifted) return static_cast<int8_t>(trial.bits());
  if (kind == Values::kWide)
    return k % 7 == 0 ? (k % 2 == 0 ? 1 : -1) * MP_INT16_LIMIT : trial.integer(MP_INT16_LIMIT);
  if (kind == Values::kEdges && k / 2 % 23 == 0) return kEdges[k / 46 % std::size(kEdges)][k % 2];
  return kind == Values::kOutliers && trial.bits() % 50 == 0 ? trial.integer(MP_INT16_LIMIT)
                                                             : trial.integer(60);
}

// Every other channel is all 127 or all -128, the worst for a sum that could saturate.
void pack_channels(Trial& trial, const mp_codes_kernel& kernel, Grid& weights, const Grid& panels) {
  weights.each([&](int64_t n, int64_t k) {
    weights.set_code(n, k, n % 2 != 0 ? trial.bits() : n % 4 == 0 ? 0x80 : 0x7F);
  });
  const mp_pack_args args{{weights.at(), weights.rows, weights.cols, weights.stride, MP_I8, 0},
                          panels.at(),
                          panels.stride,
                          nullptr};
  kernel.pack_b(&args);
  panels.each([&](int64_t panel, int64_t at) {
    const int64_t n = panel * MP_PANEL_COLS + at % 64 / 4;
    const int64_t k = at / 64 * 4 + at % 4;
    const uint32_t code = n < weights.rows && k < weights.cols ? weights.code(n, k) : 0;
    trial.expect("packed weights", n, k, panels.code(panel, at), code ^ 0x80);
  });
}

void check_codes(Trial& trial, const mp_codes_kernel& kernel, Values kind, int64_t rows,
                 int64_t cols, int64_t depth) {
  constexpr mp_dtype kResults[] = {MP_I32, MP_F32, MP_I32, MP_BF16};
  const uint32_t variant = trial.bits();
  const mp_dtype result = kResults[variant % std::size(kResults)];
  trial.begin(printed("%" PRId64 " x %" PRId64 " x %" PRId64 " with values of kind %d, to type %d",
                      rows, cols, depth, static_cast<int>(kind), result));
  const bool is_narrow = kind == Values::kBytes || kind == Values::kShifted;
  const int32_t zero = kind == Values::kShifted ? trial.integer(127) : 0;
  Grid codes(trial, is_narrow ? MP_I8 : MP_I16, rows, depth, 3, Fill::kLarge);
  Grid weights(trial, MP_I8, cols, depth, 3, Fill::kLarge);
  const Grid a(trial, MP_I8, 1, MP_CODE_PANEL_BYTES(kernel.mr, depth), 0, Fill::kMark);
  const Grid b(trial, MP_I8, ceil_div(cols, MP_PANEL_COLS), MP_PANEL_COLS * round_up(depth, 64), 64,
               Fill::kMark);
  const Grid state(trial, MP_I8, 1, MP_UNIT_STATE_BYTES, 0, Fill::kMark);
  const SinkCase sink(trial, result, rows, cols,
                      static_cast<int>(variant / 4 % SinkCase::kOptions));
  std::vector<int32_t> values(rows * depth);
  codes.each([&](int64_t row, int64_t k) {
    const int32_t code = pick_value(trial, kind, k + 46 * row);
    codes.set_code(row, k, code);
    values[row * depth + k] = code - zero;
  });

  pack_channels(trial, kernel, weights, b);
  if (kernel.enter != nullptr) kernel.enter(state.at());
  const mp_pack_codes_args packing{
      {codes.at(), rows, depth, codes.stride, codes.type, 0}, a.at(), zero};
  kernel.pack_a(&packing);
  // It points at the margin after a buffer: it may be prefetched, but not touched.
  const char* const margin = state.at<char>(0, MP_UNIT_STATE_BYTES);
  const mp_hint hint{{cols % 3 > 0 ? margin : nullptr, cols % 3 > 1 ? margin : nullptr}, 0, 0};
  const mp_multiply_codes_args args{a.at(),    b.at<uint8_t>(),
                                    depth,     b.stride,
                                    sink.args, (rows + cols) % 2 == 0 ? nullptr : b.at<char>(),
                                    b.cols,    hint};
  kernel.multiply(&args);
  if (kernel.leave != nullptr) kernel.leave(state.at());
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t n = 0; n < cols; ++n) {
      const int8_t* const weight = weights.at<int8_t>(n);
      uint32_t sum = 0;
      for (int64_t k = 0; k < depth; ++k) sum += values[row * depth + k] * weight[k];
      sink.expect(row, n, static_cast<int32_t>(sum));
    }
  }
}

}  // namespace

void check_gemm_codes(Trial& trial, const mp_backend& table) {
  const mp_codes_kernel& kernel = *table.gemm_codes;
  const int64_t mr = kernel.mr;
  int next = 0;
  const auto check = [&](int64_t rows, int64_t cols, int64_t depth) {
    check_codes(trial, kernel, static_cast<Values>(next++ % static_cast<int>(Values::kCount)), rows,
                cols, depth);
  };
  for (int64_t i = 0; i < static_cast<int>(Values::kCount); ++i)
    check(mr, kernel.nr + 1 + i % 2, 70 + i);
  for (const int64_t rows : trial.sizes(mr, {1, min(2, mr), ceil_div(mr, 2), max(1, mr - 1)})) {
    for (const int64_t i : trial.sizes(static_cast<int>(Values::kCount), {1}))
      check(rows, 80 + i, 30 + rows);
  }
  for (const int64_t size : trial.sizes(67, {})) {
    check(mr, size, 50);
    check(min(mr, 1 + size % 7), 17, 3 * size);
  }
  for (int64_t i = 0; trial.thorough() && i < static_cast<int>(Values::kCount); ++i)
    check(mr, 290 + i % 2, 130);
  // A few rows may take other tiles where the panels are long.
  for (int64_t rows = 1; trial.thorough() && rows <= min(4, mr); rows *= 2) check(rows, 80, 2050);
}

}  // namespace mp
