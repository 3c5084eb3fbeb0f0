// Matrix products and Linear layers.
#include <cmath>

#include "base/arithmetic.h"
#include "base/formats.h"
#include "frozen.h"
#include "ops/block_linear.h"

namespace mp {
namespace {

// A batch of matrices with gaps between their lines, which may all be the same matrix.
struct StridedBatch {
  StridedBatch(Case& test, mp_dtype format, int64_t batch, int64_t rows, int64_t depth)
      : rows(rows), depth(depth), offsets(batch), numbers(test.operand(format, 0)) {
    const int64_t gap = test.one_in(2) ? 0 : test.size(8);
    if (test.one_in(2)) {
      row_stride = depth + gap;
    } else {
      k_stride = rows + gap;
    }
    const int64_t extent = (rows - 1) * row_stride + (depth - 1) * k_stride + 1;
    const int64_t step = test.one_in(4) ? 0 : extent + gap;
    for (int64_t entry = 0; entry < batch; ++entry) offsets[entry] = entry * step;
    numbers = test.operand(format, offsets.back() + extent);
    // Sends a row or a column through the guard.
    if (test.one_in(4)) numbers.set(test.between(0, extent - 1), NAN);
  }

  [[nodiscard]] MatrixSource source() const {
    return {numbers.values, row_stride, k_stride, offsets.data()};
  }

  [[nodiscard]] std::vector<double> dense(int64_t entry) const {
    std::vector<double> values(rows * depth);
    for (int64_t i = 0; i < rows * depth; ++i) {
      values[i] = numbers.real[offsets[entry] + i / depth * row_stride + i % depth * k_stride];
    }
    return values;
  }

