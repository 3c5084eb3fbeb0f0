// int8 training, and the operators between its products. Python's tests hold them to float64, so
// these mostly look for stray reads and writes.
#include <cmath>

#include "case.h"
#include "ops/batch_norm.h"
#include "ops/dropout.h"
#include "ops/int8_linear.h"
#include "ops/loss.h"
#include "ops/norm.h"

namespace mp {
namespace {

// Operands are at most 7, and so have an error of under 0.2 each.
void expect_near(const Buffer& result, const std::vector<double>& exact, int64_t depth) {
  for (int64_t i = 0; i < result.array.count; ++i) {
    const double allowed = 4 * std::sqrt(depth) + std::fabs(exact[i]) / 64;
    require(std::fabs(result.get(i) - exact[i]) <= allowed, "an int8 product is far off");
  }
}

void expect_written(const Buffer& result) {
  for (int64_t i = 0; i < result.array.count; ++i)
    require(std::isfinite(result.get(i)), "a value is missing");
}

void check_batch_passes(Case& test, const Numbers& input, int64_t rows, int64_t cols) {
  const int64_t outer = rows % 2 == 0 && test.one_in(2) ? rows / 2 : 1;
  const ChannelLayout layout =
      test.one_in(2) ? ChannelLayout{rows, cols, 1} : ChannelLayout{outer, rows / outer, cols};
  const int64_t channels = layout.channels;
  const Numbers other = test.numbers(test.float_type(), rows * cols);
  const Numbers gate = test.numbers(test.float_type(), rows * cols);
  const Numbers vectors = test.numbers(MP_F32, 4 * channels);
  const Buffer sums = test.buffer(MP_F32, 2 * channels);
  const Buffer gated = test.buffer(test.float_type(), rows * cols);
  const Buffer scaled = test.buffer(MP_F32, rows * cols);
  BatchPass pass{layout, input.buffer.array, other.buffer.array, gate.buffer.array, gated.array};
  pass.sum(test.context, vectors.buffer.as<float>(), sums.as<float>());
  pass.result = scaled.array;
  pass.scale(test.context, vectors.buffer.as<float>(), false);
  std::vector<double> exact(2 * channels);
  for (int64_t i = 0; i < rows * cols; ++i) {
    const int64_t channel = i / layout.inner % channels;
    const auto of_channel = [&](int64_t vector) {
      return vectors.real[vector * channels + channel];
    };
    const double centred = input.real[i] - of_channel(0);
    const double passed = gate.real[i] > 0 ? other.real[i] : 0;
    exact[channel] += passed;
    exact[channels + channel] += passed * centred;
    require(gated.get(i) == passed &&
                scaled.get(i) == (centred * of_channel(1) + of_channel(2) + passed) * of_channel(3),
            "a pass of BatchNorm gave a wrong value");
  }
  for (int64_t i = 0; i < 2 * channels; ++i)
    require(sums.get(i) == exact[i], "a channel's sum is wrong");
}

}  // namespace

void try_int8_training(Case& test) {
  const auto [rows, outputs, inputs] = test.sides();
  const bool crossed = test.one_in(2);
  const Int8Linear layer({rows, inputs, outputs, crossed}, test.pick({7, 7, 3, 6}));
  const Numbers input = test.numbers(test.float_type(), rows * inputs);
  const Numbers weight = test.numbers(test.float_type(), outputs * inputs);
  const Numbers gradient = test.numbers(test.float_type(), rows * outputs);
  const Buffer copy(layer.has_8_bit_copy() ? MP_E4M3 : MP_BF16,
                    layer.has_8_bit_copy() ? layer.copy_bytes() : rows * inputs);
  const Buffer output = test.buffer(MP_F32, rows * outputs);
  const Buffer of_input = test.buffer(MP_BF16, rows * inputs);
  const Buffer of_weight = test.buffer(MP_F32, outputs * inputs);
  layer.forward(test.context, {},
                {input.buffer.array, weight.buffer.array, std::nullopt, copy.array, output.array});
  layer.backward(test.context, {},
                 {gradient.buffer.array, test.one_in(2) ? copy.array : input.buffer.array,
                  weight.buffer.array, of_input.array, of_weight.array, nullptr});
  const auto check = [](const Buffer& result, const Numbers& a, bool a_crossed, const Numbers& b,
                        bool b_crossed, std::array<int64_t, 3> sides) {
    std::vector<double> exact(result.array.count);
    add_products(a.real, a_crossed, b.real, b_crossed, sides, exact.data());
    expect_near(result, exact, sides[2]);
  };
  check(output, input, false, weight, crossed, {rows, outputs, inputs});
  check(of_input, gradient, false, weight, !crossed, {rows, inputs, outputs});
  crossed ? check(of_weight, input, true, gradient, true, {inputs, outputs, rows})
          : check(of_weight, gradient, true, input, true, {outputs, inputs, rows});
}

void try_fused_rows(Case& test) {
  const int64_t cols = test.size(5000);
  const int64_t rows = test.size(max(1, test.work / 100 / cols));
  const Numbers input = test.numbers(test.float_type(), rows * cols);
  const Numbers weight = test.numbers(test.float_type(), cols);
  const Buffer kept = test.buffer(test.any_type(), rows * cols);
  const Buffer factors = test.buffer(MP_F32, rows);
  const Buffer totals = test.buffer(MP_F32, 2 * cols);
  const Buffer losses = test.buffer(MP_F32, rows);
  const auto fresh = [&] { return test.buffer(test.float_type(), rows * cols); };
  const std::array<Buffer, 4> results{fresh(), fresh(), fresh(), fresh()};

  const Norm norm{rows, cols, test.one_in(2), weight.buffer.array, kept.array, factors.as<float>()};
  norm.forward(test.context, input.buffer.array, weight.buffer.array, 0.1F, results[0].array);
  norm.backward(test.context, input.buffer.array, results[1].array, totals.as<float>());
  drop(test.context, Dropout(0.5, 1), cols, input.buffer.array, input.buffer.array,
       results[2].array);
  check_batch_passes(test, input, rows, cols);
  const std::vector<int64_t> labels(rows, cols - 1);
  CrossEntropy{input.buffer.array, labels.data(), rows, cols, -100, 0.1F}.run(
      test.context, losses.as<float>(), factors.as<float>(), results[3].array);

  for (const Buffer& result : results) expect_written(result);
  for (const Buffer* result : {&kept, &totals, &losses}) expect_written(*result);
  for (int64_t i = 0; i < rows * cols; ++i) {
    const double value = results[2].get(i);
    require(value == input.real[i] || value == 3 * input.real[i], "dropout gave a wrong value");
  }
}

}  // namespace mp
