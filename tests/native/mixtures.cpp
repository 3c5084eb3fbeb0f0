// 4-bit weights, and routing rows through experts.
#include <cmath>

#include "case.h"
#include "gemm/int4.h"
#include "ops/experts.h"
#include "ops/frozen.h"
#include "ops/linear.h"
#include "ops/round_int4.h"

namespace mp {
namespace {

void expect_near(const Result& result, double tolerance) {
  for (int64_t at = 0; at < result.buffer.array.count; ++at) {
    const double expected = result.expected[at];
    require(std::abs(result.buffer.get(at) - expected) <= tolerance + std::abs(expected) / 128,
            "a sum is too far from its value");
  }
}

void try_int4_rounding(Case& test) {
  const int64_t rows = test.size(9);
  const int64_t depth = test.size(200);
  const int64_t group = 32 * test.between(1, 3);
  const int64_t groups = ceil_div(depth, group);
  const Numbers weights = test.numbers(test.float_type(), rows * depth);
  const Numbers importance = test.numbers(MP_F32, depth, 1, 7);
  const Buffer codes(MP_E4M3, rows * depth);
  const Buffer zeros(MP_E4M3, rows * groups);
  const Buffer scales(MP_F32, rows * groups);
  const Buffer errors(MP_F32, 2 * rows);
  round_to_int4(test.context, weights.buffer.array, depth, group,
                test.one_in(2) ? importance.buffer.as<float>() : nullptr,
                {codes.as<uint8_t>(), scales.as<float>(), zeros.as<uint8_t>(), errors.as<float>()});
  for (int64_t at = 0; at < rows * depth; ++at) {
    const int64_t own = at / depth * groups + at % depth / group;
    const double value =
        scales.get(own) * (codes.as<uint8_t>()[at] - zeros.as<uint8_t>()[own] / 16.0);
    require(std::abs(value - weights.real[at]) < 1.5, "a weight is too far from its value");
  }
}

}  // namespace

void try_int4_linear(Case& test) {
  try_int4_rounding(test);
  const auto [rows, outputs, inputs] = test.sides();
  const int64_t depth = min(inputs, 4096);
  const int64_t group = 32 * test.size(5);
  const int64_t groups = ceil_div(depth, group);
  const int64_t panels = ceil_div(outputs, MP_PANEL_COLS);
  const Buffer codes(MP_E4M3, panels * MP_INT4_PANEL_BYTES(groups, depth));
  for (int64_t at = 0; at < codes.array.count; ++at) codes.set_bits(at, test.between(0, 255));
  const Numbers scales = test.numbers(test.float_type(), panels * groups * MP_PANEL_COLS, -1, 1);
  Weight weight{codes.array.data, MP_I8, outputs, depth, {}, 1};
  weight.set_int4(codes.array.count, scales.buffer.array.data, scales.buffer.array.type,
                  scales.buffer.array.count, group);
  const Buffer decoded(MP_F32, outputs * depth);
  decode_int4(test.context, weight.int4, outputs, decoded.as<float>());
  const std::vector<double> real(decoded.as<float>(), decoded.as<float>() + outputs * depth);

  const bool forward = !test.one_in(3);
  const bool rounds = test.one_in(2);
  const auto [from, to] = forward ? std::pair(depth, outputs) : std::pair(outputs, depth);
  const Numbers input = test.numbers(test.float_type(), rows * from, -1, 1);
  Result result{test.buffer(MP_F32, rows * to), test.numbers(MP_F32, 0),
                std::vector<double>(rows * to)};
  const Output out{result.buffer.array.data, MP_F32};
  if (forward) {
    const auto coding = rounds ? std::optional(Coding{Coding::Rule::kDynamic}) : std::nullopt;
    frozen_linear(test.context, {input.buffer.array, rows, coding}, weight, out);
  } else {
    frozen_linear_gradient(test.context, input.buffer.array, rows, weight, rounds, out);
  }
  add_products(input.real, false, real, !forward, {rows, to, from}, result.expected.data());
  expect_near(result, rounds ? 0.6 * std::sqrt(from) : 0.0);
}

void try_experts(Case& test) {
  const int64_t tokens = test.size(60);
  const int64_t choices = test.size(3);
  const int64_t experts = test.size(40);
  const int64_t inputs = test.size(50);
  const int64_t outputs = test.size(50);
  const int64_t in_fan = test.one_in(2) ? 1 : choices;
  const int64_t out_fan = test.one_in(2) ? 1 : choices;
  std::vector<int64_t> chosen(tokens * choices);
  for (int64_t& choice : chosen) choice = test.between(0, experts);
  const Numbers input = test.numbers(test.float_type(), tokens * choices / in_fan * inputs);
  const Numbers weights = test.numbers(MP_F32, experts * outputs * inputs);
  Result result = test.result(tokens * choices / out_fan * outputs, 0);
  Routing(chosen.data(), tokens * choices, experts)
      .run(test.context, {result.buffer.array, outputs, out_fan},
           [&](const Context& own, const Expert& each, const Array& out) {
             Scratch scratch;
             const Array rows = each.gather({input.buffer.array, inputs, in_fan}, scratch);
             const float* const weight = weights.buffer.as<float>() + each.index * outputs * inputs;
             Linear({each.rows, inputs, outputs, false})
                 .multiply_output(own, {rows.data, rows.type, MP_BF16}, {weight, MP_F32, MP_BF16},
                                  {out.data, out.type});
           });
  for (int64_t slot = 0; slot < tokens * choices; ++slot) {
    for (int64_t at = 0; chosen[slot] < experts && at < outputs * inputs; ++at) {
      result.expected[slot / out_fan * outputs + at / inputs] +=
          input.real[slot / in_fan * inputs + at % inputs] *
          weights.real[chosen[slot] * outputs * inputs + at];
    }
  }
  result.check();
}

}  // namespace mp
