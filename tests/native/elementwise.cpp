// Casts, reductions and weight updates.
#include <algorithm>
#include <cmath>

#include "backends/verify/reference.h"
#include "base/arithmetic.h"
#include "base/formats.h"
#include "case.h"
#include "ops/blocks.h"
#include "ops/channel_sums.h"
#include "ops/frozen.h"
#include "ops/update.h"

namespace mp {
namespace {

// Per element, these cost about as much as this many multiply-adds of a product.
constexpr int64_t kElementCost = 32;

std::pair<int64_t, int64_t> draw_matrix(Case& test) {
  const int64_t first = test.size(500);
  const int64_t second = test.size(test.work / kElementCost / first);
  return test.one_in(2) ? std::pair(first, second) : std::pair(second, first);
}

// Tensors to update, and their values in fp64 after the step.
struct Parameter {
  Parameter(Case& test, mp_update_rule rule, int64_t count)
      : weight(test.numbers(MP_BF16, count, 8, 15)),
        low(test.numbers(MP_BF16, test.one_in(2) ? count : 0, 0, 0)),
        gradient(test.numbers(test.pick({MP_BF16, MP_F32}), count)),
        mean(test.numbers(MP_F32, rule == MP_ADAGRAD ? 0 : count)),
        square(test.numbers(MP_F32, rule == MP_SGD ? 0 : count, 1, 7)),
        peak(test.numbers(MP_F32, rule == MP_ADAM && test.one_in(2) ? count : 0, 1, 7)) {
    const auto state = [](const Numbers& numbers) {
      return numbers.real.empty() ? nullptr : numbers.buffer.as<float>();
    };
    args.weight = weight.buffer.as<uint16_t>();
    args.low = low.real.empty() ? nullptr : low.buffer.as<int16_t>();
    args.gradient = gradient.values.data;
    args.gradient_type = gradient.values.type;
    args.mean = state(mean);
    args.square = state(square);
    args.peak = state(peak);
    args.count = count;
    args.rule = rule;
    args.noise = static_cast<uint32_t>(test.between(0, UINT32_MAX));
    args.sign = args.shrink = args.epsilon = args.root_scale = 1.0F;
    args.rate = args.mean_keep = args.mean_gain = args.square_keep = args.square_gain = 0.5F;
  }

  // Advances the state's reference, and returns what the rate multiplies.
  double direction(int64_t i) {
    const double g = gradient.real[i];
    if (args.rule == MP_ADAGRAD) return g / (std::sqrt(square.real[i] += g * g) + 1);
    mean.real[i] = (mean.real[i] + g) / 2;
    if (args.rule == MP_SGD) return mean.real[i];
    double root = square.real[i] = (square.real[i] + g * g) / 2;
    if (args.peak != nullptr) root = peak.real[i] = std::max(peak.real[i], root);
    return mean.real[i] / (std::sqrt(root) + 1);
  }

  void check() {
    for (int64_t i = 0; i < args.count; ++i) {
      const double expected = weight.real[i] - direction(i) / 2;
      const int32_t bits = args.weight[i] * 65536 + (args.low != nullptr ? args.low[i] : 0);
      const double error = std::abs(__builtin_bit_cast(float, bits) - expected);
      const double allowed = args.low != nullptr ? 4e-6 : reference::spacing(MP_BF16, expected);
      if (!(error <= allowed)) require(false, "weight " + std::to_string(i) + " is wrong");
    }
    for (const Numbers* state : {&mean, &square, &peak}) state->buffer.expect(state->real);
  }

  Numbers weight, low, gradient, mean, square, peak;
  mp_update_args args{};
};

}  // namespace

void try_cast(Case& test) {
  const int64_t count = test.size(test.work / kElementCost) - 1;
  const Buffer from = test.buffer(test.any_type(), count);
  const bool decodes = is_fp8(from.array.type);
  const Buffer to = test.buffer(decodes ? test.float_type() : test.any_type(), count);
  const float scale = test.pick({1.0F, 3.0F, 1000.0F});
  const auto [divisor, multiplier] = decodes ? std::pair(1.0F, scale) : std::pair(scale, 1.0F);
  std::vector<double> expected(count);
  float largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    from.set_bits(i, static_cast<uint32_t>(test.between(0, UINT32_MAX)));
    const float value = from.get(i);
    expected[i] = value / divisor * multiplier;
    if (std::isfinite(value)) largest = std::max(largest, std::abs(value));
  }
  float amax = NAN;
  cast(test.context, from.array, to.array, divisor, multiplier, &amax);
  to.expect(expected);
  require(amax == largest && finite_amax(test.context, from.array) == largest, "amax is wrong");
}