  int64_t rows, depth, row_stride = 1, k_stride = 1;
  std::vector<int64_t> offsets;
  Numbers numbers;
};

}  // namespace

void try_gemm(Case& test) {
  auto [m, n, k] = test.sides();
  const int64_t batch = test.one_in(2) ? 1 : test.size(20);
  int64_t& longest = m > max(n, k) ? m : n > k ? n : k;
  longest = ceil_div(longest, batch);
  const StridedBatch a(test, test.format(), batch, m, k);
  const StridedBatch b(test, test.format(), batch, n, k);
  Result result = test.result(batch * m * n, n);
  Output out = result.output();
  out.scale = double{a.numbers.values.scale} * b.numbers.values.scale;
  multiply(test.context, {a.source(), b.source(), MatrixSink(out, n, m * n), batch, m, n, k});
  for (int64_t entry = 0; entry < batch; ++entry) {
    add_products(a.dense(entry), false, b.dense(entry), false, {m, n, k},
                 &result.expected[entry * m * n]);
  }
  result.check();
}

void try_linear(Case& test) {
  std::array<int64_t, 3> sides = test.sides();
  if (test.one_in(20)) sides[test.between(0, 2)] = 0;
  const auto [rows, outputs, inputs] = sides;
  const bool flipped = test.one_in(2);
  const Linear layer({rows, inputs, outputs, flipped});
  const mp_dtype format = test.format();
  const int64_t pass = test.between(0, 2);
  const Numbers first = test.operand(format, rows * (pass == 0 ? inputs : outputs));
  const Numbers second = test.operand(format, inputs * (pass == 2 ? rows : outputs));
  Result result = pass == 0 ? test.result(rows * outputs, outputs)
                            : test.result(inputs * (pass == 1 ? rows : outputs), 0);
  double* const sums = result.expected.data();
  if (pass == 0) {
    layer.multiply_output(test.context, first.values, second.values, result.output());
    add_products(first.real, false, second.real, flipped, sides, sums);
  } else if (pass == 1) {
    layer.multiply_input_gradient(test.context, first.values, second.values, result.output());
    add_products(first.real, false, second.real, !flipped, {rows, inputs, outputs}, sums);
  } else {
    layer.multiply_weight_gradient(test.context, first.values, second.values, result.output());
    if (flipped) add_products(second.real, true, first.real, true, {inputs, outputs, rows}, sums);
    if (!flipped) add_products(first.real, true, second.real, true, {outputs, inputs, rows}, sums);
  }
  result.check();
}

// Both passes with all their roundings. Every block's largest value is 7, so scales are powers of
// two.
void try_layer(Case& test) {
  const auto [rows, outputs, inputs] = test.sides();
  const bool flipped = test.one_in(2);
  const LinearShape shape{rows, inputs, outputs, flipped};
  const Linear plain(shape);
  const BlockLinear in_blocks(shape, test.pick<int64_t>({32, 128, int64_t{1} << 40}),
                              test.one_in(2));
  const bool has_blocks = test.one_in(2);
  const Layer& layer = has_blocks ? in_blocks : plain;
  const auto draw = [&](int64_t count) {
    Numbers numbers = test.numbers(test.float_type(), count);
    for (int64_t i = 0; i < count; ++i) numbers.set(i, numbers.real[i] < 0 ? -7 : 7);
    return numbers;
  };
  const Numbers input = draw(rows * inputs);
  const Numbers weight = draw(outputs * inputs);
  const Numbers gradient = draw(rows * outputs);
  float slots[3][2] = {{0, 14}, {0, 0}, {0, 28}};
  const auto rounding = [&](int row) {
    return Rounding{has_blocks ? MP_E4M3 : test.format(),
                    {0, test.one_in(2), false},
                    {},
                    {slots[row], 1},
                    true};
  };
  LayerNumerics numerics{rounding(0), rounding(1), rounding(2), test.one_in(4)};
  const mp_dtype copy_type = numerics.bf16_weight_gradient ? MP_BF16 : numerics.input.format;
  const Buffer copy(copy_type,
                    rows * inputs + (has_blocks && is_fp8(copy_type) ? in_blocks.head() : 0));
  const bool copies = test.one_in(2);

  Result output = test.result(rows * outputs, 0);
  const Scales scales = layer.forward(test.context, numerics,
                                      {input.buffer.array,
                                       weight.buffer.array,
                                       {},
                                       copies ? std::optional(copy.array) : std::nullopt,
                                       output.buffer.array});
  add_products(input.real, false, weight.real, flipped, {rows, outputs, inputs},
               output.expected.data());
  output.check();

  numerics.input.scale = scales.first;
  numerics.weight.scale = scales.second;
  Result of_input = test.result(rows * inputs, 0);
  Result of_weight = test.result(outputs * inputs, 0);
  const Buffer of_bias = test.buffer(MP_F32, outputs);
  const Array saved{copies ? copy.array.data : input.buffer.array.data,
                    copies ? copy_type : input.buffer.array.type, rows * inputs};
  layer.backward(test.context, numerics,
                 {gradient.buffer.array, saved, weight.buffer.array, of_input.buffer.array,
                  of_weight.buffer.array, of_bias.as<float>()});
  add_products(gradient.real, false, weight.real, !flipped, {rows, inputs, outputs},
               of_input.expected.data());
  of_input.check();
  if (flipped)
    add_products(input.real, true, gradient.real, true, {inputs, outputs, rows},
                 of_weight.expected.data());
  if (!flipped)
    add_products(gradient.real, true, input.real, true, {outputs, inputs, rows},
                 of_weight.expected.data());
  of_weight.check();
  std::vector<double> sums(outputs);
  for (int64_t i = 0; i < rows * outputs; ++i) sums[i % outputs] += gradient.real[i];
  of_bias.expect(sums);
  for (const auto& row : slots) require(has_blocks || row[0] == 7, "an amax was not noted");
}

void try_frozen_linear(Case& test) {
  const auto [rows, outputs, inputs] = test.sides();
  const bool forward = !test.one_in(3);
  const auto [from, to] = forward ? std::pair(inputs, outputs) : std::pair(outputs, inputs);
  const WidenedOperands operands(test, rows, from, outputs, inputs, test.one_in(2));
  Result result = test.result(rows * to, forward ? to : 0);
  if (forward) {
    frozen_linear(test.context, operands.input, operands.weight, result.output());
  } else {
    frozen_linear_gradient(test.context, operands.input.values, rows, operands.weight, false,
                           result.output());
  }
  add_products(operands.samples.real, false, operands.codes.real, !forward, {rows, to, from},
               result.expected.data());
  result.check();
}

void try_int8_linear(Case& test) {
  const auto [rows, channels, depth] = test.sides();
  const Coding::Rule rule = any_rule(test);
  const IntegerOperands operands(test, rule, rows, depth, 1, channels, depth,
                                 rule == Coding::Rule::kDynamic ? 128 : 126);
  Result result = test.result(rows * channels, channels);
  frozen_linear(test.context, {operands.input.buffer.array, rows, operands.coding}, operands.weight,
                result.output());
  add_products(operands.input.real, false, operands.codes.real, false, {rows, channels, depth},
               result.expected.data());
  result.check();
}

void try_int8_matmul(Case& test) {
  const auto [m, n, k] = test.sides();
  const Numbers a = test.numbers(MP_I8, m * k, -128, test.pick({-128, 127}));
  const Numbers b = test.numbers(MP_I8, n * k, test.pick({-128, 127}), 127);
  const Buffer sums = test.buffer(MP_F32, m * n);
  frozen_linear(test.context, {a.buffer.array, m, Coding{Coding::Rule::kGiven}},
                {b.values.data, MP_I8, n, k, {}}, {sums.array.data, MP_I32});
  std::vector<double> expected(m * n);
  add_products(a.real, false, b.real, false, {m, n, k}, expected.data());
  require(std::equal(expected.begin(), expected.end(), sums.as<int32_t>()), "a sum is wrong");
}

}  // namespace mp