void try_block_cast(Case& test) {
  const auto [rows, cols] = draw_matrix(test);
  const bool stores = test.one_in(2);
  const Blocks blocks{test.size(200), stores || test.one_in(2) ? 1 : 32 * test.size(5),
                      test.pick({MP_E4M3, MP_E5M2}), true};
  const int64_t across = ceil_div(cols, blocks.cols);
  const auto block_of = [&, cols = cols](int64_t i) {
    return i / cols / blocks.rows * across + i % cols / blocks.cols;
  };
  const Numbers from = test.numbers(test.float_type(), rows * cols, -200, 200);
  std::vector<double> scales(ceil_div(rows, blocks.rows) * across);
  for (int64_t i = 0; i < rows * cols; ++i) {
    scales[block_of(i)] = std::max(scales[block_of(i)], std::abs(from.real[i]));
  }
  for (double& scale : scales) {
    scale = scale == 0 ? 1 : std::exp2(std::ceil(std::log2(scale / fp8_layout(blocks.format).max)));
  }
  std::vector<double> expected(rows * cols);
  for (int64_t i = 0; i < rows * cols; ++i) {
    const double scale = scales[block_of(i)];
    expected[i] = reference::round(blocks.format, from.real[i] / scale) * scale;
  }

  const Buffer to = test.buffer(test.pick({MP_BF16, MP_F32}), rows * cols);
  if (stores) {
    const Buffer codes = test.buffer(blocks.format, rows * cols);
    const Buffer chosen = test.buffer(MP_F32, static_cast<int64_t>(scales.size()));
    cast_blocks(test.context, from.buffer.array, codes.array, cols, blocks, chosen.as<float>());
    chosen.expect(scales);
    cast_blocks(test.context, codes.array, to.array, cols, blocks, chosen.as<float>());
  } else {
    cast_blocks(test.context, from.buffer.array, to.array, cols, blocks, nullptr);
  }
  to.expect(expected);
}

// The sums of a matrix's columns, and its rows as int8 with their scales.
void try_reductions(Case& test) {
  const auto [rows, cols] = draw_matrix(test);
  Numbers matrix = test.numbers(test.float_type(), rows * cols, -127, 127);
  for (int64_t row = 0; row < rows; ++row) matrix.set(row * cols + test.between(0, cols - 1), 127);
  std::vector<double> expected(cols);
  for (int64_t i = 0; i < rows * cols; ++i) expected[i % cols] += matrix.real[i];
  const Buffer sums = test.buffer(MP_F32, cols);
  channel_sums(test.context, matrix.buffer.array, {matrix.buffer.array.count / cols, cols, 1},
               sums.as<float>());
  sums.expect(expected);

  const Buffer codes = test.buffer(MP_I8, rows * cols);
  const Buffer scales = test.buffer(MP_F32, rows);
  round_weights(test.context, matrix.buffer.array, rows, codes.as<int8_t>(), scales.as<float>());
  require(std::equal(matrix.real.begin(), matrix.real.end(), codes.as<int8_t>()), "wrong codes");
  scales.expect(std::vector<double>(rows, 1));
}

void try_update(Case& test) {
  const mp_update_rule rule = test.pick({MP_SGD, MP_ADAGRAD, MP_ADAM});
  const int64_t count = test.size(6);
  std::vector<Parameter> parameters;
  std::vector<Update> updates;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t size = test.size(test.work / kElementCost / count) - 1;
    updates.push_back({parameters.emplace_back(test, rule, size).args, {}, {}});
  }
  update_all(test.context, updates);
  for (Parameter& parameter : parameters) parameter.check();
}

}  // namespace mp
